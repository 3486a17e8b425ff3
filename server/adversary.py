"""The honest-but-curious plugin. It changes no message, and records what the server is sent anyway."""

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from flwr.app import Message, MessageType
from flwr.serverapp import Grid
from torch import nn

from fedsim.core import wire
from fedsim.core.observation import Observation
from fedsim.core.seeds import derive
from fedsim.core.tensors import Tensors, fault
from fedsim.server.grids import Relay, Send
from fedsim.server.strategy import RoundLog, read_count, read_update

MAX_EARLIER = 7
"""Rounds of the same samples that are kept beside the one attacked. Each costs two copies of the model."""


@dataclasses.dataclass(frozen=True)
class Capture:
    view: Literal["received", "released"]
    round: int
    nodes: tuple[int, ...]
    """Whose samples are behind it: one client's, or those of a sum."""
    observation: Observation


@dataclasses.dataclass(kw_only=True)
class Adversary:
    """Hands `keep` the updates of `targets` clients in each of `rounds`: those with the fewest samples, which are the
    most exposed. Under secure aggregation there is one update, the sum less the colluders' parts.
    """

    known: Observation
    """What the server knows before any message: an observation with no update in it yet."""
    weights: Mapping[int, float]
    keep: Callable[[Capture], None]
    rounds: Collection[int]
    targets: int
    seed: int
    only: int | None = None
    """Record nothing but what this client is part of."""
    same_inputs: bool = True
    """Whether a row looks the same in every round, unlike under augmentation."""
    private_noise: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """Under DP-SGD, the deviation of the noise on each client's update. It follows from public settings."""

    def __post_init__(self) -> None:
        self._whole_data: dict[int, list[Observation]] = {}
        self._sent = self.known.model
        self._replies: dict[int, Message] = {}

    def tap(self, grid: Grid) -> Grid:
        def exchange(sent: list[Message], send: Send) -> list[Message]:
            replies = send(sent)
            if sent and sent[0].metadata.message_type == MessageType.TRAIN:
                self._record(sent[0], replies)
            return replies

        return Relay(grid, exchange)

    def _record(self, request: Message, replies: list[Message]) -> None:
        server_round = int(str(request.content.config_records[wire.CONFIG][wire.ROUND]))
        self._replies = {}
        if server_round not in self.rounds:
            return
        self._sent = self._model(request.content.array_records[wire.WEIGHTS].to_torch_state_dict())
        self._replies = {reply.metadata.src_node_id: reply for reply in replies if reply.has_content()}
        if any(wire.MEAN in reply.content for reply in self._replies.values()):
            self._record_sum(server_round)
        else:
            self._record_each(server_round)

    def _record_each(self, server_round: int) -> None:
        wanted = self.targets
        for node in sorted(self._replies, key=self._priority):
            if not wanted or self.only not in (None, node):
                continue
            reply = self._replies[node]
            if fault(update := read_update(reply), self._sent.state_dict()):
                continue
            observation = self._observe(update, [node])
            whole = read_count(reply, wire.SAMPLES) == read_count(reply, wire.HELD)
            if whole and self.same_inputs and not self.private_noise:
                history = self._whole_data.setdefault(node, [])  # all its rows, so the same ones every round
                earlier = tuple(history)
                history += [observation][: MAX_EARLIER - len(history)]
                observation = dataclasses.replace(observation, earlier=earlier)
            self.keep(Capture("received", server_round, (node,), observation))
            wanted -= 1

    def _record_sum(self, server_round: int) -> None:
        honest = [node for node, reply in sorted(self._replies.items()) if wire.UPDATE not in reply.content]
        if not honest or self.only not in (None, *honest):
            return
        whole, rest = (sum(self.weights[node] for node in nodes) for nodes in (self._replies, honest))
        total = {key: value.double() * whole for key, value in read_update(self._replies[honest[0]]).items()}
        for node in self._replies.keys() - honest:
            for key, value in self._replies[node].content.array_records[wire.UPDATE].to_torch_state_dict().items():
                total[key] -= self.weights[node] * value.double()
        update = {key: (value / rest).float() for key, value in total.items()}
        self.keep(Capture("received", server_round, tuple(honest), self._observe(update, honest)))

    def see_release(self, entry: RoundLog, defenses: Sequence[dict[str, Any]]) -> None:
        """Consecutive models give away the step between them: the mean, after the server's `defenses`."""
        if self._replies and entry.step and self.only in (None, *entry.accepted):
            observation = self._observe(entry.step, entry.accepted, defenses)
            self.keep(Capture("released", entry.round, tuple(entry.accepted), observation))

    def _observe(self, update: Tensors, nodes: Sequence[int], later: Sequence[dict[str, Any]] = ()) -> Observation:
        """`update` is the weighted mean of those of `nodes`, in which their own noise has partly cancelled."""
        whole = sum(self.weights[node] for node in nodes)
        shares = [self.weights[node] / whole for node in nodes]
        defenses = [
            defense | {"multiplier": defense["multiplier"] * math.hypot(*shares)}
            if "multiplier" in defense
            else defense
            for defense in self.known.protocol.defenses or ()
        ]
        replies = [self._replies[node] for node in nodes]
        samples: int | None = sum(read_count(reply, wire.SAMPLES) for reply in replies)
        if self.private_noise:
            noise = math.hypot(*(share * self.private_noise[n] for share, n in zip(shares, nodes, strict=True)))
            defenses = [{"name": "dp_sgd"}, {"name": "noise", "multiplier": noise, "scale": 1.0}, *defenses]
            samples = samples if noise else None  # only the expected number is known, and the rank tells better
        steps = max(read_count(reply, wire.STEPS) for reply in replies)
        changes = {"samples": samples, "steps": steps, "defenses": (*defenses, *later)}
        protocol = self.known.protocol.model_copy(update=changes)
        return dataclasses.replace(self.known, model=self._sent, update=update, protocol=protocol)

    def _model(self, weights: Tensors) -> nn.Module:
        model = copy.deepcopy(self.known.model)
        model.load_state_dict(weights)
        return model

    def _priority(self, node: int) -> tuple[int, int]:
        return read_count(self._replies[node], wire.SAMPLES), derive(self.seed, "targets", node)
