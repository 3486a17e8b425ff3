"""Finds the mixing matrix of a `LayerFactorization`: the basis in which the layer's gradient falls apart into samples.

Three terms pull on it. *Violation*: a delta must be zero wherever its own input leaves the ReLU off.
*Disagreement*: a delta must be one that the layers above can send back for that input. *Spread*: a
log-determinant keeps two columns from settling on the same sample.

The violation uses the same zeros as SPEAR (Dimitrov et al., 2024), and needs a ReLU. SPEAR samples columns and chooses
among them greedily, while we move all of the r×r matrix at once, by Adam.
"""

import math
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.method import Schedule, tunable
from fedsim.attacks.methods.exact.coordinate_matching import Matched
from fedsim.attacks.methods.exact.factorization import LayerFactorization
from fedsim.attacks.methods.exact.leaky_relu import fit_slopes
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Variable, minimise

SOLVED = 3e-3
"""A sample with a smaller error is taken as found."""
ERROR_PER_MISFIT = 2.0
"""The factor that puts matching's misfit on the scale of `Unmixed.errors`, so equal figures mean about equal images."""
DRIFT = 0.05
"""Over several local steps, the share of a sample's off units that may have been on at some step."""
VANISHING = 1e-3
"""The share of a delta's typical entry below which an entry counts as zero."""
SPARE_UNITS = 8
"""The fewest off units that a sample needs beyond the r - 1 that any vector can be made to vanish on."""
MAX_ALIGNED = 128
"""The most model outputs for which `Unmixer.align` runs. Each costs a backward pass."""


@tunable
class Unmixing:
    """The settings of the search for the mixing matrix."""

    lr: NonNegativeFloat = 0.07
    """The learning rate of the mixing matrix, from a random start."""
    warm_lr: NonNegativeFloat = 0.02
    """The learning rate from a start that is roughly right."""
    refine_lr: NonNegativeFloat = 0.005
    """The learning rate of the local search on disagreement alone."""
    spread: Schedule = (0.45, 0.05)
    """The log-determinant's weight, from the first step to the last."""
    off_width: NonNegativeFloat = 0.15
    """The width over which a unit comes to count as off at first, in standard deviations of its margin."""
    off_caution: float = 0.7
    """The shift of that threshold, in widths.

    A unit near it is more likely taken for on, since calling an on unit off does the harm.
    """
    polish_steps: NonNegativeInt = 14
    """The number of steps of inverse iteration in a polish."""
    polish_width: PositiveFloat = 0.05
    """The same width as `off_width`, at the first step of a polish."""
    slope_rounds: NonNegativeInt = 5
    """The most times that a leaky activation's slopes are renewed in one exact step."""


@dataclass(frozen=True)
class Unmixed:
    mixing: Tensor
    """The r×r mixing matrix, with a column of unit length for each sample."""
    coordinates: Tensor
    errors: Tensor
    """The distance of each sample's delta from one that its input allows, from 0 to about 1."""
    output_deltas: Tensor | None = None

    @property
    def error(self) -> float:
        """The geometric mean of the errors, in which every exact sample counts."""
        return self.errors.nan_to_num(1.0).clamp(min=1e-7).log().mean().exp().item()


def error_of(found: Unmixed) -> float:
    return found.error


