"""What a guarantee means for one person: the most members that any attack can find at a rate of false positives.

That is ``1 - f(α)`` for the mechanism's trade-off curve f (Dong, Roth and Su, 2022). It is far below the ``e^ε α + δ``
that a single ε gives.
"""

import functools
import math
import warnings

import numpy as np
from scipy.special import ndtr, ndtri

from fedsim.core.results import FALSE_POSITIVES

LOSS_ERROR, MASS_ERROR = 0.02, 1e-5
"""The errors that discretising the privacy loss may make in ε and in δ. Both are added to the result."""


def gaussian_ceiling(mu: float) -> float:
    """Return the most that any attack finds under a Gaussian mechanism whose sensitivity over its noise is `mu`."""
    return float(ndtr(ndtri(FALSE_POSITIVES) + mu))


@functools.cache
def sampled_gaussian_ceiling(sigma: float, rate: float, steps: int) -> float:
    """Return the most that any attack finds after so many steps of DP-SGD.

    Opacus gives the distribution of the privacy loss Y (Gopi, Lee and Wutschitz, 2021). For every ε an attack finds at
    most ``e^ε α + δ(ε)``, where ``δ(ε) = E[(1 - e^(ε - Y))₊]``, and the least of these bounds is the curve.
    """
    from opacus.accountants.analysis import prv  # slow, so only when asked for

    step = prv.PoissonSubsampledGaussianPRV(rate, sigma)
    try:
        with warnings.catch_warnings(action="ignore"):  # of RDP's orders
            reach = prv.compute_safe_domain_size([step], [steps], LOSS_ERROR, MASS_ERROR)
            mesh = LOSS_ERROR / math.sqrt(steps * math.log(12 / MASS_ERROR) / 2)
            domain = prv.Domain.create_aligned(-reach, reach, mesh)
            one = prv.discretize(prv.TruncatedPrivacyRandomVariable(step, domain.t_min, domain.t_max), domain)
            composed = prv.compose_heterogeneous([one], [steps])
    except (RuntimeError, ValueError):  # its rounding errors are too large
        return 1.0
    usable = composed.domain.ts > -30
    losses, masses = composed.domain.ts[usable][::-1], composed.pmf[usable][::-1].clip(min=0)
    with np.errstate(over="ignore", invalid="ignore"):
        deltas = masses.cumsum() - np.exp(losses) * (masses * np.exp(-losses)).cumsum()
        bounds = np.exp(losses + LOSS_ERROR) * FALSE_POSITIVES + deltas + MASS_ERROR
    return float(np.nanmin(bounds, initial=1.0))
