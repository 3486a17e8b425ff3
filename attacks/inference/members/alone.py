"""Membership for an attacker who tests each record alone. The method is fedsim's own.

It is a matched filter. The other members are unknown, so whatever the reference records' gradients can explain is
taken out of the updates and of the record's own gradient, in all rounds together. Leaving out one reference record at
a time shows how much of a stranger's gradient still gets through, which gives each score its own deviation.
"""

import math
from collections.abc import Iterable
from dataclasses import field, replace

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.attacks.inference.members.blocks import Block, Gradients, variance_components
from fedsim.attacks.inference.members.budget import Budget
from fedsim.attacks.inference.members.client import Work
from fedsim.attacks.inference.members.equations import Equations, Reader, Reading
from fedsim.attacks.inference.members.fit import log_ratio
from fedsim.attacks.inference.members.listed import joined
from fedsim.attacks.inference.members.result import Membership
from fedsim.attacks.method import Share, tunable
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.core.errors import AttackError
from fedsim.core.observation import Observation
from fedsim.core.seeds import seeded
from fedsim.core.spaces import examples
from fedsim.core.transcript import Reference, Transcript

CHUNK = 2048
"""The number of records whose products with the reference are worked out at once."""


@tunable
class AloneAttack:
    """Tests each record by itself, against the reference. A score does not depend on the other candidates."""

    budget: Budget = field(default_factory=Budget)
    reading: Reading = field(default_factory=Reading)
    background: tuple[PositiveInt, PositiveInt] = (512, 4096)
    """The fewest and the most reference records that are used, if there are so many. Between these it is 4 a member."""
    damping: PositiveFloat = 1e-3
    """The least share of the mean eigenvalue that is added to each, in whitening."""
    unexplained: Share = 0.5
    """The share of a whitened update that the reference is taken not to explain."""
    centring: Share = 0.4
    """The share of the strangers' mean effect on a score that is taken off. All of it would add too much noise."""
    spread: PositiveFloat = 0.02
    """The variance of a member's estimated weight that is due to its own gradient."""
    min_coverage: Share = 0.3
    """Rounds that use a smaller share of the records have little in common, and are tested one by one."""

    def run(
        self, transcript: Transcript, inputs: Tensor, labels: Tensor, deadline: Deadline | None = None
    ) -> Membership:
        """Score each candidate, or raise an `AttackError` with the reason why the attack does not apply."""
        if not len(labels):
            raise AttackError("there are no candidates")
        first, (least, most) = transcript[0], self.background
        work = Work.of(transcript, 0, first)
        known = transcript.reference or _made_up(first, least)
        size = min(len(known.labels), most, max(least, 4 * math.ceil(work.records)))
        records = joined(known.take(slice(size)), Reference(inputs, labels))
        reader, count = Reader(self.reading, transcript, records, slice(size)), len(records.labels)
        jointly = work.coverage >= self.min_coverage
        each = count * (reader.cost + size * (reader.held + size * (not jointly))) + reader.overhead
        schedule = self.budget.plan(transcript, work, each, count * (reader.tracer.frozen_cost + size**2))
        scores, products = torch.zeros(len(labels), dtype=torch.float64), None
        for (index,) in schedule.groups(1, deadline):
            if (current := reader.open(index)) and (read := reader.read(current, reader.sent(current))):
                schedule.used.append(index)
                products = products or _Products(count, size)
                products.add(read, self.damping, work.coverage if jointly else 1.0)
                if not jointly:
                    scores += self._test(products, read[0].work)
                    products = None
        if products:
            scores += self._test(products, replace(work, records=work.records / work.coverage, coverage=1.0))
        notes = () if transcript.reference else ("There is no reference, so made-up records took its place.",)
        return Membership(
            scores=scores, rounds=schedule.rounds, notes=(*schedule.notes, *notes), cut_short=schedule.cut_short
        )

    def _test(self, products: "_Products", work: Work) -> Tensor:
        size = products.cross.shape[1]
        ratio, own = work.records / size, products.cross[:size].double()
        own.diagonal().add_(self.unexplained / ratio + 1e-5 * own.diagonal())
        inverse = torch.linalg.inv(own).float()
        scores = []
        for start in range(size, len(products.cross), CHUNK):
            cross, pulls, squares = (part[start : start + CHUNK] for part in products.parts)
            mixing = cross @ inverse
            left = (squares - (mixing * cross).sum(1)).clamp(min=1e-4 * squares + 1e-20).double()
            through = mixing / inverse.diagonal()
            leaks = ratio * through.square().sum(1).double()
            estimate = (pulls - mixing @ products.pulls[:size] - self.centring * ratio * through.sum(1)) / left
            scores.append(log_ratio(estimate, (leaks + self.unexplained * left) / left**2 + self.spread, work))
        return torch.cat(scores).nan_to_num(0.0)


class _Products:
    """The inner products of each record's whitened gradients, added up over layers and rounds."""

    def __init__(self, count: int, size: int) -> None:
        self.cross = torch.zeros(count, size)
        """The products with each of the first `size` records, which are the reference."""
        self.pulls = torch.zeros(count)
        """The products with the updates, less those that the reference leads one to expect."""
        self.squares = torch.zeros(count)
        self.parts = self.cross, self.pulls, self.squares

    def add(self, rounds: Iterable[Equations], damping: float, coverage: float) -> None:
        for equations in rounds:
            for block in equations.blocks:
                gradients, target = _whitened(block, equations.work.records, damping, coverage)
                reference = gradients[: self.cross.shape[1]]
                for start in range(0, len(gradients), CHUNK):
                    own, rows = gradients[start : start + CHUNK], slice(start, start + CHUNK)
                    self.cross[rows] += own.gram(reference)
                    self.pulls[rows] += own.products(target)
                    self.squares[rows] += own.squared().products(torch.ones_like(target))


def _whitened(block: Block, records: float, damping: float, coverage: float) -> tuple[Gradients, Tensor]:
    """Return the gradients and the centred target, scaled on both sides so that the target's entries are about 1.

    The more white noise the target has, the less its weak directions are raised.
    """
    target = block.target - records * block.mean
    shaped, white = variance_components(target.square(), block.shape)
    damping = min(max(damping, math.sqrt(white / (shaped + 1e-30)) - 0.01), 1e6)
    left, right = ((values + damping).rsqrt() for values in (block.left_values, block.right_values))
    target = target * torch.outer(left, right)
    size = target.square().mean().sqrt() + 1e-20
    return block.gradients.transformed((left * coverage / size).diag(), right.diag()), target / size


def _made_up(seen: Observation, count: int) -> Reference:
    with seeded(0, "stand-ins"):
        return Reference(seen.space.snap(examples(seen.space, count)), seen.task.random_targets(count))
