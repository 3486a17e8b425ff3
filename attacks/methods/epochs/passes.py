"""Runs the user's model at the weights of any round, and returns the factors of its linear layers' gradients."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from fedsim.attacks.tracing.intercept import DROPOUTS, Call, intercept
from fedsim.attacks.tracing.linear_layers import Layer, with_bias_column
from fedsim.attacks.tracing.surrogate_gradients import Softness, soft_rectifier
from fedsim.core.products import linear, product
from fedsim.core.tensors import Tensors

DROPOUT_BLUR = 0.5
"""The width of the sigmoid that is a ReLU's mean mask, for each standard deviation of noise that dropout gave it."""

OutputDeltas = Callable[[Tensor], Tensor]
"""A function from the outputs of N records to the gradient of each one's own loss there."""


@dataclass(frozen=True)
class Factors:
    """A linear layer's inputs ``A`` (N × d) and deltas ``Δ`` (N × m). Record i has the gradient ``Δᵢᵀ[Aᵢ, 1]``."""

    inputs: Tensor
    deltas: Tensor
    bias: bool

    @property
    def rows(self) -> Tensor:
        """``[A, 1]``, or ``A`` where the layer has no bias."""
        return with_bias_column(self.inputs, self.bias)

    def gradient(self) -> Tensor:
        """Return the sum of the records' gradients, as ``[G, g]``."""
        matrix = product(self.deltas.T, self.inputs)
        return torch.cat([matrix, self.deltas.sum(0)[:, None]], 1) if self.bias else matrix

    def weighted(self, weights: Tensor) -> "Factors":
        """Return the factors with each record's gradient multiplied by one of the `weights` (N × 1)."""
        each = len(self.deltas) // len(weights)
        return Factors(self.inputs, self.deltas * weights.repeat_interleave(each, 0), self.bias)

    def squared_norms(self) -> Tensor:
        """Return the squared norm of each record's gradient, as N × 1."""
        return self.deltas.square().sum(1, keepdim=True) * (self.inputs.square().sum(1, keepdim=True) + self.bias)

    def mean_square(self) -> float:
        """Return the mean square of an entry of a record's gradient."""
        return (self.squared_norms().mean() / (self.deltas.shape[1] * (self.inputs.shape[1] + self.bias))).item()


@dataclass(frozen=True)
class Batches:
    """How much each record counts in a pass. Records that lie together form a batch, which has its own statistics."""

    weights: Tensor
    """The weight of each record's loss, as N × 1."""
    sizes: Sequence[int]


