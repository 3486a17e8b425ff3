"""Trains several clients of a round at once, where one process holds them all and the model is a small MLP.

Each fully connected layer gets a leading axis of clients, and the other layers see all their batches as one. Every
client's products are those that it would compute alone, so its update is the same to the bit. That is checked once for
each shape of work, and where it fails the clients take turns.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from fedsim.clients.node import Node
from fedsim.clients.training import local_update
from fedsim.config import Federation
from fedsim.core.devices import find_device
from fedsim.core.tasks import Task
from fedsim.core.tensors import Tensors

MAX_ENTRIES = 2**21
"""The most weights of all clients in a cohort together. More would not stay in the processor's cache."""
MAX_INPUTS = 2**24
"""The most input values of all their batches together."""
MIN_CLIENTS, MAX_CLIENTS = 4, 128


def cohort_size(model: nn.Module, settings: Federation) -> int:
    """Return how many clients may train at once. A time limit that was set holds for each, so they then take turns."""
    owners = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    plain = all(type(layer) is nn.Linear for layer in owners) and all(own.requires_grad for own in model.parameters())
    usual = settings.precision == "float32" and not settings.cut and settings.timeout >= Federation().timeout
    usual = usual and find_device(settings.device).type == "cpu"
    size = min(MAX_CLIENTS, MAX_ENTRIES // max(1, sum(own.numel() for own in model.parameters())))
    return size if plain and usual and size >= MIN_CLIENTS and not list(model.buffers()) else 1


class Cohorts:
    def __init__(self, model: nn.Module, task: Task, settings: Federation) -> None:
        self._model, self._task, self._settings = model, task, settings
        self._stacked: dict[int, nn.Module] = {}
        self._checked: set[tuple[int, ...]] = set()
        self._serve = cohort_size(model, settings) > 1

    def updates(
        self, nodes: Sequence[Node], weights: Tensors, server_round: int, mu: float, alone: Callable[[Node], Tensors]
    ) -> dict[int, Tensors]:
        """Return, by client index, the updates of the `nodes` that can train together. `alone` trains just one."""
        groups: dict[tuple[int, ...], list[tuple[Node, list[Tensor]]]] = defaultdict(list)
        for node in (own for own in nodes if self._serve and not (own.budget or own.guard)):
            batches = node.batches(self._settings, server_round)
            groups[tuple(own.shape[0] for own in batches)].append((node, batches))
        found: dict[int, Tensors] = {}
        for sizes, group in groups.items():
            first, values = group[0][0], len(group) * sum(sizes) * group[0][0].rows[:1].inputs.numel()
            if not self._serve or len(group) < MIN_CLIENTS or values > MAX_INPUTS:
                continue
            self._serve = False
            with suppress(Exception):  # whatever a model cannot do here, each client meets again on its own
                examples = [node.examples(torch.cat(batches), server_round) for node, batches in group]
                updates = self._together(examples, sizes, weights, mu)
                if sizes not in self._checked:
                    torch.vmap(self._model)(examples[0][0][None])  # refuses random numbers, and branches on the data
                    if not (_same(updates[0], alone(first)) and _same(updates[-1], alone(group[-1][0]))):
                        break
                found |= {node.index: update for (node, _), update in zip(group, updates, strict=True)}
                self._checked.add(sizes)
                self._serve = True
        return found

    def _together(
        self, examples: Sequence[tuple[Tensor, Tensor]], sizes: Sequence[int], weights: Tensors, mu: float
    ) -> list[Tensors]:
        count = len(examples)
        if count not in self._stacked:
            self._stacked = {count: _stacked(self._model, count), **dict(list(self._stacked.items())[:2])}
        inputs, labels = (torch.stack(side).split(list(sizes), 1) for side in zip(*examples, strict=True))

        def loss(outputs: Tensor, targets: Tensor) -> Tensor:
            total: Tensor = torch.vmap(self._task.loss)(outputs.unflatten(0, (count, -1)), targets).sum()
            return total

        sent = {key: value.expand(count, *value.shape) for key, value in weights.items()}
        batches = zip((own.flatten(0, 1) for own in inputs), labels, strict=True)
        update = local_update(self._stacked[count], sent, batches, self._settings, loss, proximal_mu=mu)
        return [dict(zip(update, own, strict=True)) for own in zip(*update.values(), strict=True)]


def _same(one: Tensors, other: Tensors) -> bool:
    return list(one) == list(other) and all(map(torch.equal, one.values(), other.values()))


def _stacked(model: nn.Module, count: int) -> nn.Module:
    layers = {id(own): _Linears(own, count) for own in model.modules() if isinstance(own, nn.Linear)}
    return copy.deepcopy(model, layers)


class _Linears(nn.Module):
    """One fully connected layer for each client. The clients' rows follow each other in the batch."""

    def __init__(self, layer: nn.Linear, count: int) -> None:
        super().__init__()
        self.weight, self.bias = (
            None if own is None else nn.Parameter(own.new_empty(count, *own.shape))
            for own in (layer.weight, layer.bias)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        assert self.weight is not None
        rows = inputs.reshape(len(self.weight), -1, inputs.shape[-1])
        outputs: Tensor = _Products.apply(rows, self.weight, self.bias)
        return outputs.view(*inputs.shape[:-1], -1).clone()  # the model may go on in place


class _Products(Function):
    """Computes what `torch.nn.functional.linear` and its derivative do, in the same order, for each client."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _each(inputs, weight.mT, bias)

    @staticmethod
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _each(deltas, weight) if wanted[0] else None,
            _each(deltas.mT, inputs),
            deltas.sum(1) if wanted[2] else None,
        )


def _each(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply each client's matrices. Small ones and vectors go one at a time: batched, they are summed otherwise."""
    if min(*left.shape[1:], right.shape[2]) > 1 and left[0].numel() * right.shape[2] >= 400:
        return left @ right if bias is None else torch.baddbmm(bias[:, None], left, right)
    pairs = [(one.clone(), other.clone()) for one, other in zip(left, right, strict=True)]
    if bias is None:
        return torch.stack([torch.mm(*pair) for pair in pairs])
    return torch.stack([torch.addmm(own, *pair) for own, pair in zip(bias, pairs, strict=True)])
