"""Whole audits: their verdicts, their exit status, and that an experiment which trains alike agrees."""

import json

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import fedsim as api
from fedsim.experiment.executors.pool import Pool
from fedsim.experiment.jobs.train import Train
from fedsim.experiment.run_folder import load_results
from fedsim.runtimes import Runtime
from fedsim.watching.stages import UNDEFENDED, AppPipeline
from flower_apps import APPS, BRIEF, variant, watch

pytestmark = pytest.mark.filterwarnings("ignore")
NOISY = {"client": [{"name": "clip", "max_norm": 1.0}, {"name": "noise", "multiplier": 5.0}]}
POLICIES = """
[adversary]
attacks = [{ name = "auto", steps = 30 }]
rounds = [1]
targets = 1
released = false
transcript = false
members = false

[policies.noisy]
client = [{ name = "clip", max_norm = 1.0 }, { name = "noise", multiplier = 5.0 }]
"""
WHOLE = BRIEF | {"transcript": True, "members": True, "members_effort": 0.05}


def verdicts(run):
    return {name: policy.verdict for name, policy in load_results(run.folder).policies.items()}


def audit(tmp_path, app, settings, jobs=1, nodes=3, **config):
    config = {key.replace("__", ".").replace("_", "-"): value for key, value in config.items()}
    options = {"run_config": config, "policies": settings, "out": tmp_path / "out", "jobs": jobs, "quiet": True}
    return api.audit(APPS / app, nodes=nodes, **options)


def test_the_command_writes_the_report_and_ends_as_fedsim_run_does(fedsim, tmp_path, monkeypatch):
    (tmp_path / "policies.toml").write_text(POLICIES)
    monkeypatch.chdir(folder := variant(tmp_path, "fedprox"))
    before = sorted(folder.rglob("*"))
    done = fedsim(
        "audit", ".", "--policies", "../policies.toml", "--jobs", 1, "--set", "goal.max_epsilon=0.1", "--redact"
    )
    assert done.status == 3, done.err
    assert sorted(folder.rglob("*")) == before
    run = tmp_path / "runs" / folder.name
    results = json.loads((run / "results.json").read_text())
    assert {name: own["verdict"] for name, own in results["policies"].items()} == {"none": "leaks", "noisy": "resisted"}
    assert (results["policies"]["none"]["recovered"], results["stress_test"]) == (1.0, None)
    assert "canaries: both would change how it trains" in (run / "report.html").read_text()
    assert str(tmp_path) not in (run / "report-redacted.html").read_text()
    assert (run / "app.log").exists()


def test_where_the_watching_falls_short_nothing_resists(tmp_path):
    extra = ["return get_weights(self.net),", "return [*get_weights(self.net), parameters[0][:2]],"]
    noisy = ["*get_weights(self.net),", "*(own + np.random.normal(size=own.shape) for own in get_weights(self.net)),"]
    noisy += [
        "from flwr.client",
        "import numpy as np\nfrom flwr.client",
        "(self.net, parameters)",
        "(self.net, parameters[:4])",
    ]
    run = audit(tmp_path, variant(tmp_path, "fedprox", client_app=[*extra, *noisy]), {"adversary": BRIEF})
    assert (verdicts(run), run.recommended) == ({UNDEFENDED: "leaks", "none": "inconclusive"}, None)
    assert "arrays that no attack reads" in load_results(run.folder).policies["none"].reason


@pytest.mark.slow
def test_with_no_held_out_records_a_leak_is_still_shown(tmp_path):
    folder = variant(tmp_path, "fedprox", client_app=["def evaluate(", "def unused("])
    run = audit(tmp_path, folder, {"adversary": WHOLE | {"targets": 3}, "policies": {"noisy": NOISY}})
    assert (verdicts(run), run.recommended) == ({"none": "leaks", "noisy": "inconclusive"}, None)


