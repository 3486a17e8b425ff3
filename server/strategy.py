"""FedSGD and FedAvg as one Flower strategy. One seed gives one model, whatever the order of the replies."""

import copy
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import nn

from fedsim.config import Federation
from fedsim.core import wire
from fedsim.core.errors import RunError
from fedsim.core.seeds import derive, seeded
from fedsim.core.tensors import Tensors, fault
from fedsim.defenses import Defenses, defend


@dataclass(frozen=True)
class RoundLog:
    round: int
    model: nn.Module
    """The released model. It changes in the next round."""
    accepted: list[int]
    refused: dict[int, str]


class Averaging(Strategy):
    def __init__(
        self, model: nn.Module, settings: Federation, defenses: Defenses, seed: int, log: Callable[[RoundLog], None]
    ) -> None:
        self.model, self.settings, self.defenses, self.seed, self.log = (
            copy.deepcopy(model),
            settings,
            defenses,
            seed,
            log,
        )
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), lr=settings.lr, momentum=settings.momentum, weight_decay=settings.weight_decay
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = sorted(grid.get_node_ids())
        count = max(1, round(self.settings.fraction * len(nodes)))
        chosen = random.Random(derive(self.seed, "sampling", server_round)).sample(nodes, count)
        content = RecordDict({wire.WEIGHTS: arrays, wire.CONFIG: ConfigRecord({wire.ROUND: server_round})})
        return [Message(content, node, MessageType.TRAIN, group_id=str(server_round)) for node in sorted(chosen)]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        ordered = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        if ordered and all(reply.has_error() for reply in ordered):
            raise RunError(f"Every client failed in round {server_round}: {ordered[0].error.reason}")
        weight_key = wire.SAMPLES if self.settings.algorithm == "fedsgd" else wire.HELD
        state = self.model.state_dict()
        total: Tensors = {}
        weights: dict[int, float] = {}
        refused: dict[int, str] = {}
        with seeded(self.seed, "defenses", server_round):
            for reply in ordered:
                node = reply.metadata.src_node_id
                update = {} if reply.has_error() else read_update(reply)
                if reason := (f"it failed: {reply.error.reason}" if reply.has_error() else fault(update, state)):
                    refused[node] = reason
                    continue
                weights[node] = read_count(reply, weight_key)
                for key, value in defend(update, self.defenses.server_each).items():
                    total[key] = total[key].add_(value, alpha=weights[node]) if key in total else value * weights[node]
            if weights:
                whole = sum(weights.values())
                mean = {key: value / whole for key, value in total.items()}
                self._step(defend(mean, self.defenses.server_mean, share=max(weights.values()) / whole))
        self.log(RoundLog(server_round, self.model, list(weights), refused))
        return ArrayRecord(self.model.state_dict()), None

    def _step(self, mean: Tensors) -> None:
        gradients = dict(self.model.named_parameters()) if self.settings.algorithm == "fedsgd" else {}
        state = self.model.state_dict()
        self.optimizer.zero_grad()
        for key, value in mean.items():
            if key in gradients:
                gradients[key].grad = value
            else:
                state[key].add_(value)
                if key.endswith("running_var"):
                    state[key].clamp_(min=0)  # noise can push a variance below zero
        self.optimizer.step()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """No evaluation messages: accuracy is the auditor's to measure, so that the server learns nothing from it."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        """Flower calls this to log the settings, which fedsim's report already gives."""


def read_update(reply: Message) -> Tensors:
    return dict(reply.content.array_records[wire.UPDATE].to_torch_state_dict())


def read_count(reply: Message, key: str) -> int:
    return int(str(reply.content.metric_records[wire.METRICS][key]))
