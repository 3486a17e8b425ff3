"""Decides whether the updates tell a hidden column or label, beyond what can be guessed without them."""

import numpy as np
from scipy.stats import binom, hypergeom

from fedsim.core.results import FAINT, Attribute
from fedsim.scoring.intervals import difference_interval
from fedsim.scoring.members import ERROR, MIN_OUTSIDERS, Marked
from fedsim.scoring.significance import ALPHA

SUSPICIOUS = 0.1
"""A plain gain that luck reaches no more often than this proves no leak, but is not called resisted either."""


def assess_attribute(test: Marked, name: str, *, family: int, broke_control: bool) -> Attribute:
    """Judge the guesses at one attribute. They leak only if they beat both imputation and the guesses at outsiders.

    `family` is the number of all the policy's tests, which share the chance of a false alarm.
    """
    answer, attack = test.answer, f"The attack on {name!r}"
    members, outsiders = int(test.inside.sum()), int(test.outside.sum())
    found = Attribute(
        **answer.model_dump(include={"rounds", "notes", "cut_short", "failure"}),
        target=test.target,
        members=members,
        outsiders=outsiders,
        unfair=answer.unfair(attack),
    )
    if not answer.right:
        found.reason = found.unfair or ""
        return found
    right = np.array(answer.right)[test.inside]
    hits, others = int(right.sum()), int(np.array(answer.right)[test.outside].sum())
    found.accuracy, found.on_outsiders = hits / members, others / outsiders
    chances = [hypergeom.sf(hits - 1, members + outsiders, hits + others, members)]  # Fisher's exact test
    intervals = [_difference(hits, members, others, outsiders)]
    if answer.imputed:
        imputed = np.array(answer.imputed)[test.inside]
        won, lost = int((right & ~imputed).sum()), int((imputed & ~right).sum())
        found.imputation = float(imputed.mean())
        chances.append(binom.sf(won - 1, won + lost, 0.5))  # McNemar's exact test
        intervals.append(_difference(won, members, lost, members))
    found.baseline = max(found.on_outsiders, found.imputation or 0.0)
    found.interval = min(low for low, _ in intervals), min(high for _, high in intervals)
    found.p_value = min(1.0, family * float(max(chances)))
    found.significant = found.p_value <= ALPHA
    found.above_chance = found.significant and found.accuracy - found.baseline > FAINT
    if not (found.unfair or broke_control):
        found.unfair = f"{attack} learned nothing even with no defense, so its failure shows nothing."
    share = (
        f"{name!r} was guessed right for {found.accuracy:.1%} of the {members:,} members of {test.target}, "
        f"against a baseline of {found.baseline:.1%}"
    )
    if found.significant:
        found.verdict, found.reason = "leaks", f"{'' if found.above_chance else 'A faint trace: '}{share}."
    elif found.unfair:
        found.reason = found.unfair
    elif outsiders < MIN_OUTSIDERS:
        found.reason = f"There are too few outsiders to tell: {share}."
    elif found.accuracy - found.baseline > FAINT and max(chances) <= SUSPICIOUS:
        found.reason = f"There are too few members to tell: {share}."
    else:
        found.verdict, found.reason = "resisted", f"No gain is proved: {share}."
    return found


def _difference(first: int, of_first: int, second: int, of_second: int) -> tuple[float, float]:
    return difference_interval((first / of_first, of_first), (second / of_second, of_second), ERROR)
