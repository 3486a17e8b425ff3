"""``fedsim.record`` puts the listener into someone else's app, under any strategy, and saves its observations."""

import copy
import functools
import itertools
import stat
import threading
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from flwr.app import Message
from flwr.serverapp import Grid
from torch import nn

from fedsim.core.errors import InputError, validating
from fedsim.core.files import write_whole
from fedsim.core.losses import Loss, find_loss
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.spaces import describe_inputs, examples
from fedsim.core.tensors import Tensors, floating
from fedsim.models import adopt, try_model
from fedsim.server.archive import Archive
from fedsim.server.follower import Follower
from fedsim.server.listener import Capture, Listener
from fedsim.server.replies import fitting_record
from fedsim.server.transcript_files import FOLDER, MODEL


def record(
    grid: Grid,
    model: nn.Module,
    *,
    input_shape: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    schema: str | Path | None = None,
    out: str | Path = "observations",
    rounds: Collection[int] | None = None,
    clients: int = 3,
    loss: str | Loss = "cross_entropy",
    sends: Literal["weights", "difference", "gradient"] = "weights",
    transcript: bool = True,
    **training: Any,
) -> Grid:
    """Wrap `grid` so that it saves what clients return, for ``fedsim attack --observation``, and changes no message.

    `model` gives the architecture, which clients are taken to run in training mode. The inputs are described as for
    ``fedsim attack``. In each of `rounds`, by default 1, 2, 4, 8 and so on, the `clients` with the fewest examples are
    kept. `training` has what the server knows of local training: ``optimizer``, ``lr``, ``momentum``, ``weight_decay``,
    ``betas``, ``eps``, ``proximal_mu``, ``batch_size``, ``steps``, ``epochs`` and ``samples``. With `transcript`, every
    round of as many clients is kept too, and the steps of the global model.
    """
    space = describe_inputs(input_shape, mean, std, schema)
    model = adopt(copy.deepcopy(model), space).train()
    with torch.random.fork_rng(devices=[]):
        try_model(model, examples(space, 2))
        archive = Archive(model, space.shape, space.dtype)
    if sends not in ("weights", "difference", "gradient") or clients < 1:
        raise InputError('sends must be "weights", "difference" or "gradient", and clients at least 1.')
    with validating():
        protocol = UpdateMetadata(sends="gradient" if sends == "gradient" else "difference", **training)
    known = Observation(model=model, update={}, space=space, protocol=protocol, loss=find_loss(loss))
    folder = _private_folder(Path(out).expanduser().resolve())

    def read(reply: Message, sent: Tensors) -> Tensors:
        update = floating(fitting_record(reply, model)[1]) if reply.content.array_records else {}
        if sends != "weights":
            return update
        before = model.state_dict() | sent
        return {key: value.double() - before[key].float().double() for key, value in update.items()}

    def keep(capture: Capture) -> None:
        stem = f"round{capture.round}-node{capture.nodes[0]}"
        paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.safetensors" for number in itertools.count(1))
        archive.save(capture.observation, next(path for path in paths if not path.exists()))  # an earlier run's stay

    def attacked(number: int) -> bool:
        return number.bit_count() == 1 if rounds is None else number in rounds

    @functools.cache
    def place() -> Path:
        paths = (folder / FOLDER / f"run{number}" for number in itertools.count(1))
        (path := next(path for path in paths if not path.exists())).mkdir(parents=True)
        archive.save(known, path / MODEL)
        return path

    def write(name: str, content: bytes) -> None:
        write_whole(place() / name, content)

    follower = Follower(write, model, clients=clients, released=True) if transcript else None
    return _Locked(
        known=known, keep=keep, attacked=attacked, targets=clients, read=read, guest=True, follower=follower
    ).tap(grid)


class _Locked(Listener):
    """Flower's legacy Server asks each client from a thread of its own, so this listener takes one at a time.

    It holds no lock while a client trains.
    """

    _lock = threading.RLock()

    def send(self, messages: list[Message]) -> list[Message]:
        with self._lock:
            return super().send(messages)

    def receive(self, replies: Iterable[Message]) -> Iterable[Message]:
        arrived = list(replies)
        with self._lock:
            return super().receive(arrived)


def _private_folder(folder: Path) -> Path:
    """Make a folder that only its owner may open, since observations give the clients' data away."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & stat.S_ISVTX:  # closing one such as /tmp would break other programs
            raise InputError(f"out: {folder} is shared by all users. Name a folder of your own inside it.")
        folder.chmod(0o700)
    except OSError as error:
        raise InputError(f"out: cannot make {folder} a private folder: {error.strerror}.") from error
    return folder
