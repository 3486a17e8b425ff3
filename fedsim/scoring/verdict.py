"""Decides what one set of attacked updates shows, and from the worst of those sets a policy's one verdict."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from fedsim.core.results import ALL_ROUNDS, ON_TRANSCRIPT, Attempt, Failure, Finding, PolicyResult, Verdict, View
from fedsim.scoring.intervals import share_interval
from fedsim.scoring.significance import ALPHA
from fedsim.scoring.tally import Tally, tallies, transcript_interval, update_shares

_WHERE = {"stress": "In the stress test: ", "further": "In further updates: "}
_UNBROKEN = "No attack broke even the undefended control, so their failure shows nothing."


def broke(p_values: Mapping[str, float]) -> list[str]:
    """Return the attacks that beat the decoys."""
    return [attack for attack, p in p_values.items() if p <= ALPHA]


def assess(
    attempts: Sequence[Attempt],
    p_values: Mapping[str, float],
    broke_control: Collection[str],
    *,
    closeness: Sequence[float | None] = (),
    failures: Sequence[Failure] = (),
    skipped: str | None = None,
    no_transcript: str | None = None,
) -> View:
    """Judge the attacks on one set of updates.

    `closeness` has an entry for each attempt, and only breaks ties. `skipped` is a sentence on the updates of the set
    that were not attacked, if there are any. `no_transcript` says why some of its transcripts were not.
    """
    whole = {attempt.attack for attempt in attempts if attempt.rounds}
    absent = [
        attack for attack in broke_control if attack.endswith(ON_TRANSCRIPT) and (no_transcript or attack not in whole)
    ]
    broke_control = [attack for attack in broke_control if attack not in absent]
    if whole and not no_transcript:
        attempts = [_covered(attempt, broke_control) for attempt in attempts]
        skipped = None if whole.intersection(broke_control) or all(a.rounds for a in attempts) else skipped
    worst = find_worst(attempts, closeness)
    unfair = _unfair(attempts, broke_control, failures) or skipped
    if absent and not broke_control and unfair == _UNBROKEN:
        unfair = f"Only {absent[0]} broke the control, and it does not apply here: {no_transcript or 'there is none'}."
    verdict, reason = _decide(worst, bool(broke(p_values)), unfair, broke_control)
    if skipped and reason != skipped:
        reason = f"{reason} {skipped}"
    view = View(verdict=verdict, reason=reason, unfair=unfair, attempts=list(attempts), failures=list(failures))
    view.no_transcript = no_transcript
    if worst:
        view.recovered, view.chance, view.above_chance = worst.share, worst.chance, worst.above_chance
        view.best_attack, view.worst_round = worst.attack, worst.round
        view.p_value = min(p_values.values(), default=None)
        if worst.round == ALL_ROUNDS and (found := transcript_interval(attempts)):
            view.records, view.interval = found
        else:
            shares = update_shares(attempts)
            view.updates, view.interval = len(shares), share_interval(shares)
    return view


def _covered(attempt: Attempt, broke_control: Collection[str]) -> Attempt:
    """Mark an update that was too large for an attack which broke the control from whole transcripts."""
    oversized = attempt.cut_short and not attempt.rounds and (attempt.guesses or attempt.samples) < attempt.samples
    covered = oversized and attempt.attack + ON_TRANSCRIPT in broke_control
    return attempt.model_copy(update={"covered": True}) if covered else attempt


def find_worst(attempts: Sequence[Attempt], closeness: Sequence[float | None] = ()) -> Tally | None:
    """Return the attack and round with the largest share recovered. One that luck does not explain comes first."""

    def rank(tally: Tally) -> tuple[bool, float, bool, float]:
        own = (near for a, near in zip(attempts, closeness, strict=False) if (a.attack, a.round) == key(tally))
        return (
            tally.above_chance,
            tally.share,
            tally.round == ALL_ROUNDS,
            fmean([near for near in own if near is not None] or [0.0]),
        )

    def key(tally: Tally) -> tuple[str, int]:
        return tally.attack, tally.round

    return max(tallies(attempts), key=rank, default=None)


def conclude(policy: PolicyResult) -> None:
    """Set the policy's verdict from its worst evidence. Everything that shows or uses a verdict reads it from there."""
    policy.real_updates = policy.real_updates or Finding(verdict=policy.verdict, reason=policy.reason)
    policy.evidence, view = policy.deciding()
    policy.verdict, policy.reason = view.verdict, _WHERE.get(policy.evidence, "") + view.reason
    if policy.diverged and policy.verdict != "leaks":
        policy.verdict, policy.evidence = "inconclusive", "received"
        policy.reason = f"Training diverged, so the attacks' failure shows nothing: {policy.diverged}."


def _unfair(attempts: Sequence[Attempt], broke_control: Collection[str], failures: Sequence[Failure]) -> str | None:
    """Return why a failure of these attacks would show nothing, or None if the fight was fair.

    Every attack that broke the control must have run in full on every update, and so must any on a transcript.
    """
    if failures:
        return f"{failures[0].stage.capitalize()} failed: {failures[0].error}"
    if not any(attempt.score for attempt in attempts):
        failure = attempts[0].failure if attempts else "the server accepted no update in the attacked rounds"
        return f"No attack gave a result: {failure}"
    if not broke_control:
        return _UNBROKEN
    for attempt in (attempt for attempt in attempts if attempt.attack in broke_control or attempt.rounds):
        if attempt.failure:
            broken = " broke the control, but" * (attempt.attack in broke_control)
            return f"{attempt.attack}{broken} gave no result here: {attempt.failure}"
        if attempt.cut_short and not attempt.covered:
            return f"{attempt.attack} was cut short: {attempt.cut_short}."
    return None


def _decide(
    worst: Tally | None, significant: bool, unfair: str | None, broke_control: Collection[str]
) -> tuple[Verdict, str]:
    if worst and worst.above_chance:
        count = f"{worst.recovered} of {worst.samples} samples recovered by {worst.attack}"
        count += f" in round {worst.round}" * (worst.round != ALL_ROUNDS)
        count += f", {worst.exact} of them exactly" * bool(worst.exact)
        count += f", where chance gives {worst.lucky:.1f}" * (worst.lucky >= 0.05)
        twins = f" {worst.twins} of the right guesses have a twin among the decoys." * bool(worst.twins)
        if significant:
            return "leaks", f"{count}.{twins}"
        more = (
            "That is more than chance explains, but too few to prove a leak. Raise adversary.targets or data.holdout."
        )
        return "inconclusive", f"{count}.{twins} {more}"
    if significant:
        found = (
            "no more samples were recovered than chance gives"
            if worst and worst.recovered
            else "no sample was recovered"
        )
        return "leaks", f"A partial leak: {found}, but the guesses are nearer to the data than to decoys."
    if unfair:
        return "inconclusive", unfair
    return "resisted", f"No attack beat the decoys here, though {' and '.join(broke_control)} broke the control."
