"""Models of clients whose update depends much on the order of their batches: those with momentum, and those with Adam.

A round's steps are grouped into stages. Each record has a chance of having been in each stage, which the search fits
too, and a stage's gradient is the mean over the records by these chances, at that stage's own weights.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fedsim.attacks.methods.epochs.clients import Clients, Work, moved
from fedsim.attacks.methods.epochs.passes import Batches, Factors
from fedsim.attacks.methods.epochs.settings import AdamModel, MomentumModel
from fedsim.attacks.numerics.optimize import anneal, onto_simplex
from fedsim.attacks.tracing.linear_layers import Layer
from fedsim.core.local_training import LocalTraining
from fedsim.core.tensors import Tensors


@dataclass(frozen=True)
class _Stages:
    """One client's steps, grouped into S stages."""

    steps: Tensor
    """The number of steps in each stage."""
    shares: Tensor
    """Each stage's share of the records."""
    first: Tensor
    """The S × S weights of the stages' mean gradients in the sum of a stage's velocities or first moments."""
    second: Tensor
    """The S × S weights of the stages' mean squared gradients in a stage's second moment, which only Adam has."""

    @classmethod
    def of(cls, work: Work, edges: Sequence[int], first: Tensor, second: Tensor) -> "_Stages":
        """`first` and `second` have a row for each step, with the weight of each step's gradient in it."""
        now = torch.arange(work.steps)
        member = torch.stack([(now >= start) & (now < end) for start, end in pairwise(edges)]).float()
        sizes, shares = member.sum(1), member @ work.batches / work.batches.sum()
        return cls(sizes, shares, member @ first @ member.T, member @ second @ member.T / sizes.clamp(min=1)[:, None])


def _decays(rate: float, steps: int) -> Tensor:
    """Return the matrix with ``rate ** (t − u)`` in row t and column u ≤ t."""
    now = torch.arange(1.0, steps + 1)[:, None]
    return rate ** (now - now.T).clamp(min=0) * (now >= now.T)


class StagedClients(Clients):
    """Clients whose `usage` holds each record's chance of having been in each stage."""

    def __init__(
        self,
        work: Sequence[Work],
        training: LocalTraining,
        layers: Sequence[Layer],
        settings: AdamModel | MomentumModel,
    ) -> None:
        super().__init__(work, training, layers)
        count = min(settings.stages, *(own.steps for own in work))
        self._stages = stages = [self._group(own, count) for own in work]
        self._assignment_lr = settings.assignment_lr
        self._rows = [own.rows for own in work]
        self._shares = [own.shares for own in stages]
        self.usage = torch.cat([own.expand(rows, -1) for own, rows in zip(self._shares, self._rows, strict=True)])
        steps = stages[0].steps
        self._before = torch.ones(len(steps), len(steps)).tril(-1) + torch.diag((steps - 1) / 2 / steps)
        """The share of each stage's move that lies before each stage's middle."""
        self._places = (self._before @ (lengths := self._lengths()) / lengths.sum()).tolist()
        self._mean, self._size = torch.zeros_like(self.usage), torch.zeros(len(self.usage), 1)
        self._turns = 0

    @abstractmethod
    def _group(self, work: Work, count: int) -> _Stages:
        """Return one client's steps in `count` stages."""

    def _lengths(self) -> Tensor:
        """Return about how far the weights move in each stage, in any unit."""
        return self._stages[0].first.sum(1)

    def follow(self, sent: Tensors, change: Tensors) -> None:
        self._sent, self.path = sent, [moved(sent, change, place) for place in self._places]
        device = next(iter(sent.values())).device
        self.usage, self._mean, self._size = (own.to(device) for own in (self.usage, self._mean, self._size))

    def batches(self) -> list[Batches]:
        """Each stage's weights add up to 1 for each client, so that its sum of gradients is the stage's mean."""
        totals = [(own * rows).expand(rows, -1) for own, rows in zip(self._shares, self._rows, strict=True)]
        return [Batches(own, self._rows) for own in (self.usage / torch.cat(totals).to(self.usage)).split(1, 1)]

    def _each_client(self) -> Iterator[tuple[Work, _Stages, slice]]:
        start = 0
        for work, stages in zip(self.work, self._stages, strict=True):
            yield work, stages, slice(start, start := start + work.rows)

    def _gradients(self, factors: Sequence[Sequence[Factors]], index: int, rows: slice) -> Tensor:
        """Return one client's gradient of a layer in each stage, as its optimiser gets it, with a row for each."""
        layer, training = self.layers[index], self.training
        means = torch.stack([_rows_of(own[index], rows, layer.rows).gradient().flatten() for own in factors])
        if training.weight_decay and training.optimizer != "adamw":
            means = means + training.weight_decay * self._weights(layer)
        if training.proximal_mu:
            means = means + training.proximal_mu * (self._weights(layer) - layer.augmented(self._sent).flatten())
        return means

    def _weights(self, layer: Layer) -> Tensor:
        return torch.stack([layer.augmented(own).flatten() for own in self.path])

    def _totals(self, moves: Sequence[Tensor]) -> list[Tensor]:
        """Return each layer's update, from its move in each stage."""
        return [own.sum(0).view(len(self._sent[x.weight]), -1) for x, own in zip(self.layers, moves, strict=True)]

    def learn(self, gradient: Tensor, residuals: Sequence[Tensor], progress: float) -> None:
        gradient = gradient - (gradient * self.usage).sum(1, keepdim=True)
        self._turns += 1
        self._mean.lerp_(gradient, 0.5)
        self._size.lerp_(gradient.square().mean(1, keepdim=True), 0.2)
        sizes = (self._size / (1 - 0.8**self._turns)).sqrt() + 1e-30
        self.usage = self.usage - anneal(self._assignment_lr, progress) * self._mean / sizes
        for usage, shares in zip(self.usage.split(self._rows), self._shares, strict=True):
            for _ in range(3):  # each stage holds its share of the records
                onto_simplex(usage.sub_(usage.mean(0) - shares.to(usage), alpha=1.5))