class Unmixer:
    def __init__(self, settings: Unmixing, factors: LayerFactorization) -> None:
        self.settings, self.factors, self.head = settings, factors, factors.head(factors.rank)
        self.units = int(factors.live.sum())
        self.left = factors.left.float() * math.sqrt(self.units)
        self.right, self.rows = (factors.right / factors.right.norm()).float(), factors.rows.float()
        self.last = None if factors.last is None else factors.last.float()

    def random(self) -> Tensor:
        mixing: Tensor = torch.linalg.qr(torch.randn(self.factors.rank, self.factors.rank))[0]
        return mixing.to(self.left.device)

    def adopt(self, matched: Matched) -> Unmixed:
        """Take matching's inputs with its deltas. Each is far better than what the other implies through the mixing."""
        mixing = F.normalize(self.factors.left.T @ (matched.deltas * self.factors.rows).T, dim=0, eps=1e-300)
        errors = mixing.new_full((len(mixing),), max(ERROR_PER_MISFIT * matched.misfit, 2 * SOLVED))
        return Unmixed(mixing, matched.coordinates, errors)

    def separate(
        self,
        start: Tensor,
        steps: int,
        deadline: Deadline,
        *,
        agreement: bool = False,
        warm: bool = False,
        frozen: Tensor | None = None,
    ) -> Unmixed:
        """Search globally from the r×r matrix `start`, holding the columns that are `frozen`.

        No derivative flows through the inputs: it would teach them to switch units on.
        """
        raw, settings, factors = start.float().clone().contiguous(), self.settings, self.factors
        outputs = F.normalize(torch.randn(factors.rank, math.prod(factors.estimate.structure.outputs))).to(raw.device)
        agreement, (first, last) = agreement or not factors.sharp, settings.spread

        def objective(progress: float) -> tuple[Tensor, Tensor]:
            progress = 0.5 + progress / 2 if warm else progress
            mixing = F.normalize(raw if frozen is None else torch.where(frozen, start.float(), raw), dim=0)
            deltas = (self.left @ mixing).T
            with torch.no_grad():
                coordinates = self._coordinates(mixing, longest=2 * 10**progress)
            loss = -(first + (last - first) * progress) * torch.linalg.slogdet(mixing)[1] / len(raw)
            if factors.gate:
                depths = -self._margins(coordinates) / (settings.off_width * (1 - progress) + 0.02)
                off = torch.sigmoid((depths - settings.off_caution).clamp(-15, 15)) * factors.live
                loss = loss + ((deltas.abs() * off).sum(1) / off.sum(1)).mean()
            if agreement:
                loss = loss + (self._disagreement(deltas, coordinates, outputs) / 2 + 0.01).sqrt().mean()
            return loss, torch.ones(1)

        variables = [Variable(raw, settings.warm_lr if warm else settings.lr, _unit_columns)]
        if agreement:
            variables += [Variable(outputs, 0.1, _unit_rows), *factors.network.mask_variables()]
        minimise(objective, variables, steps, deadline, replay=True)
        mixing = raw if frozen is None else torch.where(frozen, start, raw)
        return self.assess(mixing.detach(), outputs.detach() if agreement else None)

    def refine(self, start: Unmixed, steps: int, deadline: Deadline) -> Unmixed:
        """Search locally, on disagreement alone. That is zero at the truth for any activation."""
        raw = start.mixing.float().clone().contiguous()
        assert start.output_deltas is not None
        outputs = start.output_deltas.clone()

        def objective(progress: float) -> tuple[Tensor, Tensor]:
            mixing = F.normalize(raw, dim=0)
            errors = self._disagreement((self.left @ mixing).T, self._coordinates(mixing), outputs)
            return (errors + 0.01 * 1e-6**progress).sqrt().mean(), 1e3 * errors.max()[None]

        lr = self.settings.refine_lr
        variables = [Variable(raw, lr, _unit_columns), Variable(outputs, 2 * lr, _unit_rows)]
        minimise(objective, variables + self.factors.network.mask_variables(), steps, deadline, replay=True)
        return self.assess(raw.detach(), outputs.detach())

    def polish(self, start: Unmixed, deadline: Deadline) -> Unmixed:
        """Take the exact step for ReLUs: with the masks nearly right, a delta is the null vector of its off rows.

        Reweighted inverse iteration finds it to rounding, and forgives the few units whose mask is wrong. A sample that
        leaves fewer units off than there are samples has many null vectors, so its column is aligned instead.
        """
        left, mixing = self.factors.left * math.sqrt(self.units), start.mixing.double()
        margins = self._margins(start.coordinates)
        for step in range(self.settings.polish_steps):
            if not deadline.left:
                break
            off = (
                torch.sigmoid((-margins / (self.settings.polish_width * 0.8**step) - 1).clamp(-15, 15))
                + 0.02 * 0.6**step
            )
            weights = off / ((left @ mixing).T.abs() + 0.05 * 0.4**step) ** 1.5
            normal = torch.stack([(left.T * row) @ left for row in weights])
            mixing = F.normalize(torch.linalg.solve_ex(normal, mixing.T)[0]).T
        vanishing = ((left[self.factors.live] @ mixing).abs() < VANISHING).sum(0)
        loose = _strayed(mixing, start.mixing) | (vanishing < self.factors.rank + SPARE_UNITS)
        polished = self.assess(mixing, start.output_deltas)
        if not loose.any():
            return polished
        mended = self.align(self.assess(torch.where(loose, start.mixing, mixing), None), deadline, only=loose)
        return min(polished, mended, key=error_of)

    def follow_slopes(self, start: Unmixed, deadline: Deadline) -> Unmixed:
        """Take the exact step where off units leak.

        Each round renews the slopes, and `align` finds the output deltas.
        """
        mixing, coordinates = start.mixing, start.coordinates
        for _ in range(self.settings.slope_rounds):
            fitted = fit_slopes(self.factors, self.head, mixing, coordinates, deadline)
            if fitted is None:
                return start
            moved = (fitted * mixing).sum(0).abs()
            mixing = torch.where(_strayed(fitted, mixing), mixing, fitted)
            coordinates = self._coordinates(mixing)
            if moved.min() > 1 - 1e-9:
                break
        return self.align(self.assess(mixing, start.output_deltas), deadline)

    def align(self, start: Unmixed, deadline: Deadline, only: Tensor | None = None) -> Unmixed:
        """Take the exact step for any activation.

        The head can return only a few deltas for an input: the span of its Jacobian. The true one is where that span
        meets the gradient's column space.
        """
        result, outputs = start, math.prod(self.factors.estimate.structure.outputs)
        for _ in range(8 if outputs <= MAX_ALIGNED and outputs + self.factors.rank < self.units / 2 else 0):
            if not deadline.left:
                break
            z = self.factors.preactivations(result.coordinates.float()).requires_grad_()
            totals = self.head.forward(z).outputs.flatten(1).sum(0)
            spans, triangles = torch.linalg.qr(self.factors.jacobians(totals, z))
            columns, _, within = torch.linalg.svd(self.factors.left.T @ spans, full_matrices=False)
            output_deltas = (torch.linalg.pinv(triangles) @ within[:, 0, :, None])[:, :, 0]
            mixing = columns[:, :, 0].T if only is None else torch.where(only, columns[:, :, 0].T, result.mixing)
            result = self.assess(mixing, F.normalize(output_deltas).float())
            start = min(start, result, key=error_of)
        return start

    def assess(self, mixing: Tensor, outputs: Tensor | None) -> Unmixed:
        """Return the samples that `mixing` (r×r) gives, with their errors.

        Without a ReLU these need the output deltas.
        """
        mixing = F.normalize(mixing.double(), dim=0)
        coordinates = self._coordinates(mixing)
        deltas = (self.factors.left @ mixing).T * math.sqrt(self.units)
        if self.factors.rank == 1:
            errors = deltas.new_zeros(1)
        elif self.factors.sharp:
            off = (self._margins(coordinates) < 0) & self.factors.live
            violations = (deltas.abs() * off).sort(dim=1, descending=True).values
            forgiven = off.sum(1, keepdim=True) * (0 if self.factors.estimate.one_step else DRIFT)
            errors = (violations * (torch.arange(off.shape[1], device=off.device) >= forgiven)).sum(1) / off.sum(1)
        else:
            assert outputs is not None
            errors = self._disagreement(deltas.float(), coordinates.float(), outputs).detach().sqrt()
        return Unmixed(mixing, coordinates, errors.nan_to_num(1.0), outputs)

    def _coordinates(self, mixing: Tensor, longest: float = 100.0) -> Tensor:
        """Return each sample's coordinates, at most `longest` times the typical length."""
        factors, exact = self.factors, mixing.dtype == torch.float64
        right = factors.right if exact else self.right
        coordinates: Tensor = torch.linalg.solve_ex(mixing, right)[0].nan_to_num(1.0, 1.0, 1.0)
        lengths = coordinates.norm(dim=1)
        if factors.last is not None and self.last is not None:
            weights = coordinates @ (factors.last if exact else self.last)
            least = lengths / (longest * factors.size)
            return coordinates / torch.maximum(weights.abs(), least).copysign(weights)[:, None]
        # Without a bias nothing fixes a sample's length, and its sign is the one that leaves its delta's units on.
        with torch.no_grad():
            votes = (factors.left.to(mixing) @ mixing).T.square() * (coordinates @ factors.planes.to(mixing).T).sign()
        return coordinates.mul((factors.size / lengths).copysign(votes.sum(1))[:, None])

    def _margins(self, coordinates: Tensor) -> Tensor:
        """Return how far each unit is from switching, in its own standard deviations over the batch."""
        margins = F.normalize(self.factors.margins(coordinates))
        spread = (margins - margins.mean(0) * (len(margins) > 3)).square().mean(0).sqrt()
        return margins.div(spread + 1e-12)

    def _disagreement(self, deltas: Tensor, coordinates: Tensor, outputs: Tensor) -> Tensor:
        """Return the squared distance between unit vectors: each implied delta, and the head's for `outputs`."""
        z = self.factors.preactivations(coordinates).requires_grad_()
        seen = self.head.forward(z)
        (returned,) = torch.autograd.grad(seen.outputs, z, outputs.view(seen.outputs.shape), create_graph=True)
        returned, implied = F.normalize(returned * self.rows, eps=1e-30), deltas / math.sqrt(self.units)
        signs = (returned * implied).sum(1, keepdim=True).sign().detach()
        return returned.sub(implied * signs).square().sum(1)


def _strayed(mixing: Tensor, before: Tensor) -> Tensor:
    """Return whether each column has moved onto the sample of another, which itself moved less."""
    overlaps, kept = (mixing.T @ mixing).abs().fill_diagonal_(0), (mixing * before).sum(0).abs()
    return ((overlaps > 0.999) & (kept[:, None] <= kept)).any(1)


def _unit_columns(matrix: Tensor) -> None:
    matrix.div_(matrix.norm(dim=0))


def _unit_rows(matrix: Tensor) -> None:
    matrix.div_(matrix.norm(dim=1, keepdim=True))
