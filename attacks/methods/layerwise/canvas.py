"""Holds signals, images and volumes under search."""

import torch
from torch import Tensor

from fedsim.attacks.feasible_set import CHROMA, FeasibleSet
from fedsim.attacks.matching.priors.dct import OPPONENTS, cosines

CORNER = 0.01
"""Below the root of this, a step between neighbours costs its square and not its size."""
COLOUR_PACES = (1.5, 0.7, 0.45)
"""The relative learning rates of brightness and of the two opponent colours."""


class Canvas:
    """Inputs as a low-pass filter of the unknowns, so that coarse shapes move faster than detail.

    A wave's gain falls with the power `fall` of its frequency.
    """

    def __init__(self, feasible: FeasibleSet, samples: int, fall: float) -> None:
        shape, device = feasible.shape, feasible.low.device
        first = int(len(shape) > 1 and shape[0] < max(shape[1:]))  # Channels come first, and are few.
        self.axes = [axis + 1 for axis in range(first, len(shape)) if shape[axis] > 4]
        """The axes of a batch along which neighbours are alike."""
        self.feasible, self._middle = feasible, feasible.start(1, 0.0)
        self.values = 0.3 * torch.randn(samples, *shape).to(device)
        self._cosines, squares = {}, torch.ones_like(self._middle)
        for axis in self.axes:
            size = shape[axis - 1]
            self._cosines[axis] = cosines(size).to(device)
            squares = squares + torch.arange(size, device=device).view(-1, *[1] * (len(shape) - axis)) ** 2
        self._gains = squares ** (-fall / 2) / (squares**-fall).mean().sqrt()
        self._coloured = feasible.is_image and shape[0] == 3
        self._colours = (OPPONENTS * torch.tensor(COLOUR_PACES)[:, None]).to(device)

    def inputs(self) -> Tensor:
        waves = self._transform(self.values) * self._gains
        inputs = self._transform(waves, inverse=True)
        inputs = torch.einsum("dc,bdhw->bchw", self._colours, inputs) if self._coloured else inputs
        inputs = inputs + self._middle
        return inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs.contiguous()

    def assign(self, inputs: Tensor) -> None:
        """Set the unknowns so that they give these `inputs`."""
        inputs = inputs - self._middle
        inputs = torch.einsum("cd,bchw->bdhw", self._colours.inverse(), inputs) if self._coloured else inputs
        self.values.data.copy_(self._transform(self._transform(inputs) / self._gains, inverse=True))

    def _transform(self, values: Tensor, *, inverse: bool = False) -> Tensor:
        for axis, waves in self._cosines.items():
            values = (values.movedim(axis, -1) @ (waves if inverse else waves.T)).movedim(-1, axis)
        return values

    def roughness(self, inputs: Tensor) -> Tensor:
        """Return the total variation, in which a change of colour costs more than one of brightness."""
        total = inputs.new_zeros(())
        for axis in self.axes:
            steps = inputs.diff(dim=axis)
            energy = steps.square()
            if self._coloured:
                energy = CHROMA * energy.mean(1) - (CHROMA - 1) * steps.mean(1).square()
            total = total + (energy + CORNER).sqrt().mean()
        return total * 2 / max(len(self.axes), 1)

    def excess(self, inputs: Tensor) -> Tensor:
        """Return the mean squared distance from the valid inputs."""
        return (inputs - inputs.clamp(self.feasible.low, self.feasible.high)).square().mean()
