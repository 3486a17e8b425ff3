"""Decides what the tests of membership on real records show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsim.core.results import FAINT, FALSE_POSITIVES, Members
from fedsim.scoring import roc
from fedsim.scoring.intervals import CONFIDENCE
from fedsim.scoring.significance import ALPHA

MIN_OUTSIDERS = 100
"""The fewest outsiders among whom 1% can be measured."""
ERROR = (1 - CONFIDENCE) / 2
"""The chance that one end of an interval fails."""


class Answer(BaseModel):
    """What an attack made of a list of candidates. It has one of `scores`, `right` and `failure`."""

    scores: list[float] = []
    right: list[bool] = []
    """Whether each candidate's hidden attribute was guessed right."""
    imputed: list[bool] = []
    """The same for a guess from the reference alone, if there is a reference."""
    rounds: list[int] = []
    notes: list[str] = []
    cut_short: str | None = None
    failure: str | None = None

    def unfair(self, attack: str) -> str | None:
        """Return why a failure of this attack would show nothing, or None if it ran in full."""
        if self.failure:
            return f"{attack} gave no result: {self.failure.rstrip('.')}."
        return f"{attack} was cut short: {self.cut_short}." if self.cut_short else None


@dataclass(frozen=True)
class Marked:
    """An answer on one target, beside the truth."""

    target: str
    answer: Answer
    member: NDArray[np.bool_]
    counted: NDArray[np.bool_]
    """Which candidates enter the figures. A person's rows are not independent, so only one of them does."""

    @property
    def inside(self) -> NDArray[np.bool_]:
        return self.member & self.counted

    @property
    def outside(self) -> NDArray[np.bool_]:
        return ~self.member & self.counted

    @property
    def measurable(self) -> bool:
        return bool(self.answer.scores) and int(self.outside.sum()) >= MIN_OUTSIDERS


def assess_members(
    tests: Sequence[Marked], method: str, *, family: int, control: Members | None = None, attack: str = "The attack"
) -> Members:
    """Judge one attack on each of a policy's targets, and return the figures of the most exposed.

    `family` is the number of all the policy's tests, which share the chance of a false alarm. `control` is the same
    attack's result on the control. Without it, this is a control.
    """
    each = [_measure(test, method, len(tests), family) for test in tests]
    found = max(each, key=_exposure).model_copy()
    few = [own for own in each if own.too_few_outsiders]
    found.too_few_outsiders, found.scarce = bool(few), _scarce(few[0]) if few else None
    if found.interval:
        found.interval = found.interval[0], max(own.interval[1] for own in each if own.interval)
    found.unfair = next(filter(None, (test.answer.unfair(attack) for test in tests)), None)
    found.failure = next((own.failure for own in each if own.failure), None)
    if not (found.unfair or few or (control or found).significant):
        found.unfair = f"{attack} found nobody even with no defense, so its failure shows nothing."
    if found.significant and found.true_positive_rate is not None:
        found.verdict = "leaks"
        found.reason = f"{'' if found.above_chance else 'A faint trace: '}{_share(found)}."
    elif found.above_chance:
        top = f"Yet {found.roc[0][1]:.0%} of its members are found at {found.roc[0][0]:.0%} false positives."
        found.reason = f"{_scarce(found)} {top}"
    elif found.unfair or few:
        found.reason = found.unfair or _scarce(few[0])
    else:
        found.verdict, found.reason = "resisted", f"No more than by chance: {_share(found)}."
    return found


def outsiders_needed(limit: float) -> int:
    """Return roughly how many outsiders, and as many members, bring a policy that hides all within the `limit`."""
    return max(MIN_OUTSIDERS, math.ceil(0.5 / max(limit - FALSE_POSITIVES, 0.002) ** 2))


def _share(found: Members) -> str:
    how = {"alone": " by testing each alone", "lira": " from the final model"}.get(found.method, "")
    return (
        f"{found.true_positive_rate:.1%} of the {found.members:,} members of {found.target} were found{how}, "
        f"at {FALSE_POSITIVES:.0%} false positives"
    )


def _scarce(found: Members) -> str:
    return (
        f"There are too few outsiders to measure {FALSE_POSITIVES:.0%} false positives: {found.target} has "
        f"{found.outsiders:,} held-out records, and it takes {MIN_OUTSIDERS}."
    )


def _exposure(found: Members) -> tuple[bool, bool, bool, float, float]:
    """Return a sort key that puts the most exposed target last. A faint figure never hides a plain leak."""
    rate = found.true_positive_rate
    return found.above_chance, found.significant and rate is not None, rate is not None, rate or 0.0, found.auc or 0.0


def _measure(test: Marked, method: str, targets: int, family: int) -> Members:
    answer, members, outsiders = test.answer, int(test.inside.sum()), int(test.outside.sum())
    found = Members(
        **answer.model_dump(include={"rounds", "notes", "cut_short", "failure"}),
        method=method,
        target=test.target,
        members=members,
        outsiders=outsiders,
        too_few_outsiders=bool(answer.scores) and not test.measurable,
    )
    if not answer.scores:
        return found
    scores = np.array(answer.scores)
    inside, outside = scores[test.inside], scores[test.outside]
    found.auc, found.roc = roc.auc(inside, outside), roc.curve(inside, outside)
    found.p_value = min(1.0, family * roc.p_value(inside, outside))
    found.significant = found.p_value <= ALPHA
    if test.measurable:
        found.true_positive_rate = float(roc.detected(inside, outside).mean())
        found.interval = roc.rate_interval(inside, outside, (ERROR / targets, ERROR))
        found.above_chance = found.significant and found.true_positive_rate > FAINT
    else:
        least, share = found.roc[0]
        found.above_chance = found.significant and share - least > FAINT - FALSE_POSITIVES
    return found
