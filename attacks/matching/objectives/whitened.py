"""A misfit in which a gradient's weak directions count almost as much as its strong ones.

What all samples share fills the first few directions of a layer's gradient. What tells them apart is in the rest, which
a plain cosine hardly sees. Directions that the gradient lacks altogether weigh most, and so its hull is enforced too.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from fedsim.attacks.analysis.estimate import GradientEstimate
from fedsim.attacks.analysis.targets import TargetModel
from fedsim.attacks.matching.parts import Objective, by_restart
from fedsim.attacks.method import Schedule
from fedsim.attacks.numerics.low_rank import FLOOR
from fedsim.attacks.numerics.optimize import anneal
from fedsim.attacks.tracing.instrumented_model import Pass
from fedsim.attacks.tracing.linear_layers import Layer


class Whitener:
    """Whitens one matrix ``G``.

    On each side, its singular values σ are multiplied by ``(1 + σ²/floor²)^(-power/2)``.
    """

    def __init__(self, gradient: Tensor, noise: float = 0.0) -> None:
        self.left, self.values, basis = torch.linalg.svd(gradient.double(), full_matrices=False)
        self.right = basis.T
        self.edge = max(noise * sum(map(math.sqrt, gradient.shape)), FLOOR * self.values[0].item(), 1e-300)
        """No singular value below this stands out from noise and rounding."""

    def sides(self, floor: float, powers: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
        """Return what multiplies the deltas (m×m) and the inputs (d×d), and the whitened ``G`` that they should give.

        That one is m×d, and has unit length. `floor` is a share of the largest singular value.
        """
        ratios = 1 + (self.values / max(floor * self.values[0].item(), self.edge)).square()
        scales = [ratios ** (-power / 2) for power in powers]
        outputs, inputs = (
            torch.eye(len(axes)).to(axes) + axes * (scale - 1) @ axes.T
            for axes, scale in zip((self.left, self.right), scales, strict=True)
        )
        values = self.values * scales[0] * scales[1]
        length = values.norm() + 1e-300
        return outputs / length, inputs, self.left * (values / length) @ self.right.T

    def metric(self, floor: float, powers: tuple[float, float]) -> "Metric":
        """Return the inner product that this whitening gives."""
        outputs, inputs, target = self.sides(floor, (2 * powers[0], 2 * powers[1]))
        size = outputs.trace() / len(outputs)
        square = ((self.left.T @ target) * self.right.T).sum(1) @ self.values
        return Metric((outputs / size).float(), inputs.float(), (target / (size * square + 1e-300).sqrt()).float())


class Metric(NamedTuple):
    """The inner product ``⟨E, F⟩ = Σ E∘(PFQ)``."""

    outputs: Tensor
    """``P``, m×m."""
    inputs: Tensor
    """``Q``, d×d."""
    target: Tensor
    """``PGQ`` over the length of ``G``, m×d."""


class _Cosine(Function):
    """Computes the cosine of ``ΔᵀA`` with ``G`` in a `Metric`, for each restart, without forming ``ΔᵀA``.

    Its product with ``G`` is ``Σ Δ∘(A(PGQ)ᵀ)``, and its square is ``Σ (ΔPΔᵀ)∘(AQAᵀ)``. The derivative reuses all but
    one of the large products.
    """

    @staticmethod
    def forward(ctx: Any, deltas: Tensor, rows: Tensor, metric: Metric) -> Tensor:
        white_deltas, white_rows, toward_deltas = deltas @ metric.outputs, rows @ metric.inputs, rows @ metric.target.T
        delta_gram, row_gram = white_deltas @ deltas.mT, white_rows @ rows.mT
        square = (delta_gram * row_gram).sum((1, 2), keepdim=True).clamp(min=1e-36)
        inner = (deltas * toward_deltas).sum((1, 2), keepdim=True)
        ctx.saved = (
            deltas.detach(),
            metric,
            white_deltas,
            white_rows,
            toward_deltas,
            delta_gram,
            row_gram,
            inner,
            square,
        )
        return (inner * square.rsqrt()).flatten()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        deltas, metric, white_deltas, white_rows, toward_deltas, delta_gram, row_gram, inner, square = ctx.saved
        factor, shrink = grad.view(-1, 1, 1) * square.rsqrt(), -inner / square
        return (
            toward_deltas.baddbmm(shrink * row_gram, white_deltas).mul_(factor),
            (deltas @ metric.target).baddbmm_(shrink * delta_gram, white_rows).mul_(factor),
            None,
        )


class Whitened(Objective):
    """Measures the mean whitened cosine misfit over the linear layers, at a floor that sinks over the search."""

    def __init__(
        self,
        estimate: GradientEstimate,
        layers: list[Layer],
        restarts: int,
        powers: tuple[float, float],
        floors: Schedule,
    ) -> None:
        self.whiteners = {x: Whitener(x.augmented(estimate.gradient), estimate.noise) for x in layers}
        self.restarts, self.powers, self.floors, self.floor = restarts, powers, floors, math.nan
        self._metrics: list[Metric] = []

    def __call__(self, seen: Pass, targets: TargetModel, progress: float) -> Tensor:
        floor = anneal(self.floors, progress)
        if not abs(math.log(floor / self.floor)) < 0.2:
            self.floor, self._metrics = floor, [own.metric(floor, self.powers) for own in self.whiteners.values()]
        gradients, misfits = seen.deltas(self.whiteners, targets.output_grads(seen.outputs)), []
        for layer, gradient, metric in zip(self.whiteners, gradients, self._metrics, strict=True):
            rows, deltas = (by_restart(part, self.restarts) for part in (seen.rows(layer), gradient))
            misfits.append(1 - _Cosine.apply(deltas, rows, metric))
        return torch.stack(misfits).mean(0)
