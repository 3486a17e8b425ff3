"""The misfit for a pruned or quantised gradient: how far a guess's entries lie outside their intervals.

The defense destroys the weak directions that `Whitened` raises. The few strong ones survive, and are damped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fedsim.attacks.analysis.estimate import GradientEstimate
from fedsim.attacks.analysis.targets import TargetModel
from fedsim.attacks.matching.parts import Objective, by_restart
from fedsim.attacks.method import Schedule
from fedsim.attacks.numerics.low_rank import decompose
from fedsim.attacks.numerics.optimize import anneal
from fedsim.attacks.tracing.instrumented_model import Pass
from fedsim.attacks.tracing.linear_layers import Layer

STRONG = 16
"""The number of strong directions that are damped."""
FLOOR_FACTOR = 30.0
"""The factor on the floor that a whole gradient would get."""
PULL = 0.1
"""The share by which the target is pulled toward what was received.

Within wide intervals alone, many wrong batches fit.
"""


class Bounded(Objective):
    """Measures the misfit within intervals. Each layer's scale is fitted on the entries that are not zero."""

    def __init__(
        self,
        estimate: GradientEstimate,
        layers: list[Layer],
        restarts: int,
        powers: tuple[float, float],
        floors: Schedule,
    ) -> None:
        self.blocks, self.restarts, self.floors = {x: _Block(estimate, x, powers) for x in layers}, restarts, floors

    def __call__(self, seen: Pass, targets: TargetModel, progress: float) -> Tensor:
        gradients, misfits = seen.deltas(self.blocks, targets.output_grads(seen.outputs)), []
        for (layer, block), gradient in zip(self.blocks.items(), gradients, strict=True):
            rows, deltas = (by_restart(part, self.restarts) for part in (seen.rows(layer), gradient))
            misfits.append(_Outside.apply(deltas, rows, block, FLOOR_FACTOR * anneal(self.floors, progress)))
        return torch.stack(misfits).mean(0)


class _Block:
    def __init__(self, estimate: GradientEstimate, layer: Layer, powers: tuple[float, float]) -> None:
        assert estimate.intervals
        sides = [layer.augmented(own) for own in (estimate.gradient, estimate.intervals.low, estimate.intervals.high)]
        target, low, high = ((side.double() / sides[0].double().norm()).float() for side in sides)
        self.sent, self.powers, self.pulled = (target != 0).float(), powers, PULL * target
        self.low, self.high = (1 - PULL) * low, (1 - PULL) * high
        strong = decompose(target, STRONG).leading(STRONG)
        self.left, self.values, self.basis = strong.left.float(), strong.values.float(), strong.basis.float()


class _Outside(Function):
    """Computes each restart's misfit for the gradient ``ΔᵀA``. For a whole update it is about one minus the cosine.

    The misfit is ``Σ E∘(PEQ)`` for the errors ``E``, where ``P`` and ``Q`` differ from the identity only in the strong
    directions. Written out, it and its derivative take few passes over the gradient.
    """

    @staticmethod
    def forward(ctx: Any, deltas: Tensor, rows: Tensor, block: _Block, floor: float) -> Tensor:
        guess = deltas.mT @ rows
        kept = guess * block.sent
        scale = torch.linalg.vector_norm(kept, dim=(1, 2), keepdim=True).clamp(min=1e-30).reciprocal()
        guess.mul_(scale * (1 - PULL))
        errors = guess.clamp(block.low, block.high).add_(block.pulled).sub_(guess, alpha=1 / (1 - PULL))
        ratios = 1 + (block.values / (floor * block.values[0])).square()
        on_outputs, on_inputs = (ratios**-power for power in block.powers)
        whole = 1 - (block.values.square() * (1 - on_outputs * on_inputs)).sum()
        left, basis = block.left * (on_outputs - 1), (on_inputs - 1)[:, None] * block.basis
        along_left, plain = block.left.T @ errors, errors @ block.basis.T
        along_basis = plain + left @ (along_left @ block.basis.T)
        square = torch.linalg.vector_norm(errors, dim=(1, 2)).square()
        square = square + (along_left.square().sum(2) * (on_outputs - 1)).sum(1)
        square = square + (along_basis * plain * (on_inputs - 1)).sum((1, 2))
        ctx.saved = deltas.detach(), rows.detach(), errors, kept, scale, whole, left, along_left, along_basis, basis
        misfit: Tensor = square / (2 * whole)
        return misfit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        deltas, rows, errors, kept, scale, whole, left, along_left, along_basis, basis = ctx.saved
        toward_deltas = (rows @ errors.mT).baddbmm_(rows @ basis.T, along_basis.mT) + rows @ along_left.mT @ left.T
        along = (toward_deltas * deltas).sum((1, 2), keepdim=True) * scale * scale
        toward_rows = (deltas @ errors).baddbmm_(deltas @ left, along_left) + deltas @ along_basis @ basis
        factor = -grad.view(-1, 1, 1) * scale / whole
        return (
            (toward_deltas - along * (rows @ kept.mT)) * factor,
            (toward_rows - along * (deltas @ kept)) * factor,
            None,
            None,
        )
