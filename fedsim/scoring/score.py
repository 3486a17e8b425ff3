"""Scores one reconstruction against the truth, and against decoys."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fedsim.config import Scoring
from fedsim.core.gallery import Pairs
from fedsim.core.observation import Reconstruction
from fedsim.core.results import Score
from fedsim.core.seeds import generator
from fedsim.data.dataset import Rows, strata
from fedsim.scoring.measures import Judge

BASELINE_BATCHES = 8
_TIE = 1e-4
"""Closeness within this of a decoy's is a tie, and a tie is no recovery."""


@dataclass(frozen=True)
class Scored:
    score: Score
    pairs: Pairs
    """Best first."""
    closeness: float
    """The pairs' mean. Unlike quality, larger is nearer for every kind of data."""
    rows: Tensor
    """The row of the truth in each pair."""


def score(judge: Judge, guess: Reconstruction, truth: Rows, decoys: Rows) -> Scored:
    """A sample is recovered when its guess is good enough to read, and nearer to it than to any decoy.

    Each class's average decoy counts as one more, so that a blur which happens to fit a plain sample does not pass.
    """
    closeness = judge.closeness(guess.inputs, truth.inputs)
    to_decoys = judge.closeness(guess.inputs, decoys.inputs)
    mine, theirs = _pair(closeness)
    guesses, samples, near = guess.inputs[mine], truth.inputs[theirs], closeness[mine, theirs]
    quality = judge.quality(guesses, samples)
    groups = strata(decoys.labels)
    averages = torch.stack([decoys.inputs[groups == group].mean(0) for group in groups.unique()])
    rivals = torch.cat([to_decoys[mine], judge.closeness(guesses, averages)], dim=1)
    recovered = judge.readable(quality) & (near > rivals.amax(1) + _TIE)

    random = generator(0, "baseline")
    baseline = []
    for _ in range(BASELINE_BATCHES):
        batch = _like(strata(truth.labels), groups, random)
        rows, columns = _pair(to_decoys[:, batch])
        baseline.append((guess.inputs[rows], decoys.inputs[batch[columns]]))
    decoy_guesses, decoy_samples = (torch.cat(side) for side in zip(*baseline, strict=True))

    cells = judge.cells(guesses, samples)
    result = Score(
        recovered=int(recovered.sum()),
        exact=int((recovered & judge.exact(guesses, samples)).sum()),
        quality=quality.mean().item(),
        most_exposed=quality[0].item(),
        decoy_quality=judge.quality(decoy_guesses, decoy_samples).mean().item(),
        labels_right=_labels_right(guess.labels[mine], truth.labels[theirs]) / len(truth),
        decoy_columns=None if cells is None else judge.details(decoy_guesses, decoy_samples)["columns"],
        **judge.details(guesses, samples),
    )
    return Scored(result, Pairs(samples, guesses, quality, recovered, cells), near.mean().item(), theirs)


def _labels_right(guessed: Tensor, labels: Tensor) -> int:
    """An amount is right like a number in a table. Under a loss for scores, the guess is one target for each output."""
    guessed = guessed.argmax(1) if guessed[0].numel() > 1 else guessed.flatten()
    return int(((guessed - labels).abs() <= (Scoring().tolerance if labels.is_floating_point() else 0.499)).sum())


def _pair(closeness: Tensor) -> tuple[Tensor, Tensor]:
    """The optimal assignment of rows to columns, nearest pair first."""
    rows, columns = map(torch.from_numpy, linear_sum_assignment(closeness.numpy(), maximize=True))
    order = closeness[rows, columns].argsort(descending=True, stable=True)
    return rows[order], columns[order]


def _like(labels: Tensor, pool: Tensor, random: torch.Generator) -> Tensor:
    """Rows of the `pool` of labels that have these `labels`. They repeat, or differ in label, only where they must."""
    chosen = []
    for label, count in zip(*labels.unique(return_counts=True), strict=True):
        members = (pool == label).nonzero()[:, 0] if label in pool else torch.arange(len(pool))
        chosen.append(members[torch.randperm(len(members), generator=random)[torch.arange(count) % len(members)]])
    return torch.cat(chosen)
