"""The set in which valid inputs lie, with random draws from it and a prior over it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.core.columns import Category
from fedsim.core.spaces import JointSpace, Space, TableSpace

EDGE = 0.05
"""Below the root of this, a step between pixels costs its square and not its size."""
CHROMA = 6.0
"""In photographs colour changes far less than brightness does, so its squared steps cost this much more."""


class FeasibleSet:
    """The set in which valid inputs lie, with a prior that says which of them are plausible."""

    def __init__(self, space: Space, device: torch.device) -> None:
        self.shape = space.shape
        self.low, self.high = (bound.to(device) for bound in space.bounds())
        self.is_image = len(self.shape) == 3 and min(self.shape[1:]) > 1
        self.parts = [FeasibleSet(part, device) for part in space.parts] if isinstance(space, JointSpace) else []
        """The sets of a sample's several inputs, each with a prior of its own."""
        self.one_hot: Tensor | None = None
        """For tables with categories, a matrix of inputs × categorical columns that is 1 where one is of the other."""
        if isinstance(space, TableSpace) and (kinds := [isinstance(c, Category) for c in space.columns]).count(True):
            widths = torch.tensor([column.width for column in space.columns])
            self.one_hot = torch.eye(len(widths)).repeat_interleave(widths, 0)[:, kinds].to(device)

    def start(self, samples: int, spread: float) -> Tensor:
        """Return random inputs about the centre.

        They are drawn on the CPU, so a seed means the same on every device.
        """
        inputs = spread * torch.randn(samples, *self.shape).to(self.low.device)
        middle = torch.where((self.low < 0) & (self.high > 0), 0.0, (self.low + self.high) / 2)
        return self.project(inputs + middle.nan_to_num(0, 0, 0))

    def typical(self, samples: int) -> Tensor:
        """Return random inputs of about the size of real ones. Images get the falling spectrum of photographs."""
        if not self.is_image:
            return self.start(samples, 1.0)
        channels, *size = self.shape
        octaves = [torch.randn(samples, 1, n, n) + 0.4 * torch.randn(samples, channels, n, n) for n in (1, 2, 4, 8, 16)]
        inputs = sum((F.interpolate(octave, size, mode="bilinear") for octave in octaves), torch.zeros(1)) * 0.55
        return self.project(inputs.to(self.low.device) + self.start(1, 0.0))

    def project(self, inputs: Tensor) -> Tensor:
        """Move `inputs`, in place, into the box, with each categorical column summing to one."""
        if self.one_hot is not None:
            # Michelot's projection onto the simplex, as Newton's method for the level. A few rounds come close enough.
            columns = self.one_hot.T.contiguous()
            inputs.addmm_((inputs @ columns.T).sub_(1).div_(columns.sum(1)), columns, alpha=-1)
            for _ in range(3):
                above = inputs.clamp(min=0)
                rise = (above @ columns.T).sub_(1).div_((above.sign_() @ columns.T).clamp_(min=1))
                inputs.addmm_(rise, columns, alpha=-1)
        return inputs.clamp_(self.low, self.high)

    def neg_log_prior(self, inputs: Tensor, restarts: int) -> Tensor:
        """Return the prior's penalty on each restart's batch, for `inputs` of shape (restarts × B, ...).

        For images it is the total variation. Otherwise it is the size of the numbers, and how far categories are from
        one-hot.
        """
        if self.parts:
            blocks = zip(self.parts, inputs.split([part.low.numel() for part in self.parts], 1), strict=True)
            costs = [part.neg_log_prior(own.view(-1, *part.shape), restarts) * own.shape[1] for part, own in blocks]
            return torch.stack(costs).sum(0) / inputs.shape[1]
        if self.is_image:
            steps = [_edge_sizes(inputs.diff(dim=axis)) for axis in (2, 3)]
            return steps[0].view(restarts, -1).mean(1) + steps[1].view(restarts, -1).mean(1)
        cost = inputs.square() / 2
        if self.one_hot is not None:
            cost = torch.where(self.one_hot.any(1), 4 * inputs * (1 - inputs), cost)
        return cost.view(restarts, -1).mean(1)


def _edge_sizes(steps: Tensor) -> Tensor:
    energy = steps.square().mean(1)
    if steps.shape[1] == 3:
        energy = CHROMA * energy - (CHROMA - 1) * steps.mean(1).square()
    return energy.add(EDGE).sqrt()
