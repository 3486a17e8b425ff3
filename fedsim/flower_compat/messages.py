"""A `Grid` or a mod needs these parts of Flower's messages and runs, which Flower does not export."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, Error, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode, SType
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsim.core.wire import npy_header

__all__ = [
    "SUPERLINK_NODE_ID",
    "ClientAppCallable",
    "Mod",
    "Run",
    "configured",
    "delivered",
    "empty_run",
    "error_reply",
    "is_legacy",
    "kind_of",
    "pack",
    "set_message_id",
    "set_sender",
]


def error_reply(message: Message, reason: str | None, *, raised: bool = False) -> Message:
    """Answer `message` with an error. Its code says that the ClientApp `raised`, or else that the cause is unknown."""
    code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION if raised else ErrorCode.UNKNOWN
    return Message(Error(code, reason), reply_to=message)


def pack(tensors: Mapping[str, torch.Tensor]) -> ArrayRecord:
    """Return the record that Flower makes of these tensors, in a third of its time."""
    record = ArrayRecord()
    for key, value in tensors.items():
        if value.dtype == torch.float32 and value.is_contiguous() and value.numel():
            data = b"".join((npy_header(shape := tuple(value.shape)), value.detach().numpy().data))
            record[key] = Array("float32", shape, SType.NUMPY, data)
        else:
            record[key] = Array(value)
    return record


def delivered(message: Message) -> Message:
    """Return a copy that a node's mods may change, as if it had come over a network. The arrays' bytes stay shared."""
    own = copy.copy(message)
    content = RecordDict({name: _copied(record) for name, record in message.content.items()})
    vars(own).update(_metadata=copy.copy(message.metadata), _content=content)
    return own


def _copied(record: Any) -> Any:
    own = type(record)()
    own.update({key: copy.copy(value) for key, value in record.items()})
    return own


def kind_of(message: Message) -> str:
    """Return whether a message is to train, to evaluate or a query, whatever action it names."""
    return message.metadata.message_type.partition(".")[0]


def configured(message: Message) -> dict[str, Any]:
    """Return the settings in all of a message's config records."""
    return {key: value for record in message.content.config_records.values() for key, value in record.items()}


def is_legacy(message: Message) -> bool:
    """Tell whether `message` asks a ``Client`` or ``NumPyClient`` to fit."""
    return "fitins.parameters" in message.content


def set_sender(run_id: int, node_id: int) -> None:
    """Set the run and the node that this process's messages come from. Until then, making a `Message` raises."""
    TaskIdentity.run_id = run_id
    TaskIdentity.node_id = node_id
    TaskIdentity.task_id = 1


def set_message_id(message: Message, message_id: str) -> None:
    """Give `message` the ID that its reply will name, as a `Grid` must. Flower has no setter for it."""
    vars(message.metadata)["_message_id"] = message_id


def empty_run(run_id: int) -> Run:
    """Make a run that has an ID and no app, for a `Grid` with no SuperLink behind it."""
    return Run.create_empty(run_id)
