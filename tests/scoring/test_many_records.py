"""Scoring the guesses at a transcript, and what follows from it."""

import numpy as np
import pytest
import torch

from fedsim.config import Goal
from fedsim.core.columns import Category
from fedsim.core.observation import Reconstruction
from fedsim.core.results import ALL_ROUNDS, ON_TRANSCRIPT, Attempt, PolicyResult, Score
from fedsim.core.spaces import ImageSpace, TableSpace
from fedsim.core.tasks import make_task
from fedsim.data.dataset import Rows
from fedsim.kinds import kind_of
from fedsim.scoring import many_records
from fedsim.scoring.goal import recommend
from fedsim.scoring.intervals import record_interval
from fedsim.scoring.score import score
from fedsim.scoring.verdict import assess
from helpers import digits, make

LABEL = Category(name="label", values=tuple("0123456789"))
IMAGES = kind_of(ImageSpace(shape=(1, 14, 14), mean=(0.0,), std=(1.0,), target=LABEL))
WHOLE = "auto" + ON_TRANSCRIPT


def score_many(kind, guesses, looks, labels, samples, sure=None):
    guess = Reconstruction(inputs=guesses, labels=labels[: len(guesses)], sure=sure)
    return many_records.score_many(kind, guess, looks, labels, samples, make_task(LABEL))


def test_in_blocks_it_agrees_with_the_optimal_assignment(monkeypatch):
    monkeypatch.setattr(many_records, "BLOCK", 64)
    pixels, labels = digits(600)
    order = make(lambda: torch.randperm(600))
    pixels, labels = pixels[order], labels[order]
    noisy = make(lambda: pixels[:200] + torch.linspace(0, 0.25, 200).view(-1, 1, 1, 1) * torch.randn(200, 1, 14, 14))
    guesses, sure = torch.cat([noisy, pixels[500:]]), torch.arange(300) % 250 < 20
    found = score_many(IMAGES, guesses, pixels[None, :500], labels[:500], 300, sure)[0].score
    guess = Reconstruction(inputs=guesses, labels=labels[:300], sure=sure)
    dense = score(IMAGES, guess, Rows(pixels[:300], labels[:300]), Rows(pixels[300:500], labels[300:500])).score
    assert 80 < dense.recovered < 200
    assert (found.recovered, found.exact, found.sure) == (pytest.approx(dense.recovered, abs=2), dense.exact, 40)
    assert 20 <= found.sure_right == pytest.approx(dense.sure_right, abs=1)
    assert (found.quality, found.chance) == (
        pytest.approx(dense.quality, abs=0.5),
        pytest.approx(dense.chance, abs=0.02),
    )


def test_a_guess_at_an_augmented_form_is_recovered():
    pixels, labels = (part[::3] for part in digits(600))
    looks, order = torch.stack([pixels, pixels.flip(3)]), make(lambda: torch.randperm(200))
    looks, labels = looks[:, order], labels[order]
    guesses = torch.cat([looks[0, :50], looks[1, 50:100]])
    assert [score_many(IMAGES, guesses, own, labels, 100)[0].score.exact for own in (looks[:1], looks)] == [50, 100]


@pytest.mark.parametrize("columns", [2, 6])
def test_where_rows_repeat_guesses_that_know_nothing_earn_what_chance_does(columns):
    space = TableSpace(columns=tuple(Category(name=f"c{n}", values=("a", "b", "c")) for n in range(columns)))
    rows = make(lambda: torch.eye(3)[torch.randint(3, (2000, columns))].flatten(1))
    for found in score_many(kind_of(space), rows[1300:], rows[None, :1300], torch.zeros(1300).long(), 700):
        assert found.score.recovered / 700 == pytest.approx(found.score.chance, abs=0.05)
    assert found.score.recovered > 250


def test_the_bound_on_records_covers_the_share_beyond_chance():
    random = np.random.default_rng(0)
    draws = zip(random.binomial(400, 0.1, 200), random.binomial(80, 0.05, 200), strict=True)
    ends = np.array([record_interval(hits, 400, lucky / 80, 80) for hits, lucky in draws])
    assert min((ends[:, 0] <= 0.05).mean(), (ends[:, 1] >= 0.05).mean()) >= 0.95
    assert record_interval(0, 300, 0, 50) == (0, pytest.approx(0.01, abs=1e-3))


