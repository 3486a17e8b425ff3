"""Membership inference from updates. A record that a client trained on pulls the update along its own gradient."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.priors import Domain
from fedsim.core.losses import apply_loss
from fedsim.core.observation import Observation
from fedsim.core.spaces import GraphSpace, Space, TextSpace
from fedsim.core.tensors import Tensors, norm

SPREAD = 1.5
FAR_AMOUNT = 3.0
"""A canary's label under regression, in deviations either side of the mean."""
STEP = 0.05
"""How far the weights move along the update, either way, to measure a slope."""
SPIKES = 0.25
"""The weight of a score's square. A record that is in few batches shows as a rare large score, not as a shift."""


def make_canaries(space: Space, classes: int, count: int) -> tuple[Tensor, Tensor]:
    """Valid records of pure noise. They are unlike the data and each other, so their gradients stand out."""
    if isinstance(space, TextSpace | GraphSpace):
        inputs = space.random(count)
    else:
        domain = Domain(space, torch.device("cpu"))
        inputs = (SPREAD * torch.randn(count, *space.shape) + domain.start(1, 0.0)).clamp(domain.low, domain.high)
        ties = 1e-3 * torch.rand(inputs.shape)  # among the categories that the box has cut to the same height
        inputs = space.snap(inputs - ties)
    labels = torch.randperm(count) % (classes or 2)
    return inputs, labels if classes else FAR_AMOUNT * (2.0 * labels - 1)


class CanaryScores:
    """Adds up, over the updates that it is shown, the evidence that each canary was trained on.

    There are two rows of scores. The whole update serves best under noise. Where the real data is what drowns a canary,
    the first layer does, with its strong directions damped.
    """

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels
        self.scores = torch.zeros(2, len(labels), dtype=torch.float64)
        self.updates = 0

    def add(self, observation: Observation) -> None:
        whole = {k: observation.update[k] for k, _ in observation.model.named_parameters() if k in observation.update}
        first = [(key, value) for key, value in whole.items() if value.ndim > 1 and value.any()][:1]
        for row, direction in zip(self.scores, (whole, {key: _damped(value) for key, value in first}), strict=True):
            if norm(direction):
                row += self._evidence(observation, direction)
        self.updates += 1

    @torch.no_grad()
    def _evidence(self, observation: Observation, direction: Tensors) -> Tensor:
        model = copy.deepcopy(observation.model).eval()
        uphill = STEP / norm(direction) * (1 if observation.protocol.sends == "gradient" else -1)
        sides = []
        for move in (uphill, -2 * uphill):
            for key, value in direction.items():
                model.get_parameter(key).add_(value, alpha=move)
            sides.append(torch.cat([model(chunk.clone()) for chunk in self.inputs.split(256)]).double())
        # The slope of the loss, for an output delta of unit length: clipping hides the length.
        with torch.enable_grad():
            middle = ((sides[0] + sides[1]) / 2).float().requires_grad_()
            (deltas,) = torch.autograd.grad(apply_loss(observation.loss, middle, self.labels) * len(middle), middle)
        slopes = (F.normalize(deltas, eps=0.05) * (sides[0] - sides[1])).sum(1).nan_to_num(0.0, 0.0, 0.0)
        for label in self.labels.unique():  # the real data pulls all canaries of one label alike
            if (members := self.labels == label).sum() >= 5:
                slopes[members] -= slopes[members].mean()
        slopes -= slopes.median()
        standard = slopes / (1.48 * slopes.abs().median() + 1e-300)
        return standard.add(standard.clamp(0, 100).square(), alpha=SPIKES)


def _damped(update: Tensor) -> Tensor:
    """Singular values well above the median are divided by their square."""
    left, values, right = torch.linalg.svd(update.flatten(1).double(), full_matrices=False)
    middle = values[values > 1e-5 * values[0]].median()
    damped: Tensor = (left * (values / (1 + 2 * values / middle) ** 2)) @ right
    return damped.view(update.shape).to(update)
