"""Scores one reconstruction against the truth, and against decoys."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fedsim.core.columns import TOLERANCE
from fedsim.core.gallery import Pairs
from fedsim.core.observation import Reconstruction
from fedsim.core.results import Score
from fedsim.core.seeds import generator
from fedsim.data.dataset import Rows, strata
from fedsim.kinds import Kind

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


def score(kind: Kind, guess: Reconstruction, truth: Rows, decoys: Rows) -> Scored:
    """A sample is recovered when its guess is good enough to read, and nearer to it than to any decoy.

    Each class's average decoy counts as one more, so that a blur which happens to fit a plain sample does not pass.
    """
    closeness = kind.closeness(guess.inputs, truth.inputs)
    to_decoys = kind.closeness(guess.inputs, decoys.inputs)
    mine, theirs = _pair(closeness)
    samples, near = truth.inputs[theirs], closeness[mine, theirs]
    guesses = kind.align(guess.inputs[mine], samples)
    quality, groups, rivals = kind.quality(guesses, samples), strata(decoys.labels), to_decoys[mine]
    if kind.blends:
        averages = torch.stack([decoys.inputs[groups == group].mean(0) for group in groups.unique()])
        rivals = torch.cat([rivals, kind.closeness(guesses, averages)], dim=1)
    recovered = kind.readable(guesses, samples) & (near > rivals.amax(1) + _TIE)

    random = generator(0, "baseline")
    baseline = []
    for _ in range(BASELINE_BATCHES):
        batch = _like(strata(truth.labels), groups, random)
        rows, columns = _pair(to_decoys[:, batch])
        baseline.append((guess.inputs[rows], decoys.inputs[batch[columns]]))
    decoy_guesses, decoy_samples = (torch.cat(side) for side in zip(*baseline, strict=True))

    decoy_guesses = kind.align(decoy_guesses, decoy_samples)

    cells, sure = kind.cells(guesses, samples), None if guess.confidence is None else guess.confidence[mine]
    result = Score(
        recovered=int(recovered.sum()),
        exact=int((recovered & kind.exact(guesses, samples)).sum()),
        quality=quality.mean().item(),
        most_exposed=quality[0].item(),
        decoy_quality=kind.quality(decoy_guesses, decoy_samples).mean().item(),
        labels_right=_labels_right(guess.labels[mine], truth.labels[theirs]) / len(truth),
        decoy_columns=None if cells is None else kind.details(decoy_guesses, decoy_samples)["columns"],
        **kind.details(guesses, samples),
    )
    return Scored(result, Pairs(samples, guesses, quality, recovered, cells, sure), near.mean().item(), theirs)


def _labels_right(guessed: Tensor, labels: Tensor) -> int:
    """An amount is right like a number in a table. Under a loss for scores, the guess is one target for each output."""
    guessed = guessed.argmax(1) if guessed[0].numel() > 1 else guessed.flatten()
    return int(((guessed - labels).abs() <= (TOLERANCE if labels.is_floating_point() else 0.499)).sum())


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
