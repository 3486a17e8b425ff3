"""``init``, ``run --check`` and ``list``."""

import json
import tomllib

import numpy as np
import pytest
from PIL import Image

from fedsim import attacks, defenses
from helpers import digits, patients
from kinds import sentences


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(fedsim, tmp_path, *args, out="experiment.toml"):
    outcome = fedsim("init", *args)
    assert outcome.status == 0, outcome.err
    assert fedsim("run", out, "--check").status == 0
    return tomllib.loads((tmp_path / out).read_text())


@pytest.mark.slow
def test_the_written_experiment_runs(fedsim, tmp_path):
    patients().to_csv("patients.csv", index=False)
    assert init(fedsim, tmp_path, "patients.csv")["data"] == {
        "source": "patients.csv",
        "label": "outcome",
        "site": "hospital",
    }
    brief = [
        "federation.rounds=3",
        "adversary={attacks=[{name='auto', steps=100}], rounds=[1], targets=1, canaries=0, released=false}",
        "adversary.members=false",
        "goal={max_recovered=1.0}",
    ]
    outcome = fedsim("run", "experiment.toml", "--jobs", 1, *(part for change in brief for part in ("--set", change)))
    assert outcome.status == 0, outcome.err
    policies = json.loads((tmp_path / "runs/experiment/results.json").read_text())["policies"]
    assert (len(policies), policies["none"]["verdict"], policies["none"]["recovered"] > 0) == (6, "leaks", True)


@pytest.mark.slow
def test_the_written_attack_recovers_every_record_with_no_defense(fedsim, tmp_path):
    patients().to_csv("patients.csv", index=False)
    init(fedsim, tmp_path, "patients.csv")
    gradients = "federation={rounds=1, algorithm='fedsgd', batch_size=16}"
    brief = [gradients, "policies={}", "adversary.canaries=0", "adversary.released=false"]
    brief += ["adversary.members=false", "goal={max_recovered=1.0}"]
    outcome = fedsim("run", "experiment.toml", "--jobs", 1, *(part for change in brief for part in ("--set", change)))
    assert outcome.status == 0, outcome.err
    attempts = json.loads((tmp_path / "runs/experiment/results.json").read_text())["policies"]["none"]["attempts"]
    assert [attempt["score"]["recovered"] for attempt in attempts] == [16, 16, 16]


def test_check_says_what_was_read_and_writes_nothing(fedsim, tmp_path):
    patients().to_csv("patients.csv", index=False)
    fedsim("init", "patients.csv")
    said = fedsim("run", "experiment.toml", "--check").out
    assert "fedavg for 10 rounds" in said
    assert tomllib.loads((tmp_path / "experiment.toml").read_text())["goal"] == {
        "max_recovered": 0.05,
        "max_membership": 0.05,
    }
    expected = ["in 2 classes on 3 clients", "ill, well", "North (", "Dates: admitted", "Numbers: age, bmi, cost"]
    for text in (*expected, "ward (4)", "Left out the column 'patient_id'", "missing value(s) of 'bmi'", "should take"):
        assert text in said
    assert (
        "days"
        in fedsim(
            "run",
            "experiment.toml",
            "--check",
            "--set",
            "federation={rounds=1000000, local_epochs=100}",
            "--set",
            "policies={}",
        ).out
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["experiment.toml", "patients.csv"]


def test_a_file_without_a_header_loses_no_row(fedsim, tmp_path):
    patients().to_csv("rows.data", index=False, header=False)
    data = init(fedsim, tmp_path, "rows.data")["data"]
    assert (len(data["columns"]), data["label"]) == (8, "column8")
    assert "190 training samples" in fedsim("run", "experiment.toml", "--check").out


def test_odd_names_and_settings_survive_and_paths_follow_the_file(fedsim, tmp_path):
    label = 'Kosten "€" \\ # {{ x }}'
    patients().rename(columns={"cost": label}).to_csv("süd [1].csv", index=False, encoding="cp1252")
    assert "Set data.encoding" in fedsim("init", "süd [1].csv").err
    (tmp_path / "sub").mkdir()
    options = ["--label", label, "--set", "data.encoding=cp1252", "--out", "sub/e.toml"]
    data = init(fedsim, tmp_path, "süd [1].csv", *options, out="sub/e.toml")["data"]
    assert (data["source"], data["label"], data["task"]) == ("../süd [1].csv", label, "regression")


def test_folders_of_sites_and_large_images(fedsim, tmp_path):
    for index, (image, label) in enumerate(zip(*digits(40), strict=True)):
        (folder := tmp_path / f"scans/site{index % 2}/class{label % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).resize((256, 128)).save(folder / f"{index}.png")
    written = init(fedsim, tmp_path, "scans")
    assert (written["data"], written["model"]["name"]) == (
        {"source": "scans", "site": "folder", "size": [32, 64]},
        "lenet",
    )


def test_nothing_is_overwritten_or_left_behind(fedsim, tmp_path):
    patients().to_csv("patients.csv", index=False)
    assert "Did you mean 'outcome'" in fedsim("init", "patients.csv", "--label", "outcom").err
    assert not (tmp_path / "experiment.toml").exists()
    (tmp_path / "experiment.toml").write_text("mine")
    assert (fedsim("init", "patients.csv").status, (tmp_path / "experiment.toml").read_text()) == (2, "mine")


def test_list_shows_every_built_in_with_its_settings(fedsim):
    said = fedsim("list").out
    for text in (*attacks.BUILTINS, *defenses.BUILTINS, "dp_sgd", "lenet", "keep (required)", "hidden = [512, 512]"):
        assert text in said
    assert "keep" not in fedsim("list", "models").out


def test_init_takes_a_file_of_texts_for_a_language_model(fedsim, tmp_path):
    (tmp_path / "notes.txt").write_text("\n".join(text for text, _ in sentences()))
    written = init(fedsim, tmp_path, "notes.txt", "--set", "model.args.width=32")
    assert (written["data"]["task"], written["model"]) == ("next_token", {"name": "transformer", "args": {"width": 32}})


def test_init_takes_the_federation_and_holds_out_enough_for_its_goal(fedsim, tmp_path):
    patients(1200).drop(columns="hospital").to_csv("patients.csv", index=False)
    changes = ["--set", "federation.optimizer=adam", "--set", "federation.local_epochs=2"]
    written = init(fedsim, tmp_path, "patients.csv", *changes)
    assert [written["federation"][key] for key in ("optimizer", "lr", "local_epochs")] == ["adam", 0.001, 2]
    assert (written["goal"], "secure-sum" in written["policies"]) == ({"max_epsilon": 4.0}, True)
    assert ("local-noise" in written["policies"], written["adversary"]["targets"]) == (False, 1)
    assert 0.3 < written["data"]["holdout"] < 0.4
    assert (
        "Raise data.holdout" not in fedsim("run", "experiment.toml", "--check", "--set", "goal.max_membership=0.05").out
    )


@pytest.mark.parametrize("scans", [80, 900])
def test_init_asks_for_an_epsilon_where_no_attack_could_vouch_for_a_policy(fedsim, tmp_path, scans):
    pixels = digits(scans)[0][:, :, 3:11, 3:11].numpy()
    np.savez("strokes.npz", x=pixels, y=(pixels[:, 0] > pixels.max() / 2).astype(int))
    written = init(fedsim, tmp_path, "strokes.npz", "--task", "segmentation", "--set", "data.holdout=0.1")
    assert (written["goal"], list(written["policies"])) == ({"max_epsilon": 4.0}, ["dp-sgd"])
