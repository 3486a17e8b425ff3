"""The sentences and figures that the terminal and the page share."""

from fedsim.config import CONTROL
from fedsim.core.results import Measure, PolicyResult, Results


def percent(share: float | None) -> str:
    """Never rounds a share to 0% or 100% unless it is so."""
    if share is None:
        return "–"
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def quality(value: float | None, measure: Measure) -> str:
    if value is None:
        return "–"
    return f"{value:.0f}%" if measure.unit == "%" else f"{value:.1f} {measure.unit}"


def worst_mean(policy: PolicyResult, field: str) -> float | None:
    """The mean of a score's field over the samples behind `recovered`."""
    attempts = policy.worst_attempts()
    total = sum(attempt.samples for attempt in attempts)
    return sum(getattr(attempt.score, field) * attempt.samples for attempt in attempts) / total if total else None


def defenses(policy: PolicyResult) -> str:
    places = {"client": policy.client, "server": policy.server}
    return "; ".join(f"{place}: {', '.join(steps)}" for place, steps in places.items() if steps) or "no defense"


def verdict(policy: PolicyResult) -> str:
    return "leaks (partial)" if policy.verdict == "leaks" and not policy.recovered else policy.verdict


def headline(results: Results) -> list[str]:
    """What leaked without a defense, and what to do about it."""
    control = results.policies[CONTROL]
    sentences = [f"With no defense: {control.reason[0].lower()}{control.reason[1:]}"]
    if results.recommended:
        accuracy = results.policies[results.recommended].accuracy
        sentences.append(
            f"The most accurate policy that resisted is “{results.recommended}”: {percent(accuracy)} accuracy, "
            f"against {percent(control.accuracy)} with no defense. That is evidence, not a guarantee."
        )
    elif len(results.policies) > 1:
        sentences.append("No policy can be recommended: none was shown to resist.")
    return sentences


def cautions(policy: PolicyResult) -> list[str]:
    notes = []
    if policy.verdict == "resisted" and policy.p_value is not None and policy.p_value < 0.05:
        notes.append(f"It resisted narrowly (p = {policy.p_value:.2g}). More targets or rounds may well show a leak.")
    if policy.server:
        notes.append("Server-side defenses act after the server has seen each update, so they cannot stop it.")
    if refusals := [(entry.round, *item) for entry in policy.rounds for item in entry.refused.items()]:
        server_round, client, reason = refusals[0]
        notes.append(
            f"{len(refusals)} update(s) were refused, the first from {client} in round {server_round}: {reason}."
        )
    return notes
