"""Matches gradients in the coordinates of a hull. The first layer then costs m·B² a step, not m·d·B.

The inputs are ``[X, 1] = coordinates @ basis``, of B×r and r×(d + 1), so the gradient must span their hull. This is the
hard constraint of "Gradient Inversion through Linear and Affine Subspace Constraints" (arXiv 2611.13976), with its
penalty on later layers' distance from their hulls. We whiten the gradients by half, blur the ReLU masks, and penalise
the inputs' length in place of their total variation.
"""

from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.analysis.estimate import GradientEstimate
from fedsim.attacks.analysis.label_recovery import output_layer
from fedsim.attacks.analysis.targets import guess_targets
from fedsim.attacks.matching.objectives.distance import Term
from fedsim.attacks.matching.priors.hulls import Hulls
from fedsim.attacks.method import Schedule, tunable
from fedsim.attacks.methods.exact.factorization import LayerFactorization
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Variable, anneal, minimise
from fedsim.attacks.tracing.linear_layers import Layer, with_bias_column
from fedsim.attacks.tracing.surrogate_gradients import Softness


class Matched(NamedTuple):
    coordinates: Tensor
    deltas: Tensor
    """The deltas that the head sends back for these coordinates."""
    misfit: float


class _Later:
    """Measures the cosine misfit of a later layer's gradient, with its weak directions raised on both sides."""

    def __init__(self, estimate: GradientEstimate, layer: Layer) -> None:
        self.layer, spectrum = layer, estimate.spectrum(layer).leading(estimate.samples)
        values = (spectrum.values / (0.3 * spectrum.values.median() + 1e-300)).clamp(min=1).float()
        self._outputs = spectrum.left.float(), values**-0.25 - 1
        self._inputs = spectrum.basis.T.float(), values**-0.5 - 1
        gradient = F.normalize(layer.augmented(estimate.gradient).flatten(), dim=0, eps=1e-300).float()
        gradient = gradient.view(len(spectrum.left), -1)
        self._term = Term(_shrink(_shrink(gradient, *self._inputs).T, *self._outputs).T.contiguous())

    def __call__(self, deltas: Tensor, inputs: Tensor) -> Tensor:
        inputs = with_bias_column(inputs, self.layer.bias)
        inner, square = self._term.factored(_shrink(deltas, *self._outputs)[None], _shrink(inputs, *self._inputs)[None])
        misfit: Tensor = 1 - inner[0] / (square[0] * self._term.square.float() + 1e-30).sqrt()
        return misfit


def _shrink(rows: Tensor, axes: Tensor, changes: Tensor) -> Tensor:
    return torch.addmm(rows, rows @ axes * changes, axes.T)


@tunable
class CoordinateMatching:
    """Gradient matching in the coordinates of a hull."""

    lr: NonNegativeFloat = 0.3
    """The coordinates' learning rate, before it is divided by the fourth root of the batch size."""
    label_lr: NonNegativeFloat = 0.05
    """The learning rate of the labels, or of the output deltas."""
    mask_width: Schedule = (0.5, 0.015)
    """The `Softness.width` of the masks, from the first step to the last.

    A hull has too few unknowns to fit the masks with artefacts, so here their soft derivative has full gain.
    """
    mask_blur: NonNegativeFloat = 0.5
    """The `Softness.blur` of the masks."""
    shrinkage: NonNegativeFloat = 0.22
    """The weight of the inputs' squared length for each unit of misfit.

    Blurred masks would otherwise be sharpened by inflating the inputs.
    """
    max_later: NonNegativeInt = 2
    """The most later layers whose gradients are matched too."""

    def match(self, factors: LayerFactorization, samples: int, steps: int, deadline: Deadline) -> Matched:
        """Return coordinates (`samples` × r) that match the gradients of the factorised layer and the next ones.

        The misfit is a cosine, half whitened and with blurred masks.
        """
        estimate, head = factors.estimate, factors.head(samples)
        turn, values, axes = (part.float() for part in torch.linalg.svd(factors.right))
        values = values / values.norm()
        whiten = axes.T * values.rsqrt()
        target = F.normalize((factors.left.float() @ turn * values.sqrt()).flatten(), dim=0)
        rows = factors.rows.float()
        centre, spread = torch.zeros_like(values), values[:, None] * axes * factors.size
        if factors.last is not None:
            last = factors.last.float()
            centre = last / last.dot(last)
            spread = spread - torch.outer(spread @ last, centre)
        hulls = Hulls(estimate, affine=factors.last is not None)
        above = [x for x in estimate.linear_layers() if x.rows == 1 and x is not output_layer(estimate)]
        above = above[above.index(factors.layer) + 1 :] if factors.layer in above and not estimate.intervals else []
        later = [_Later(estimate, layer) for layer in above[: self.max_later]]
        raw = (0.1 * torch.randn(samples, factors.rank)).to(rows.device)

        with torch.no_grad():  # makes any dropout masks
            head.forward(factors.preactivations(centre + raw @ spread))
        targets = guess_targets(estimate, factors.network, samples, self.label_lr)

        def evaluate(progress: float) -> tuple[Tensor, Tensor, Tensor]:
            coordinates = centre + raw @ spread
            z = factors.preactivations(coordinates)
            seen = head.forward(z, Softness(anneal(self.mask_width, progress), blur=self.mask_blur))
            sites = [z, *(seen.preactivations[part.layer.weight] for part in later)]
            output_grads = targets.output_grads(seen.outputs)
            deltas, *others = torch.autograd.grad(seen.outputs, sites, output_grads, create_graph=True)
            guess = ((deltas * rows).T @ (coordinates @ whiten)).flatten()
            misfit = 1 - guess @ target / guess.norm()
            lengths = (coordinates / factors.size).square().sum()
            loss = misfit + hulls(seen) + self.shrinkage * misfit.detach() * lengths / samples
            for part, later_deltas in zip(later, others, strict=True):
                loss = loss + part(later_deltas.flatten(1), seen.inputs[part.layer.weight].flatten(1)) / len(later)
            return loss, misfit, deltas

        variables = [Variable(raw, self.lr / max(samples, 8) ** 0.25), *targets.variables]
        variables += factors.network.mask_variables()
        minimise(lambda progress: evaluate(progress)[:2], variables, steps, deadline, replay=True)
        _, misfit, deltas = evaluate(1.0)
        return Matched(torch.addmm(centre, raw.detach(), spread).double(), deltas.detach(), misfit.item())
