"""Whole epochs are attacked through their transcripts, in a run and from its folder."""

import numpy as np
import pandas as pd
import pytest

from fedsim.experiment.jobs.attack import AttackTranscript

EPOCHS = (
    "data={source='rows.csv', label='label', holdout=0.8}",
    "model.args.hidden=[64, 64]",
    "federation={clients=3, rounds=4, batch_size=10}",
    "adversary.transcript=true",
    "adversary.targets=1",
    "adversary.attacks=[{name='epochs', steps=300}]",
)
LOUD = 'policies.loud.client=[{name="clip", max_norm=0.1}, {name="noise", multiplier=3.0}]'
NARROW = "model.args.hidden=[52, 52]"
"""A model under which one round of the sum says clearly less than four."""


@pytest.fixture(autouse=True)
def rows(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.choice(list("abcde"), (450, 8)), columns=list("stuvwxyz"))
    frame.assign(label=frame.s < frame.t).to_csv(tmp_path / "rows.csv", index=False)


def on_transcripts(policy):
    return [attempt for attempt in policy["attempts"] if attempt["rounds"]]


def test_rows_come_out_of_the_secure_sum_and_again_from_the_folder(run, fedsim, tmp_path):
    results = run(*EPOCHS, NARROW, "policies.sum.secure_aggregation=true", LOUD, options=("--jobs", 1, "--redact"))
    policies = results["policies"]
    assert [policy["verdict"] for policy in policies.values()] == ["leaks", "leaks", "resisted"]
    (whole,) = on_transcripts(secure := policies["sum"])
    assert (whole["rounds"], whole["samples"], secure["worst_round"], secure["records"]) == ([1, 2, 3, 4], 90, 0, 90)
    assert secure["recovered"] == whole["score"]["recovered"] / 90 > 0.5 > 0.05 > secure["chance"]
    assert secure["interval"][0] < secure["recovered"] - secure["chance"] <= secure["interval"][1]
    assert (results["stress_test"], results["data"]["reference"], len(whole["sites"])) == (None, 90, 3)
    page, redacted = ((tmp_path / "out" / name).read_text() for name in ("report.html", "report-redacted.html"))
    for text in ("the sum of 3 clients", "reference of 90 records", "4 round(s) together"):
        assert text in page
        assert text in redacted
    assert ("recovered from the real updates" in page, "Original" in redacted) == (True, False)

    again = ("attack", "--observation", tmp_path / "out/transcripts/sum", "--attack", "epochs", "--set", "steps=300")
    assert fedsim(*again, "--out", tmp_path / "again").status == 0
    then, now = tmp_path / "out" / whole["reconstruction"], tmp_path / "again/transcripts/sum/sum/reconstruction.npz"
    np.testing.assert_allclose(np.load(now)["inputs"], np.load(then)["inputs"], atol=1e-2)
    assert np.load(now)["sure"].sum() == whole["score"]["sure"]
    np.savez(tmp_path / "other.npz", inputs=np.zeros((5, 3)), labels=np.zeros(5))
    refused = fedsim(*again, "--reference", tmp_path / "other.npz")
    assert (refused.status, "each of shape (40,)" in refused.err) == (2, True)


def test_rounds_that_use_few_rows_leave_the_single_updates_as_the_evidence(run):
    control = run("adversary.transcript=true", "adversary.targets=1")["policies"]["none"]
    assert (control["recovered"], control["worst_round"], on_transcripts(control)) == (1, 1, [])
    assert "small part" in control["no_transcript"]


def test_a_stopped_run_goes_on_with_the_transcripts(run, fedsim, experiment, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    brief = (*EPOCHS, "adversary.attacks.0.steps=3", "adversary.stress_test=false", "adversary.save_observations=false")
    with monkeypatch.context() as patch:
        patch.setattr(AttackTranscript, "__call__", interrupt)
        with pytest.raises(FileNotFoundError):
            run(*brief, status=130)
    assert "unfinished" in fedsim("report", tmp_path / "out").out
    (whole,) = on_transcripts(run(*brief, options=("--jobs", 1, "--resume"))["policies"]["none"])
    assert (whole["samples"], whole["failure"], (tmp_path / "out/transcripts").exists()) == (30, None, False)
