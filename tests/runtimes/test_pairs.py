"""Every pair of data kind or task, algorithm, defense and threat works, or is refused early with the reason."""

import itertools
import json
import random

import pytest

from kinds import TASKS, WRITERS

DEFENSES = {
    "prune": 'client=[{name="prune", keep=0.2}]',
    "quantise": 'client=[{name="quantise", bits=4}]',
    "noise": 'client=[{name="clip", max_norm=1.0}, {name="noise", multiplier=0.01}]',
    "central": 'server=[{name="clip", max_norm=1.0}, {name="noise", multiplier=0.01}]',
    "withhold": 'client=[{name="withhold", layers=["*.bias"]}]',
    "dp_sgd": 'dp_sgd={sigma=0.01, accountant="rdp"}',
    "secure": "secure_aggregation=true",
}
ALGORITHMS = {"fedsgd": "", "fedavg": ", local_steps=2", "split": ""}
AXES = (WRITERS, ALGORITHMS, DEFENSES)
GUARDED = DEFENSES | {"guard": 'client=[{name="guard"}]'}
THREATS = {
    "released": ["adversary.released=true"],
    "members": ["adversary.members=true", "adversary.reference=false"],
    "tamper": ["adversary.tamper=true"],
}


def refusal(kind, algorithm, defense, threat=None):
    if algorithm == "split" and kind in ("segmentation", "autoencoder", "next_token"):
        return "the targets are private data"
    if algorithm == "split" and kind in ("text", "graph"):
        return "not for text or graphs"
    unsplit = ("central", "withhold", "dp_sgd", "secure", "guard")
    return "cannot apply" if algorithm == "split" and defense in unsplit else None


def covering(axes=AXES):
    """Few combinations that hold every pair. A pair that can work is in a combination that does."""
    triples, covered = list(itertools.product(*axes)), set()
    random.Random(0).shuffle(triples)
    for stage in ([t for t in triples if not refusal(*t)], triples):
        while fresh := max((set(itertools.combinations(t, 2)) - covered for t in stage), key=len):
            triple = next(t for t in stage if fresh <= set(itertools.combinations(t, 2)))
            covered |= fresh
            yield triple


def settings(folder, kind, algorithm, defense):
    federation = f'federation={{clients=2, rounds=1, batch_size=2, algorithm="{algorithm}"{ALGORITHMS[algorithm]}}}'
    adversary = 'adversary={attacks=[{name="auto", steps=4}], targets=1, stress_test=false, released=false, canaries=4}'
    return [
        *(WRITERS | TASKS)[kind](folder),
        federation,
        adversary,
        "adversary.save_observations=false",
        "adversary.members=false",
        f"policies.p.{GUARDED[defense]}",
    ]


@pytest.mark.parametrize("triple", list(covering()), ids="-".join)
@pytest.mark.slow
def test_in_this_process(fedsim, experiment, tmp_path, triple):
    flags = [part for change in settings(tmp_path, *triple) for part in ("--set", change)]
    outcome = fedsim("run", experiment, "--out", tmp_path / "out", "--jobs", 1, *flags)
    if reason := refusal(*triple):
        assert (outcome.status, reason in outcome.err, (tmp_path / "out").exists()) == (2, True, False)
        return
    assert outcome.status == 0, outcome.err
    for policy in json.loads((tmp_path / "out/results.json").read_text())["policies"].values():
        assert [attempt["failure"] for attempt in policy["attempts"]] == [None]
        assert policy["rounds"][0]["refused"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_real_records_of_every_kind_are_tested(run, tmp_path, kind):
    changes = ("adversary.members=true", "adversary.reference=false")  # imputation trains a model, which takes long
    for policy in run(*settings(tmp_path, kind, "fedavg", "secure"), *changes)["policies"].values():
        tests = [policy["members"], policy["members"]["tested_alone"], policy["final_model"]]
        assert [test["failure"] for test in (*tests, *policy["attributes"].values())] == [None] * 4
        assert policy["members"]["auc"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("case", list(covering((TASKS, ALGORITHMS, GUARDED, THREATS))), ids="-".join)
def test_every_task_under_every_threat(fedsim, experiment, tmp_path, case):
    changes = [*settings(tmp_path, *case[:3]), *THREATS[case[3]]]
    flags = [part for change in changes for part in ("--set", change)]
    outcome = fedsim("run", experiment, "--out", tmp_path / "out", "--jobs", 1, *flags)
    if reason := refusal(*case):
        assert (outcome.status, reason in outcome.err) == (2, True), outcome.err
        return
    assert outcome.status == 0, outcome.err
    text = (tmp_path / "out/results.json").read_text()
    assert "crashed" not in text
    assert "failed with" not in text
    for policy in json.loads(text)["policies"].values():
        assert ([attempt["failure"] for attempt in policy["attempts"]], policy["failures"]) == ([None], [])
        assert policy[{"tamper": "tampered"}.get(case[3], case[3])] or case[1] == "split"
