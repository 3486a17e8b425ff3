"""The figures, verdicts and limits on real records, from made-up scores."""

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from fedsim.config import Goal
from fedsim.core.results import Attempt, Guarantee, PolicyResult, Score
from fedsim.scoring import roc
from fedsim.scoring.attributes import assess_attribute
from fedsim.scoring.goal import recommend
from fedsim.scoring.guarantees import review_guarantees
from fedsim.scoring.members import ERROR, Answer, Marked, assess_members, outsiders_needed
from fedsim.scoring.verdict import assess, conclude


def marked(shift, members=2000, outsiders=2000, seed=0, target="a", **answer):
    """Gaussian scores, of which the members' are higher by `shift`."""
    member = np.arange(members + outsiders) < members
    scores = [] if "failure" in answer else (np.random.default_rng(seed).normal(size=len(member)) + shift * member)
    return Marked(target, Answer(scores=list(scores), **answer), member, np.ones_like(member))


def judged(*tests, control=None):
    return assess_members(tests, "list", family=len(tests), control=control)


BROKEN = judged(marked(4))


@pytest.mark.parametrize(("members", "outsiders", "levels"), [(100, 100, 10**9), (1000, 150, 10**9), (300, 400, 20)])
def test_with_no_signal_the_interval_covers_one_per_cent(members, outsiders, levels):
    random, found = np.random.default_rng(members), []
    for _ in range(200):
        inside, outside = (random.integers(levels, size=count).astype(float) for count in (members, outsiders))
        low, high = roc.rate_interval(inside, outside, (ERROR, ERROR))
        found.append((low <= 0.01 <= high, roc.detected(inside, outside).mean(), roc.p_value(inside, outside) <= 0.01))
    covered, rate, alarms = np.mean(found, axis=0)
    assert (covered >= 0.95, rate, alarms <= 0.02) == (True, pytest.approx(0.01, abs=0.003), True)


@pytest.mark.parametrize("outsiders", [120, 1000])
def test_the_interval_covers_a_real_rate_though_the_threshold_is_uncertain(outsiders):
    random, true = np.random.default_rng(0), ndtr(2 + ndtri(0.01))
    ends = [
        roc.rate_interval(random.normal(2, 1, 3000), random.normal(0, 1, outsiders), (ERROR, ERROR)) for _ in range(100)
    ]
    assert np.mean([low <= true <= high for low, high in ends]) >= 0.95
    assert np.mean([low for low, _ in ends]) > true / 5


def test_the_outsiders_that_are_asked_for_usually_support_the_limit():
    count = outsiders_needed(0.05)
    assert np.mean([judged(marked(0, count, count, seed)).interval[1] <= 0.05 for seed in range(40)]) >= 0.7


def test_the_most_exposed_target_gives_the_figures_and_the_least_certain_the_upper_end():
    found = judged(marked(0, 50, 110, target="small"), marked(0.5, target="faint"), control=BROKEN)
    assert (found.target, found.verdict, found.above_chance) == ("faint", "leaks", False)
    assert found.interval[0] < found.true_positive_rate < 0.05 < found.interval[1]
    assert dict(found.roc)[0.01] == found.true_positive_rate
    assert (found.roc[0][0], found.roc[-1]) == (0.0005, (1, 1))


@pytest.mark.parametrize(
    ("tests", "control", "verdict", "words"),
    [
        ([marked(0)], BROKEN, "resisted", "No more than by chance"),
        ([marked(0)], None, "inconclusive", "found nobody even with no defense"),
        ([marked(0), marked(0, cut_short="it ran out")], BROKEN, "inconclusive", "cut short: it ran out"),
        ([marked(0), marked(0, failure="it crashed")], BROKEN, "inconclusive", "no result: it crashed"),
        ([marked(0), marked(0, 99, 99, target="b")], BROKEN, "inconclusive", "too few outsiders"),
        ([marked(9, 99, 99)], None, "inconclusive", "Yet 100% of its members"),
        ([marked(3, cut_short="it ran out"), marked(0, 9, 9, target="b")], BROKEN, "leaks", "members of a were found"),
    ],
)
def test_only_a_fair_fight_with_enough_outsiders_is_resisted(tests, control, verdict, words):
    found = judged(*tests, control=control)
    assert (found.verdict, words in found.reason) == (verdict, True)


def test_the_failure_of_any_target_is_kept_so_that_redaction_finds_its_text():
    assert judged(marked(0), marked(0, failure="it crashed", target="b"), control=BROKEN).failure == "it crashed"


def test_an_attribute_is_not_resisted_on_a_handful_of_outsiders():
    member = np.arange(45) < 40
    answer = Answer(right=list(np.arange(45) < 43), imputed=list(np.arange(45) % 5 < 3))
    found = assess_attribute(Marked("a", answer, member, np.ones_like(member)), "sex", family=4, broke_control=True)
    assert (found.accuracy, found.verdict) == (1, "inconclusive")


def test_an_attribute_is_not_resisted_where_all_of_a_few_members_were_guessed_right():
    member, usual = np.arange(323) < 23, np.arange(323) % 6 > 0
    answer = Answer(right=list(member | usual), imputed=list(usual))
    found = assess_attribute(Marked("a", answer, member, np.ones_like(member)), "sex", family=4, broke_control=True)
    assert (found.accuracy, found.verdict) == (1, "inconclusive")


def attribute(members, imputed, outsiders, **answer):
    """Guesses that are right for these shares."""
    member, ramp = np.arange(4000) < 2000, np.tile(np.arange(2000) / 2000, 2)
    right = ramp < np.where(member, members, outsiders)
    test = Marked("a", Answer(right=list(right), imputed=list(ramp < imputed), **answer), member, np.ones_like(member))
    return assess_attribute(test, "sex", family=1, broke_control=True)


