"""Each record's own gradient, as factors: at a layer it is ``ΔᵀA``, with a row of each for every token or position.

Linear layers, convolutions, embeddings and recurrent cells are read from the model's torch calls, and each is checked
against autograd once. Where those hold too few of the weights, the records take turns and autograd gives the rest.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.attacks.inference.members.frozen import FrozenPrefix
from fedsim.attacks.methods.recurrent.unroll import is_recurrent, unroll
from fedsim.attacks.tracing.intercept import DROPOUTS, Call, intercept, pair
from fedsim.attacks.tracing.linear_layers import normalise_batch, with_bias_column
from fedsim.core.errors import AttackError
from fedsim.core.observation import Observation
from fedsim.core.products import product, quicker
from fedsim.core.seeds import generator
from fedsim.core.spaces import examples
from fedsim.core.tensors import Tensors

PROBE = 5
"""The number of made-up records on which the layers are checked."""
CHUNK_ENTRIES = 2**23
"""The most entries that the factors of one chunk of records hold, unless that leaves fewer than eight records."""
LOOSE_ENTRIES = 512
"""The most entries that are read of a tensor whose gradient has no factors."""
TURN_COST = 3 * 10**7
"""The multiplications that take as long as the overhead of one record's own backward pass."""

Statistics = dict[str, tuple[Tensor, ...]]
"""The mean and the variance of each BatchNorm layer, by the name of its running mean.

A layer whose outputs BatchNorm takes has its mean input here, by the name of its weight.
"""


@dataclass(frozen=True, eq=False)
class Site:
    """A matrix of trained weights, as outputs × inputs, with any bias as its last column."""

    weight: str
    bias: str | None
    shape: tuple[int, int]
    rows: int = 1
    """The number of rows that one record has in the factors."""
    transposed: bool = False
    lookup: bool = False
    """Whether it is an embedding, whose inputs are token numbers that stand for one-hot rows."""
    axis: int = 0
    """The axis of the layer's inputs along which the records lie."""
    entries: Tensor | None = None
    """The entries that make up its one column, for a tensor whose gradient has no factors."""

    def matrix(self, tensors: Mapping[str, Tensor]) -> Tensor:
        weight = tensors[self.weight].detach().float()
        if self.entries is not None:
            return weight.flatten()[self.entries, None]
        matrix = weight.T if self.transposed else weight.flatten(1)
        return torch.cat([matrix, tensors[self.bias].detach().float()[:, None]], 1) if self.bias else matrix


@dataclass(frozen=True)
class Factors:
    deltas: Tensor
    """The gradients at the layer's outputs, as records × rows × outputs."""
    inputs: Tensor
    """The layer's inputs, as records × rows × inputs, or token numbers as records × rows."""

    def times(self, matrix: Tensor) -> Tensor:
        """Return the inputs times a `matrix` that has a row for each input."""
        return product(self.inputs, matrix) if self.inputs.is_floating_point() else matrix[self.inputs]

    def products(self, matrix: Tensor) -> Tensor:
        """Return the inner product of each record's gradient with `matrix`."""
        return (self.times(matrix.T) * self.deltas).sum((1, 2))

    def squares(self) -> Tensor:
        """Return the squared norm of each record's gradient."""
        deltas, inputs = self.deltas, self.inputs
        if not inputs.is_floating_point():
            return (deltas @ deltas.mT * (inputs[:, None] == inputs[:, :, None])).sum((1, 2))
        if deltas.shape[1] ** 2 < deltas.shape[2] * inputs.shape[2]:
            return (deltas @ deltas.mT * (inputs @ inputs.mT)).sum((1, 2))
        return (deltas.mT @ inputs).square().sum((1, 2))


@dataclass
class _Use:
    """One call of a layer. A convolution's inputs are already patches, and its outputs have their channels first."""

    site: Site
    inputs: Tensor
    outputs: Tensor
    convolution: bool = False
    normalised: bool = False
    """Whether BatchNorm in training mode takes its outputs."""


