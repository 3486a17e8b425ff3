"""Runs jobs side by side, and keeps each result on disk as it comes, so that a killed run repeats none."""

import hashlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from joblib import cpu_count
from pydantic import BaseModel

from fedsim.config import Experiment, Policy
from fedsim.core.errors import InputError, RunError, reading
from fedsim.core.seeds import threads
from fedsim.core.tensors import Tensors
from fedsim.experiment.folder import WORK, write_whole
from fedsim.experiment.jobs import Bench
from fedsim.experiment.setup import Setup

Result = TypeVar("Result", bound=BaseModel, covariant=True)
Kept = TypeVar("Kept", bound=BaseModel)
Progress = Callable[[str, int], Callable[[], None]]
"""Is told a stage's name and number of steps, and returns what to call after each step."""

MAX_WORKERS = 8
"""By default. Each holds its own copy of the data."""


class Job(Protocol[Result]):
    @property
    def key(self) -> str: ...

    def __call__(self, bench: Bench) -> Result: ...


class _Begun(BaseModel):
    """What a run was started with. Results of anything else must not be mixed in."""

    format: int = 1
    experiment: dict[str, Any]
    inputs: str


class Pool:
    def __init__(self, bench: Bench, workers: int, progress: Progress) -> None:
        self.bench, self._workers, self._progress = bench, workers, progress
        self._executor: ProcessPoolExecutor | None = None

    def run(self, stage: str, kind: type[Kept], jobs: Sequence[Job[Kept]]) -> list[Kept]:
        """The results, in the order of the jobs."""
        waiting = [job for job in jobs if not _path(self.bench, job).exists()]
        advance = self._progress(stage, len(waiting)) if waiting else lambda: None
        if self._workers == 1 or (len(waiting) < 2 and not self._executor):
            for job in waiting:
                _do(job, self.bench)
                advance()
        else:
            try:
                for future in as_completed([self._started().submit(_do, job) for job in waiting]):
                    future.result()
                    advance()
            except BrokenProcessPool as error:
                raise RunError("A worker died, perhaps for lack of memory. Try --resume with fewer --jobs.") from error
        results = []
        for path in (_path(self.bench, job) for job in jobs):
            with reading(path, "a finished part of the run"):
                results.append(kind.model_validate_json(path.read_bytes()))
        return results

    def close(self) -> None:
        if self._executor:
            workers = list(self._executor._processes.values())  # before Python 3.14 nothing public ends a busy one
            self._executor.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.terminate()
                worker.join()

    def _started(self) -> ProcessPoolExecutor:
        bench = self.bench
        given = bench.setup.experiment, bench.setup.folder, bench.folder, bench.training_threads
        self._executor = self._executor or ProcessPoolExecutor(
            self._workers, multiprocessing.get_context("spawn"), _start_worker, given
        )
        return self._executor


@contextmanager
def open_pool(setup: Setup, folder: Path, workers: int | None, progress: Progress) -> Iterator[Pool]:
    """Threads are shared out by the number of trials, not of workers, so that the result does not depend on these."""
    _begin(setup, folder)
    cores, trials = int(cpu_count()), len(setup.experiment.policies) * setup.experiment.repeats
    pool = Pool(Bench(setup, folder, max(1, cores // trials)), workers or min(cores, MAX_WORKERS), progress)
    try:
        yield pool
    finally:
        pool.close()


def _begin(setup: Setup, folder: Path) -> None:
    now = _Begun(experiment=setup.experiment.model_dump(mode="json"), inputs=_digest(setup))
    path = folder / WORK / "begun.json"
    if not path.exists():
        if any(entry.name != WORK for entry in folder.iterdir()):
            raise InputError(f"{folder} holds no unfinished run. Choose another --out.")
        path.parent.mkdir(exist_ok=True)
        write_whole(path, now.model_dump_json())
    with reading(path, "the settings of an unfinished run"):
        then = _Begun.model_validate_json(path.read_bytes())
    check_same(folder, then.experiment, setup.experiment)
    if (then.format, then.inputs) != (now.format, now.inputs):
        raise InputError(f"The data or the model has changed since the run in {folder} began, so it cannot be resumed.")


def check_same(folder: Path, then: dict[str, Any], experiment: Experiment) -> None:
    policies = {name: Policy.model_validate(policy) for name, policy in then["policies"].items()}  # already expanded
    before = Experiment.model_validate(then | {"policies": {}}).model_copy(update={"policies": policies})
    if changed := [key for key, value in experiment if getattr(before, key) != value]:
        raise InputError(f"The run in {folder} had other settings ({', '.join(changed)}), so it cannot be resumed.")


def _digest(setup: Setup) -> str:
    digest, model = hashlib.sha256(), setup.model()
    state: Tensors = model.state_dict()
    rows = [setup.data.test, *(part for client in setup.data.clients for part in (client.train, client.decoys))]
    for tensor in (*state.values(), *(side for part in rows for side in (part.inputs, part.labels))):
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _path(bench: Bench, job: Job[BaseModel]) -> Path:
    return bench.folder / WORK / f"{job.key}.{type(job).__name__.lower()}.json"


_benches: list[Bench] = []


def _do(job: Job[BaseModel], bench: Bench | None = None) -> None:
    bench = bench or _benches[0]
    with threads(1):
        write_whole(_path(bench, job), job(bench).model_dump_json())


def _start_worker(experiment: Experiment, base: Path, folder: Path, training_threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _benches.append(Bench(Setup.load(experiment, base), folder, training_threads))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)
