"""One experiment, from its checked settings to its report."""

import shutil
from pathlib import Path

from fedsim.core.gallery import load_gallery, save_gallery
from fedsim.core.results import DataSummary, Results
from fedsim.core.spaces import TableSpace
from fedsim.experiment.folder import GALLERY, REDACTED, REPORT, RESULTS, SCHEMA, WORK, load_results, write_whole
from fedsim.experiment.pool import Progress, check_same, open_pool
from fedsim.experiment.setup import Setup
from fedsim.experiment.study import Study
from fedsim.report.page import render
from fedsim.scoring.significance import ALPHA


def summarise(setup: Setup) -> DataSummary:
    data = setup.data
    return DataSummary(
        rows=sum(len(client.train) for client in data.clients),
        held_out=len(data.test),
        classes=data.classes,
        sites={client.name: len(client.train) for client in data.clients},
        notes=data.notes,
        space=data.space,
    )


def run_experiment(
    setup: Setup, folder: Path, *, title: str, jobs: int | None = None, progress: Progress = lambda *_: lambda: None
) -> Results:
    """Goes on from whatever an earlier call left in `folder`."""
    if (folder / RESULTS).exists():
        check_same(folder, load_results(folder).experiment, setup.experiment)
    else:
        with open_pool(setup, folder, jobs, progress) as pool:
            study = Study(pool)
            results = Results(
                recommended=study.run(),
                policies=study.policies,
                title=title,
                alpha=ALPHA,
                measure=pool.bench.judge.measure,
                data=summarise(setup),
                experiment=setup.experiment.model_dump(mode="json"),
                stress_test=study.stress_test,
                model_changes=setup.model_changes,
            )
            save_gallery(study.gallery(), folder / GALLERY)
        if isinstance(setup.data.space, TableSpace):
            write_whole(folder / SCHEMA, setup.data.space.model_dump_json(indent=1))
        write_whole(folder / RESULTS, results.model_dump_json(indent=1))
    if (folder / WORK).exists():
        shutil.rmtree(folder / WORK)
    return load_results(folder)


def draw_report(folder: Path, *, redact: bool = False) -> Results:
    results = load_results(folder)
    write_whole(folder / REPORT, render(results, load_gallery(folder / GALLERY)))
    if redact:
        write_whole(folder / REDACTED, render(results, None))
    return results