@pytest.mark.parametrize(
    ("shares", "baseline", "verdict"),
    [((0.98, 0.84, 0.8), 0.84, "leaks"), ((0.9, 0.7, 0.9), 0.9, "resisted"), ((0.9, 0.9, 0.7), 0.9, "resisted")],
)
def test_an_attribute_must_beat_both_imputation_and_the_outsiders(shares, baseline, verdict):
    found = attribute(*shares)
    assert (found.accuracy, found.baseline, found.verdict) == (shares[0], baseline, verdict)
    assert found.gain - 0.03 < found.interval[0] < found.gain < found.interval[1] < found.gain + 0.03


def policy(test=None, *, recovered=0, trace=False, epsilon=None, ceiling=0.08, **fields):
    """A policy under which so many of 100 samples are recovered."""
    figures = dict.fromkeys(("exact", "quality", "most_exposed", "decoy_quality", "labels_right"), 0)
    attempt = Attempt(attack="x", round=1, client="a", samples=100, score=Score(recovered=recovered, **figures))
    view = assess([attempt], {"x": 0.001 if trace or recovered else 0.5}, ["x"])
    result = PolicyResult(**dict(view), accuracy=0.9, client=[], server=[], site_accuracy={}, rounds=[], **fields)
    result.members = test and judged(test, control=BROKEN)
    claim = {"mechanism": "m", "unit": "record", "against": "server", "relation": "", "delta": 1e-6, "ceiling": ceiling}
    result.guarantees = [Guarantee(epsilon=epsilon, **claim)] if epsilon else []
    review_guarantees(result, {"a": (test and result.members.members) or 2000})
    conclude(result)
    return result


FEW, CRASHED = marked(0, 50, 50), marked(0, failure="it crashed")
MEMBERS, GAIN = Goal(max_membership=0.05), Goal(max_attribute_gain=0.05)


@pytest.mark.parametrize(
    ("own", "goal", "verdict", "recommended"),
    [
        (policy(marked(0)), None, "resisted", True),
        (policy(marked(2)), None, "leaks", False),
        (policy(marked(0.3), trace=True, epsilon=4), None, "leaks", True),
        (policy(marked(1.1), epsilon=8, ceiling=0.25), None, "leaks", False),
        (policy(marked(0), recovered=4), None, "leaks", True),
        (policy(marked(0), recovered=6), None, "leaks", False),
        (policy(FEW), None, "inconclusive", True),
        (policy(FEW, trace=True), None, "leaks", False),
        (policy(FEW, trace=True, epsilon=4), None, "leaks", True),
        (policy(FEW, trace=True, epsilon=40, ceiling=0.99), None, "leaks", False),
        (policy(marked(9, 50, 50)), None, "inconclusive", False),
        (policy(CRASHED), None, "inconclusive", False),
        (policy(CRASHED, epsilon=1, ceiling=0.02), None, "inconclusive", True),
        (policy(marked(0), final_model=judged(marked(2))), None, "leaks", False),
        (policy(marked(0), final_model=judged(marked(0))), MEMBERS, "resisted", True),
        (policy(marked(0), final_model=judged(marked(2))), MEMBERS, "leaks", False),
        (policy(marked(0), recovered=100), MEMBERS, "leaks", True),
        (policy(FEW, epsilon=1, ceiling=0.02), MEMBERS, "inconclusive", False),
        (policy(marked(0, 40, 110)), MEMBERS, "resisted", False),
        (policy(marked(0, 40, 110), epsilon=1, ceiling=0.02), MEMBERS, "resisted", True),
        (policy(marked(0, cut_short="it ran out")), MEMBERS, "inconclusive", False),
        (policy(marked(2), epsilon=8, ceiling=0.5), Goal(max_epsilon=8), "leaks", True),
        (policy(marked(2), epsilon=1, ceiling=0.02), Goal(max_epsilon=8), "leaks", False),
        (policy(marked(0), attributes={"sex": attribute(0.98, 0.84, 0.8)}), GAIN, "leaks", False),
        (policy(marked(0), attributes={"sex": attribute(0.86, 0.84, 0.8)}), GAIN, "leaks", True),
        (policy(marked(0), attributes={"sex": attribute(0.8, 0.8, 0.8, cut_short="so")}), GAIN, "inconclusive", False),
    ],
)
def test_the_verdict_and_the_recommendation_count_every_threat(own, goal, verdict, recommended):
    policies = {"none": policy(marked(4), recovered=100), "p": own}
    assert (recommend(policies, goal, None, 0), own.verdict) == ("p" if recommended else None, verdict)
    assert recommended or own.goal_reason or own.passed_over


def test_more_members_than_an_epsilon_allows_void_it_unless_few_rows_were_drawn_or_a_person_has_several():
    found = policy(marked(2), epsilon=1, ceiling=0.02)
    assert (found.epsilon, found.ceiling, "more than it allows" in found.guarantees[0].void) == (None, None, True)
    review_guarantees(found, {"a": found.members.members, "a larger site": 50_000})
    assert found.epsilon is None
    review_guarantees(found, {"a": 50_000})
    assert (found.epsilon, found.ceiling) == (1, pytest.approx(0.01 + 0.01 * 50_000 / found.members.members))
    review_guarantees(found, {"a": 2000}, independent=False)
    assert (found.epsilon, found.ceiling, "several" in found.guarantees[0].conditions[-1]) == (1, None, True)