class Probe:
    """One copy of the model, which takes its weights from a mapping and so serves every round.

    With a `stand_in` for the model's inputs, the records are not inputs of the model but of the first of the `layers`.
    Dropout's masks are unknown and differ from round to round. So it is left out, and later ReLUs are blurred instead.
    """

    def __init__(self, model: nn.Module, layers: Sequence[Layer], stand_in: Tensor | None = None) -> None:
        self.model, self.layers, self.stand_in = copy.deepcopy(model).requires_grad_(False), layers, stand_in
        tensors = (*self.model.named_parameters(), *self.model.named_buffers())
        self._names = {id(tensor): key for key, tensor in tensors}

    def factors(
        self,
        records: Tensor,
        weights: Mapping[str, Tensor],
        at_outputs: OutputDeltas,
        batches: Batches | None = None,
        softness: Softness | None = None,
    ) -> list[Factors]:
        """Return each layer's factors. With a `softness` they can be differentiated, and otherwise they are plain."""
        with torch.enable_grad():
            records = records if records.requires_grad else records.detach().requires_grad_()
            run = _Run(self, weights, records, batches, softness)
            outputs = intercept(self.model, (records if self.stand_in is None else self.stand_in).clone(), run)
            sites, seeds = [run.preactivations[layer.weight] for layer in self.layers], at_outputs(outputs)
            seeds = seeds * _beside(batches.weights, seeds) if batches else seeds
            deltas = torch.autograd.grad(outputs, sites, seeds, create_graph=bool(softness), materialize_grads=True)
        inputs = (run.inputs[layer.weight] if softness else run.inputs[layer.weight].detach() for layer in self.layers)
        return [
            Factors(own.flatten(0, -2), delta.flatten(0, -2), bool(layer.bias))
            for layer, own, delta in zip(self.layers, inputs, deltas, strict=True)
        ]

    def outputs(self, records: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        inputs = records if self.stand_in is None else self.stand_in
        with torch.no_grad():
            return intercept(self.model, inputs.clone(), _Run(self, weights, records))


@dataclass
class _Run:
    """Makes the calls of one forward pass."""

    probe: Probe
    weights: Mapping[str, Tensor]
    records: Tensor
    batches: Batches | None = None
    softness: Softness | None = None
    inputs: Tensors = field(default_factory=dict)
    preactivations: Tensors = field(default_factory=dict)

    def __call__(self, call: Call) -> Any:
        name = call.name
        if name in DROPOUTS:
            if self.softness and 0 < (rate := call.dropout_rate()) < 1:
                blur = DROPOUT_BLUR * math.sqrt(rate / (1 - rate))
                self.softness = self.softness._replace(width=math.hypot(self.softness.width, blur / self.softness.blur))
            return call.input
        key = self.probe._names.get(id(call.arguments()["weight"])) if name == "linear" else None
        kwargs = {label: self._swapped(value) for label, value in call.kwargs.items()}
        call = Call(call.function, tuple(map(self._swapped, call.args)), kwargs)
        if key:
            entry = self.probe.stand_in is not None and key == self.probe.layers[0].weight
            self.inputs[key], given = self.records if entry else call.input, call.arguments()
            self.preactivations[key] = linear(self.inputs[key], given["weight"], given["bias"])
            return self.preactivations[key].clone()  # the model may go on in place
        if call.normalises_batch:
            return _normalised(call, self.batches)
        if name in ("relu", "leaky_relu") and self.softness:
            return soft_rectifier(call, self.softness)
        return call()

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        return self.weights.get(self.probe._names.get(id(value), ""), value)


def _beside(weights: Tensor, other: Tensor) -> Tensor:
    return weights.view(-1, *[1] * (other.ndim - 1))


def _normalised(call: Call, batches: Batches | None) -> Tensor:
    """Apply BatchNorm in training mode, with each record counting in the statistics as much as in the loss."""
    given, inputs = call.arguments(), call.input
    if batches is None or len(inputs) != len(batches.weights):
        batches = Batches(inputs.new_ones(len(inputs), 1), [len(inputs)])
    sizes, shape = list(batches.sizes), (-1, *[1] * (inputs.ndim - 2))
    pairs = zip(inputs.split(sizes) if sizes[1:] else [inputs], batches.weights.detach().split(sizes), strict=True)
    parts = [_Standardised.apply(part, _shares(weights, part), given["eps"])[0] for part, weights in pairs]
    standard: Tensor = torch.cat(parts) if sizes[1:] else parts[0]
    if given["weight"] is None or given["bias"] is None:
        return standard * (1 if given["weight"] is None else given["weight"].view(shape))
    return torch.addcmul(given["bias"].view(shape), standard, given["weight"].view(shape))


def _shares(weights: Tensor, inputs: Tensor) -> Tensor:
    """Return the share that each of a record's positions has in a channel's statistics."""
    return _beside(weights / (weights.sum() * inputs[0, 0].numel()), inputs)


class _Standardised(Function):
    """Computes ``x̂ = (x − μ) r`` and ``r = 1/σ``, where the rows have these `shares` in ``μ`` and in ``σ²``.

    The derivative is written in terms of those two outputs, so that its own derivative takes few passes too.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shares: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        centred = inputs - _by_channel(inputs * shares)
        inverse = _by_channel(centred.square().mul_(shares)).add_(eps).rsqrt_()
        ctx.save_for_backward(centred.mul_(inverse), inverse, shares)
        return centred, inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, toward_inverse: Tensor) -> tuple[Tensor, None, None]:
        standard, inverse, shares = ctx.saved_tensors
        along = torch.addcmul(_by_channel(grad * standard), toward_inverse, inverse)
        return torch.addcmul(grad, torch.addcmul(_by_channel(grad), standard, along), -shares) * inverse, None, None


def _by_channel(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.ndim)], keepdim=True)
