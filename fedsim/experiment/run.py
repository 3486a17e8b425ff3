"""One experiment, from its checked settings to its report."""

from collections.abc import Callable
from pathlib import Path

from fedsim.config import CONTROL
from fedsim.core.gallery import Pairs, load_gallery, save_gallery
from fedsim.core.results import DataSummary, PolicyResult, Results
from fedsim.core.spaces import TableSpace
from fedsim.experiment.audit import Auditor, Findings
from fedsim.experiment.federate import Trained, federate
from fedsim.experiment.folder import GALLERY, REPORT, RESULTS, SCHEMA, load_results
from fedsim.experiment.setup import Setup
from fedsim.report.page import render
from fedsim.scoring.accuracy import accuracies
from fedsim.scoring.measures import judge_for
from fedsim.scoring.significance import ALPHA
from fedsim.scoring.verdict import broke, decide, recommend
from fedsim.server.archive import Archive

Progress = Callable[[str, int], Callable[[], None]]
"""Is told a stage's name and number of steps, and returns what to call after each step."""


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


def run_experiment(setup: Setup, folder: Path, *, title: str, progress: Progress = lambda *_: lambda: None) -> Results:
    experiment, space = setup.experiment, setup.data.space
    judge = judge_for(space, experiment.scoring)
    archive = Archive(setup.model, space.shape) if experiment.adversary.save_observations else None
    if isinstance(space, TableSpace):
        (folder / SCHEMA).write_text(space.model_dump_json(indent=1), encoding="utf-8")
    policies: dict[str, PolicyResult] = {}
    gallery: dict[str, Pairs] = {}
    broke_control: list[str] = []
    for name, defenses in setup.policies.items():
        trained = federate(setup, defenses, progress(f"{name}: training", experiment.federation.rounds))
        on_attack = progress(f"{name}: attacking", len(trained.captures) * len(setup.attacks))
        findings = Auditor(setup, judge, folder, archive, on_attack).audit(name, trained.captures)
        if name == CONTROL:
            broke_control = broke(findings.p_values)
        policies[name] = _conclude(setup, name, trained, findings, broke_control)
        if findings.pairs:
            gallery[name] = findings.pairs
    results = Results(
        recommended=recommend(policies),
        policies=policies,
        title=title,
        alpha=ALPHA,
        measure=judge.measure,
        data=summarise(setup),
        experiment=experiment.model_dump(mode="json"),
    )
    (folder / RESULTS).write_text(results.model_dump_json(indent=1), encoding="utf-8")
    save_gallery(gallery, folder / GALLERY)
    return draw_report(folder)


def draw_report(folder: Path) -> Results:
    results = load_results(folder)
    (folder / REPORT).write_text(render(results, load_gallery(folder / GALLERY)), encoding="utf-8")
    return results


def _conclude(setup: Setup, name: str, trained: Trained, findings: Findings, broke_control: list[str]) -> PolicyResult:
    clients, policy, worst = setup.data.clients, setup.experiment.policies[name], findings.worst
    overall, *by_site = accuracies(trained.model, [setup.data.test, *(client.test for client in clients)])
    verdict, reason = decide(findings.attempts, worst, findings.p_values, broke_control)
    return PolicyResult(
        accuracy=overall,
        recovered=worst.recovered / worst.samples if worst else None,
        verdict=verdict,
        reason=reason,
        p_value=min(findings.p_values.values(), default=None),
        best_attack=worst.attack if worst else None,
        worst_round=worst.round if worst else None,
        client=list(map(str, policy.client)),
        server=list(map(str, policy.server)),
        site_accuracy={client.name: share for client, share in zip(clients, by_site, strict=True)},
        rounds=trained.rounds,
        attempts=findings.attempts,
    )
