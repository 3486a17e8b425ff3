"""Models of what the clients of one round sent, as a function of their records.

The server does not know in which batch a record was. Under plain SGD that matters little, and the update is a weighted
sum of the records' gradients at one point on the way. `staged` has the models for where it matters much.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.attacks.methods.epochs.passes import Batches, Factors
from fedsim.attacks.methods.epochs.settings import Search
from fedsim.attacks.tracing.linear_layers import Layer
from fedsim.core.local_training import LocalTraining
from fedsim.core.tensors import Tensors


@dataclass(frozen=True)
class Work:
    """What one client did in a round."""

    rows: int
    steps: int
    batch: int
    share: float
    """Its weight in the mean that was observed."""

    @property
    def passes(self) -> float:
        """How often a record was used, on average."""
        return self.batches.sum().item() / self.rows

    @property
    def batches(self) -> Tensor:
        """The size of each step's batch. The last of an epoch has the rows that are left."""
        epoch = torch.tensor([len(own) for own in torch.arange(self.rows).split(self.batch)]).float()
        return epoch[torch.arange(self.steps) % len(epoch)]


class Clients(ABC):
    """The clients of one round. Their records lie one client after another."""

    path: list[Tensors]
    """The weights at which the records' gradients are taken."""
    usage: Tensor
    """What the search fits of how each record was used in this round, with a row for each."""

    def __init__(self, work: Sequence[Work], training: LocalTraining, layers: Sequence[Layer]) -> None:
        self.work, self.training, self.layers = work, training, layers

    @abstractmethod
    def follow(self, sent: Tensors, change: Tensors) -> None:
        """Lay the `path` from the weights that were `sent` along their `change`."""

    @abstractmethod
    def batches(self) -> list[Batches]:
        """Return how much each record counts at each point of the `path`."""

    @abstractmethod
    def predict(self, factors: Sequence[Sequence[Factors]], progress: float) -> list[Tensor]:
        """Return each layer's update as ``[U, u]``, from the records' `factors` at each point of the `path`."""

    @abstractmethod
    def learn(self, gradient: Tensor, residuals: Sequence[Tensor], progress: float) -> None:
        """Take a step along the misfit's `gradient` for `usage`. `residuals` are the last prediction's errors."""

    @abstractmethod
    def entry_variance(self, layer: Layer, factors: Factors) -> float:
        """Return about the variance of an entry of a layer's update, given the `factors` of similar records."""

    def calibrate(self, factors: Sequence[Factors]) -> None:  # noqa: B027 - a linear model needs nothing
        """Take what the model needs from the `factors` of records like the clients'."""

    def scaled(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """Return a layer's deltas and inputs as they count in the update, for their covariances."""
        return factors.deltas, factors.rows * factors.deltas.norm(dim=1, keepdim=True)


class SgdClients(Clients):
    """Clients whose update is linear in their gradients: SGD with any momentum, DP-SGD, or a plain gradient."""

    def __init__(
        self, work: Sequence[Work], training: LocalTraining, layers: Sequence[Layer], search: Search, *, steps: bool
    ) -> None:
        """Without `steps`, the clients sent a gradient."""
        super().__init__(work, training, layers)
        gains = [torch.tensor(training.sgd_gains(own.steps)) if steps else torch.ones(own.steps) for own in work]
        lengths = [
            own.share * (-training.lr * gain.sum().item() if steps else 1)
            for own, gain in zip(work, gains, strict=True)
        ]
        sizes = torch.tensor([own.rows for own in work])
        self._weights = (torch.tensor(lengths) / sizes).repeat_interleave(sizes)[:, None]
        self._decay = sum(lengths) * training.weight_decay * steps
        batches = work[0].batches
        each = gains[0] / batches * batches.sum() / gains[0].sum()  # momentum and a small last batch make it differ
        uneven = ((each - 1).square() @ batches / batches.sum()).item() / max(1.0, work[0].passes)
        self._most = 1 + (each.max().item() - 1) / max(1.0, work[0].passes)
        self.spread = _USUAL_SPREAD + uneven + max(0.0, 1 / work[0].passes - 1)
        """The variance of a record's weight in this round, over its mean."""
        self.bound = math.inf
        """The norm to which each record's gradient was clipped."""
        self.usage, self.search, self._size = torch.ones(len(self._weights), 1), search, 0.0

    def follow(self, sent: Tensors, change: Tensors) -> None:
        steps = max(own.steps for own in self.work)
        self.path = [moved(sent, change, self.search.point * (steps - 1) / steps)]
        device = next(iter(sent.values())).device
        self._weights, self.usage = self._weights.to(device), self.usage.to(device)

    def batches(self) -> list[Batches]:
        return [Batches(self.usage if self.bound == math.inf else torch.ones_like(self.usage), [len(self.usage)])]

    def predict(self, factors: Sequence[Sequence[Factors]], progress: float) -> list[Tensor]:
        (layers,) = factors
        if self.bound < math.inf:
            weights = self._weights * self.usage * (self.bound / norms(layers)).clamp(max=1)
            sums = [own.weighted(weights).gradient() for own in layers]
        elif self._weights.min() == self._weights.max():
            sums = [own.gradient() * self._weights[0] for own in layers]
        else:
            sums = [own.weighted(self._weights).gradient() for own in layers]
        if not self._decay:
            return sums
        return [own + self._decay * x.augmented(self.path[0]) for x, own in zip(self.layers, sums, strict=True)]

    def entry_variance(self, layer: Layer, factors: Factors) -> float:
        return layer.rows * factors.mean_square() * self._weights.double().square().sum().item()

    def learn(self, gradient: Tensor, residuals: Sequence[Tensor], progress: float) -> None:
        size = gradient.square().mean().item()
        self._size = 0.7 * (self._size or size) + 0.3 * size
        step = gradient / (math.sqrt(self._size) + 1e-30) + (self.usage - 1) * _USUAL_SPREAD / self.spread
        rate, most = self.search.weight_lr * math.sqrt(self.spread / _USUAL_SPREAD), 1 + 4 * math.sqrt(self.spread)
        self.usage = (self.usage - rate * step).clamp(max(0.0, 2 - most), max(most, self._most))


_USUAL_SPREAD = 0.04
"""The variance of a record's weight that comes from the model's changing within a round."""


def norms(factors: Sequence[Factors]) -> Tensor:
    """Return the norm of each record's gradient over all the layers, as N × 1."""
    count = min(len(own.deltas) for own in factors)
    squares = torch.stack([own.squared_norms().view(count, -1).sum(1, keepdim=True) for own in factors])
    return (squares.sum(0) + 1e-20).sqrt()


def moved(sent: Tensors, change: Tensors, share: float) -> Tensors:
    """Return the weights at this `share` of the straight way from those that were `sent`."""
    return {key: value + share * change[key] if key in change else value for key, value in sent.items()}
