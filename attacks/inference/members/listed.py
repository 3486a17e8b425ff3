"""Membership for an attacker with a list of candidates. The method is fedsim's own.

An update is nearly a sum of its members' gradients. So each candidate gets a weight, and all weights are solved for
together: a member then explains away the pull that it gives to the records that are like it. This needs the transcript
and the list. It needs neither the share of members in the list, nor that the list holds them all.
"""

from dataclasses import field, replace

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.attacks.inference.members.batches import BatchFit
from fedsim.attacks.inference.members.budget import Budget, Schedule
from fedsim.attacks.inference.members.client import Work
from fedsim.attacks.inference.members.equations import Reader, Reading, Round
from fedsim.attacks.inference.members.fit import Fit
from fedsim.attacks.inference.members.result import Membership
from fedsim.attacks.method import Share, tunable
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.core.errors import AttackError
from fedsim.core.observation import Observation
from fedsim.core.transcript import Reference, Transcript

_NO_BATCHES = "its budget does not cover a search for the batches, which Adam calls for"
_AS_ONE = "it takes the clients of a sum for one, which under Adam they are not"


@tunable
class ListAttack:
    """Finds the members in a list of candidates, by fitting the updates as sums of their gradients."""

    budget: Budget = field(default_factory=Budget)
    reading: Reading = field(default_factory=Reading)
    fit: Fit = field(default_factory=Fit)
    brief_fit: Fit = field(default_factory=lambda: Fit(stages=2, steps=6))
    """The fit of a round by itself, in which the members are few."""
    batches: BatchFit = field(default_factory=BatchFit)
    """The fit that takes the place of the others under Adam."""
    trust: Share = 0.25
    """The share of the earlier rounds' log-likelihood ratio that enters the prior of the later ones."""
    together: PositiveInt = 10
    """The most rounds that are fitted together."""
    min_coverage: Share = 0.3
    """Rounds that use a smaller share of the records have little in common, and are fitted one by one."""
    background: PositiveInt = 2000
    """The most reference records that stand in for unlisted members, where the list is under twice their number."""
    certain: PositiveFloat = 15.0
    """No more rounds of whole epochs are read once 99% of the log-likelihood ratios are this far from zero."""

    def run(
        self, transcript: Transcript, inputs: Tensor, labels: Tensor, deadline: Deadline | None = None
    ) -> Membership:
        """Score each candidate, or raise an `AttackError` with the reason why the attack does not apply."""
        found = self.among(transcript, Reference(inputs, labels), torch.ones(len(labels), 1), deadline)
        return replace(found, scores=found.scores[:, 0])

    def among(
        self, transcript: Transcript, candidates: Reference, chances: Tensor, deadline: Deadline | None = None
    ) -> Membership:
        """Score each of several versions of each record, of which at most one is a member.

        `chances` are records × versions, and add up to 1 for a record. The `candidates` are in their order, and the
        scores have their shape.
        """
        if not len(chances):
            raise AttackError("there are no candidates")
        first = transcript[0]
        work = Work.of(transcript, 0, first)
        members, known = work.records / work.coverage, transcript.reference
        background = min(len(known.labels), self.background) if known and len(chances) < 1.9 * members else 0
        if known and background:
            candidates = joined(candidates, known.take(slice(background)))
        reader, jointly = Reader(self.reading, transcript, candidates, slice(None)), work.coverage >= self.min_coverage
        fit = self.fit if jointly else self.brief_fit
        schedule, together, by_batch = self._plan(reader, first, fit)
        start = (min(0.5, members / len(chances)) * chances).clamp(1e-6, 0.5).logit()
        scores = torch.zeros(chances.shape, dtype=torch.float64)

        def evidence(rounds: list[Round], prior: Tensor) -> Tensor:
            sites = [[site for site in reader.sent(own) if site.lookup or not by_batch] for own in rounds]
            read = [equations for pair in zip(rounds, sites, strict=True) for equations in reader.read(*pair)]
            found = fit.evidence(read, prior, background, jointly=jointly) if read else torch.zeros_like(scores)
            return found + self.batches.evidence(reader, rounds, prior, background) if by_batch else found

        for group in schedule.groups(together if jointly else 1, deadline):
            if opened := {index: own for index in group if (own := reader.open(index))}:
                earlier = scores.float().clamp(-20, 20) * self.trust * jointly
                scores += (found := evidence(list(opened.values()), _posterior(start + earlier)))
                schedule.used += opened if found.any() else ()
            if work.coverage == 1 and (scores.abs() > self.certain).double().mean() >= 0.99:
                schedule.cut_short = schedule.cut_short if schedule.cut_short in (_NO_BATCHES, _AS_ONE) else None
                break
        return Membership(scores=scores, rounds=schedule.rounds, notes=schedule.notes, cut_short=schedule.cut_short)

    def _plan(self, reader: Reader, first: Observation, fit: Fit) -> tuple[Schedule, int, bool]:
        """Return the rounds to read, how many of them are fitted together, and whether batches are searched for."""
        count, budget = len(reader.records.labels), self.budget
        once, size = count * reader.filled * reader.tracer.frozen_cost, 4 * count * reader.held
        each = count * (reader.cost + fit.products(reader.work) * reader.product_cost) + reader.overhead
        adaptive, dearer = self.batches.applies(reader, first), self.batches.cost(reader)
        if (
            by_batch := adaptive
            and not reader.frugal
            and dearer <= budget.work
            and size * self.batches.phases <= budget.memory
        ):
            each, size = dearer, size * self.batches.phases
            passes = min(budget.passes, self.batches.passes)
            budget = replace(budget, passes=passes, rounds=min(budget.rounds, 4 * passes), under_noise=1)
        schedule = budget.plan(reader.transcript, reader.work, each, once)
        if adaptive and not by_batch:
            schedule.cut_short = _NO_BATCHES
        elif adaptive and max(map(len, reader.transcript.shares)) > 1:
            schedule.cut_short = _AS_ONE
        return schedule, min(self.together, max(1, int(budget.memory / size))), by_batch


def joined(first: Reference, second: Reference) -> Reference:
    return Reference(torch.cat([first.inputs, second.inputs]), torch.cat([first.labels, second.labels]))


def _posterior(logits: Tensor) -> Tensor:
    """Return the chance of each version of each record, where the last alternative is that none is a member."""
    return torch.nn.functional.pad(logits, (0, 1)).softmax(1)[:, :-1].contiguous()
