"""Finds a model's linear maps. For each, the gradient is ``Δᵀ[A, 1]``: output deltas times inputs."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.attacks.tracing.fast_ops import Convolution, convolution_gradient
from fedsim.attacks.tracing.intercept import DROPOUTS, Call, intercept, pair
from fedsim.core.spaces import Space, examples


def with_bias_column(rows: Tensor, wanted: object = True) -> Tensor:
    """Return ``[A, 1]`` for a layer's inputs ``A`` (... × d), or ``A`` itself unless the column is `wanted`."""
    return F.pad(rows, (0, 1), value=1.0) if wanted else rows


@dataclass(frozen=True)
class Patches:
    """Gathers the inputs of a convolution as rows, so that it becomes a linear layer."""

    taps: Tensor
    """The kernel's positions that ever meet more than padding. Deep in a ResNet that can be just the centre."""
    pixels: Tensor
    """The input pixel under each tap, as height × width × taps. Pixels count from 1, and 0 is padding."""

    @classmethod
    def of(cls, inputs: Tensor, kernel: torch.Size, settings: Convolution, size: torch.Size) -> "Patches":
        stride, padding, dilation, _ = settings
        numbers = torch.arange(1.0, inputs[0, 0].numel() + 1, device=inputs.device).view(1, 1, *inputs.shape[2:])
        pixels = F.unfold(numbers, tuple(kernel), tuple(dilation), tuple(padding), tuple(stride))[0].T.long()
        taps = pixels.any(0).nonzero()[:, 0]
        return cls(taps, pixels[:, taps].reshape(*size, -1))

    def gather(self, inputs: Tensor) -> Tensor:
        """Return the patches of `inputs` (B×C×H×W), as B × height × width × (taps · C)."""
        pixels = F.pad(inputs.flatten(2).mT, (0, 0, 1, 0))
        return pixels.index_select(1, self.pixels.flatten()).view(len(inputs), *self.pixels.shape[:2], -1)


@dataclass(frozen=True, eq=False)
class Layer:
    weight: str
    bias: str | None
    """The bias's name, or None where the layer has no bias or its gradient was not sent."""
    rows: int
    """The number of rows of ``A`` that one sample contributes: 1, or its tokens or positions."""
    kept: float
    """The share of ``A`` that survives the dropout since the layer before."""
    convolution: Convolution | None = None
    patches: Patches | None = None
    """What gathers the inputs as rows, where a convolution is treated as a linear layer."""

    @property
    def is_linear(self) -> bool:
        return self.convolution is None or self.patches is not None

    def matrix(self, weight: Tensor) -> Tensor:
        """Return a weight, or its gradient, as outputs × inputs."""
        if self.patches:
            return weight.flatten(2)[:, :, self.patches.taps].mT.flatten(1)
        return weight.flatten(1)

    def augmented(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return ``[G, g]`` from gradients, or ``[W, b]`` from weights."""
        matrix = self.matrix(tensors[self.weight])
        return torch.cat([matrix, tensors[self.bias][:, None]], 1) if self.bias else matrix

    def gradient(self, inputs: Tensor, deltas: Tensor, weight: Tensor) -> Tensor:
        """Return ``Δᵀ[A, 1]``, as outputs × inputs, from what a pass recorded at this layer."""
        if self.is_linear:
            return deltas.flatten(0, -2).T @ with_bias_column(inputs, self.bias).flatten(0, -2)
        assert self.convolution
        matrix = convolution_gradient(inputs, deltas, weight, self.convolution).flatten(1)
        return torch.cat([matrix, deltas.sum((0, 2, 3))[:, None]], 1) if self.bias else matrix


@dataclass(frozen=True)
class Structure:
    layers: list[Layer]
    """The linear maps, in the order of their use."""
    others: list[str]
    """The observed parameters that belong to no such layer, or are used twice. Autograd forms their gradients."""
    outputs: tuple[int, ...]
    batch_statistics: bool
    """Whether samples affect each other, as under BatchNorm in training mode."""
    cost: int
    """The number of multiplications in one sample's forward pass, roughly."""


def find_structure(model: nn.Module, observed: Collection[str], space: Space, batch: int) -> Structure:
    """Watch one forward pass. A convolution with fewer patches in the `batch` than it has channels counts as linear."""
    names = {id(parameter): key for key, parameter in model.named_parameters() if key in observed}
    uses: Counter[str] = Counter()
    candidates: list[Layer] = []
    redundant: set[str] = set()
    costs, probe, kept = [0], 3, 1.0

    def watch(call: Call) -> Any:
        nonlocal kept
        if call.name in DROPOUTS:
            kept *= 1 - call.dropout_rate()
            return call.input
        training = call.normalises_batch
        result = normalise_batch(call) if training else call()
        keys = [names[id(tensor)] for tensor in call.tensors() if id(tensor) in names]
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            uses.update(keys)
        if call.name == "batch_norm" and not training:
            redundant.update(keys)  # they follow from the gradient of the layer before
        if call.name in ("linear", "conv2d"):
            weight = call.arguments()["weight"]
            rows = result.numel() // (len(weight) * probe)
            costs.append(rows * weight.numel())
            if id(weight) in names and rows and not isinstance(call.arguments().get("padding"), str):
                candidates.append(_layer(call, names, rows, batch, result.shape[2:], kept))
                kept = 1.0
        return result

    device = next(model.parameters()).device
    inputs = examples(space, 2 * probe - 1).to(device)
    inputs, others = inputs[:probe], inputs[probe:] if space.discrete else 2 * inputs[probe:] + 1
    with torch.no_grad():
        changed = intercept(model, torch.cat([inputs[:1], others]), watch)
        for seen in (uses, candidates, costs):
            seen.clear()
        kept = 1.0
        outputs = intercept(model, inputs, watch)
    layers = [layer for layer in candidates if uses[layer.weight] == 1 and uses[layer.bias or layer.weight] == 1]
    covered = {key for layer in layers for key in (layer.weight, layer.bias)} | (redundant if layers else set())
    return Structure(
        layers=layers,
        others=[key for key in uses if key not in covered],
        outputs=tuple(outputs.shape[1:]),
        batch_statistics=not torch.allclose(outputs[0], changed[0], rtol=1e-4, atol=1e-6),
        cost=max(sum(costs), sum(parameter.numel() for parameter in model.parameters())),
    )


def normalise_batch(call: Call) -> Tensor:
    """Apply BatchNorm in training mode, leaving the running statistics alone."""
    given = call.arguments()
    return torch.batch_norm(call.input, given["weight"], given["bias"], None, None, True, 0.0, given["eps"], False)


def _layer(call: Call, names: Mapping[int, str], rows: int, batch: int, size: torch.Size, kept: float) -> Layer:
    given = call.arguments()
    weight, bias = given["weight"], names.get(id(given["bias"]))
    if call.name == "linear":
        return Layer(names[id(weight)], bias, rows, kept)
    settings = (pair(given["stride"]), pair(given["padding"]), pair(given["dilation"]), given["groups"])
    few = given["groups"] == 1 and rows * batch < min(len(weight), weight[0].numel())
    patches = Patches.of(call.input, weight.shape[2:], settings, size) if few else None
    return Layer(names[id(weight)], bias, rows, kept, settings, patches)
