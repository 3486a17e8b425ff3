"""Checks each accounted ε against the canaries, the members that were found, and the size of the data."""

from collections.abc import Mapping

from fedsim.core.results import FALSE_POSITIVES, Guarantee, PolicyResult, strongest

WELL_BELOW = 0.1
"""The most that δ times a client's rows may be."""
_SEVERAL_ROWS = "It is for one row, and some people have several, who are protected less."


def review_guarantees(policy: PolicyResult, sizes: Mapping[str, int], *, independent: bool = True) -> None:
    """Mark the guarantees that fail, and set the policy's ε to the best that is left.

    `sizes` are the clients' rows, by name. Those are `independent` unless some person is known to have several.
    """
    ceilings = list[float]()
    for given in policy.guarantees:
        given.void = given.void if given.flawed else _refuted(given, policy)
        given.too_weak = _delta_too_large(given.delta, sizes)
        if given.unit == "record" and not independent:
            given.conditions += [_SEVERAL_ROWS] * (_SEVERAL_ROWS not in given.conditions)
        elif given.against == "server" and given.ceiling is not None:
            given.void = given.void or _exceeded(given, given.ceiling, policy, sizes)
            ceilings += [] if given.void else [_of_members(given, given.ceiling, policy, sizes)]
    policy.ceiling = min(ceilings, default=None)
    best = best_guarantee(policy)
    policy.epsilon, policy.delta = (best.epsilon, best.delta) if best else (None, None)


def best_guarantee(policy: PolicyResult) -> Guarantee | None:
    """Return the least ε that holds against the server."""
    return strongest(given for given in policy.guarantees if given.against == "server")


def _refuted(given: Guarantee, policy: PolicyResult) -> str | None:
    """Return how the canaries refute this ε, or None.

    The server sees the released models too. Central noise covers leaving a client out, so changing one costs 2ε.
    """
    if given.against == "server":
        bounds, allowed = list(policy.membership.values()), given.epsilon
    else:
        bounds, allowed = [found for view, found in policy.membership.items() if view == "released"], 2 * given.epsilon
    least = max((found.epsilon_lower for found in bounds), default=0.0)
    return f"canaries show an ε of at least {least:.2f}" if least > allowed else None


def _drawn(given: Guarantee, policy: PolicyResult, sizes: Mapping[str, int]) -> float:
    """Return the share of the rows that count as members, as some batch drew them. A record's ε is over all rows."""
    if given.unit != "record" or not ((found := policy.members) and found.members):
        return 1.0
    return min(1.0, found.members / sizes.get(found.target or "", sum(sizes.values())))


def _of_members(given: Guarantee, ceiling: float, policy: PolicyResult, sizes: Mapping[str, int]) -> float:
    """Return the most members that can be found. Rows that were not drawn are found by chance, which leaves more."""
    drawn = _drawn(given, policy, sizes)
    return ceiling if drawn == 1 else min(1.0, FALSE_POSITIVES + (ceiling - FALSE_POSITIVES) / drawn)


def _exceeded(given: Guarantee, ceiling: float, policy: PolicyResult, sizes: Mapping[str, int]) -> str | None:
    """Return how the real members that the server found refute this ε, or None."""
    if not ((found := policy.members) and found.interval):
        return None
    least = found.interval[0] * _drawn(given, policy, sizes)
    return f"at least {least:.1%} of the members were found, more than it allows" if least > ceiling else None


def _delta_too_large(delta: float, sizes: Mapping[str, int]) -> str | None:
    """Return why δ is too large for clients of these `sizes`, or None.

    Publishing each row with probability δ satisfies any ε.
    """
    most = min(WELL_BELOW / max(sizes.values()), 1 / sum(sizes.values()))
    if delta <= most:
        return None
    return (
        f"δ = {delta:g} is not well below one over the rows, so it allows whole records to be given away. "
        f"For this data it must be at most {most:.2g}"
    )
