"""Has updates attacked, and judges what came of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from fedsim.core.gallery import Pairs
from fedsim.core.results import View
from fedsim.experiment.bench import Bench, Update
from fedsim.experiment.folder import load_reconstruction
from fedsim.experiment.jobs import Attack, Outcome, Probe, Probed
from fedsim.experiment.pool import Pool
from fedsim.scoring.goal import worst_shares
from fedsim.scoring.intervals import share_interval
from fedsim.scoring.significance import Guess, p_values
from fedsim.scoring.verdict import broke, decide, find_worst

Key = TypeVar("Key")


@dataclass(frozen=True)
class Findings:
    view: View
    broke: list[str]
    """The attacks that beat the decoys."""
    exposed: Outcome | None
    """The most exposed update among those of the worst round."""


def attack_all(pool: Pool, stage: str, updates: Mapping[Key, Sequence[Update]]) -> dict[Key, list[Outcome]]:
    attacks = list(enumerate(pool.bench.setup.attacks, 1))
    jobs = {key: [Attack(u, name, number) for u in own for number, name in attacks] for key, own in updates.items()}
    outcomes = iter(pool.run(stage, Outcome, [job for own in jobs.values() for job in own]))
    return {key: [next(outcomes) for _ in own] for key, own in jobs.items()}


def probe_all(pool: Pool, stage: str, probes: Mapping[Key, Sequence[Probe]]) -> dict[Key, list[Outcome]]:
    made = iter(pool.run(f"{stage}: training", Probed, [probe for own in probes.values() for probe in own]))
    updates = {key: [update for _ in own for update in next(made).updates] for key, own in probes.items()}
    return attack_all(pool, f"{stage}: attacking", updates)


def judge(bench: Bench, outcomes: Sequence[Outcome], control: Collection[str] | None = None) -> Findings:
    """`control` has the attacks that broke the control. Without it, these outcomes are the control's."""
    guesses = []
    for outcome in outcomes:
        if file := outcome.attempt.reconstruction:
            found, update = load_reconstruction(bench.folder / file), outcome.update
            rows = {client: torch.tensor(numbers) for client, numbers in update.rows.items()}
            guesses.append(Guess(outcome.attempt.attack, rows, found.inputs, update.looks, found.templates))
    chances, attempts = p_values(bench.kind, guesses, bench.setup.data.clients), [o.attempt for o in outcomes]
    worst = find_worst(attempts, {place: o.closeness for place, o in enumerate(outcomes) if o.closeness is not None})
    verdict, reason = decide(attempts, worst, chances, broke(chances) if control is None else control)
    view = View(verdict=verdict, reason=reason, p_value=min(chances.values(), default=None), attempts=attempts)
    if not worst:
        return Findings(view, [], None)
    view.recovered, view.best_attack, view.worst_round = worst.recovered / worst.samples, worst.attack, worst.round
    shares = worst_shares(view)
    view.updates, view.interval = len(shares), share_interval(shares)
    behind = [outcome for outcome in outcomes if any(outcome.attempt is a for a in view.worst_attempts())]
    exposed = max(behind, key=lambda o: (o.attempt.score and o.attempt.score.recovered, o.closeness))
    return Findings(view, broke(chances), exposed)


def pairs_of(bench: Bench, outcome: Outcome) -> Pairs:
    assert outcome.attempt.reconstruction
    return bench.score(outcome.update, load_reconstruction(bench.folder / outcome.attempt.reconstruction)).pairs.shown()
