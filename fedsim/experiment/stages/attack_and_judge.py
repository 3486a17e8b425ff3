"""Starts the attacks on updates, and judges what came of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from fedsim.attacks.analysis.estimate import MAX_SAMPLES
from fedsim.core.errors import abridge, describe
from fedsim.core.gallery import Pairs, load_gallery
from fedsim.core.results import ALL_ROUNDS, Attempt, Failure, View
from fedsim.experiment.executors.pool import Pool, grouped
from fedsim.experiment.jobs.context import JobContext
from fedsim.experiment.jobs.probe import Probe, Probed
from fedsim.experiment.jobs.score import Outcome, Score
from fedsim.experiment.jobs.score_transcript import PLAIN, WITH_TWINS, TranscriptOutcome
from fedsim.experiment.run_folder import load_reconstruction
from fedsim.experiment.stages.transcripts import AttackedTranscripts
from fedsim.experiment.storage.ground_truth import UpdateRecord
from fedsim.scoring.significance import Guess
from fedsim.scoring.tally import tallies
from fedsim.scoring.verdict import assess, broke, find_worst

_Outcome = TypeVar("_Outcome", Outcome, TranscriptOutcome)


@dataclass(frozen=True)
class Attacked:
    """The attacks on one policy's updates."""

    outcomes: list[Outcome]
    failures: list[Failure] = field(default_factory=list)
    """The failures that kept some updates from being made."""
    skipped: str | None = None
    """A sentence on the updates that are too large to attack, if there are any."""
    transcripts: AttackedTranscripts = field(default_factory=AttackedTranscripts)


@dataclass(frozen=True)
class Findings:
    view: View
    broke: list[str]
    """The attacks that beat the decoys."""
    exposed: Outcome | None
    """The most exposed update among those of the worst round."""
    counts_twins: bool = False
    exposed_transcript: TranscriptOutcome | None = None
    """The most exposed transcript, if the transcripts gave up no less than any round."""


def attack_all(pool: Pool, stage: str, updates: Mapping[str, Sequence[UpdateRecord]]) -> dict[str, Attacked]:
    attacks = list(enumerate(pool.context.spec.public.attacks, 1))
    jobs = {key: [Score(u, name, n) for u in own if u.file for n, name in attacks] for key, own in updates.items()}
    outcomes = grouped(lambda every: pool.run(stage, Outcome, every), jobs)
    return {key: Attacked(own, skipped=too_large(updates[key])) for key, own in outcomes.items()}


def too_large(updates: Sequence[UpdateRecord]) -> str | None:
    """Return a sentence that names the released steps which were not stored for an attack, or None if all were."""
    if rounds := sorted({update.round for update in updates if not update.file}):
        return f"Not attacked: more than {MAX_SAMPLES} samples are behind the step in round(s) {abridge(rounds)}."
    return None


def probe_all(pool: Pool, stage: str, probes: Mapping[str, Sequence[Probe]]) -> dict[str, Attacked]:
    made = grouped(lambda every: pool.run(f"{stage}: training", Probed, every), probes)
    updates = {key: [update for probed in own for update in probed.updates] for key, own in made.items()}
    return {
        key: Attacked(attacked.outcomes, [probed.failure for probed in made[key] if probed.failure][:1])
        for key, attacked in attack_all(pool, f"{stage}: attacking", updates).items()
    }


def judge(context: JobContext, attacked: Attacked, control: Collection[str] | None = None) -> Findings:
    """Judge one policy's attacks. `control` has those that broke the control. Without it, this policy is a control."""
    outcomes: list[Outcome | TranscriptOutcome] = [*attacked.outcomes, *(o for _, o in attacked.transcripts.outcomes)]
    failures = list(attacked.failures)
    try:
        chances = context.truth.p_values(_guesses(context, attacked))
    except Exception as error:
        chances = {}
        failures.append(Failure(stage="the test against the decoys", error=describe(error)))
    # A guess at a common row is often right by luck. So twins count only where too many guesses are right for that.
    with_twins = [outcome.with_twins or outcome.attempt for outcome in outcomes]
    counts_twins = any(tally.unlikely for tally in tallies(with_twins))
    attempts: list[Attempt] = with_twins if counts_twins else [outcome.attempt for outcome in outcomes]
    view = assess(
        attempts,
        chances,
        broke(chances) if control is None else control,
        closeness=[outcome.closeness for outcome in outcomes],
        failures=failures,
        skipped=attacked.skipped,
        no_transcript=attacked.transcripts.why_not,
    )
    singles = len(attacked.outcomes)
    exposed = _most_exposed(attempts[:singles], attacked.outcomes)
    whole = _most_exposed(attempts[singles:], [outcome for _, outcome in attacked.transcripts.outcomes])
    return Findings(view, broke(chances), exposed, counts_twins, whole if view.worst_round == ALL_ROUNDS else None)


def _most_exposed(attempts: Sequence[Attempt], outcomes: Sequence[_Outcome]) -> _Outcome | None:
    """Return the outcome with the most recovered, among those of the best attack in the worst round."""
    worst = find_worst(attempts, [outcome.closeness for outcome in outcomes])
    behind = [
        (a.score.recovered, o.closeness, o)
        for a, o in zip(attempts, outcomes, strict=True)
        if a.score and worst and (a.attack, a.round) == (worst.attack, worst.round)
    ]
    return max(behind, key=lambda entry: entry[:2])[2] if behind else None


def pairs_of(context: JobContext, findings: Findings) -> Pairs | None:
    """Return the samples of the most exposed update or transcript with their guesses, to be shown."""
    if findings.exposed_transcript and (shown := findings.exposed_transcript.shown):
        return load_gallery(context.folder / shown)[WITH_TWINS if findings.counts_twins else PLAIN]
    if not (findings.exposed and (file := findings.exposed.attempt.reconstruction)):
        return None
    guess = load_reconstruction(context.folder / file)
    return context.truth.score(findings.exposed.update, guess, twins=findings.counts_twins).pairs.shown()


def _guesses(context: JobContext, attacked: Attacked) -> list[Guess]:
    guesses = []
    for outcome in attacked.outcomes:
        if file := outcome.attempt.reconstruction:
            found, update = load_reconstruction(context.folder / file), outcome.update
            rows = {client: torch.tensor(numbers) for client, numbers in update.rows.items()}
            guesses.append(
                Guess(
                    outcome.attempt.attack, rows, found.inputs, update.augmentation_seeds, found.templates, found.labels
                )
            )
    for record, whole in attacked.transcripts.outcomes:
        if file := whole.attempt.reconstruction:
            found = load_reconstruction(context.folder / file)
            rows = {client: torch.tensor(numbers) for client, numbers in record.rows.items()}
            guesses += [
                Guess(whole.attempt.attack, rows, found.inputs, seeds, labels=found.labels)
                for seeds in context.truth.looks(record)
            ]
    return guesses
