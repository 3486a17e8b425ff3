"""Whether a policy meets the goal, and which to recommend."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from fedsim.config import CONTROL, Goal
from fedsim.core.results import Attempt, PolicyResult, View
from fedsim.scoring.intervals import share_interval, updates_needed, upper_bound

CHUNK = 12
"""Further updates that are attacked before the bound is looked at again."""

Confirm = Callable[[str, int], View]
"""Attacks that many further updates of a policy, the earlier ones included."""


def update_shares(attempts: Sequence[Attempt]) -> list[float]:
    """For each update, the largest share that an attack recovered. One on which every attack failed is left out."""
    shares: dict[object, float] = defaultdict(float)
    for attempt in attempts:
        if attempt.score:
            update = attempt.repeat, attempt.round, attempt.client
            shares[update] = max(shares[update], attempt.score.recovered / attempt.samples)
    return list(shares.values())


def worst_shares(view: View) -> list[float]:
    return update_shares([attempt for attempt in view.attempts if attempt.round == view.worst_round])


def recommend(policies: Mapping[str, PolicyResult], goal: Goal | None, confirm: Confirm, most: int) -> str | None:
    """The most accurate policy that meets the goal. Notes on each policy why it does or does not.

    Only the best candidate so far is worth further attacks, of up to `most` updates in all.
    """
    limits, best = goal or Goal(), None
    for name, policy in sorted(policies.items(), key=lambda item: -item[1].accuracy):
        reason = _shortfall(policy, policies[CONTROL], limits)
        meets: bool | None = reason is None
        if meets and (limit := limits.max_recovered) is not None and limit < 1:
            shares = worst_shares(policy.decisive)
            if best is None:
                shares = _gather(name, policy, limit, confirm, most)
            meets, reason = _supported(shares, limit, most)
            if best and not meets:
                meets, reason = None, "It was not attacked further, since a more accurate policy meets the goal."
            elif policy.confirmation and policy.confirmation.verdict == "inconclusive":
                meets, reason = False, f"The further attacks were inconclusive. {policy.confirmation.reason}"
        if goal:
            policy.meets_goal, policy.goal_reason = meets, reason or "It is within every limit."
        best = best or (name if meets else None)
    return best


def _shortfall(policy: PolicyResult, control: PolicyResult, goal: Goal) -> str | None:
    """What rules the policy out, however many more updates are attacked."""
    loss = control.accuracy - policy.accuracy
    if goal.max_accuracy_loss is not None and loss > goal.max_accuracy_loss + 1e-9:
        return f"It loses {100 * loss:.1f} points of accuracy, more than {100 * goal.max_accuracy_loss:g}."
    if goal.max_epsilon is not None:
        if policy.epsilon is None:
            return "It has no ε that holds against the server."
        if policy.epsilon > goal.max_epsilon:
            return f"Its ε of {policy.epsilon:,.2f} is above {goal.max_epsilon:g}."
    if goal.max_recovered == 1 or (goal.max_recovered is None and goal.max_epsilon is not None):
        return None
    for view in (policy, policy.decisive):
        if view.verdict == "leaks" and goal.max_recovered is None:
            return "It leaks."
        if view.verdict == "leaks" and (view.recovered or 0) > (goal.max_recovered or 0):
            return f"{view.recovered:.0%} of the samples were recovered, which is above the limit."
    if policy.decisive.verdict == "inconclusive":
        return "The attacks on it were inconclusive."
    if goal.max_recovered is not None and not (control.decisive.verdict == "leaks" and control.decisive.recovered):
        return "The attacks recovered nothing even from the control, so they cannot vouch for any policy."
    return None


def _gather(name: str, policy: PolicyResult, limit: float, confirm: Confirm, most: int) -> list[float]:
    first = shares = worst_shares(policy.decisive)
    further = 0
    while (needed := updates_needed(shares, limit, most - further - len(first) + len(shares))) and needed > len(shares):
        further += min(CHUNK, needed - len(shares))
        view = policy.confirmation = confirm(name, further)
        shares = [*first, *update_shares(view.attempts)]
        view.updates, view.interval = len(shares), share_interval(shares)
    return shares


def _supported(shares: Sequence[float], limit: float, most: int) -> tuple[bool, str]:
    bound = upper_bound(shares)
    found = f"Over {len(shares)} attacked updates, at most {bound:.1%} is recovered, with 95% confidence."
    if bound <= limit:
        return True, found
    if sum(shares) > limit * len(shares):
        return False, f"{found} That is above the limit."
    return False, f"{found} Up to {most} updates are too few to support {100 * limit:g}%: raise adversary.max_updates."
