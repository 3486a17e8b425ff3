"""The local runtime runs both apps in this process."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsim.clients.app import foresee
from fedsim.clients.node import Node
from fedsim.clients.trainer import Trainer
from fedsim.core.errors import blame
from fedsim.flower_compat.messages import (
    SUPERLINK_NODE_ID,
    ClientAppCallable,
    Run,
    delivered,
    empty_run,
    error_reply,
    set_message_id,
    set_sender,
)

MakeClient = Callable[..., ClientApp]
"""A client maker is `client_app`, given all the arguments that come before `node_of`."""

PARTITION = "partition-id"
_RUN_ID = 1
_FIRST_NODE = SUPERLINK_NODE_ID + 1


def partition_of(node_id: int) -> int:
    return node_id - _FIRST_NODE


def node_of(partition: int) -> int:
    return partition + _FIRST_NODE


class LocalGrid(Grid):
    """The local grid delivers a message by calling the ClientApp with that node's own context."""

    def __init__(self, app: ClientAppCallable, nodes: int, run_config: Mapping[str, Any] | None = None) -> None:
        self.foresee: Callable[[list[Message]], object] = lambda messages: None
        """This is shown the messages that are pushed together, before any of them is delivered."""
        set_sender(_RUN_ID, SUPERLINK_NODE_ID)
        self._app, self._run = app, empty_run(_RUN_ID)
        config = dict(run_config or {})
        self.server_context = Context(_RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), config)
        self.contexts = {
            node_of(n): Context(_RUN_ID, node_of(n), {PARTITION: n, "num-partitions": nodes}, RecordDict(), config)
            for n in range(nodes)
        }
        self._ids = map(str, itertools.count())
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def get_node_ids(self) -> Iterable[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {}
        self.foresee(messages := list(messages))
        for message in messages:
            key = next(self._ids)
            set_message_id(message, key)
            replies[key] = self._deliver(message)
        self._replies.update(replies)
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message: Message) -> Message:
        try:
            return self._app(delivered(message), self.contexts[message.metadata.dst_node_id])
        except Exception as error:  # as over a network: the server gets an error reply
            return error_reply(message, blame(error), raised=True)


def run_local(
    server: ServerApp, make_client: MakeClient, nodes: Sequence[Node], trainer: Trainer | None = None
) -> None:
    """Run both apps. Given the clients' `trainer`, those that are asked at once train together where they can."""
    grid = LocalGrid(make_client(lambda context: nodes[partition_of(context.node_id)]), len(nodes))
    if trainer:
        grid.foresee = lambda sent: foresee(
            trainer, [(own, nodes[partition_of(own.metadata.dst_node_id)]) for own in sent]
        )
    with quiet_flower():
        server(grid, grid.server_context)


@contextmanager
def quiet_flower() -> Iterator[None]:
    """Silence Flower's log. What it logs as errors, such as a halted round, is in the results."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
