"""The honest-but-curious plugin. It changes no message, and records what the server is sent anyway."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedsim.core import wire
from fedsim.core.observation import Observation
from fedsim.core.seeds import derive
from fedsim.core.tensors import fault
from fedsim.server.strategy import read_count, read_update

MAX_EARLIER = 7
"""Rounds of the same samples that are kept beside the one attacked. Each costs two copies of the model."""


@dataclasses.dataclass(frozen=True)
class Capture:
    round: int
    node: int
    observation: Observation


class Adversary:
    """Records `targets` updates in each of `rounds`: those with the fewest samples, which are the most exposed.

    `known` is what the server knows before any message: an observation with no update in it yet.
    """

    def __init__(self, known: Observation, *, rounds: Collection[int], targets: int, seed: int) -> None:
        self.known, self.rounds, self.targets, self.seed = known, rounds, targets, seed
        self.captures: list[Capture] = []
        self._whole_data: dict[int, list[Observation]] = {}

    def tap(self, grid: Grid) -> Grid:
        return _Tap(grid, self._record)

    def _record(self, sent: list[Message], replies: list[Message]) -> None:
        requests = {m.metadata.dst_node_id: m.content for m in sent if m.metadata.message_type == MessageType.TRAIN}
        if not requests:
            return
        request = next(iter(requests.values()))
        server_round = int(str(request.config_records[wire.CONFIG][wire.ROUND]))
        if server_round not in self.rounds:
            return
        model = copy.deepcopy(self.known.model)
        model.load_state_dict(request.array_records[wire.WEIGHTS].to_torch_state_dict())
        wanted = len(self.captures) + self.targets
        for reply in sorted((reply for reply in replies if reply.has_content()), key=self._priority):
            update, node = read_update(reply), reply.metadata.src_node_id
            if fault(update, model.state_dict()):
                continue
            counts = {"samples": read_count(reply, wire.SAMPLES), "steps": read_count(reply, wire.STEPS)}
            protocol = self.known.protocol.model_copy(update=counts)
            observation = dataclasses.replace(self.known, model=model, update=update, protocol=protocol)
            if counts["samples"] == read_count(reply, wire.HELD):  # all its rows, so the same ones every round
                history = self._whole_data.setdefault(node, [])
                history.append(observation)
                observation = dataclasses.replace(observation, earlier=tuple(history[:-1][:MAX_EARLIER]))
            self.captures.append(Capture(server_round, node, observation))
            if len(self.captures) == wanted:
                break

    def _priority(self, reply: Message) -> tuple[int, int]:
        return read_count(reply, wire.SAMPLES), derive(self.seed, "targets", reply.metadata.src_node_id)


class _Tap(Grid):
    """Passes everything on to the real grid, and shows each exchange to `listen`."""

    def __init__(self, grid: Grid, listen: Callable[[list[Message], list[Message]], None]) -> None:
        self._grid, self._listen = grid, listen

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        sent = list(messages)
        replies = list(self._grid.send_and_receive(sent, timeout=timeout))
        self._listen(sent, replies)
        return replies

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        return self._grid.run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._grid.pull_messages(message_ids)