def attempt(recovered=0, samples=600, *, whole=True, **fields):
    figures = dict.fromkeys(("exact", "quality", "most_exposed", "decoy_quality", "labels_right", "chance"), 0)
    own = {"attack": WHOLE, "round": ALL_ROUNDS, "rounds": [1, 2]} if whole else {"attack": "auto", "round": 1}
    fields = {"score": Score(recovered=recovered, decoys=100, **figures)} | fields
    return Attempt(client="c", samples=samples, **own, **fields)


OVERSIZED = attempt(whole=False, guesses=128, cut_short="it sought 128")


@pytest.mark.parametrize(
    ("attempts", "broke", "why_not", "verdict"),
    [
        ([OVERSIZED, attempt()], ["auto", WHOLE], None, "resisted"),
        ([OVERSIZED, attempt()], ["auto"], None, "inconclusive"),
        ([OVERSIZED, attempt()], ["auto", WHOLE], "of one client's rows few are used", "inconclusive"),
        ([attempt(whole=False, guesses=600, cut_short="it crashed"), attempt()], ["auto", WHOLE], None, "inconclusive"),
        ([attempt(whole=False), attempt(cut_short="too many records")], ["auto"], None, "inconclusive"),
        ([attempt(whole=False), attempt(score=None, failure="it crashed")], ["auto"], None, "inconclusive"),
        ([attempt(whole=False)], [WHOLE], "few rows are used", "inconclusive"),
        ([attempt(whole=False), attempt()], [WHOLE], "of one client's rows few are used", "inconclusive"),
        ([attempt(whole=False)], ["auto", WHOLE], "few rows are used", "resisted"),
    ],
)
def test_credit_needs_a_fair_fight_on_the_transcript_too(attempts, broke, why_not, verdict):
    assert assess(attempts, {}, broke, no_transcript=why_not).verdict == verdict


@pytest.mark.parametrize(("recovered", "records", "meets"), [(0, 600, True), (0, 30, False), (27, 600, False)])
def test_the_goal_is_held_to_the_bound_on_the_transcripts_records(recovered, records, meets):
    def policy(accuracy, whole, p):
        view = assess([OVERSIZED, whole], {WHOLE: p}, [WHOLE])
        return PolicyResult(**dict(view), accuracy=accuracy, client=[], server=[], site_accuracy={}, rounds=[])

    policies = {"none": policy(0.9, attempt(400), 0.001), "p": policy(0.8, attempt(recovered, records), 0.5)}
    assert (recommend(policies, Goal(max_recovered=0.05), None, 100) == "p") == meets
    assert (policies["p"].records, f"Of the {records} records" in policies["p"].goal_reason) == (records, True)


@pytest.mark.parametrize(("from_control", "limit", "meets"), [(44, 0.05, False), (44, 0.02, True), (120, 0.5, True)])
def test_attacks_that_keep_even_the_control_within_the_limit_vouch_for_nothing(from_control, limit, meets):
    def policy(accuracy, recovered, p):
        view = assess([OVERSIZED, attempt(recovered, 1000)], {WHOLE: p}, [WHOLE])
        return PolicyResult(**dict(view), accuracy=accuracy, client=[], server=[], site_accuracy={}, rounds=[])

    policies = {"none": policy(0.9, from_control, 0.001), "p": policy(0.8, 0, 0.5)}
    assert (recommend(policies, Goal(max_recovered=limit), None, 100) == "p") == meets
    assert ("even from the control" in policies["p"].goal_reason) != meets


def test_a_small_site_that_gave_up_its_records_fails_the_goal_beside_a_large_one():
    def policy(accuracy, *attempts):
        view = assess([OVERSIZED, *attempts], {WHOLE: 0.001}, [WHOLE])
        return PolicyResult(**dict(view), accuracy=accuracy, client=[], server=[], site_accuracy={}, rounds=[])

    policies = {"none": policy(0.9, attempt(400)), "p": policy(0.8, attempt(40, 40), attempt(0, 2000))}
    assert recommend(policies, Goal(max_recovered=0.05), None, 100) is None
    assert "100% of the samples were recovered" in policies["p"].goal_reason
