"""Holds what a tampering server recovered against the limits of a goal, or against those that apply without one."""

from fedsim.config import Goal
from fedsim.core.results import FAINT, PolicyResult
from fedsim.scoring.tally import tallies

_WHO = "A server that tampers with the model"


def tampering_shortfall(policy: PolicyResult, goal: Goal) -> str | None:
    """Return why the policy is not within the limits if the server cheats, or None.

    A record that is recovered is a member found, and all its attributes with it. So it counts against those limits too.
    """
    if not (found := policy.tampered):
        return None
    best = found.best_guarantee
    if goal.max_epsilon is not None and best and best.epsilon > goal.max_epsilon:
        return f"Against a server that cheats its ε is {best.epsilon:,.2f}, above {goal.max_epsilon:g}."
    guessable = min((own.baseline for own in policy.attributes.values() if own.baseline is not None), default=0.0)
    gain = None if goal.max_attribute_gain is None else goal.max_attribute_gain / max(1e-9, 1 - guessable)
    named = [own for own in (goal.max_recovered, goal.max_membership, gain) if own is not None]
    limit = min(named, default=FAINT if goal.max_epsilon is None else 1.0)
    each = [own for tally in tallies(found.attempts) for own in (tally, *tally.parts) if own.above_chance]
    if over := [own.share for own in each if own.share - own.chance > limit]:
        return f"{_WHO} recovered {max(over):.0%} of the records, which is above the limit."
    bounded = (
        best and best.ceiling is not None and policy.ceiling is not None and max(best.ceiling, policy.ceiling) <= limit
    )
    if not named or limit >= 1 or bounded:
        return None
    if found.unfair or not found.interval:
        return f"The test with a server that tampers was inconclusive. {found.unfair or found.reason}"
    if goal.max_recovered is not None and found.interval[1] > goal.max_recovered:
        return f"{_WHO} may recover up to {found.interval[1]:.1%}. That does not support {100 * goal.max_recovered:g}%."
    return None
