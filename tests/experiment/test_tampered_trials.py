"""Each policy against a server that cheats: from the setting to the verdict, the goal and the report."""

import numpy as np
import pandas as pd
import pytest

from fedsim.core.results import Guarantee, Tampered, View
from fedsim.experiment.executors import pool
from fedsim.experiment.federation import SimulatedFederation, launch_here
from fedsim.experiment.jobs.context import JobContext
from fedsim.experiment.jobs.tamper import Tamper
from fedsim.experiment.run_folder import WORK
from fedsim.experiment.spec.tampering import ploys
from fedsim.experiment.stages.attack_and_judge import Attacked, judge
from fedsim.experiment.stages.tampering import _doubt
from fedsim.experiment.stages.transcripts import AttackedTranscripts
from fedsim.runtimes import Runtime
from fedsim.server.tampering import Tampering
from kinds import write_text

TABLE = (
    "data={source='rows.csv', label='label', holdout=0.6}",
    "model.args.hidden=[64, 64]",
    "federation={clients=3, rounds=3, batch_size=10}",
    "adversary.attacks=[{name='cosine', steps=2}]",
    "adversary.targets=1",
    "adversary.stress_test=false",
)
TAMPER = (*TABLE, "adversary.tamper=true")
SECURE, GUARD = "policies.p.secure_aggregation=true", "policies.p.client=[{name='guard'}]"
LOUD = 'policies.loud.client=[{name="clip", max_norm=0.1}, {name="noise", multiplier=3.0}]'


@pytest.fixture(autouse=True)
def rows(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).choice(list("abcde"), (750, 10)), columns=list("qrstuvwxyz"))
    frame.assign(label=frame.s < frame.t).to_csv(tmp_path / "rows.csv", index=False)


@pytest.fixture
def trial(setup, tmp_path):
    """Runs one trial of the policy `p`, and returns its view."""

    def call(ploy, *changes):
        context = JobContext(setup(*TAMPER, "policies.p={}", *changes), tmp_path / "trial", 1)
        found = AttackedTranscripts(Tamper("p", ploy)(context).outcomes)
        return judge(context, Attacked([], transcripts=found), [ploy]).view

    return call


def test_the_trial_has_a_column_of_its_own_and_changes_no_other(run, fedsim, tmp_path):
    honest = run(*TABLE, LOUD, out="honest")["policies"]
    policies = run(*TAMPER, LOUD, options=("--jobs", 1, "--redact"))["policies"]
    tampered = {name: policy.pop("tampered") for name, policy in policies.items()}
    for name, policy in honest.items():
        assert policy.pop("tampered") is None
        assert policy | {"passed_over": None} == policies[name] | {"passed_over": None}
    assert (tampered["none"]["verdict"], tampered["loud"]["verdict"]) == ("leaks", "resisted")
    assert (tampered["none"]["records"] > 70, tampered["none"]["samples"], tampered["loud"]["records"]) == (
        True,
        100,
        0,
    )
    assert tampered["loud"]["guarantees"] == policies["loud"]["guarantees"]
    page, redacted = ((tmp_path / "out" / name).read_text() for name in ("report.html", "report-redacted.html"))
    assert ("If the server cheats" in page, "If the server cheats" in redacted) == (True, True)
    assert ("a server which cheats took" in page, "a server which cheats took" in redacted) == (True, False)
    assert fedsim("report", tmp_path / "out").status == 0
    assert (tmp_path / "out/report.html").read_text() == page
    assert "Whether a server that cheats" in (tmp_path / "honest/report.html").read_text()


@pytest.mark.parametrize(
    ("ploy", "changes", "least"),
    [
        ("traps", ["federation.optimizer=adam", "federation.lr=0.001"], 70),
        ("traps", ["adversary.reference=false"], 70),
        ("traps", ["federation.algorithm=fedsgd", "federation.batch_size=40", "federation.rounds=1"], 38),
        ("traps", ["policies.p.client=[{name='prune', keep=0.1}]"], 50),
        ("traps for all", [SECURE], 70),
        ("silencing", [SECURE], 70),
        ("made-up clients", [SECURE], 70),
    ],
    ids=str,
)
def test_the_server_takes_records_and_knows_which_are_clean(trial, ploy, changes, least):
    (attempt,) = trial(ploy, *changes).attempts
    assert attempt.score.recovered >= least
    assert attempt.score.sure_right >= 0.95 * attempt.score.sure >= 0.8 * least


@pytest.mark.slow
def test_a_transformer_gives_up_whole_texts(trial, tmp_path):
    (attempt,) = trial("traps", *write_text(tmp_path), "federation.optimizer=adam", "federation.lr=0.001").attempts
    assert attempt.score.recovered >= 0.3 * attempt.samples


