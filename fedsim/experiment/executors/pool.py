"""Runs jobs side by side, and keeps each result on disk as it comes, so that a killed run repeats none."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from joblib import cpu_count

from fedsim.experiment.deployment.submit import open_federation
from fedsim.experiment.executors.processes import Workers
from fedsim.experiment.executors.ray_tasks import Cluster
from fedsim.experiment.federation import launch_here, launch_on_ray
from fedsim.experiment.jobs.base import Job, StoredJob
from fedsim.experiment.jobs.context import JobContext
from fedsim.experiment.jobs.tamper import Cheated, Tamper
from fedsim.experiment.jobs.train import Train, Trial
from fedsim.experiment.resume import Kept, begin, read_result
from fedsim.experiment.run_folder import WORK
from fedsim.experiment.spec.auditor import AuditorSpec
from fedsim.runtimes import Runtime

Progress = Callable[[str, int], Callable[[], None]]
"""A function that is told a stage's name and number of steps, and returns what to call after each step."""

_In = TypeVar("_In")
_Out = TypeVar("_Out")

TAMPERING = "training with a server that tampers"
MAX_WORKERS = 8
"""The most workers that start by default. Each needs half a gigabyte for torch alone."""


class Pool:
    def __init__(self, context: JobContext, runtime: Runtime, workers: int, progress: Progress) -> None:
        self.context, self._runtime, self._workers, self._progress = context, runtime, workers, progress
        self._others: Workers | Cluster | None = None

    def run(self, stage: str, kind: type[Kept], jobs: Sequence[Job]) -> list[Kept]:
        """Run the jobs that have no stored result yet, and return all the results in the order of the jobs."""
        tasks = [task for task in map(StoredJob, jobs) if not (self.context.folder / task.result).exists()]
        advance = self._progress(stage, len(tasks)) if tasks else lambda: None
        alone = self._runtime.kind != "ray" and (self._workers == 1 or (len(tasks) < 2 and not self._others))
        if alone or not tasks:
            for task in tasks:
                task(self.context)
                advance()
        else:
            for _ in self._started().run(tasks):
                advance()
        return [read_result(self.context.folder / StoredJob(job).result, kind) for job in jobs]

    def train(self, jobs: Sequence[Train]) -> list[Trial]:
        """Run the trials, on the deployment if there is one.

        Only the trials run there. The auditor's further probes are simulated, and come out the same.
        """
        return self._deployed("training", Trial, jobs)

    def tamper(self, jobs: Sequence[Tamper]) -> list[Cheated]:
        """Run the trials with a server that cheats. Traps are never sent to a standing federation."""
        return (self.run if self._runtime.address else self._deployed)(TAMPERING, Cheated, jobs)

    def _deployed(self, stage: str, kind: type[Kept], jobs: Sequence[Train | Tamper]) -> list[Kept]:
        folder = self.context.folder
        if self._runtime.kind != "deployment" or all((folder / StoredJob(job).result).exists() for job in jobs):
            return self.run(stage, kind, jobs)
        with open_federation(self.context.spec, self._runtime, folder.resolve() / WORK) as link:
            return self.run(stage, kind, [dataclasses.replace(job, link=link) for job in jobs])

    def close(self) -> None:
        if self._others:
            self._others.close()

    def _started(self) -> Workers | Cluster:
        folder, on_ray = self.context.folder.resolve(), self._runtime.kind == "ray"
        if not self._others:
            launch = launch_on_ray if on_ray else launch_here
            start = functools.partial(JobContext, self.context.spec, folder, self.context.training_threads, launch)
            self._others = (
                Cluster(self._runtime.address, self._workers, start, folder)
                if on_ray
                else Workers(self._workers, start, folder / WORK / "shared.bin")
            )
        return self._others


def grouped(run: Callable[[list[_In]], Sequence[_Out]], jobs: Mapping[str, Sequence[_In]]) -> dict[str, list[_Out]]:
    """Run all the groups of `jobs` as one list, and return the results in the same groups."""
    results = iter(run([job for own in jobs.values() for job in own]))
    return {key: [next(results) for _ in own] for key, own in jobs.items()}


def count_workers(asked: int | None) -> int:
    return asked or min(int(cpu_count()), MAX_WORKERS)


@contextmanager
def open_pool(
    spec: AuditorSpec, folder: Path, runtime: Runtime, workers: int | None, progress: Progress
) -> Iterator[Pool]:
    """Begin or resume the run in `folder`, and yield a pool for its jobs.

    Threads are shared out by the number of trials, so that the result does not depend on the number of workers.
    """
    begin(spec, folder)
    cores, trials = int(cpu_count()), len(spec.public.controls) * spec.experiment.repeats
    pool = Pool(JobContext(spec, folder, max(1, cores // trials)), runtime, count_workers(workers), progress)
    try:
        yield pool
    finally:
        pool.close()
