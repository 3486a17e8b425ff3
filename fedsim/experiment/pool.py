"""Runs jobs side by side, and keeps each result on disk as it comes, so that a killed run repeats none."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from joblib import cpu_count
from pydantic import BaseModel

from fedsim.config import Experiment, Policy
from fedsim.core.errors import InputError, reading
from fedsim.core.files import write_whole
from fedsim.core.seeds import threads
from fedsim.core.tensors import Tensors
from fedsim.experiment.folder import WORK
from fedsim.experiment.jobs import Bench
from fedsim.experiment.setup import Setup
from fedsim.experiment.workers import Workers

Result = TypeVar("Result", bound=BaseModel, covariant=True)
Kept = TypeVar("Kept", bound=BaseModel)
Progress = Callable[[str, int], Callable[[], None]]
"""Is told a stage's name and number of steps, and returns what to call after each step."""

MAX_WORKERS = 8
"""By default. Each needs half a gigabyte for torch alone."""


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
        self._others: Workers | None = None

    def run(self, stage: str, kind: type[Kept], jobs: Sequence[Job[Kept]]) -> list[Kept]:
        """The results, in the order of the jobs."""
        waiting = [job for job in jobs if not _path(self.bench, job).exists()]
        advance = self._progress(stage, len(waiting)) if waiting else lambda: None
        tasks = [functools.partial(_do, job) for job in waiting]
        alone = self._workers == 1 or (len(tasks) < 2 and not self._others)
        for _ in (task(self.bench) for task in tasks) if alone else self._started().run(tasks):
            advance()
        results = (read_result(self.bench.folder, job.key, type(job).__name__.lower(), kind) for job in jobs)
        return [result for result in results if result is not None]

    def close(self) -> None:
        if self._others:
            self._others.close()

    def _started(self) -> Workers:
        bench = self.bench
        start = functools.partial(Bench, bench.setup, bench.folder.resolve(), bench.training_threads)
        self._others = self._others or Workers(self._workers, start, bench.folder.resolve() / WORK / "shared.bin")
        return self._others


def count_workers(asked: int | None) -> int:
    return asked or min(int(cpu_count()), MAX_WORKERS)


@contextmanager
def open_pool(setup: Setup, folder: Path, workers: int | None, progress: Progress) -> Iterator[Pool]:
    """Threads are shared out by the number of trials, not of workers, so that the result does not depend on these."""
    _begin(setup, folder)
    cores, trials = int(cpu_count()), len(setup.experiment.policies) * setup.experiment.repeats
    pool = Pool(Bench(setup, folder, max(1, cores // trials)), count_workers(workers), progress)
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
    then = _read_begun(folder)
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


def begun_policies(folder: Path) -> dict[str, int]:
    """Of an unfinished run: each policy's number of trials."""
    experiment = _read_begun(folder).experiment
    return dict.fromkeys(experiment["policies"], experiment["repeats"])


def read_result(folder: Path, key: str, job: str, kind: type[Kept]) -> Kept | None:
    if not (path := folder / WORK / f"{key}.{job}.json").exists():
        return None
    with reading(path, "a finished part of the run"):
        return kind.model_validate_json(path.read_bytes())


def _read_begun(folder: Path) -> _Begun:
    with reading(path := folder / WORK / "begun.json", "the settings of an unfinished run"):
        return _Begun.model_validate_json(path.read_bytes())


def _path(bench: Bench, job: Job[BaseModel]) -> Path:
    return bench.folder / WORK / f"{job.key}.{type(job).__name__.lower()}.json"


def _do(job: Job[BaseModel], bench: Bench) -> None:
    with threads(1):
        write_whole(_path(bench, job), job(bench).model_dump_json())
