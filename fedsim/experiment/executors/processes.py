"""Worker processes on this machine. They share one copy of the data, and end when their parent does."""

import functools
import io
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.process_executor import TerminatedWorkerError
from numpy.typing import NDArray

from fedsim.core.errors import InputError, RunError, blame
from fedsim.core.plugins import import_as, imported_files
from fedsim.core.process import tune_process

_LARGE = 2**16
"""The size in bytes from which a tensor goes into the shared file."""


class Workers:
    """A pool of processes, each of which calls `start` once and passes what that returns to every task."""

    def __init__(self, count: int, start: Callable[[], Any], scratch: Path) -> None:
        self._scratch, message = scratch, io.BytesIO()
        with scratch.open("wb") as file:
            try:
                _Packer(message, file).dump(start)
            except OSError:
                raise
            except Exception as error:
                raise InputError(
                    f"The experiment cannot be sent to other processes ({blame(error)}). Use one job."
                ) from error
        given = imported_files(), message.getvalue(), os.getpid()
        # loky replaces a worker whose memory has grown, between two tasks. Nothing is lost by that.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        self._executor = ProcessPoolExecutor(count, initializer=_start, initargs=given)

    def run(self, tasks: Sequence[Callable[[Any], None]]) -> Iterator[None]:
        """Run the `tasks`, and yield once for each that ends."""
        try:
            for future in as_completed([self._executor.submit(_work, task) for task in tasks]):
                yield future.result()
        except TerminatedWorkerError as error:
            raise RunError("A worker died, perhaps for lack of memory. Try --resume with fewer --jobs.") from error

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)
        self._scratch.unlink(missing_ok=True)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that writes large tensors to `raw` as bare numbers, which the workers map into memory."""

    def __init__(self, message: IO[bytes], raw: IO[bytes]) -> None:
        super().__init__(message)
        self._raw = raw

    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is torch.Tensor and value.dtype in (torch.float32, torch.int64) and not value.requires_grad
        if not plain or not value.is_cpu or value.untyped_storage().nbytes() < _LARGE:
            return super().reducer_override(value)
        array, offset = value.contiguous().numpy(), self._raw.tell()
        self._raw.write(array.data)
        self._raw.write(bytes(-array.nbytes % 64))
        return _mapped, (self._raw.name, offset, array.shape, array.dtype.str)


@functools.cache
def _mapping(path: str) -> NDArray[np.uint8]:
    return np.memmap(path, mode="c")


def _mapped(path: str, offset: int, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, _mapping(path), offset))


_state: list[Any] = []


def _start(files: Mapping[str, Path], message: bytes, parent: int) -> None:
    tune_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _state.append(functools.cache(functools.partial(_unpack, dict(files), message)))


def _unpack(files: Mapping[str, Path], message: bytes) -> Any:
    """Import the user's `files`, and call the function that is pickled in `message`.

    This waits for the first task, since an error at a worker's start would be lost. The message comes from the parent,
    never from a file.
    """
    for name, path in files.items():
        if path.exists() and name.encode() in message:
            import_as(name, path)
    return cloudpickle.loads(message)()


def _work(task: Callable[[Any], None]) -> None:
    task(_state[0]())


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
