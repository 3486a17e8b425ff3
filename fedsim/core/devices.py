"""Chooses the device for training or for an attack, and sets its arithmetic to what a repeatable result needs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from fedsim.core.errors import InputError


def find_device(name: str) -> torch.device:
    """Return the device of this name. ``auto`` is a GPU if there is one."""
    device = torch.device({"auto": "cuda" if torch.cuda.is_available() else "cpu"}.get(name, name))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"this machine has no {name}")
    return device


@contextmanager
def computing_on(device: torch.device, model: nn.Module | None = None) -> Iterator[None]:
    """Compute on a `device`, whose random draws then follow the seed of the CPU's generator.

    A `model` is given if it is to be differentiated twice.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            recurrent = model is not None and any(isinstance(module, nn.RNNBase) for module in model.modules())
            stack.enter_context(full_float32(recurrent=recurrent))
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()]))
            torch.cuda.manual_seed(torch.initial_seed())
        yield


@contextmanager
def full_float32(*, recurrent: bool) -> Iterator[None]:
    """Keep CUDA from rounding to TF32, which turns an exact recovery into a blur without any error.

    cuDNN's `recurrent` layers have no second derivative, so a model with one runs without cuDNN.
    """
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(enabled=not recurrent, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
