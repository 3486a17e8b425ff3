"""Turns the canaries' scores into detection rates and a lower bound on ε (Steinke, Nasr and Jagielski, 2023).

Each canary was put in by its own coin. Under (ε, δ)-DP, guesses about the coins are then right hardly more often than
a binomial of chance ``e^ε / (1 + e^ε)`` allows, however the one training run ties them together.
"""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom
from torch import Tensor
from torch.nn import functional as F

from fedsim.core.results import FALSE_POSITIVES, Membership
from fedsim.scoring import roc
from fedsim.scoring.intervals import CONFIDENCE

OUTSIDERS = 200
"""The fewest canaries that are left out. Each half needs a hundred to show 1% false positives."""
GUESSES = ((0.1, 0.0), (0.25, 0.0), (0.15, 0.15), (0.4, 0.4))
"""The shares of the canaries, by score, that are guessed to be in and out. They split the chance of error."""


def assess_membership(scores: Tensor, members: Tensor, *, site: str, delta: float) -> Membership | None:
    """Measure the attacks, each a row of `scores`. Return None if the coins all fell the same way.

    `members` has the coins of the first canaries. Any further ones were never planted, and only add outsiders. The
    canaries are split in two, and each half is tested by the attack that did best on the other. Choosing the best on
    the same canaries would count its luck.
    """
    if members.all() or not members.any():
        return None
    planted = F.pad(members, (0, scores.shape[1] - len(members)))
    halves = [(scores[:, planted][:, half::2], scores[:, ~planted][:, half::2]) for half in (0, 1)]
    rates = [[_detection(*sides) for sides in zip(*half, strict=True)] for half in halves]
    chosen = [own[other.index(max(other))] for own, other in zip(rates, reversed(rates), strict=True)]
    rate, auc = np.average(chosen, axis=0, weights=[inside.shape[1] for inside, _ in halves])
    error = (1 - CONFIDENCE) / len(scores) / len(GUESSES)
    return Membership(
        canaries=len(members),
        site=site,
        true_positive_rate=rate,
        false_positive_rate=FALSE_POSITIVES,
        auc=auc,
        epsilon_lower=max(bound for row in scores[:, : len(members)] for bound in _bounds(row, members, delta, error)),
        delta=delta,
        confidence=CONFIDENCE,
    )


def _detection(inside: Tensor, outside: Tensor) -> tuple[float, float]:
    """Return the true-positive rate and the AUC."""
    if not (len(inside) and len(outside)):
        return 0.0, 0.5
    sides = inside.double().numpy(), outside.double().numpy()
    return float(roc.detected(*sides).mean()), roc.auc(*sides)


def _bounds(scores: Tensor, members: Tensor, delta: float, error: float) -> Iterator[float]:
    """Yield a lower bound on ε for each way of guessing."""
    ranked = members[scores.argsort(descending=True, stable=True)]
    for top, bottom in ((round(high * len(scores)), round(low * len(scores))) for high, low in GUESSES):
        right = int(ranked[:top].sum() + (~ranked.flip(0)[:bottom]).sum())
        yield epsilon_lower(len(scores), top + bottom, right, delta, error)


def epsilon_lower(canaries: int, guesses: int, right: int, delta: float, error: float) -> float:
    """Return the largest ε under which so many right guesses have a probability below `error`."""

    def excess(epsilon: float) -> float:
        tails = binom.sf(right - 1 - np.arange(right + 1), guesses, expit(epsilon))
        slack = ((tails[1:] - tails[0]) / np.arange(1, right + 1)).max(initial=0.0)
        return float(tails[0] + 2 * canaries * delta * slack - error)

    return 0.0 if excess(0.0) >= 0 else float(brentq(excess, 0.0, 40.0))
