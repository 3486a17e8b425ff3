"""A Flower `Grid` round another, so that what is built on it works under any strategy."""

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

Send = Callable[[list[Message]], list[Message]]


class Relay(Grid):
    """Passes everything on, but lets `exchange` carry out each exchange with the real grid's `Send`."""

    def __init__(self, grid: Grid, exchange: Callable[[list[Message], Send], list[Message]]) -> None:
        self._grid, self._exchange = grid, exchange

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self._exchange(list(messages), lambda sent: list(self._grid.send_and_receive(sent, timeout=timeout)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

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
