"""The listener is the adversary's place in a ServerApp, fedsim's or anyone's. It records what the server is sent."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsim.core import wire
from fedsim.core.effects import DP_SGD
from fedsim.core.errors import blame
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.seeds import derive, seeded
from fedsim.core.spaces import examples
from fedsim.core.tensors import Tensors, fault, floating
from fedsim.defenses import Defense, Noise, describe, effect_of
from fedsim.flower_compat.messages import configured, kind_of
from fedsim.models.split import Front, forget, front_keys
from fedsim.server.follower import Follower
from fedsim.server.grids import Relay
from fedsim.server.released import ReleasedModels
from fedsim.server.replies import Counts, fitting_record, has_counts, read_counts, read_own
from fedsim.server.threat_model import HonestButCurious, ThreatModel
from fedsim.server.transcript_files import RELEASED, SUM
from fedsim.server.wiretap import Wiretap

MAX_EARLIER = 7
"""At most this many rounds of the same samples are kept beside the one attacked. Each costs two copies of the model."""

log = logging.getLogger("fedsim")


@dataclass(frozen=True)
class Capture:
    view: Literal["received", "released"]
    round: int
    nodes: tuple[int, ...]
    """The clients whose samples are behind it: by client index in fedsim's own app, and by node in another."""
    observation: Observation
    guesses: tuple[bytes, ...] = ()
    """The guesses are each attack's packed result, where the server has run the attacks itself."""
    part: int | None = None
    """The part says whose sum this is, from 1, where the ring of secure aggregation fell apart."""


