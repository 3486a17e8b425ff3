"""Gaussian noise."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass

from fedsim.core.plugins import SETTINGS
from fedsim.core.tensors import Tensors, floating


@dataclass(frozen=True, kw_only=True, config=SETTINGS)
class Noise:
    """Add noise of standard deviation ``multiplier × scale`` to every entry.

    In a policy, `scale` defaults to the ``max_norm`` of the last clip before it. Without one it is 1.
    """

    multiplier: NonNegativeFloat
    scale: PositiveFloat | None = None

    def apply(self, update: Tensors) -> Tensors:
        std = self.multiplier * (self.scale or 1.0)
        return update | {key: value.add(torch.randn_like(value), alpha=std) for key, value in floating(update).items()}
