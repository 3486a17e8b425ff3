"""Gaussian noise."""

import os
from dataclasses import field

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fedsim.core.effects import HARMLESS, DefenseEffect
from fedsim.core.plugins import SETTINGS
from fedsim.core.tensors import Tensors, floating


@dataclass(frozen=True, kw_only=True, config=SETTINGS)
class Noise:
    """Add noise of standard deviation ``multiplier × scale`` to every entry.

    In a policy, `scale` defaults to the ``max_norm`` of the last clip before it. Without one it is 1.
    """

    multiplier: NonNegativeFloat
    scale: PositiveFloat | None = None
    shared: bool = False
    """Whether the multiplier is that of the secure sum, so that each client adds only its part."""
    entropy: bool = field(default=False, repr=False)

    @property
    def std(self) -> float:
        return self.multiplier * (self.scale or 1.0)

    def effect(self) -> DefenseEffect:
        return HARMLESS.model_copy(update={"noise_std": self.std})

    def apply(self, update: Tensors) -> Tensors:
        values = floating(update).items()
        return update | {key: value.add(gaussian(value, self.entropy), alpha=self.std) for key, value in values}


def gaussian(like: Tensor, entropy: bool) -> Tensor:
    """Draw standard normal numbers in the shape of `like`.

    With `entropy` each comes from the operating system, since a seed of torch's has only 32 bits.
    """
    if not entropy:
        return torch.randn_like(like, device="cpu").to(like.device)  # so a seed means the same on every device
    bits = np.frombuffer(os.urandom(8 * like.numel()), dtype=np.uint64) >> np.uint64(12)
    normal: Tensor = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))
    return normal.view(like.shape).to(like)
