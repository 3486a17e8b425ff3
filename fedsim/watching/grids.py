"""The grid on which a watched app runs, and the one around it that applies a policy on the server."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flwr.app import Message, MessageType
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedsim.clients.secagg import is_stage
from fedsim.core import wire
from fedsim.core.errors import InputError, RunError
from fedsim.core.seeds import derive, seeded
from fedsim.core.tensors import Tensors
from fedsim.defenses import on_a_mean
from fedsim.experiment.spec.policy import ResolvedPolicy
from fedsim.flower_compat.apps import RunNotRunningException
from fedsim.flower_compat.messages import kind_of
from fedsim.flower_compat.secagg import RECORD_KEY_CONFIGS, Key, Stage
from fedsim.runtimes.local import LocalGrid, partition_of
from fedsim.server.defended import Defended
from fedsim.server.grids import Relay, Send
from fedsim.server.wiretap import Wiretap
from fedsim.watching.arrays import arrays_in
from fedsim.watching.project import Project
from fedsim.watching.survey import Survey
from fedsim.watching.tape import WatchedRound
from fedsim.watching.updates import declared

MAX_POLLS, PATIENCE = 6, 5.0
"""A server that asks for the nodes so often, over so many seconds, and sends nothing, is waiting for more."""

Deliver = Callable[[Message], Message]


class WatchedGrid(LocalGrid):
    """This grid has `watch` deliver each message, in the nodes' order. It calls `stuck` if the server only waits."""

    def __init__(
        self,
        client: ClientApp,
        project: Project,
        watch: Callable[[Message, Deliver], Message],
        stuck: Callable[[], None],
    ) -> None:
        super().__init__(client, project.nodes, project.run_config)
        self.closed, self._watch, self._stuck = False, watch, stuck
        self._thread, self._polls = threading.current_thread(), list[float]()

    def get_node_ids(self) -> Iterable[int]:
        if threading.current_thread() is self._thread:
            self._polls.append(time.monotonic())
            if len(self._polls) >= MAX_POLLS and self._polls[-1] - self._polls[0] >= PATIENCE:
                self._stuck()
        elif self.closed:  # which ends the thread that a legacy server leaves behind when it fails
            raise RunNotRunningException
        return super().get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        self._polls.clear()
        given = list(messages)
        super().push_messages(sorted(given, key=lambda message: message.metadata.dst_node_id))
        return [message.metadata.message_id for message in given]

    def _deliver(self, message: Message) -> Message:
        return self._watch(message, super()._deliver)


@dataclass
class PolicyGrid:
    """This makes the grid that `fedsim.defense_grid` would, and notes in the `current` round what the server gets."""

    policy: ResolvedPolicy
    survey: Survey
    seed: int
    current: Callable[[], WatchedRound]
    fail: Callable[[Exception], None]
    rounds: int = 0
    """The number of rounds that have been defended."""

    def wrap(self, grid: Grid) -> Grid:
        policy, self._sent = self.policy, Tensors()
        self._wiretap, (self._heaviest, self._whole) = Wiretap(self._sent), self.survey.weights()
        inner = Relay(self._wiretap.tap(grid), self._unmask) if policy.sharing else grid
        seeds = (derive(self.seed, "ring", number) for number in itertools.count())
        whole = self._whole if policy.defenses.central else None
        defended = Defended(inner, policy.defenses, policy.sharing, self._heaviest, whole, seeds.__next__)
        return Relay(defended.wrap(), self._defend)

    def _unmask(self, sent: list[Message], send: Send) -> Iterable[Message]:
        ends = sent and is_stage(sent[0]) and sent[0].content[RECORD_KEY_CONFIGS][Key.STAGE] == Stage.UNMASK
        replies, names = list(send(sent)), self.survey.names
        for part in self._wiretap.parts() if ends else ():
            if mean := self._wiretap.mean(part):
                keys = names.keys(self._sent)
                update = {keys[key]: own for key, own in mean.items() if keys.get(key) in names.changing}
                self.current().sums.append((sorted(map(partition_of, part)), update))
        return replies

    def _defend(self, sent: list[Message], send: Send) -> Iterable[Message]:
        if not sent or kind_of(sent[0]) != MessageType.TRAIN:
            return send(sent)
        self._sent.update(wire.unpack(arrays_in(sent[0])))
        self.rounds += 1
        try:
            with seeded(self.seed, "defenses", self.rounds):
                replies = list(send(sent))
        except (InputError, RunError) as error:
            self.fail(error)
            raise
        done, defenses = self.current(), self.policy.defenses
        for reply in (own for own in replies if own.has_error()):
            done.refused.setdefault(partition_of(reply.metadata.src_node_id), str(reply.error.reason))
        whole = self._whole if defenses.central else sum(entry.weight for entry in done.accepted) or self._heaviest
        done.later += map(declared, [*defenses.server_each, *on_a_mean(defenses.server_mean, self._heaviest / whole)])
        return replies