def test_a_stealthier_server_gets_fewer_records_past_the_guard(trial):
    (plain,), (stealthy,) = trial("traps").attempts, trial("traps", GUARD).attempts
    assert 5 < stealthy.score.recovered < plain.score.recovered
    assert "the guard refused" in stealthy.notes[-1]


def test_clients_that_compare_their_models_stop_silencing_but_not_made_up_clients(setup, trial):
    same_model = "policies.p.client=[{name='guard', weights=false, max_rare=1.0, max_loss=1e30}]"
    spec = setup(*TAMPER, SECURE, same_model)
    resolved = spec.public.policy("p")
    assert ploys(resolved) == ["traps for all", "silencing", "made-up clients"]
    answered = {
        ploy: SimulatedFederation(spec, resolved, 0).run_tampered(spec.model(), ploy, launch_here)[0].answered
        for ploy in ("silencing", "traps for all")
    }
    assert answered == {"silencing": 0, "traps for all": 3}
    assert trial("made-up clients", SECURE, same_model).attempts[0].score.recovered > 70


def test_a_target_that_fails_on_the_traps_has_not_resisted(trial, monkeypatch):
    honest = Tampering.tamper

    def ruinous(threat, weights, server_round, client):
        sent = honest(threat, weights, server_round, client)
        return sent if sent is weights else {key: value * np.nan for key, value in sent.items()}

    monkeypatch.setattr(Tampering, "tamper", ruinous)
    view = trial("traps")
    assert (view.verdict, "sent no update" in view.reason) == ("inconclusive", True)


def test_a_model_with_no_place_for_traps_is_inconclusive_and_meets_no_limit(run):
    changes = "model.args.hidden=[]", "goal.max_recovered=0.5", "adversary.attacks=['analytic']"
    policies = run(*TAMPER, LOUD, *changes, status=3)["policies"]
    assert [own["tampered"]["verdict"] for own in policies.values()] == ["inconclusive"] * 2
    assert "no hidden fully connected layer" in policies["loud"]["tampered"]["failures"][0]["error"]


@pytest.mark.slow
def test_the_goal_holds_against_the_epsilon_that_a_cheating_server_leaves(run):
    noise = '{name="clip", max_norm=0.1}, {name="noise", multiplier=3.0, shared=true}'
    policies = (SECURE, f"policies.p.client=[{noise}]", "policies.dp.dp_sgd={sigma=1.0}", "federation.fraction=0.7")
    results = run(*TAMPER, *policies, "federation.clients=6", "federation.rounds=8", "goal.max_epsilon=10")
    shared, private = results["policies"]["p"], results["policies"]["dp"]
    assert shared["epsilon"] < 10 < shared["tampered"]["guarantees"][0]["epsilon"]
    assert "Against a server that cheats its ε" in shared["goal_reason"]
    assert private["tampered"]["guarantees"][0]["accounting"]["steps"] == 8 * 5


@pytest.mark.parametrize(
    ("policy", "taken", "epsilon", "doubt"),
    [
        (GUARD, 0.7, None, "A guard only"),
        ("policies.p.federation={lr=0.1}", 0.7, None, "another way"),
        (SECURE, 0.04, None, "took few records"),
        (SECURE, 0.04, 50.0, "took few records"),
        (GUARD, 0.04, 4.0, None),
        (SECURE, 0.7, None, None),
    ],
)
def test_traps_that_fail_vouch_only_in_a_fair_fight_or_under_an_epsilon(setup, policy, taken, epsilon, doubt):
    claim = {"mechanism": "m", "unit": "record", "against": "server", "relation": "", "delta": 1e-6}
    found = Tampered(verdict="resisted", reason="", guarantees=[Guarantee(epsilon=epsilon, **claim)] if epsilon else [])
    control = View(verdict="leaks", reason="", recovered=taken, chance=0.0)
    said = _doubt(found, setup(*TAMPER, policy).public.policy("p"), control)
    assert doubt in said if doubt else said is None


def test_a_standing_federation_is_never_sent_traps(setup, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "open_federation", lambda *_: pytest.fail("the traps left this machine"))
    (tmp_path / "out" / WORK).mkdir(parents=True)
    context, standing = JobContext(setup(*TAMPER), tmp_path / "out", 1), Runtime("deployment", "127.0.0.1:1")
    (cheated,) = pool.Pool(context, standing, 1, lambda *_: lambda: None).tamper([Tamper("none", "traps")])
    assert cheated.outcomes[0][1].attempt.score.recovered > 70
