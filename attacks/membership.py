"""Membership inference from updates. A record that a client trained on pulls the update along its own gradient."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.priors import Domain
from fedsim.core.observation import Observation
from fedsim.core.spaces import Space
from fedsim.core.tensors import norm

SPREAD = 1.5
STEP = 0.05
"""How far the weights move along the update, either way, to measure a slope."""
SPIKES = 0.25
"""The weight of a score's square. A record that is in few batches shows as a rare large score, not as a shift."""


def make_canaries(space: Space, classes: int, count: int) -> tuple[Tensor, Tensor]:
    """Valid records of pure noise. They are unlike the data and each other, so their gradients stand out."""
    domain = Domain(space, torch.device("cpu"))
    inputs = (SPREAD * torch.randn(count, *space.shape) + domain.start(1, 0.0)).clamp(domain.low, domain.high)
    ties = 1e-3 * torch.rand(inputs.shape)  # among the categories that the box has cut to the same height
    return space.snap(inputs - ties), torch.randperm(count) % classes


class CanaryScores:
    """Adds up, over the updates that it is shown, the evidence that each canary was trained on."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels
        self.scores = torch.zeros(len(labels), dtype=torch.float64)
        self.updates = 0

    @torch.no_grad()
    def add(self, observation: Observation) -> None:
        model = copy.deepcopy(observation.model).eval()
        parameters = {key: value for key, value in model.named_parameters() if key in observation.update}
        size = norm({key: observation.update[key] for key in parameters})
        if not size:
            return
        uphill = STEP / size * (1 if observation.protocol.sends == "gradient" else -1)
        sides = []
        for move in (uphill, -2 * uphill):
            for key, value in parameters.items():
                value.add_(observation.update[key], alpha=move)
            sides.append(torch.cat([model(chunk.clone()) for chunk in self.inputs.split(256)]).double())
        # The slope of the loss, for an output delta of unit length: clipping hides the length.
        deltas = ((sides[0] + sides[1]) / 2).softmax(1) - F.one_hot(self.labels, sides[0].shape[1])
        slopes = (F.normalize(deltas, eps=0.05) * (sides[0] - sides[1])).sum(1).nan_to_num(0.0, 0.0, 0.0)
        for label in self.labels.unique():  # the real data pulls all canaries of one label alike
            if (members := self.labels == label).sum() >= 5:
                slopes[members] -= slopes[members].mean()
        slopes -= slopes.median()
        standard = slopes / (1.48 * slopes.abs().median() + 1e-300)
        self.scores += standard + SPIKES * standard.clamp(0, 100).square()
        self.updates += 1
