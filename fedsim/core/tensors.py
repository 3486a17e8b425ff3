"""Named tensors: weights and updates, keyed as in ``state_dict()``."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from fedsim.core.errors import InputError, abridge, reading, suggest
from fedsim.core.files import GIB, check_bytes

Tensors = dict[str, torch.Tensor]
MAX_PARAMETERS = 2**30


def floating(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Leave out counters such as BatchNorm's ``num_batches_tracked``."""
    return {key: value for key, value in tensors.items() if value.is_floating_point()}


def separate(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Copies that share no memory, as safetensors needs."""
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}


def norm(tensors: Mapping[str, torch.Tensor]) -> float:
    """The L2 norm of all floating-point entries, as one vector."""
    return math.hypot(*(torch.linalg.vector_norm(t, dtype=torch.float64).item() for t in floating(tensors).values()))


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """SHA-256 of their bytes."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def fault(tensors: Mapping[str, torch.Tensor], state: Mapping[str, torch.Tensor]) -> str | None:
    """Why `tensors` cannot belong to a model with this `state`, or None. Keys may be missing."""
    if not tensors:
        return "it holds no tensors"
    if unknown := [key for key in tensors if key not in state]:
        return f"the model has no {abridge(unknown)} (its keys are {abridge(state)})"
    for key, value in tensors.items():
        if value.shape != state[key].shape:
            return f"{key} has shape {tuple(value.shape)}, but the model's is {tuple(state[key].shape)}"
        if not value.sum().isfinite() and not value.isfinite().all():  # the sum is the quick test
            return f"{key} holds NaN or infinity"
    return None


def is_named(key: str, pattern: str) -> bool:
    """Whether `pattern`, such as ``features.0`` or ``*.bias``, names this tensor or a module that holds it."""
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")


def check_patterns(setting: str, patterns: Iterable[str], keys: Collection[str]) -> None:
    """A misspelt name would match nothing, in silence."""
    for pattern in patterns:
        if not any(is_named(key, pattern) for key in keys):
            raise InputError(f"{setting}: the model has no layer {pattern!r}. {suggest(pattern, keys)}")


def read_tensors(path: Path) -> Tensors:
    """Read safetensors, ``.npz`` or ``.pt``. No code in the file is ever run."""
    with reading(path, "named tensors (.safetensors, .npz, or a .pt of tensors alone)"):
        check_bytes(path, 4 * MAX_PARAMETERS + GIB)
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return {key: torch.from_numpy(arrays[key]) for key in arrays.files}
        if path.suffix.lower() not in (".pt", ".pth"):
            return safetensors.torch.load_file(path)
        try:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's own message advises turning the protection off
            raise ValueError("it is damaged, or holds more than tensors. Save a state_dict() instead.") from error
    if not isinstance(loaded, Mapping):
        raise InputError(f"{path} holds a {type(loaded).__name__}. Expected a dict keyed as in state_dict().")
    if others := [key for key, value in loaded.items() if not isinstance(value, torch.Tensor | None)]:
        raise InputError(f"{path}: {abridge(others)} are not tensors. Save the state_dict() alone, not a checkpoint.")
    return {key: value.detach() for key, value in loaded.items() if value is not None}  # a frozen layer's .grad
