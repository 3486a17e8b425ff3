"""Record-level differential privacy: one client's DP-SGD settings, and its ε by Opacus's accountants."""

import functools
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from fedsim.config import DpSgd, Federation
from fedsim.core.errors import InputError
from fedsim.core.local_training import LocalTraining
from fedsim.core.results import Guarantee
from fedsim.core.seeds import derive
from fedsim.defenses.accounting import gaussian_epsilon
from fedsim.defenses.trade_off import gaussian_ceiling, sampled_gaussian_ceiling

MAX_PRV_EPSILON = 60.0
"""The largest ε by RDP for which the PRV accountant is always asked.

Above it that accountant can take minutes or overflow, so RDP's looser figure stands unless a rough ε is below it.
"""
SIGMAS = (0.05, 1e4)
TOLERANCE = 0.005
"""The share of ε that may be left unspent."""


@dataclass(frozen=True)
class Budget:
    """One client's sampling and noise under DP-SGD.

    All of it follows from the settings and the number of rows, which is public. So the server may know it.
    """

    settings: DpSgd
    sigma: float
    rate: float
    """The probability that each row is in a batch."""
    batch: float
    """The expected size of a batch. Sums are divided by this, never by the real size."""
    steps: int
    """The number of steps in one round."""
    rounds: int

    @classmethod
    def plan(cls, settings: DpSgd, federation: Federation, rows: int) -> "Budget":
        """Return the budget of a client with these `rows`. σ is solved for once, as if it were asked in every round."""
        budget = cls(settings, settings.sigma or 0.0, 1.0, 1.0, 1, federation.rounds).with_work(federation, rows)
        if settings.epsilon is None:
            return budget
        return replace(budget, sigma=_solve(settings, budget.rate, budget.steps * federation.rounds))

    def with_work(self, federation: Federation, rows: int) -> "Budget":
        """Return a budget with the same noise, for the batches and steps of this `federation`."""
        batch = min(federation.batch_size, rows)
        return replace(self, rate=batch / rows, batch=batch, steps=federation.steps(rows))

    @property
    def expected_samples(self) -> int:
        """The expected number of distinct rows in a round."""
        return max(1, round(self.batch / self.rate * (1 - (1 - self.rate) ** self.steps)))

    def batches(self, rows: int, seed: int, server_round: int) -> list[Tensor]:
        """Draw a round's batches by Poisson sampling. A batch may be empty, and its step still counts."""
        random = np.random.default_rng(derive(seed, "batches", server_round))
        sizes = random.binomial(rows, self.rate, self.steps)
        return [torch.from_numpy(random.choice(rows, size, replace=False)) for size in sizes]

    def update_noise(self, federation: Federation) -> float:
        """Return the standard deviation of the noise on each entry of the update, leaving weight decay aside.

        Adam makes each step of a noisy gradient about as long as its learning rate.
        """
        if federation.algorithm == "fedavg" and federation.optimizer != "sgd":
            return federation.lr * math.sqrt(self.steps) if self.sigma else 0.0
        gains = LocalTraining(**federation.optimizing()).sgd_gains(self.steps)
        response = 1.0 if federation.one_batch else federation.lr * math.hypot(*gains)
        return self.sigma * self.settings.max_norm / self.batch * response

    def guarantee(self, steps: int) -> Guarantee | None:
        """Return the guarantee after that many steps, or None for clipping without noise."""
        if not self.sigma:
            return None
        epsilon, accountant = _epsilon(self.settings, self.sigma, self.rate, steps)
        ceiling = gaussian_ceiling(math.sqrt(steps) / self.sigma)  # which gives sampling no credit
        if steps and self.rate < 1 and epsilon <= MAX_PRV_EPSILON:
            ceiling = min(ceiling, sampled_gaussian_ceiling(self.sigma, self.rate, steps))
        return Guarantee(
            mechanism="DP-SGD",
            epsilon=epsilon,
            delta=self.settings.delta,
            unit="record",
            against="server",
            relation="one row is added to a client's data, or removed",
            conditions=["Each client's number of rows, and the encoding of the inputs, are public."],
            accounting={"accountant": accountant, "sigma": self.sigma, "sample_rate": self.rate, "steps": steps},
            ceiling=ceiling,
        )


@functools.cache
def _epsilon(settings: DpSgd, sigma: float, rate: float, steps: int) -> tuple[float, str]:
    from opacus.accountants import create_accountant  # slow, so only when asked for

    def ask(name: str) -> float:
        accountant = create_accountant(name)
        accountant.history = [(sigma, rate, steps)]
        with warnings.catch_warnings(action="ignore"):  # of RDP's orders, and of log(0) at a rate of 1
            return max(0.0, float(accountant.get_epsilon(settings.delta)))

    if not steps:
        return 0.0, settings.accountant
    if settings.accountant == "prv" and (
        _roughly(sigma, rate, steps, settings.delta) < MAX_PRV_EPSILON or ask("rdp") <= MAX_PRV_EPSILON
    ):
        with suppress(RuntimeError, ValueError):  # its rounding errors exceed a tiny δ
            if math.isfinite(tight := ask("prv")):
                return tight, "prv"
    return ask("rdp"), "rdp"


def _roughly(sigma: float, rate: float, steps: int, delta: float) -> float:
    """Estimate ε by the central limit theorem (Bu et al., 2020). This takes no time, and is no guarantee."""
    sampled = rate * math.sqrt(math.expm1(min(sigma**-2, 100)))
    return gaussian_epsilon(math.sqrt(steps) * min(sampled, 1 / sigma), delta)


@functools.cache
def _solve(settings: DpSgd, rate: float, steps: int) -> float:
    """Return the noise multiplier that spends the ε of the `settings`, to within `TOLERANCE`.

    Opacus's own search starts far away, and a call of its accountants can take a second. This one starts close by.
    """
    assert settings.epsilon
    aim, (least, most) = settings.epsilon * (1 - TOLERANCE / 2), SIGMAS

    def excess(sigma: float) -> float:
        share = math.log(max(_epsilon(settings, sigma, rate, steps)[0], 1e-9) / aim)
        return 0.0 if abs(share) < TOLERANCE / 2.1 else share

    grid = np.geomspace(least, most, 500).tolist()
    near = far = next((sigma for sigma in grid if _roughly(sigma, rate, steps, settings.delta) <= aim), most)
    factor = 1.1 if excess(near) > 0 else 1 / 1.1
    while excess(near) * excess(far) > 0 and least < far < most:
        near, far, factor = far, min(max(far * factor, least), most), factor**2
    if excess(near) * excess(far) < 0:
        far = float(brentq(excess, near, far, rtol=1e-4))
    for sigma in (far, far * 1.001, near):
        if excess(sigma) <= 0:
            return sigma
    raise InputError(f"dp_sgd: no noise is enough to certify epsilon = {settings.epsilon:g} over {steps} steps.")
