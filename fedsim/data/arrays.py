"""Arrays, as they come from ``.npz`` files or from memory."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.config import Data
from fedsim.core.errors import InputError, abridge
from fedsim.core.spaces import Space, TableSpace, real_arrays
from fedsim.data.dataset import Loaded, Samples, no_labels
from fedsim.data.images import image_space, normalise
from fedsim.data.limits import check_size, subsample
from fedsim.data.masks import as_masks
from fedsim.data.numbers import fit_number
from fedsim.data.targets import as_names


def encode_arrays(parts: list[Samples], settings: Data) -> Loaded:
    """Encode arrays as images, a table or plain arrays.

    This may change `parts` in place. Images are told by their shape and range, and a matrix is a table.
    """
    inputs = _first_inputs(parts)
    peak = None if settings.sequences else _image_peak(inputs)
    if peak == 255 and not settings.size and all(part.inputs.dtype == torch.uint8 for part in parts):
        pictures = [replace(part, inputs=channels_first(part.inputs, settings)) for part in parts]
        return normalise(pictures, settings, ["Read x as images with pixels from 0 to 255."])
    parts = [part if part.inputs.is_floating_point() else replace(part, inputs=part.inputs.float()) for part in parts]
    inputs = parts[0].inputs
    if peak:
        pictures = [replace(part, inputs=channels_first(part.inputs.div_(peak), settings)) for part in parts]
        return normalise(pictures, settings, [f"Read x as images with pixels from 0 to {peak}."])
    space: Space
    if inputs.ndim == 2:
        every = torch.cat([part.inputs for part in parts])
        columns = tuple(fit_number(f"x{index}", values.numpy()) for index, values in enumerate(every.T))
        space = TableSpace(columns=columns)
        mean, std = torch.tensor([[column.mean, column.std] for column in columns], dtype=torch.float64).T
    else:
        space, mean, std = real_arrays(inputs.shape[1:]), inputs.mean(), inputs.std().clamp(min=1e-12)
    return Loaded([replace(part, inputs=((part.inputs - mean) / std).float()) for part in parts], space)


def as_they_are(parts: list[Samples], settings: Data) -> Loaded:
    """Take inputs that the user has prepared for their model. Only the description is fitted to them."""
    inputs, parts = _first_inputs(parts), [replace(part, inputs=part.inputs.float()) for part in parts]
    note = "Took the tensors as the model takes them."
    if inputs.ndim == 2:
        every = torch.cat([part.inputs for part in parts]).double()
        fitted = (fit_number(f"x{index}", values.numpy()) for index, values in enumerate(every.T))
        columns = tuple(c.model_copy(update={"mean": 0.0, "std": 1.0, "spread": c.std}) for c in fitted)
        return Loaded(parts, TableSpace(columns=columns), [note])
    if inputs.ndim != 4 or inputs.shape[1] not in (1, 3):
        return Loaded(parts, real_arrays(inputs.shape[1:]), [note])
    low = torch.stack([part.inputs.amin((0, 2, 3)) for part in parts]).amin(0)
    high = torch.stack([part.inputs.amax((0, 2, 3)) for part in parts]).amax(0)
    if low.min() >= 0 and high.max() <= 1:
        plain = settings.model_copy(update={"mean": settings.mean or [0.0], "std": settings.std or [1.0]})
        return normalise([replace(part, inputs=channels_first(part.inputs, plain)) for part in parts], plain, [])
    std = 1 / (high - low).clamp(min=1e-6)
    space = image_space(inputs.shape[1:], settings.mean or (-low * std).tolist(), settings.std or std.tolist())
    if settings.size:
        raise InputError("data.size cannot resize images that are already normalised. Resize them in the Dataset.")
    guessed = "" if settings.std else " Their least value counts as black, and their largest as white."
    return Loaded(parts, space, [note + guessed])


def pick_samples(name: object, arrays: list[NDArray[Any]], settings: Data) -> Samples:
    """Check the inputs, the labels and perhaps the sites, and copy the rows that `data.limit` keeps."""
    inputs, *columns = arrays
    if inputs.ndim < 2 or not inputs.size or inputs.dtype.kind not in "biuf":
        raise InputError(f"{name}: x must hold numbers, one row a sample. It is {inputs.dtype}, {inputs.shape}.")
    several = settings.task == "multilabel" and columns[0].ndim == 2 and len(columns[0]) == len(inputs)
    if not settings.labelled or (not settings.task and inputs[0].size > 1 and np.array_equal(inputs, columns[0])):
        several, columns[0] = True, no_labels(len(inputs))
    elif settings.task == "segmentation" or (not settings.task and columns[0].ndim > 2):
        several, columns[0] = True, as_masks(name, columns[0], inputs)
    if any(column.shape not in ((len(inputs),), (len(inputs), 1)) for column in columns[several:]):
        shapes = ", ".join(str(column.shape) for column in columns)
        advice = "" if settings.task == "multilabel" else ' For several labels a sample, set data.task = "multilabel".'
        raise InputError(
            f"{name}: labels and sites need one value for each of {len(inputs)} samples, not {shapes}.{advice}"
        )
    kept = subsample(len(inputs), settings.limit)
    check_size(len(kept), inputs.shape[1:])
    if not all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
        raise InputError(f"{name} holds NaN or infinity.")
    inputs = inputs[..., None] if settings.sequences and inputs.ndim == 2 else inputs
    labels = (columns[0] if several else columns[0].ravel())[kept]
    sites = [column.ravel()[kept] for column in columns[1:]]
    exact = np.float64 if inputs.ndim == 2 else np.float32  # a table's columns may be large and narrow
    held = np.uint8 if inputs.ndim > 2 and inputs.dtype == np.uint8 else exact
    return Samples(torch.from_numpy(inputs[kept].astype(held, copy=False)), labels, *map(as_names, sites))


def channels_first(pixels: torch.Tensor, settings: Data) -> torch.Tensor:
    """Return the images with their channels first, resized to `data.size`."""
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    elif pixels.shape[1] not in (1, 3):
        pixels = pixels.permute(0, 3, 1, 2).contiguous()
    if settings.size:
        check_size(len(pixels), (pixels.shape[1], *settings.size))
        pixels = torch.nn.functional.interpolate(pixels, settings.size, mode="bilinear", antialias=True)
    return pixels


def _first_inputs(parts: list[Samples]) -> torch.Tensor:
    if len(shapes := {tuple(part.inputs.shape[1:]) for part in parts}) > 1:
        raise InputError(f"The samples of the data's parts differ in shape: {abridge(sorted(shapes))}.")
    return parts[0].inputs


def _image_peak(inputs: torch.Tensor) -> int | None:
    """Return the value of white if the inputs are images, or else None."""
    shaped = inputs.ndim == 3 or (inputs.ndim == 4 and {inputs.shape[1], inputs.shape[3]} & {1, 3})
    if not shaped or inputs.min() < 0:
        return None
    if inputs.max() <= 1:
        return 1
    whole = not inputs.is_floating_point() or all(torch.equal(chunk, chunk.round()) for chunk in inputs.split(4096))
    return 255 if inputs.max() <= 255 and whole else None
