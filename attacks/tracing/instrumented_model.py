"""The client's model as the attacker runs it: with each layer's inputs and outputs in view."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.attacks.numerics.optimize import Variable
from fedsim.attacks.tracing.fast_ops import Constant
from fedsim.attacks.tracing.intercept import DROPOUTS, Call, intercept, pair
from fedsim.attacks.tracing.linear_layers import Layer, Structure, normalise_batch, with_bias_column
from fedsim.attacks.tracing.surrogate_gradients import Softness, soft_max_pool, soft_rectifier, soft_relu
from fedsim.core.tensors import Tensors

_RECTIFIERS = ("relu", "relu6", "leaky_relu", "prelu", "gelu", "silu", "mish", "elu", "softplus", "hardswish")


@dataclass
class Pass:
    """The record of one forward pass. Layers are keyed by their weight's name."""

    batch: Tensor = field(init=False)
    """The inputs of the model, in a pass that started there."""
    softness: Softness | None = None
    outputs: Tensor = field(init=False)
    inputs: Tensors = field(default_factory=dict)
    preactivations: Tensors = field(default_factory=dict)
    statistics: dict[str, tuple[Tensor, float]] = field(default_factory=dict)
    """The tensor that is normalised and the momentum, for each running mean in training mode."""

    def deltas(self, layers: Iterable[Layer], output_grads: Tensor, others: Iterable[Tensor] = ()) -> Sequence[Tensor]:
        """Return the deltas of the `layers`, and then the gradients of `others`. All can be differentiated again."""
        sites = [*(self.preactivations[layer.weight] for layer in layers), *others]
        return torch.autograd.grad(self.outputs, sites, output_grads, create_graph=True, materialize_grads=True)

    def rows(self, layer: Layer) -> Tensor:
        """Return the layer's ``[A, 1]``, or ``A`` where it has no bias."""
        return with_bias_column(self.inputs[layer.weight], layer.bias)


@dataclass(frozen=True)
class Gate:
    """The rectifier after a layer. Unit j is off where ``scale[j] * z[j] + shift[j]`` is negative."""

    scale: Tensor
    shift: Tensor
    sharp: bool
    """Whether an off unit passes no gradient at all, as with ReLU, or merely little, as with GELU."""

    def __call__(self, z: Tensor) -> Tensor:
        return z * self.scale + self.shift


class _Reached(Exception):
    """Ends a forward pass at a layer."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs


class Network:
    def __init__(self, model: nn.Module, structure: Structure, batch: int = 0) -> None:
        self.batch = batch
        """Passes of this many samples go through `masks`. Any other pass has no dropout."""
        self.model, self.structure = copy.deepcopy(model).requires_grad_(False), structure
        for layer in structure.layers:
            if not layer.is_linear:
                weight = self.model.get_parameter(layer.weight)
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        self.tensors: Tensors = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
        self.others = [self.tensors[key].requires_grad_() for key in structure.others]
        self.masks: list[Tensor] = []
        """Dropout's masks are unknown, so they are variables of the search, from 0 (dropped) to 1."""
        self._names = {id(tensor): key for key, tensor in self.tensors.items()}
        self._layers = {id(self.tensors[layer.weight]): layer for layer in structure.layers}
        self._matrices = {x: Constant(x.matrix(self.tensors[x.weight])) for x in structure.layers if x.is_linear}
        self._affine: dict[int, tuple[Tensor, Tensor]] = {}

    def forward(self, inputs: Tensor, softness: Softness | None = None, pooling: float = 0.0) -> Pass:
        run = _Run(self, pooling, seen=Pass(softness))
        run.seen.batch, run.seen.outputs = inputs, intercept(self.model, inputs.clone(), run)
        return run.seen

    def mask_variables(self) -> list[Variable]:
        return [Variable(mask, 0.05, lambda value: value.clamp_(0, 1)) for mask in self.masks]

    def until(self, inputs: Tensor, layer: Layer, pooling: float = 0.0) -> Pass:
        """Return a pass that ends with the inputs of `layer`. Max-pooling has a derivative `pooling` wide."""
        run = _Run(self, pooling=pooling, stop=layer)
        with contextlib.suppress(_Reached):
            intercept(self.model, inputs.clone(), run)
        return run.seen

    def features(self, inputs: Tensor, layer: Layer) -> Tensor:
        return self.until(inputs, layer).inputs[layer.weight]


