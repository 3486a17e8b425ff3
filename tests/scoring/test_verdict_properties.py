"""Made-up evidence. More evidence of a leak must never improve a verdict, nor get a policy recommended."""

import copy
import random

import pytest

from fedsim.config import Goal
from fedsim.core.results import Attempt, Guarantee, Membership, PolicyResult, Score
from fedsim.scoring.goal import recommend
from fedsim.scoring.guarantees import review_guarantees
from fedsim.scoring.verdict import assess, broke, conclude

ORDER = ("leaks", "inconclusive", "resisted")
NAMES = ("none", "a", "b")
GOALS = (None, Goal(max_recovered=0.3), Goal(max_recovered=0.6), Goal(max_epsilon=2.0), Goal(max_accuracy_loss=0.5))
MOST = 16
SAMPLES = 40


def made_up_view(luck, leaky, rounds=(1, 2), updates=2):
    """The p-value of the attack, and a dict for each attempt."""
    attempts = [
        {
            "round": server_round,
            "client": str(client),
            "recovered": luck.randint(0, SAMPLES) if luck.random() < leaky else 0,
            "chance": luck.choice([0.0, 0.0, 0.05]),
            "failure": "it crashed" if luck.random() < 0.01 else None,
            "cut_short": "it ran out of time" if luck.random() < 0.02 else None,
        }
        for server_round in rounds
        for client in range(updates)
    ]
    return {"p": 0.001 if luck.random() < leaky else luck.choice([0.03, 0.5, 0.9]), "attempts": attempts}


def made_up_run(luck):
    stressed, run = luck.random() < 0.4, {}
    for name in NAMES:
        leaky = luck.choice([0.2, 0.9, 0.9]) if name == "none" else luck.choice([0.0, 0.0, 0.1, 0.4])
        run[name] = {
            "accuracy": luck.random(),
            "epsilon": None if name == "none" else luck.choice([None, 1.0, 3.0]),
            "canaries": 0.5 * luck.random(),
            "received": made_up_view(luck, leaky),
            "stress": made_up_view(luck, leaky, [1]) if stressed else None,
            "further": made_up_view(luck, leaky / 4, [1], MOST),
        }
    return run


def add_leak(luck, policy):
    """Changes one policy's evidence, in place, toward a leak."""
    view = policy[luck.choice([key for key in ("received", "stress", "further") if policy[key]])]
    match luck.randrange(5):
        case 0:
            view["p"] = 0.001
        case 1:
            policy["canaries"] += luck.choice([1, 3])
        case 2 if not policy["stress"]:
            policy["stress"] = made_up_view(luck, 1.0, [1])
            for attempt in policy["stress"]["attempts"]:
                attempt.update(recovered=SAMPLES, failure=None)
        case _:
            attempt = luck.choice(view["attempts"])
            attempt["recovered"] = min(SAMPLES, attempt["recovered"] + luck.choice([1, 5, SAMPLES]))


def view_of(view, control, count=None):
    attempts = []
    for entry in view["attempts"][:count]:
        figures = dict.fromkeys(("exact", "quality", "most_exposed", "decoy_quality", "labels_right"), 0)
        score = None if entry["failure"] else Score(recovered=entry["recovered"], chance=entry["chance"], **figures)
        attempts.append(Attempt(attack="x", samples=SAMPLES, score=score, **entry))
    return assess(attempts, {"x": view["p"]}, broke({"x": (control or view)["p"]}))


def judged(run, goal):
    """Each policy's result, and the one that is recommended."""
    policies, control = {}, run["none"]
    for name, own in run.items():
        policy = PolicyResult(
            **dict(view_of(own["received"], control["received"])),
            **{"accuracy": own["accuracy"], "client": [], "server": [], "site_accuracy": {}, "rounds": []},
            stress=own["stress"] and view_of(own["stress"], control["stress"]),
        )
        if own["epsilon"]:
            claim = {"mechanism": "m", "unit": "record", "against": "server", "relation": ""}
            policy.guarantees = [Guarantee(epsilon=own["epsilon"], delta=1e-5, **claim)]
            rates = dict.fromkeys(("true_positive_rate", "false_positive_rate", "auc", "delta", "confidence"), 0.5)
            policy.membership = {"received": Membership(canaries=9, site="", epsilon_lower=own["canaries"], **rates)}
        review_guarantees(policy, {"a": 100, "b": 100})
        conclude(policy)
        policies[name] = policy

    def confirm(name, count):
        return view_of(run[name]["further"], control["stress"] or control["received"], count)

    return policies, recommend(policies, goal, confirm, MOST)


@pytest.mark.parametrize("goal", GOALS, ids=str)
def test_evidence_of_a_leak_never_helps_a_policy(goal):
    luck, worsened, dropped = random.Random(GOALS.index(goal)), 0, 0
    for _ in range(100):
        run, name = made_up_run(luck), luck.choice(NAMES)
        worse = copy.deepcopy(run)
        for _ in range(luck.randint(1, 3)):
            add_leak(luck, worse[name])
        (before, first), (after, second) = judged(run, goal), judged(worse, goal)
        assert second != name or first == name
        # A policy that is ruled out sooner is spared its further updates, and so what they would have shown.
        if after[name].confirmation or not before[name].confirmation:
            assert ORDER.index(after[name].verdict) <= ORDER.index(before[name].verdict)
        for policy in after.values():
            assert policy.verdict == min((view.verdict for view in policy.weighed().values()), key=ORDER.index)
        worsened += after[name].verdict != before[name].verdict
        dropped += first == name != second
    assert worsened >= 5
    assert dropped >= 1


def test_a_stress_test_never_earns_what_the_real_updates_do_not():
    luck = random.Random(0)
    run = made_up_run(luck)
    for name, own in run.items():
        own |= {"received": made_up_view(luck, 0.0), "stress": made_up_view(luck, float(name == "none"), [1])}
    for goal in (None, Goal(max_recovered=0.6)):
        policies, recommended = judged(run, goal)
        assert (policies["a"].stress.verdict, policies["a"].verdict, recommended) == ("resisted", "inconclusive", None)
        assert (policies["none"].verdict, policies["none"].evidence) == ("leaks", "stress")
