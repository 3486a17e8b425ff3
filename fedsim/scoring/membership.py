"""From scores of canaries to rates of detection, and a lower bound on ε (Steinke, Nasr and Jagielski, 2023).

Each canary was put in by its own coin. Under (ε, δ)-DP, guesses about the coins are then right hardly more often than
a binomial of chance ``e^ε / (1 + e^ε)`` allows, however the one training run ties them together.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom, mannwhitneyu
from torch import Tensor

from fedsim.core.results import Membership
from fedsim.scoring.intervals import CONFIDENCE

FALSE_POSITIVES = 0.01
GUESSES = ((0.1, 0.0), (0.25, 0.0), (0.15, 0.15), (0.4, 0.4))
"""The shares of the canaries, by score, that are guessed to be in and out. They split the chance of error."""


def assess_membership(scores: Tensor, members: Tensor, *, site: str, delta: float) -> Membership | None:
    """The best of the attacks, each a row of `scores`. None if the coins all fell the same way."""
    if members.all() or not members.any():
        return None
    each = [_assess(row, members, site, delta, (1 - CONFIDENCE) / len(scores)) for row in scores]
    best = max(each, key=lambda found: (found.true_positive_rate, found.auc))
    return best.model_copy(update={"epsilon_lower": max(found.epsilon_lower for found in each)})


def _assess(scores: Tensor, members: Tensor, site: str, delta: float, error: float) -> Membership:
    inside, outside = scores[members], scores[~members].sort(descending=True).values
    threshold = outside[int(FALSE_POSITIVES * len(outside))]
    ranked, bounds = members[scores.argsort(descending=True, stable=True)], []
    for top, bottom in ((round(high * len(scores)), round(low * len(scores))) for high, low in GUESSES):
        right = int(ranked[:top].sum() + (~ranked.flip(0)[:bottom]).sum())
        bounds.append(epsilon_lower(len(scores), top + bottom, right, delta, error / len(GUESSES)))
    return Membership(
        canaries=len(scores),
        site=site,
        true_positive_rate=(inside > threshold).double().mean().item(),
        false_positive_rate=FALSE_POSITIVES,
        auc=mannwhitneyu(inside.numpy(), outside.numpy()).statistic / (len(inside) * len(outside)),
        epsilon_lower=max(bounds),
        delta=delta,
        confidence=CONFIDENCE,
    )


def epsilon_lower(canaries: int, guesses: int, right: int, delta: float, error: float) -> float:
    """The largest ε under which so many right guesses have a chance below `error`."""

    def excess(epsilon: float) -> float:
        tails = binom.sf(right - 1 - np.arange(right + 1), guesses, expit(epsilon))
        slack = ((tails[1:] - tails[0]) / np.arange(1, right + 1)).max(initial=0.0)
        return float(tails[0] + 2 * canaries * delta * slack - error)

    return 0.0 if excess(0.0) >= 0 else float(brentq(excess, 0.0, 40.0))