class _Unrolled(nn.Module):
    """The model with its recurrent layers run step by step, so that their products show as linear layers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        return unroll(self.model, inputs)[0]


class Tracer:
    """A copy of the clients' model in which no record affects another: it has no dropout, and fixed statistics."""

    def __init__(self, seen: Observation, observed: Collection[str]) -> None:
        self.model, self.task = copy.deepcopy(seen.model), seen.task
        for module in self.model.modules():
            module.training &= isinstance(module, nn.modules.batchnorm._BatchNorm)
        for key, parameter in self.model.named_parameters():
            parameter.requires_grad_(key in observed)
        self.weights: Tensors = {key: value for key, value in self.model.named_parameters() if key in observed}
        self._state: Tensors = dict(self.model.state_dict(keep_vars=True))
        self._names = {id(value): key for key, value in (*self.model.named_parameters(), *self.model.named_buffers())}
        self._run = _Unrolled(self.model) if _recurs(self.model, examples(seen.space, PROBE)) else self.model
        self.statistics: Statistics = {}
        self.momenta: dict[str, float] = {}
        """The momentum of each BatchNorm layer that is in training mode, by the name of its running mean."""
        self.prefix = FrozenPrefix()
        self.additive = False
        """Whether the loss of a batch is the mean of its records' losses."""
        self._multiplications = [0, 0]
        self.sites = self._find_sites(seen)
        if not self.sites and not self.momenta:
            raise AttackError("the update holds no weights that a record's loss depends on")

    @property
    def chunk(self) -> int:
        """The number of records in one pass."""
        entries = sum(site.rows * (site.shape[0] + (1 if site.lookup else site.shape[1])) for site in self.sites)
        return min(1024, max(8, CHUNK_ENTRIES // max(entries, self.frozen_cost // 1000, 1)))

    def load(self, weights: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for key, value in weights.items():
                self._state[key].copy_(value)

    def calibrate(self, inputs: Tensor, place: Hashable = None) -> None:
        """Fix the statistics of BatchNorm in training mode at those of these `inputs`."""
        if self.momenta:
            uses: list[_Use] = []
            self._forward(inputs, place, uses=uses, calibrating=True)
            for use in uses:
                if use.normalised:
                    self.statistics[use.site.weight] = (use.inputs.mean(tuple(range(use.inputs.ndim - 1))),)

    def moments(self, inputs: Tensor) -> Tensors:
        """Return what each record adds to each BatchNorm layer's mean and variance, in units of the `statistics`."""
        found: Tensors = {}
        with torch.no_grad():
            self._forward(inputs, moments=found)
        return found

    def gradient(self, inputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensors:
        """Return the gradient of a batch, with `weights` on its records. BatchNorm takes the batch's own statistics."""
        outputs = self._forward(inputs, training=True)
        if weights is not None:
            outputs = torch.lerp(outputs.detach(), outputs, weights.view(-1, *[1] * (outputs.ndim - 1)))
        loss = self.task.loss(outputs, labels)
        gradients = torch.autograd.grad(loss, list(self.weights.values()), materialize_grads=True)
        return dict(zip(self.weights, gradients, strict=True))

    def trace(self, inputs: Tensor, labels: Tensor, place: Hashable = None) -> dict[Site, Factors]:
        """Return the factors of each record's gradient. `place` names these records for the `prefix`."""
        traced = [site for site in self.sites if site.entries is None]
        found: dict[Site, Factors] = {}
        if traced:
            uses: list[_Use] = []
            outputs = self._forward(inputs, place, uses=uses)
            for use in uses:  # BatchNorm takes a record's delta back from its whole batch, whose inputs are the mean
                if use.normalised and use.site.weight in self.statistics:
                    use.inputs = use.inputs - self.statistics[use.site.weight][0]
            found = _factors(traced, uses, self._total(outputs, labels), len(labels))
        if loose := [site for site in self.sites if site.entries is not None]:
            each = [self._alone(*record, loose) for record in zip(inputs.split(1), labels.split(1), strict=True)]
            ones = torch.ones(len(labels), 1, 1)
            found |= {site: Factors(torch.stack(own), ones) for site, *own in zip(loose, *each, strict=True)}
        return found

    def _alone(self, inputs: Tensor, labels: Tensor, sites: list[Site]) -> list[Tensor]:
        loss = self.task.loss(self._forward(inputs), labels)
        gradients = torch.autograd.grad(loss, [self.weights[site.weight] for site in sites], materialize_grads=True)
        return [site.matrix({site.weight: own}).T for site, own in zip(sites, gradients, strict=True)]

    def _total(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.additive:
            return self.task.loss(outputs, labels) * len(labels)
        return self.task.loss(outputs, labels, per_sample=True).sum()

    def _find_sites(self, seen: Observation) -> list[Site]:
        """Return the layers whose factors give a record's gradient, and entries of the rest where those are too few."""
        inputs, uses = examples(seen.space, PROBE), list[_Use]()
        outputs = self._forward(inputs, uses=uses, calibrating=True)
        self.frozen_cost, trained = (total // PROBE for total in self._multiplications)
        """The multiplications of one record's forward pass before the first trained weight."""
        self.cost = 3 * max(trained, 1)
        """The multiplications of one record's forward and backward pass from there on."""
        if not outputs.requires_grad:
            return []
        sites = []
        mixing = torch.randn(outputs.shape, generator=generator(0, "probe"))
        total = (outputs * mixing).sum()
        first = (outputs[1] * mixing[1]).sum()
        own = torch.autograd.grad(first, list(self.weights.values()), retain_graph=True, materialize_grads=True)
        truth = dict(zip(self.weights, own, strict=True))
        waiting = list({use.site.weight: use.site for use in uses}.values())
        for axis in (0, 1):
            tried = _factors([replace(site, axis=axis) for site in waiting], uses, total, PROBE, keep=True)
            for site, factors in tried.items():
                if _agrees(factors, site.matrix(truth)):
                    sites.append(replace(site, rows=factors.deltas.shape[1]))
            waiting = [site for site in waiting if site.weight not in {found.weight for found in sites}]
        covered = {key for site in sites for key in (site.weight, site.bias)}
        rest = {key: value.numel() for key, value in self.weights.items() if key not in covered}
        if sum(rest.values()) > 3 * sum(math.prod(site.shape) for site in sites):
            self.cost += TURN_COST
            for key in sorted(rest, key=lambda key: -rest[key])[:32]:
                entries = torch.randperm(rest[key], generator=generator(0, key))[:LOOSE_ENTRIES]
                sites.append(Site(key, None, (len(entries), 1), entries=entries))
        return sites

    def check_loss(self, inputs: Tensor, labels: Tensor) -> None:
        """Find out on a few records whether the loss is `additive`, which spares a call of it for each record."""
        with torch.no_grad():
            outputs = self._forward(inputs)
            each = self.task.loss(outputs, labels, per_sample=True)
            self.additive = len(labels) > 1 and torch.allclose(self.task.loss(outputs, labels), each.mean(), rtol=1e-4)

    def _forward(
        self,
        inputs: Tensor,
        place: Hashable = None,
        *,
        uses: list[_Use] | None = None,
        moments: Tensors | None = None,
        calibrating: bool = False,
        training: bool = False,
    ) -> Tensor:
        self._multiplications, reached = [0, 0], False
        latest: Tensor | None = None

        def handle(call: Call) -> Any:
            nonlocal reached, latest
            name = call.name
            if name in DROPOUTS:
                return call.input
            if call.normalises_batch:
                if uses and call.input is latest:
                    uses[-1].normalised = not uses[-1].site.lookup
                return normalise_batch(call) if training else self._normalise(call, calibrating, moments)
            if name == "view" and len(call.args) > 1 and not isinstance(call.args[1], torch.dtype):
                return call.input.reshape(*call.args[1:])
            if name == "max_pool2d" and call.args and call.input.ndim == 4:  # ten times quicker with channels last
                inputs = call.input.contiguous(memory_format=torch.channels_last)
                call = replace(call, args=(inputs, *call.args[1:]))
            result = quicker(call.function, call.args, call.kwargs)
            if name not in ("linear", "addmm", "embedding", "conv1d", "conv2d", "conv3d"):
                return result
            if name == "embedding" and call.function is not F.embedding:  # torch's own has the weights first
                call = replace(call, args=(call.args[1], call.args[0], *call.args[2:]))
            weight = call.args[2] if name == "addmm" else call.args[1] if len(call.args) > 1 else call.kwargs["weight"]
            reached |= result.requires_grad
            self._multiplications[reached] += result.numel() * {"embedding": 1, "addmm": len(weight)}.get(
                name, weight[0].numel()
            )
            if uses is None or not (use := self._use(call, weight, result)):
                return result
            uses.append(use)
            latest = result.clone()  # the model may go on in place
            return latest

        return intercept(self._run, inputs.clone(), self.prefix.around(handle, place))

    def _use(self, call: Call, weight: Tensor, result: Tensor) -> _Use | None:
        key, name = self._names.get(id(weight), ""), call.name
        if key not in self.weights or name == "conv3d":
            return None
        if name == "embedding":
            padding = call.args[2] if len(call.args) > 2 else call.kwargs.get("padding_idx")
            site = Site(key, None, (weight.shape[1], len(weight)), transposed=True, lookup=True)
            return _Use(site, call.input.masked_fill(call.input == (-1 if padding is None else padding), -1), result)
        if name == "addmm":
            bias, inputs, shape = call.args[0], call.args[1], weight.T.shape
        else:
            given = (call if name == "linear" else replace(call, function=F.conv2d)).arguments()
            bias, inputs, shape = given["bias"], call.input, weight.flatten(1).shape
        bias_key = self._names.get(id(bias)) if self._names.get(id(bias)) in self.weights else None
        site = Site(key, bias_key, (shape[0], shape[1] + bool(bias_key)), transposed=name == "addmm")
        if not name.startswith("conv"):
            return _Use(site, with_bias_column(inputs.detach(), bias_key), result)
        if given["groups"] != 1 or inputs.ndim != weight.ndim:
            return None
        return _Use(site, _patches(inputs.detach(), weight, given, bool(bias_key)), result, convolution=True)

    def _normalise(self, call: Call, calibrating: bool, moments: Tensors | None) -> Tensor:
        given, inputs = call.arguments(), call.input
        anchor = next((given[key] for key in ("running_mean", "weight") if given[key] is not None), None)
        key = self._names.get(id(anchor), str(inputs.shape[1:]))
        if calibrating or key not in self.statistics:
            variance, mean = torch.var_mean(inputs.detach().transpose(0, 1).flatten(1), 1, correction=0)
            self.statistics[key], self.momenta[key] = (mean, variance), given["momentum"]
        mean, variance = self.statistics[key]
        if moments is not None:
            standard = F.batch_norm(inputs, mean, variance, eps=given["eps"]).reshape(*inputs.shape[:2], -1)
            usual = variance / (variance + given["eps"])
            moments[key] = torch.cat([standard.mean(2), standard.square().mean(2) - usual], 1)
        return F.batch_norm(inputs, mean, variance, given["weight"], given["bias"], eps=given["eps"])


@torch.no_grad()
def _recurs(model: nn.Module, inputs: Tensor) -> bool:
    found = False

    def watch(call: Call) -> Any:
        nonlocal found
        found |= is_recurrent(call)
        return call()

    intercept(copy.deepcopy(model), inputs, watch)
    return found


def _patches(inputs: Tensor, weight: Tensor, given: Mapping[str, Any], bias: bool) -> Tensor:
    """Return what a convolution's kernel meets at each position, as records × positions × inputs, and 1 for a bias."""
    kernel, axes = weight.shape[2:], weight.ndim - 2
    stride, dilation = pair(given["stride"])[:axes], pair(given["dilation"])[:axes]
    spans = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    padding = 0 if given["padding"] == "valid" else given["padding"]
    margins = [(n // 2, n - n // 2) for n in spans] if padding == "same" else [(n, n) for n in pair(padding)]
    windows = F.pad(inputs, [side for margin in reversed(margins[:axes]) for side in margin])
    for axis in range(axes):
        windows = windows.unfold(2 + axis, spans[axis] + 1, stride[axis])[..., :: dilation[axis]]
    order = (0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
    windows, size = windows.permute(order), weight[0].numel()
    patches = inputs.new_empty(len(inputs), size + bias, math.prod(windows.shape[-axes:]))
    patches[:, :size].view(windows.shape).copy_(windows)
    patches[:, size:] = 1
    return patches.mT


def _factors(sites: list[Site], uses: list[_Use], loss: Tensor, count: int, keep: bool = False) -> dict[Site, Factors]:
    """Join the calls of each of the `sites`. One whose rows cannot be dealt out to `count` records is left out."""
    wanted = {site.weight: site for site in sites}
    uses = [use for use in uses if use.site.weight in wanted and use.site.shape == wanted[use.site.weight].shape]
    if not uses:
        return {}
    deltas = torch.autograd.grad(loss, [use.outputs for use in uses], retain_graph=keep, materialize_grads=True)
    parts: dict[Site, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for use, delta in zip(uses, deltas, strict=True):
        site, inputs = wanted[use.site.weight], use.inputs[..., None] if use.site.lookup else use.inputs
        delta = delta.flatten(2).mT if use.convolution else delta
        if delta.ndim < site.axis + 2 or delta.shape[site.axis] % count or use.site.lookup != site.lookup:
            continue
        delta, inputs = (part.movedim(site.axis, 0).reshape(count, -1, part.shape[-1]) for part in (delta, inputs))
        if site.lookup:
            parts[site].append((delta * (inputs >= 0), inputs[..., 0].clamp(min=0)))
        else:
            parts[site].append((delta, inputs))
    return {
        site: Factors(*(own[0] if len(own) == 1 else (torch.cat(side, 1) for side in zip(*own, strict=True))))
        for site, own in parts.items()
    }


def _agrees(factors: Factors, gradient: Tensor) -> bool:
    """Return whether the second record's factors give its `gradient`, by their norm and their product with it."""
    own, square = Factors(factors.deltas[1:2], factors.inputs[1:2]), gradient.square().sum()
    return all(torch.isclose(value[0], square, rtol=1e-2, atol=0) for value in (own.squares(), own.products(gradient)))
