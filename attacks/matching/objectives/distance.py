"""Measures how far the gradient of a guess is from the observed one. Every tensor leads with an axis of restarts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import Function

from fedsim.attacks.analysis.estimate import GradientEstimate, Noise
from fedsim.attacks.analysis.targets import TargetModel
from fedsim.attacks.matching.parts import Objective, by_restart
from fedsim.attacks.numerics.recording import Occasionally
from fedsim.attacks.tracing.instrumented_model import Network, Pass
from fedsim.attacks.tracing.linear_layers import Layer
from fedsim.core.tensors import norm

Distance = Literal["cosine", "l2", "hybrid"]

_IMPUTE_EVERY = 4
"""The number of steps between refreshes of the entries that are known only up to an interval."""


@dataclass
class Term:
    """One block of the observed gradient."""

    target: Tensor
    bounds: Sequence[Tensor] = ()
    """The lowest and the highest value of each entry, where entries are uncertain."""
    factors: tuple[Tensor, Tensor] | None = None
    """The `left` and `basis` for which ``target = left @ basis``, where its rank is low."""

    def __post_init__(self) -> None:
        self.target, self._at_times = self.target.clone() if self.bounds else self.target, Occasionally(_IMPUTE_EVERY)
        self.square = torch.linalg.vector_norm(self.target, dtype=torch.float64).square()

    def impute(self, guess: Callable[..., Tensor], *factors: Tensor) -> None:
        """At times move each uncertain entry to the `guess` of the `factors`, within its interval (a step of EM)."""

        @torch.no_grad()
        def move() -> None:
            torch.clamp(guess(*factors), self.bounds[0], self.bounds[1], out=self.target)
            self.square.copy_(torch.linalg.vector_norm(self.target, dim=-1).double().square().sum())

        if self.bounds:
            self._at_times(move)

    def formed(self, guess: Tensor) -> Tensor:
        """Return ``⟨guess, target⟩`` and ``‖guess‖²``, as 2 × restarts."""
        products: Tensor = _Formed.apply(guess.flatten(1), self.target.flatten())
        return products

    def factored(self, deltas: Tensor, inputs: Tensor) -> Tensor:
        """Return the same for ``ΔᵀA``, from `deltas` (restarts × rows × m) and `inputs` (restarts × rows × d).

        ``⟨ΔᵀA, G⟩ = Σ Δ∘(AGᵀ)`` and ``‖ΔᵀA‖² = Σ (ΔΔᵀ)∘(AAᵀ)``, so the gradient need never be formed.
        """
        rows, (outputs, width) = deltas.shape[1], self.target.shape
        if rows * (outputs + width) > outputs * width:
            return self.formed(deltas.mT @ inputs)
        products: Tensor = _Factored.apply(deltas, inputs, self.factors or (None, self.target))
        return products


class _Formed(Function):
    """Computes the product with the target and the squared norm.

    Written out, the derivative is one pass over memory.
    """

    @staticmethod
    def forward(ctx: Any, guess: Tensor, target: Tensor) -> Tensor:
        ctx.saved = guess.detach(), target
        return torch.stack([(guess * target).sum(1), guess.square().sum(1)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        guess, target = ctx.saved
        return (guess * (2 * grad[1, :, None])).addr_(grad[0], target), None


class _Factored(Function):
    """Computes the same two numbers for ``ΔᵀA`` and a target ``left @ basis``. A `left` of None is the identity."""

    @staticmethod
    def forward(ctx: Any, deltas: Tensor, inputs: Tensor, target: tuple[Tensor | None, Tensor]) -> Tensor:
        left, basis = target
        on_left, on_basis = deltas if left is None else deltas @ left, (basis @ inputs.mT).mT
        delta_gram, input_gram = deltas @ deltas.mT, inputs @ inputs.mT
        ctx.saved = deltas.detach(), inputs.detach(), left, basis, on_left.detach(), on_basis, delta_gram, input_gram
        return torch.stack([(on_left * on_basis).sum((1, 2)), (delta_gram * input_gram).sum((1, 2))])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        deltas, inputs, left, basis, on_left, on_basis, delta_gram, input_gram = ctx.saved
        inner, square = grad[0, :, None, None], 2 * grad[1, :, None, None]
        toward_deltas = inner * on_basis if left is None else inner * on_basis @ left.T
        toward_inputs = (inner * on_left @ basis).baddbmm_(square * delta_gram, inputs)
        return toward_deltas.baddbmm(square * input_gram, deltas), toward_inputs, None


class Misfit(Objective):
    """The distance of a guess's gradient from the observed one: 0 for a perfect match, about 1 for an unrelated one."""

    def __init__(
        self,
        estimate: GradientEstimate,
        network: Network,
        restarts: int = 1,
        *,
        distance: Distance = "cosine",
        per_layer: bool = False,
        masked: bool = True,
    ) -> None:
        self.estimate, self.network, self.restarts = estimate, network, restarts
        self.distance, self.per_layer = distance, per_layer
        self.unit = norm(estimate.gradient)
        """Everything is divided by this, so that float32 serves an update of any size."""
        intervals = estimate.intervals if masked else None
        sources = [estimate.gradient, *([intervals.low, intervals.high] if intervals else [])]
        gradient, *bounds = ({key: (value / self.unit).float() for key, value in s.items()} for s in sources)
        self.terms: list[Term] = []
        for layer in estimate.structure.layers:
            self.terms.append(Term(layer.augmented(gradient), list(map(layer.augmented, bounds)), self._factors(layer)))
        self.terms += [Term(gradient[key], [side[key] for side in bounds]) for key in estimate.structure.others]
        self.scale = torch.ones((), device=estimate.device)
        """The factor by which the guess's gradient must be multiplied to fit, as last measured."""

    def __call__(self, seen: Pass, targets: TargetModel, progress: float = 1.0) -> Tensor:
        layers, restarts = self.estimate.structure.layers, self.restarts
        output_grads = targets.output_grads(seen.outputs, len(seen.batch) // restarts)
        gradients = seen.deltas(layers, output_grads, self.network.others)
        products = []
        for index, (term, gradient) in enumerate(zip(self.terms, gradients, strict=True)):
            if index < len(layers) and layers[index].is_linear:
                inputs, deltas = (by_restart(part, restarts) for part in (seen.rows(layers[index]), gradient))
                term.impute(lambda left, right: (self.scale * left[0].T) @ right[0], deltas, inputs)
                products.append(term.factored(deltas, inputs))
                continue
            guess = self._convolution(layers[index], seen, gradient) if index < len(layers) else gradient[None]
            term.impute(torch.mul, self.scale, guess[0])
            products.append(term.formed(guess))
        return self._combine(*torch.stack(products, dim=2))

    def _combine(self, inner: Tensor, square: Tensor) -> Tensor:
        """Return each restart's misfit from ``⟨guess, target⟩`` and ``‖guess‖²``, which are restarts × terms."""
        target = torch.stack([term.square for term in self.terms])
        if self.per_layer:
            weights = 1 / (target + 1e-4 * target.mean())
            inner, square, target = inner * weights, square * weights, target * weights
        inner, square, target = inner.double().sum(1), square.double().sum(1) + 1e-30, target.sum()
        cosine = inner / (square * target).sqrt()
        if self.terms[0].bounds:
            self.scale.copy_((target / square[0].detach()).sqrt() * cosine[0].detach().clamp(min=0.1))
        if self.distance == "cosine":
            return 1 - cosine
        # Clipping or an unknown learning rate hides the scale, and the best one is then fitted.
        scale = 1 / self.unit if self.estimate.scaled else (inner / square).abs().detach()
        distance = (target - 2 * scale * inner + scale**2 * square) / (2 * target)
        return distance if self.distance == "l2" else (distance + 1 - cosine) / 2

    def _convolution(self, layer: Layer, seen: Pass, deltas: Tensor) -> Tensor:
        parts = zip(seen.inputs[layer.weight].chunk(self.restarts), deltas.chunk(self.restarts), strict=True)
        guesses = [layer.gradient(*part, self.network.tensors[layer.weight]) for part in parts]
        return torch.stack(guesses) if self.restarts > 1 else guesses[0][None]

    def _factors(self, layer: Layer) -> tuple[Tensor, Tensor] | None:
        estimate = self.estimate
        if not estimate.is_intact(Noise.NONE) or layer not in estimate.linear_layers():
            return None
        if 4 * estimate.samples * layer.rows > min(layer.matrix(estimate.gradient[layer.weight]).shape):
            return None
        spectrum = estimate.spectrum(layer)
        if not spectrum.clean or 4 * len(spectrum.values) > len(spectrum.left):
            return None
        return (spectrum.left * spectrum.values / self.unit).float(), spectrum.basis.float()
