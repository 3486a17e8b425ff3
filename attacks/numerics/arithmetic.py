"""Sets torch's arithmetic to what the attacks need, and puts it back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fedsim.core.devices import computing_on


@contextmanager
def arithmetic(device: torch.device, model: nn.Module) -> Iterator[None]:
    """Attack a `model` on a `device`.

    Denormals are flushed to zero. Arithmetic on them is many times slower, and confident predictions produce them.
    """
    flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        with computing_on(device, model):
            yield
    finally:
        torch.set_flush_denormal(flushing)
