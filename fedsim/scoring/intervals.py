"""Intervals for accuracy and for leakage. The samples of an update succeed or fail together, so the update is the unit.

The bound on leakage bets against each value of the mean, and rules the value out once the stake has grown twentyfold
(Waudby-Smith and Ramdas, 2024). That holds for any shares between 0 and 1, and wherever the attacks stop.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.stats import beta, sem, t

CONFIDENCE = 0.95
BETS = {1.0: 0.8, 0.5: 0.2}
"""The betting strategies: the share risked on each update, and the part of the stake that is played so.

Risking all is best if no update leaks.
"""


def upper_bound(shares: Sequence[float]) -> float:
    """Return an upper confidence bound on the mean share that is recovered from an update."""
    missed = 1 - np.asarray(shares, dtype=float)
    bets, log_parts = np.array(list(BETS))[:, None], np.log(list(BETS.values()))

    def surplus(mean: float) -> float:
        stakes = np.log(np.maximum(1 - bets + bets * missed / (1 - mean), 1e-300)).sum(1)
        return float(np.logaddexp.reduce(stakes + log_parts) + np.log(1 - CONFIDENCE))

    return 1.0 if surplus(1 - 1e-9) <= 0 else float(brentq(surplus, 0.0, 1 - 1e-9))


def share_interval(shares: Sequence[float]) -> tuple[float, float] | None:
    return (1 - upper_bound([1 - share for share in shares]), upper_bound(shares)) if shares else None


def record_interval(recovered: int, records: int, chance: float, decoys: int) -> tuple[float, float]:
    """Return the interval for the share of a transcript's `records` that is recovered beyond `chance`.

    The unit is the record, given this run. Chance is measured on so many `decoys`.
    """
    low, high = difference_interval((recovered / records, records), (chance, decoys), 1 - CONFIDENCE)
    return float(np.clip(low, 0, 1)), float(np.clip(high, 0, 1))


def difference_interval(first: tuple[float, int], second: tuple[float, int], error: float) -> tuple[float, float]:
    """Return the interval for the difference of two shares, each given with its count. An end fails with that `error`.

    Their exact binomial bounds are combined as by Newcombe (1998).
    """
    (under, over), (second_under, second_over) = _margins(*first, error), _margins(*second, error)
    difference = first[0] - second[0]
    return float(difference - np.hypot(under, second_over)), float(difference + np.hypot(over, second_under))


def _margins(share: float, count: int, error: float) -> tuple[float, float]:
    """Return how far below and above a share its exact binomial bounds lie."""
    hits, misses = share * count, (1 - share) * count
    low = float(beta.ppf(error, hits, misses + 1)) if hits > 0 else 0.0
    return share - low, (float(beta.ppf(1 - error, hits + 1, misses)) if misses > 0 else 1.0) - share


def updates_needed(shares: Sequence[float], limit: float, most: int) -> int | None:
    """Return how many updates in all would bring the bound within `limit`, if the further ones gave nothing away.

    Return None if `most` are too few.
    """
    totals = range(len(shares), max(most, len(shares)) + 1)
    place = bisect_left(totals, True, key=lambda n: upper_bound([*shares, *[0.0] * (n - len(shares))]) <= limit)
    return totals[place] if place < len(totals) else None


def mean_interval(values: Sequence[float], within: tuple[float, float] = (0.0, 1.0)) -> tuple[float, float] | None:
    """Return Student's confidence interval for the mean over repeats, or None for a single one."""
    if len(values) < 2:
        return None
    mean, half = float(np.mean(values)), float(t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * sem(values))
    return max(within[0], mean - half), min(within[1], mean + half)