@pytest.mark.slow
def test_a_goal_is_supported_by_further_runs_of_the_app(tmp_path):
    run = audit(tmp_path, "fedprox", {"adversary": BRIEF, "policies": {"noisy": NOISY}, "goal": {"max_recovered": 0.5}})
    further = load_results(run.folder).policies["noisy"].confirmation
    assert (run.recommended, further.verdict) == ("noisy", "resisted")
    assert further.interval[1] <= 0.5 < further.updates - 3
    assert "client_fn=client_fn, mods=[defenses]" in run.report.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("app", "adversary", "config"),
    [
        ("quickstart", {"attacks": [{"name": "auto", "steps": 200}]}, {"samples_per_client": 200}),
        ("tabular", {"transcript": True, "attacks": [{"name": "auto", "steps": 200}]}, {"rows_per_client": 20}),
        ("lora", {"targets": 3}, {}),
    ],
)
def test_each_style_of_app_gives_records_away(tmp_path, app, adversary, config):
    if app == "quickstart":  # a fifth of so few rows would be too few decoys to prove anything
        app = variant(tmp_path, app, task=["len(rows) * 4 // 5", "8"])
    policy = load_results(audit(tmp_path, app, {"adversary": BRIEF | adversary}, **config).folder).policies["none"]
    assert (policy.verdict, policy.failures) == ("leaks", [])
    assert policy.recovered - policy.chance > 0.1


@pytest.mark.slow
def test_an_app_with_opacus_resists_what_breaks_it_without_the_noise(tmp_path):
    """This also sends the app's own class to worker processes, which cannot import it."""
    run = audit(tmp_path, "private", {"adversary": WHOLE}, jobs=2)
    assert (verdicts(run), run.recommended) == ({UNDEFENDED: "leaks", "none": "resisted"}, "none")
    assert "the claim does not count them all" in run.report.read_text()


@pytest.mark.slow
def test_an_app_and_the_experiment_that_trains_alike_get_the_same_verdicts(tmp_path):
    policies = {"clipped": {"client": [{"name": "clip", "max_norm": 0.01}]}, "noisy": NOISY}
    settings = {"adversary": WHOLE | {"canaries": 0}, "policies": policies | {"secure": {"secure_aggregation": True}}}
    folder = variant(tmp_path, "fedprox", task=[" * (1 + partition)", ""])
    audited = audit(tmp_path, folder, settings, algorithm__smallest=8)
    digits = load_digits()
    data = torch.tensor(digits.images / 16).float()[:204, None], torch.tensor(digits.target)[:204]
    settings["federation"] = {"clients": 3, "rounds": 2, "batch_size": 4, "lr": 0.1}
    settings["federation"]["strategy"] = {"name": "FedProx", "proximal_mu": 0.1}
    settings["data"] = {"holdout": 60 / 68}
    model = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10))  # noqa: E731
    simulated = api.run(settings, data=data, model=model, out=tmp_path / "simulated", jobs=1, quiet=True)
    expected = {"none": "leaks", "clipped": "leaks", "noisy": "resisted", "secure": "leaks"}
    assert verdicts(audited) == verdicts(simulated) == expected
    assert audited.recommended == simulated.recommended == "noisy"
    ours, theirs = (load_results(own.folder) for own in (audited, simulated))
    assert ours.data.sites == theirs.data.sites
    assert ours.policies["noisy"].epsilon == pytest.approx(theirs.policies["noisy"].epsilon)
    for name in expected:
        assert ours.policies[name].members.verdict == theirs.policies[name].members.verdict


@pytest.mark.slow
def test_the_repeats_of_an_app_that_seeds_itself_are_doubted(tmp_path):
    seeded = ["    strategy = FedAvg()", "    import torch; torch.manual_seed(0); strategy = FedAvg()"]
    client = ["    trainer(net,", "    import torch; torch.manual_seed(0)\n    trainer(net,"]
    settings = {"repeats": 2, "adversary": BRIEF | {"targets": 3}}  # all clients, since each repeat draws its own
    for edits, copies in (({}, False), ({"server_app": seeded, "client_app": client}, True)):
        found = watch(tmp_path, variant(tmp_path, "tabular", **edits), settings)
        pipeline = AppPipeline(found.evidence, Pool(found.context, Runtime(), 1, None))
        pipeline.train([Train("none", repeat) for repeat in range(2)])
        assert any("repeats are copies" in doubt for doubt in pipeline._doubts) == copies