class MomentumClients(StagedClients):
    """Clients under SGD with momentum, whose first batch of a round moves the weights many times as far as the last.

    The `path` stays straight. A simulated one feeds the guesses' errors back, and fewer records are found.
    """

    def _group(self, work: Work, count: int) -> _Stages:
        """The stages are of equal length."""
        edges = [round(work.steps * stage / count) for stage in range(count + 1)]
        velocities = _decays(self.training.momentum, work.steps)
        return _Stages.of(work, edges, velocities, torch.zeros_like(velocities))

    def entry_variance(self, layer: Layer, factors: Factors) -> float:
        squares = ((work.share * own.first.sum().item()) ** 2 / work.rows for work, own, _ in self._each_client())
        return layer.rows * factors.mean_square() * self.training.lr**2 * sum(squares)

    def predict(self, factors: Sequence[Sequence[Factors]], progress: float) -> list[Tensor]:
        moves = [self.usage.new_zeros(1) for _ in self.layers]
        for work, stages, rows in self._each_client():
            gains = stages.first.sum(0, keepdim=True).to(self.usage) * (-self.training.lr * work.share)
            moves = [own + gains @ self._gradients(factors, index, rows) for index, own in enumerate(moves)]
        return self._totals(moves)


class AdamClients(StagedClients):
    """Clients whose update is ``−lr Σₜ mₜ / √vₜ``.

    The part of a batch's gradient that the chances leave open is added to ``v``, as a variance. So the prediction is
    about the mean over the orders that are still possible, and it is smooth.
    """

    def __init__(
        self, work: Sequence[Work], training: LocalTraining, layers: Sequence[Layer], settings: AdamModel
    ) -> None:
        super().__init__(work, training, layers, settings)
        self.settings = settings
        self._dropped = math.prod(layer.kept for layer in layers) ** -settings.dropout_power - 1
        """The variance that dropout adds to a batch's gradient, as a share of that without it."""

    def _group(self, work: Work, count: int) -> _Stages:
        """The stages grow by equal ratios."""
        steps, edges = work.steps, [0]
        for left in range(count, 0, -1):
            start = edges[-1] + 1
            edges.append(min(steps, max(start, int(start * ((steps + 1) / start) ** (1 / left) - 0.5))))
        now = torch.arange(1.0, steps + 1)[:, None]
        first, second = ((1 - beta) * _decays(beta, steps) / (1 - beta**now) for beta in self.training.betas)
        return _Stages.of(work, edges, first, second)

    def _lengths(self) -> Tensor:
        return self._stages[0].steps

    def calibrate(self, factors: Sequence[Factors]) -> None:
        squares = [
            own.deltas.square().T @ own.rows.square() * x.rows / len(own.deltas)
            for x, own in zip(self.layers, factors, strict=True)
        ]
        self._variances = [(own + 1e-4 * own.mean()).flatten() for own in squares]

    def entry_variance(self, layer: Layer, factors: Factors) -> float:
        return self.training.lr**2 * sum(own.share**2 * own.steps for own in self.work)

    def scaled(self, factors: Factors) -> tuple[Tensor, Tensor]:
        deltas, inputs = (own / (own.square().mean(0) + 1e-30).sqrt() for own in super().scaled(factors))
        return deltas, inputs

    def predict(self, factors: Sequence[Sequence[Factors]], progress: float) -> list[Tensor]:
        training, doubt = self.training, anneal(self.settings.doubt, progress) + self._dropped
        moves = [self.usage.new_zeros(1) for _ in self.layers]
        for work, stages, rows in self._each_client():
            usage = self.usage[rows].detach()
            steps, first, second = (own.to(usage) for own in (stages.steps, stages.first, stages.second))
            known = usage.square().sum(0) / usage.sum(0).clamp(min=1e-30) * min(1.0, 1 / work.passes)
            unknown = (second @ (1 - known / steps) + doubt) / min(work.batch, work.rows)
            for index, layer in enumerate(self.layers):
                means = self._gradients(factors, index, rows)
                floor = torch.outer(unknown, self._variances[index]).add_(training.eps**2)
                move = (first @ means) * torch.addmm(floor, second, means.square()).rsqrt()
                if training.weight_decay and training.optimizer == "adamw":
                    move = move + steps[:, None] * (training.weight_decay * self._weights(layer))
                moves[index] = moves[index].add(move, alpha=-training.lr * work.share)
        self._moves = [own.detach() for own in moves]
        return self._totals(moves)

    def learn(self, gradient: Tensor, residuals: Sequence[Tensor], progress: float) -> None:
        super().learn(gradient, residuals, progress)
        for layer, moves, residual in zip(self.layers, self._moves, residuals, strict=True):
            ways = (self._before.to(moves) @ moves).view(-1, *residual.shape)
            for weights, way, place in zip(self.path, ways, self._places, strict=True):
                way -= place * residual  # the simulated way, bent so that it ends where the real one did
                width = self._sent[layer.weight].shape[1]
                for key, part in ((layer.weight, way[:, :width]), (layer.bias, way[:, -1])):
                    if key:
                        weights[key].lerp_(self._sent[key] + part, self.settings.path_lr)


def _rows_of(factors: Factors, records: slice, each: int) -> Factors:
    rows = slice(records.start * each, records.stop * each)
    if rows == slice(0, len(factors.deltas)):
        return factors
    return Factors(factors.inputs[rows], factors.deltas[rows], factors.bias)
