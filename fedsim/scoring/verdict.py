"""From a policy's attempts to its verdict."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fedsim.core.results import Attempt, Verdict
from fedsim.scoring.significance import ALPHA


@dataclass(frozen=True)
class Worst:
    """The attack and the round in which the largest share was recovered."""

    attack: str
    round: int
    recovered: int
    exact: int
    samples: int


def find_worst(attempts: Sequence[Attempt], closeness: Mapping[int, float]) -> Worst | None:
    """`closeness` has an entry for the position of each attempt that has a score. It breaks ties."""
    groups: dict[tuple[str, int], list[int]] = defaultdict(list)
    for position in closeness:
        groups[attempts[position].attack, attempts[position].round].append(position)
    ranked = []
    for (attack, server_round), positions in groups.items():
        scores = [score for position in positions if (score := attempts[position].score)]
        samples = sum(attempts[position].samples for position in positions)
        worst = Worst(attack, server_round, sum(s.recovered for s in scores), sum(s.exact for s in scores), samples)
        ranked.append((worst.recovered / samples, sum(closeness[p] for p in positions) / len(positions), worst))
    return max(ranked, key=lambda entry: entry[:2])[2] if ranked else None


def broke(p_values: Mapping[str, float]) -> list[str]:
    return [attack for attack, p in p_values.items() if p <= ALPHA]


def decide(
    attempts: Sequence[Attempt], worst: Worst | None, p_values: Mapping[str, float], broke_control: Collection[str]
) -> tuple[Verdict, str]:
    """The verdict, and its reason in plain words."""
    if worst is None:
        failure = attempts[0].failure if attempts else "the server accepted no update in the attacked rounds"
        return "inconclusive", f"No attack gave a result: {failure}"
    count = f"{worst.recovered} of {worst.samples} samples recovered by {worst.attack} in round {worst.round}"
    if broke(p_values):
        if worst.recovered:
            return "leaks", count + (f", {worst.exact} of them exactly." if worst.exact else ".")
        return (
            "leaks",
            "A partial leak: no sample was recovered, but the guesses are nearer to the data than to decoys.",
        )
    if any(attempt.score and attempt.score.exact for attempt in attempts):
        return "inconclusive", (
            f"{count}, but the decoys are too few to rule out chance. Raise adversary.targets or data.holdout."
        )
    if not broke_control:
        return "inconclusive", "No attack broke even the undefended control, so their failure shows nothing."
    failed = {attempt.attack: attempt.failure for attempt in attempts if attempt.failure}
    if finished := [attack for attack in broke_control if attack not in failed]:
        return "resisted", f"No attack beat the decoys here, though {' and '.join(finished)} broke the control."
    return (
        "inconclusive",
        f"The attacks that broke the control gave no result here: {failed[next(iter(broke_control))]}",
    )
