"""Holds what was inferred of real records against the limits of a goal, or against those that apply without one."""

from fedsim.core.results import FAINT, Members, PolicyResult

_ATTACKERS = ("", " when each is tested alone", " from the released models", " from the final model")


def membership_shortfall(policy: PolicyResult, limit: float) -> str | None:
    """Return why the upper bound on the members found is not within the `limit`, or None.

    Where the measured share is within it, the bound may be that of the interval, or the one that an ε proves.
    """
    if not (found := policy.members):
        return "Its membership was not tested."
    if reason := _too_many(policy, limit):
        return reason
    if found.unfair or found.too_few_outsiders or not found.interval:
        return f"Its membership is inconclusive. {found.unfair or found.scarce}"
    if policy.ceiling is not None and policy.ceiling <= limit:
        return None
    for how, own in _attackers(policy):
        if own.interval and own.interval[1] > limit and (own is found or own.significant):
            return (
                f"With {own.outsiders:,} outsiders, up to {own.interval[1]:.1%} of its members may be found{how}. That "
                f"does not support {100 * limit:g}%. More held-out rows give a closer bound."
            )
    return None


def usual_membership_shortfall(policy: PolicyResult) -> str | None:
    """Return what rules the policy out where no goal limits its privacy, or None.

    Too few outsiders do not. Nor does an unfair fight, where an ε keeps every attack within the limit.
    """
    if not (found := policy.members):
        return None
    if reason := _too_many(policy, FAINT):
        return reason
    if found.unfair and not (policy.ceiling is not None and policy.ceiling <= FAINT):
        return f"Its membership is inconclusive. {found.unfair}"
    return None


def attribute_shortfall(policy: PolicyResult, limit: float) -> str | None:
    """Return why the upper bound on some attribute's gain over its baseline is not within the `limit`, or None."""
    for name, own in policy.attributes.items():
        if own.gain is not None and own.gain > limit and own.significant:
            return f"The updates add {100 * own.gain:.1f} points to a guess at {name!r}, which is above the limit."
    for name, own in policy.attributes.items():
        if own.unfair or not own.interval:
            return f"The inference of {name!r} is inconclusive. {own.unfair}"
        if own.interval[1] > limit:
            return (
                f"Over {own.members:,} members, the updates may add up to {100 * own.interval[1]:.1f} points to a "
                f"guess at {name!r}. That does not support {100 * limit:g}."
            )
    return None if policy.attributes else "Its attributes were not tested."


def _attackers(policy: PolicyResult) -> list[tuple[str, Members]]:
    found = policy.members
    each = (found, found.tested_alone, found.released, policy.final_model) if found else ()
    return [(how, own) for how, own in zip(_ATTACKERS, each, strict=False) if own]


def _too_many(policy: PolicyResult, limit: float) -> str | None:
    for how, own in _attackers(policy):
        rate = own.true_positive_rate
        if rate is None and own.above_chance and own.roc[0][1] > limit:
            return f"{own.roc[0][1]:.0%} of its members outscore nearly all of the few outsiders{how}."
        if rate is not None and rate > limit and (own.significant or own is policy.members):
            return f"{rate:.1%} of its members were found{how}, more than {100 * limit:g}%."
    return None