class Head:
    """The part of a network from the outputs of one layer on. What comes before is recorded once and then replayed."""

    def __init__(self, network: Network, layer: Layer, inputs: Tensor) -> None:
        self.network, self._inputs = network, inputs
        self._replies: list[Any] = []
        weight, reached = network.tensors[layer.weight], False
        run = _Run(network)

        def record(call: Call) -> Any:
            nonlocal reached
            result = run(call)
            if call.name in ("linear", "conv2d") and call.arguments()["weight"] is weight:
                reached, self._dropouts, bias = True, run.dropouts, call.arguments()["bias"]
                self.shape, self.input_shape = result.shape, call.input.shape
                self.bias = 0.0 if bias is None else bias.view(-1, 1, 1) if layer.convolution else bias
            if not reached:
                self._replies.append(result)
            return result

        with torch.no_grad():
            intercept(network.model, inputs.clone(), record)

    def forward(self, preactivations: Tensor, softness: Softness | None = None) -> Pass:
        run = _Run(self.network, dropouts=self._dropouts, seen=Pass(softness))
        run.seen.outputs = self._resume(preactivations, run)
        return run.seen

    def inputs_of(self, layer: Layer, preactivations: Tensor) -> Tensor:
        """Return what a later `layer` is given."""
        try:
            self._resume(preactivations, _Run(self.network, stop=layer, dropouts=self._dropouts))
        except _Reached as reached:
            return reached.inputs
        raise ValueError(f"the model never used {layer.weight}")

    def gate(self) -> Gate | None:
        """Return the next rectifier, if only a fixed scale and shift for each unit precede it.

        This needs 3 samples or more.
        """
        z = torch.randn(self.shape, generator=torch.Generator().manual_seed(0)).to(self._inputs.device)
        z[0], z[1] = 0.0, 1.0
        run, met = _Run(self.network, dropouts=self._dropouts), []

        def watch(call: Call) -> Any:
            if call.name in _RECTIFIERS:
                met.append((call.input.clone(), call.name in ("relu", "relu6")))
            return run(call)

        with torch.no_grad():
            self._resume(z, watch)
        if not met or met[0][0].shape != z.shape or z.ndim != 2:
            return None
        inputs, sharp = met[0]
        gate = Gate(inputs[1] - inputs[0], inputs[0], sharp)
        return gate if torch.allclose(gate(z), inputs, rtol=1e-3, atol=1e-4) else None

    def _resume(self, preactivations: Tensor, handle: Callable[[Call], Any]) -> Tensor:
        replies = [preactivations.view(self.shape).clone(), *reversed(self._replies)]
        return intercept(self.network.model, self._inputs, lambda call: replies.pop() if replies else handle(call))


@dataclass
class _Run:
    """Makes the calls of one forward pass."""

    network: Network
    pooling: float = 0.0
    stop: Layer | None = None
    dropouts: int = 0
    seen: Pass = field(default_factory=Pass)

    def __call__(self, call: Call) -> Any:
        name, softness = call.name, self.seen.softness
        if name in ("linear", "conv2d"):
            layer = self.network._layers.get(id(call.arguments()["weight"]))
            if not layer and self.pooling and name == "conv2d":
                return call().contiguous(memory_format=torch.channels_last)
            return self._layer(call, layer) if layer else call()
        if name in ("relu", "leaky_relu") and softness:
            return soft_rectifier(call, softness)
        if name == "prelu" and softness and len(call.args) == 2:
            slopes = call.args[1].view(-1, *[1] * (call.input.ndim - 2))
            return torch.lerp(soft_relu(call.input, 0.0, softness), call.input, slopes)
        if name == "view" and not call.input.is_contiguous() and len(call.args) > 1:
            return call.input.reshape(*call.args[1:])
        if name == "batch_norm":
            return self._batch_norm(call)
        if name == "max_pool2d" and self.pooling:
            return self._max_pool(call)
        if name in DROPOUTS:
            return self._dropout(call)
        return call()

    def _layer(self, call: Call, layer: Layer) -> Tensor:
        inputs, given = call.input, call.arguments()
        if layer.convolution:  # channels last: pooling is ten times quicker so
            inputs = (
                layer.patches.gather(inputs) if layer.patches else inputs.contiguous(memory_format=torch.channels_last)
            )
        self.seen.inputs[layer.weight] = inputs
        if layer is self.stop:
            raise _Reached(call.input)
        if layer.is_linear:
            outputs = self.network._matrices[layer].apply(inputs, given["bias"])
        else:
            outputs = torch.conv2d(inputs, given["weight"], given["bias"], *layer.convolution or ())
        self.seen.preactivations[layer.weight] = outputs
        return (outputs.permute(0, 3, 1, 2) if layer.patches else outputs).clone()  # the model may go on in place

    def _batch_norm(self, call: Call) -> Tensor:
        given, inputs = call.arguments(), call.input
        key = id(given["running_mean"])
        if given["training"]:
            if key in self.network._names:
                self.seen.statistics[self.network._names[key]] = (inputs, given["momentum"])
            return normalise_batch(call)
        if given["weight"] is None or given["weight"].requires_grad:
            result: Tensor = call()
            return result
        if key not in self.network._affine:  # torch's second derivative of BatchNorm is far slower than this
            scale = given["weight"] * (given["running_var"] + given["eps"]).rsqrt()
            shift = given["bias"] - scale * given["running_mean"]
            shape = (-1, *[1] * (inputs.ndim - 2))
            self.network._affine[key] = scale.view(shape), shift.view(shape)
        scale, shift = self.network._affine[key]
        return torch.addcmul(shift, inputs, scale)

    def _max_pool(self, call: Call) -> Tensor:
        given, pooled = call.arguments(), call()
        window = pair(given["kernel_size"])
        tiled = pair(given["stride"] or window) == window and pair(given["padding"]) == [0, 0]
        if tiled and pair(given["dilation"]) == [1, 1] and not given["ceil_mode"]:
            return soft_max_pool(call.input, pooled.detach(), window, self.pooling)
        result: Tensor = pooled
        return result

    def _dropout(self, call: Call) -> Tensor:
        kept, inputs, masks = 1 - call.dropout_rate(), call.input, self.network.masks
        if not 0 < kept < 1 or len(inputs) != self.network.batch:
            return inputs
        if self.dropouts == len(masks):
            shape = inputs.shape if call.name == "dropout" else (*inputs.shape[:2], *[1] * (inputs.ndim - 2))
            masks.append(inputs.new_full(shape, kept).requires_grad_())
        self.dropouts += 1
        return inputs * masks[self.dropouts - 1] / kept
