"""Holds images as cosine waves.

A photograph's energy falls with frequency, which gives a prior and a preconditioner.
"""

import math

import torch
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.numerics.optimize import Variable

OPPONENTS = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
"""Brightness and the two opponent colours, as mixtures of red, green and blue."""
BRIGHTNESS = (1.0, 0.65)
"""The amplitude of brightness, and the power of the squared frequency by which it falls."""
COLOURS = ((0.3, 0.8), (0.12, 0.8))
"""The same two numbers for each of the two opponent colours."""
MEAN_AMPLITUDE = 0.8
"""The amplitude of the constant wave of brightness, in an image normalised to unit variance."""
WAVE_LR = 0.1
PLAIN_LR = 0.4
"""The learning rate of inputs that are not images."""
MOMENTUM = 0.8


class DctParameterization:
    """Holds the inputs under search. Images are amplitudes, scaled so that slow waves take the longest steps."""

    def __init__(self, feasible: FeasibleSet, start: Tensor) -> None:
        self.feasible = feasible
        if not feasible.is_image:
            self.variable = Variable(start, PLAIN_LR, feasible.project, momentum=MOMENTUM)
            return
        channels, height, width = feasible.shape
        self._down, self._across = (cosines(side).to(start) for side in (height, width))
        self._colours = (OPPONENTS if channels == 3 else torch.eye(channels)).to(start)
        squares = 1.0 + torch.arange(height)[:, None] ** 2 + torch.arange(width) ** 2
        laws = (BRIGHTNESS, *COLOURS) if channels == 3 else [BRIGHTNESS] * channels
        falls = torch.stack([amplitude * squares**-power for amplitude, power in laws]).to(start)
        self._unit, self._expected = falls.sqrt() * math.sqrt(height * width), MEAN_AMPLITUDE * falls.sqrt()
        self._middle = feasible.start(1, 0.0)
        self.variable = Variable(self._analyse(start), WAVE_LR, self._project, momentum=MOMENTUM)

    def inputs(self) -> Tensor:
        if not self.feasible.is_image:
            return self.variable.value
        planes = self._down.T @ (self.variable.value * self._unit) @ self._across
        return self._middle + torch.einsum("dc,bdhw->bchw", self._colours, planes)

    def neg_log_prior(self, inputs: Tensor, spectral: float) -> Tensor:
        """Return the feasible set's penalty on the current `inputs`.

        Images add `spectral` times their mean squared amplitude, which is about 1 for photographs.
        """
        penalty = self.feasible.neg_log_prior(inputs, 1)
        if not self.feasible.is_image:
            return penalty
        return penalty + spectral * (self.variable.value / self._expected).square().mean()

    def _analyse(self, inputs: Tensor) -> Tensor:
        planes = torch.einsum("dc,bchw->bdhw", self._colours, inputs - self._middle)
        return self._down @ planes @ self._across.T / self._unit

    def _project(self, value: Tensor) -> None:
        value.copy_(self._analyse(self.feasible.project(self.inputs())))


def cosines(size: int) -> Tensor:
    """Return the orthonormal matrix of the discrete cosine transform, with a wave in each row."""
    return torch.from_numpy(dct(torch.eye(size).numpy(), axis=0, norm="ortho"))
