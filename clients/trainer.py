"""One round of a client, apart from its messages: it trains under its guard, and pads the update where it must."""

import copy
import functools
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import nn

from fedsim.clients.cohort import Cohorts
from fedsim.clients.dp_sgd import PrivateModel
from fedsim.clients.node import Node
from fedsim.clients.training import local_update
from fedsim.config import Federation
from fedsim.core.devices import computing_on, find_device
from fedsim.core.seeds import seeded
from fedsim.core.tasks import Task
from fedsim.core.tensors import Tensors, padded, trainable
from fedsim.defenses import may_add_noise


class Trainer:
    def __init__(self, model: nn.Module, task: Task, settings: Federation) -> None:
        self._model, self._task, self._settings = model, task, settings
        self._cohorts, self._prepared = Cohorts(model, task, settings), dict[int, Tensors]()

    @functools.cached_property
    def scratch(self) -> nn.Module:
        """A copy of the model, whose weights are those that were last loaded."""
        return copy.deepcopy(self._model).to(self._device)

    @functools.cached_property
    def _device(self) -> torch.device:
        return find_device("cpu" if self._settings.cut else self._settings.device)

    @functools.cached_property
    def _private(self) -> PrivateModel:
        return PrivateModel(self.scratch, self._task)

    def update(self, node: Node, weights: Tensors, server_round: int, proximal_mu: float = 0.0) -> Tensors:
        """Return the node's update before its list of defenses. Its guard may raise `Refusal`."""
        batches = (node.examples(rows, server_round) for rows in node.batches(self._settings, server_round))
        model = self._private.model if node.budget else self.scratch
        backward = self._private.backward(node.budget, node.entropy) if node.budget else None
        if node.budget and node.guard:  # or the guard would count the made-up samples of this probe
            first = node.rows[:1]
            self._private.takes_batches(first.inputs.to(self._device), first.labels.to(self._device))
        with computing_on(self._device), node.guard.watching(weights) if node.guard else nullcontext():
            update = local_update(model, weights, batches, self._settings, self._task.loss, backward, proximal_mu)
        return self._padded(node, update)

    def prepare(self, nodes: Sequence[Node], weights: Tensors, server_round: int, proximal_mu: float) -> None:
        """Train these `nodes` together, as far as they can be, and keep their updates until the next call."""

        def alone(node: Node) -> Tensors:
            batches = (node.examples(rows, server_round) for rows in node.batches(self._settings, server_round))
            return local_update(self.scratch, weights, batches, self._settings, self._task.loss, None, proximal_mu)

        with seeded(0, "cohort"):
            self._prepared = self._cohorts.updates(nodes, weights, server_round, proximal_mu, alone)

    def prepared(self, node: Node) -> Tensors | None:
        """Hand over what `update` would return, if it was prepared."""
        return (update := self._prepared.pop(node.index, None)) and self._padded(node, update)

    def _padded(self, node: Node, update: Tensors) -> Tensors:
        if node.masking or any(map(may_add_noise, node.defenses)):  # or the keys tell which branches the rows took
            return padded(update, trainable(self._model))
        return update
