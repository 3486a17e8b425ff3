"""Attacks the updates that were recorded under one policy, and scores what comes out."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from fedsim.attacks import run_attack
from fedsim.core.errors import AttackError
from fedsim.core.gallery import Pairs
from fedsim.core.results import Attempt
from fedsim.experiment.folder import save_reconstruction
from fedsim.experiment.setup import Setup
from fedsim.runtimes.local import partition_of
from fedsim.scoring.measures import Judge
from fedsim.scoring.score import Scored, score
from fedsim.scoring.significance import MAX_DECOYS, Guess, p_values
from fedsim.scoring.verdict import Worst, find_worst
from fedsim.server.adversary import Capture
from fedsim.server.archive import Archive


@dataclass(frozen=True)
class Findings:
    attempts: list[Attempt]
    p_values: Mapping[str, float]
    worst: Worst | None
    pairs: Pairs | None
    """The most exposed update among those behind `worst`."""


@dataclass(frozen=True)
class Auditor:
    setup: Setup
    judge: Judge
    folder: Path
    archive: Archive | None
    on_attack: Callable[[], None] = field(default=lambda: None)

    def audit(self, policy: str, captures: Sequence[Capture]) -> Findings:
        attempts: list[Attempt] = []
        guesses: list[Guess] = []
        scored: dict[int, Scored] = {}
        for capture in captures:
            index = partition_of(capture.node)
            client, rows = self.setup.data.clients[index], self.setup.batch(index, capture.round)
            observation, truth = capture.observation, client.train[rows]
            if self.setup.experiment.adversary.grant_labels:
                observation = dataclasses.replace(observation, labels=truth.labels.sort().values)
            stem, saved = f"{quote(policy, safe='')}-round{capture.round}-client{index}", None
            if self.archive:
                saved = f"observations/{stem}.safetensors"
                self.archive.save(observation, self._place(saved))
            for number, (name, attack) in enumerate(self.setup.attacks.items(), 1):
                attempt = Attempt(
                    attack=name, round=capture.round, client=client.name, samples=len(rows), observation=saved
                )
                try:
                    guess = run_attack(attack, observation)
                except AttackError as error:
                    attempt.failure = str(error)
                else:
                    attempt.reconstruction = f"reconstructions/{stem}-attack{number}.npz"
                    save_reconstruction(guess, self._place(attempt.reconstruction))
                    result = scored[len(attempts)] = score(self.judge, guess, truth, client.decoys[:MAX_DECOYS])
                    attempt.score, attempt.notes = result.score, list(guess.notes)
                    guesses.append(Guess(name, index, rows, guess.inputs))
                attempts.append(attempt)
                self.on_attack()
        worst = find_worst(attempts, {position: result.closeness for position, result in scored.items()})
        behind = [
            s
            for p, s in scored.items()
            if worst and (attempts[p].attack, attempts[p].round) == (worst.attack, worst.round)
        ]
        exposed = max(behind, key=lambda result: (result.score.recovered, result.closeness), default=None)
        chances = p_values(self.judge, guesses, self.setup.data.clients)
        return Findings(attempts, chances, worst, exposed.pairs.shown() if exposed else None)

    def _place(self, name: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        return path