@dataclass(kw_only=True)
class Listener:
    """The listener hands `keep` the updates of `targets` clients in each round that is `attacked`.

    It picks those with the fewest samples, which are the most exposed. Under secure aggregation it hands over each sum
    that the `wiretap` can unmask. The `follower` is offered the updates of every round.
    """

    known: Observation
    """The server knows this before any message. It is an observation with no update in it yet."""
    keep: Callable[[Capture], None]
    attacked: Callable[[int], bool]
    targets: int
    threat: ThreatModel = field(default_factory=HonestButCurious)
    read: Callable[[Message, Tensors], Tensors] = read_own
    """This reads the update in a reply, given the weights that were sent. It is empty if there is none to attack."""
    guest: bool = False
    """In someone else's app, replies are passed on as a list, and a failure is only logged."""
    weights: Mapping[int, float] = field(default_factory=dict)
    """The agreed weight of each node, in the order of the client indices, where that is known."""
    seed: int = 0
    only: int | None = None
    """Nothing is recorded but what this node is part of."""
    same_inputs: bool = False
    """This is true if a row looks the same in every round, unlike under augmentation."""
    private_noise: Mapping[int, float] = field(default_factory=dict)
    """Under DP-SGD the noise on each node's update has this deviation. It follows from public settings."""
    private_bound: float | None = None
    """Under DP-SGD each sample's gradient is clipped to this norm."""
    wiretap: Wiretap | None = None
    follower: Follower | None = None

    def __post_init__(self) -> None:
        self._index = {node: index for index, node in enumerate(self.weights)}
        self._whole_data: dict[int, list[Observation]] = {}
        self._round, self._room, self._lr = 0, 0, self.known.protocol.lr
        self._mu: float | None = None
        self._attacking, self._warned = False, set[str]()
        self._sent: dict[int, Tensors] = {}
        """The weights that each node was sent in this round, if the round is attacked or followed."""
        self._tampered: set[int] = set()
        """The nodes that were sent other weights than the strategy's. They come first as targets."""
        self._counts: dict[int, Counts] = {}
        self._ended: tuple[Tensors, UpdateMetadata, dict[int, Counts]] | None = None
        """In someone else's app, the last round's weights, metadata and counts wait here for the next model."""

    def tap(self, grid: Grid) -> Grid:
        return _Tapped(grid, self)

    def send(self, messages: list[Message]) -> list[Message]:
        """Let the threat model tamper with the requests, and note them before a simulated client may empty them."""
        if not (requests := list(filter(_trains, messages))):
            return messages
        config = configured(requests[0])
        number, group, lr = config.get(wire.ROUND), requests[0].metadata.group_id, config.get("lr")
        number = number if isinstance(number, int) else int(group) if group.isdecimal() else self._round + 1
        if number != self._round:
            self._end_round()
            self._round, self._attacking, self._sent, self._counts = number, self.attacked(number), {}, {}
            self._tampered = set()
            self._room = self.targets if self._attacking else 0
        self._lr = self.known.protocol.lr or (lr if isinstance(lr, float) and lr > 0 else None)
        self._mu = (
            float(mu) if isinstance(mu := config.get(wire.PROXIMAL_MU), int | float) and 0 < mu < math.inf else None
        )
        read, contents = dict[int, tuple[str, Tensors]](), [message.content for message in requests]
        with self._guarded(f"cannot read what round {number} sends"):
            for message, content in zip(requests, contents, strict=True) if self._attacking or self.follower else ():
                if id(content) not in read:
                    read[id(content)] = fitting_record(message, self.known.model, finite=False)
                (name, weights), node = read[id(content)], message.metadata.dst_node_id
                self._follow_release(weights)
                client = self._index.get(node, node)
                self._sent[node] = self.threat.tamper(weights, number, client) if self._attacking else weights
                if self._sent[node] is not weights:
                    self._tampered.add(node)
                    message.content = RecordDict({**content, name: ArrayRecord(self._sent[node])})
        return messages

    def receive(self, replies: Iterable[Message]) -> Iterable[Message]:
        heard = self._listen(replies) if self._sent else replies
        return list(heard) if self.guest else heard

    def _listen(self, replies: Iterable[Message]) -> Iterator[Message]:
        """Pass each reply on as it comes, and hold only those that may yet be attacked."""
        held: dict[int, Tensors] = {}
        followed: dict[int, Tensors] = {}
        for reply in replies:
            node = reply.metadata.src_node_id
            with self._guarded(f"did not record node {node} in round {self._round}"):
                heard = node in self._sent and not self.wiretap and _trains(reply)
                if heard and self.follower and (self.guest or has_counts(reply)):
                    followed = self._hold(self.follower, followed, reply)
                if heard and self._room and self.only not in (None, node) and has_counts(reply):
                    self._counts[node] = read_counts(reply, own=True)
                elif heard and self._room and (update := self.read(reply, self._sent[node])):
                    self._counts[node] = read_counts(reply, own=not self.guest)
                    if self.only in (None, node):
                        held[node] = update
                        held = {best: held[best] for best in sorted(held, key=self._priority)[: self._room]}
            yield reply
        self._room -= len(held)
        if self._attacking:
            self._whole_data = {node: history for node, history in self._whole_data.items() if node in held}
        with torch.random.fork_rng(devices=[]):  # the strategy is in mid-round
            for node, update in held.items():
                with self._guarded(f"did not record node {node} in round {self._round}"):
                    self._record(node, update)
            for node, update in followed.items():
                with self._guarded(f"did not follow node {node} in round {self._round}"):
                    self._follow_client(node, update)
            if self.wiretap:
                self._record_sums(self.wiretap)

    def _hold(self, follower: Follower, held: dict[int, Tensors], reply: Message) -> dict[int, Tensors]:
        """Return the updates that the `follower` wants, of those `held` so far and the one in the `reply`."""
        node = reply.metadata.src_node_id
        self._counts[node] = read_counts(reply, own=not self.guest)
        rows = {other: self._counts[other].held or 0 for other in (*held, node)}
        chosen = follower.choose({n: rows[n] for n in sorted(rows, key=lambda n: (rows[n], self._priority(n)))})
        if node not in chosen or not (update := self.read(reply, self._sent[node])):
            return held
        return {other: update if other == node else held[other] for other in chosen}

    def _follow_client(self, node: int, update: Tensors) -> None:
        assert self.follower
        rows, target = self._counts[node].held, f"client{self._index[node]}" if self._index else f"node{node}"
        self.follower.follow(node, rows or 0)
        if self.follower.takes(target):
            protocol = self._protocol([node]).model_copy(update={"held": rows})
            self.follower.keep(target, self._sent[node], update, protocol, self._behind([node]))

    def _behind(self, nodes: Sequence[int]) -> list[tuple[int, float, int | None]]:
        return [(self._index.get(n, n), self.weights.get(n, 1.0), self._counts[n].held) for n in nodes]

    def _end_round(self) -> None:
        counts, self._ended = self._counts, None
        if self.guest and counts and all(own.held for own in counts.values()):
            node = next(iter(counts))
            self._ended = self._sent[node], self._protocol([node]).model_copy(update={"held": None}), counts

    def _follow_release(self, after: Tensors) -> None:
        """Keep the last round's step in someone else's app, as the mean by numbers of examples that FedAvg takes."""
        ended, self._ended = self._ended, None
        if not (ended and self.follower and self.follower.released and self.known.protocol.sends == "difference"):
            return
        before, protocol, counts = ended
        step = {k: change for k, v in floating(after).items() if k in before and (change := v - before[k]).any()}
        if not fault(step, before) and self.follower.takes(RELEASED):
            behind = [(node, float(own.held or 0), own.held) for node, own in counts.items()]
            samples = protocol.samples and protocol.samples * len(counts)
            self.follower.keep(RELEASED, before, step, protocol.model_copy(update={"samples": samples}), behind)

    def _priority(self, node: int) -> tuple[bool, int, int]:
        counts, index = self._counts[node], self._index.get(node)
        drawn = node if index is None else derive(self.seed, "targets", index)
        return node not in self._tampered, counts.samples or counts.held or 0, drawn

    def _record(self, node: int, update: Tensors) -> None:
        seen, counts = self._observe(self._sent[node], update, [node]), self._counts[node]
        if seen.protocol.cut:
            seen = self._at_the_cut(seen, seen.protocol.cut)
        elif self.same_inputs and counts.samples == counts.held and not self.private_noise:
            history = self._whole_data.setdefault(node, [])  # all its rows, so the same ones every round
            earlier = tuple(history)
            history += [seen][: MAX_EARLIER - len(history)]
            seen = replace(seen, earlier=earlier)
        self._hand_over("received", [node], seen)

    def _at_the_cut(self, seen: Observation, cut: str) -> Observation:
        """Recast `seen` as the activations at the `cut` of the clients' layers.

        Unless the server knows those layers, it has only their architecture.
        """
        if not self.threat.knows_front:
            with seeded(self.seed, "blind"):
                forget(seen.model, front_keys(copy.deepcopy(seen.model), cut, examples(seen.space, 2)))
        update = {wire.ACTIVATIONS: seen.update[wire.ACTIVATIONS]}
        return replace(seen, model=Front(seen.model, cut), update=update, labels=seen.update[wire.LABELS])

    def _record_sums(self, wiretap: Wiretap) -> None:
        """Record each sum that can be unmasked, with the model that the first of its clients was sent."""
        self._counts = {node: read_counts(reply, own=True) for node, reply in wiretap.trained.items()}
        parts = wiretap.parts()
        for number, part in enumerate(parts, 1):
            attacked = self._attacking and self.only in (None, *part)
            follower = self.follower if self.follower and self.follower.takes(SUM) else None
            if not (attacked or follower) or not (mean := wiretap.mean(part)):
                continue
            if follower:
                follower.keep(SUM, self._sent[part[0]], mean, self._protocol(part), self._behind(part))
            if attacked:
                seen = self._observe(self._sent[part[0]], mean, part)
                self._hand_over("received", part, seen, number if len(parts) > 1 else None)

    def see_release(self, models: ReleasedModels, accepted: Sequence[int], defenses: Sequence[Defense]) -> None:
        """Record the step that the last two `models` give away: the mean, after the server's `defenses`."""
        if not (self._counts and accepted) or self.known.protocol.cut or self.only not in (None, *accepted):
            return
        follower = self.follower if self.follower and self.follower.released and self.follower.takes(RELEASED) else None
        if not (self._attacking or follower) or fault(step := models.step(), models.before):
            return  # an empty step, or one with NaN, shows nothing
        if follower:
            protocol = models.describe(replace(self.known, protocol=self._protocol(accepted, defenses))).protocol
            follower.keep(RELEASED, models.before, step, protocol, self._behind(accepted))
        if self._attacking:
            self._hand_over(
                "released", accepted, models.describe(self._observe(models.before, step, accepted, defenses))
            )

    def _hand_over(
        self, view: Literal["received", "released"], nodes: Sequence[int], seen: Observation, part: int | None = None
    ) -> None:
        self.keep(Capture(view, self._round, tuple(self._index.get(node, node) for node in nodes), seen, part=part))

    def _observe(
        self, sent: Tensors, update: Tensors, nodes: Sequence[int], later: Sequence[Defense] = ()
    ) -> Observation:
        """Return the observation of `update`, the weighted mean of those of `nodes`, after the `later` defenses."""
        model = copy.deepcopy(self.known.model)
        model.load_state_dict(sent, strict=False)
        return replace(self.known, model=model, update=update, protocol=self._protocol(nodes, later))

    def _protocol(self, nodes: Sequence[int], later: Sequence[Defense] = ()) -> UpdateMetadata:
        told: dict[str, Any]
        told = {"held": self._counts[nodes[0]].held} if self.guest else self._of_mean(nodes, later)
        told |= {"round": self._round, "lr": self._lr, "proximal_mu": self._mu or self.known.protocol.proximal_mu}
        return self.known.protocol.model_copy(update=told)

    def _of_mean(self, nodes: Sequence[int], later: Sequence[Defense]) -> dict[str, Any]:
        """Return the metadata of a weighted mean of updates, in which the clients' own noise has partly cancelled."""
        known, counts = self.known.protocol, [self._counts[node] for node in nodes]
        whole = sum(self.weights[node] for node in nodes)
        shares = {node: self.weights[node] / whole for node in nodes}
        left = math.hypot(*shares.values())
        effects = [effect.averaged(left) for effect in known.effects or ()]
        defenses = [
            d | {"multiplier": d["multiplier"] * left} if "multiplier" in d else d for d in known.defenses or ()
        ]
        samples: int | None = sum(own.samples or 0 for own in counts)
        if self.private_noise:
            std = math.hypot(*(share * self.private_noise[node] for node, share in shares.items()))
            std *= self._proximal_damping(max(own.steps or 1 for own in counts))
            clipping = DP_SGD.model_copy(update={"sample_bound": self.private_bound})
            effects = [clipping, effect_of(Noise(multiplier=std)), *effects]
            defenses = [{"name": "dp_sgd"}, {"name": "noise", "multiplier": std, "scale": 1.0}, *defenses]
            samples = samples if std else None  # only the expected number is known, and the rank tells better
        return {
            "samples": samples,
            "steps": max(own.steps or 0 for own in counts),
            "defenses": (*defenses, *map(describe, later)),
            "effects": (*effects, *map(effect_of, later)),
        }

    def _proximal_damping(self, steps: int) -> float:
        """Return the share of DP-SGD's noise that is left in an update, when a proximal term pulls the weights back."""
        if not (self._mu and (plain := self.known.protocol.training) and plain.optimizer == "sgd"):
            return 1.0
        pulled = plain.model_copy(update={"proximal_mu": self._mu})
        return math.hypot(*pulled.sgd_gains(steps)) / math.hypot(*plain.sgd_gains(steps))

    @contextmanager
    def _guarded(self, failure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.guest:
                raise
            if self._attacking or blame(error) not in self._warned:
                log.warning("fedsim %s: %s", failure, blame(error))  # the app must go on
            self._warned.add(blame(error))


class _Tapped(Relay):
    def __init__(self, grid: Grid, listener: Listener) -> None:
        super().__init__(
            grid,
            lambda sent, send: listener.receive(send(listener.send(sent))) if any(map(_trains, sent)) else send(sent),
        )
        self._listener = listener

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return super().push_messages(self._listener.send(list(messages)))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._listener.receive(super().pull_messages(message_ids))


def _trains(message: Message) -> bool:
    return message.has_content() and kind_of(message) == MessageType.TRAIN
