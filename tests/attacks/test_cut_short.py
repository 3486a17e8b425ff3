"""An attack says when it did not run in full, or when its result does not explain the update."""

import warnings

import pytest
import torch
import torchvision
from torch import nn

import fedsim as api
from fedsim.attacks import base, run_attack
from fedsim.attacks.analysis.estimate import GradientEstimate
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.methods.exact.pipeline import Exact
from fedsim.attacks.methods.gradient_matching import Cosine
from fedsim.attacks.methods.text import dager
from fedsim.attacks.methods.vit_april import April
from fedsim.attacks.numerics import deadline
from fedsim.attacks.stages import reporting
from fedsim.core.columns import Category, Number
from fedsim.core.errors import AttackError
from fedsim.core.observation import Reconstruction
from fedsim.core.spaces import ArraySpace, GraphSpace, TableSpace, TextSpace
from fedsim.models import build_model
from helpers import PHOTOS, attack, gradient_of, make, mlp, noisy, observe, photos, psnr

IMAGES = {"input_shape": (3, 12, 12), "mean": (0.5,), "std": (0.25,)}
TEXTS = TextSpace(shape=(6,), tokens=("", *(f" w{n}" for n in range(199))), pad=0)
LABELLED = PHOTOS.model_copy(update={"target": Category(name="y", values=tuple("0123456789"))})
INPUTS, LABELS = photos(4)


def seen(model=None, **protocol):
    model = model or mlp()
    return observe(model, gradient_of(model, INPUTS, LABELS), **{"samples": 4} | protocol)


class Returns:
    def __init__(self, count=4, **fields):
        self.fields = {"inputs": torch.zeros(count, 3, 12, 12), "labels": torch.zeros(count).long()} | fields

    def reconstruct(self, observation):
        return Reconstruction(**self.fields)


@pytest.mark.parametrize(("name", "searched"), [("auto", 128), ("cosine", 512)])
@pytest.mark.parametrize("protocol", [{"samples": 600}, {"held": 600}])
def test_a_search_for_fewer_samples_than_there_are_is_cut_short(name, searched, protocol):
    model = make(lambda: nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2)))
    update = gradient_of(model, make(lambda: torch.randn(600, 6)), torch.arange(600) % 2)
    settings = {"without": ["epochs"]} if name == "auto" else {}  # `epochs` searches for them all
    result = attack(name, observe(model, update, ArraySpace(shape=(6,)), **protocol), steps=2, **settings)
    assert result.cut_short == f"it searched for only {searched} of the 600 samples"


def test_a_plugin_with_too_few_guesses_is_cut_short():
    assert run_attack(Returns(3), seen()).cut_short == "it guessed only 3 of the 4 samples"
    assert run_attack(Returns(4), seen()).cut_short is None


def test_a_full_search_that_fails_under_noise_is_not_cut_short():
    update = noisy(gradient_of(mlp(), INPUTS, LABELS), -40)
    result = attack("auto", observe(mlp(), update, samples=4), steps=5)
    assert (result.cut_short, result.explains) == (None, False)


def discrete(name, space, count, args):
    model = make(lambda: build_model(name, args, shape=space, classes=2))
    inputs = make(lambda: space.random(count))
    return observe(model, gradient_of(model, inputs, torch.arange(count) % 2), space, samples=count)


def test_the_caps_on_graphs_and_texts_cut_a_search_short():
    graphs = discrete("gcn", GraphSpace(nodes=5, types=("a", "b")), 9, {"hidden": [8]})
    assert attack("auto", graphs, steps=1).cut_short == "it searched for only 8 of the 9 samples"
    texts = discrete("transformer", TEXTS, 33, {"width": 8, "layers": 1})
    assert attack("cosine", texts, steps=1).cut_short == "it searched for only 32 of the 33 samples"


@pytest.mark.parametrize("name", ["auto", "exact", "affine", "cosine"])
def test_a_good_result_explains_the_update(name):
    result = attack(name, seen(), steps=100)
    assert psnr(result.inputs, INPUTS).mean() > 25
    assert result.residual < 0.1
    assert (result.explains, result.caveats()) == (True, [])


def test_a_grey_result_that_its_search_calls_final_is_passed_over(monkeypatch):
    monkeypatch.setattr(Exact, "run", lambda *_: Candidate(torch.zeros_like(INPUTS), LABELS).solved())
    result = attack("auto", seen(), steps=100)
    assert psnr(result.inputs, INPUTS).mean() > 25
    assert not any("could add nothing" in note for note in result.notes)


def test_spans_that_any_picture_fits_settle_nothing():
    """In evaluation mode, almost nothing of the inputs reaches the last layers of an untrained MobileNet."""
    model = make(lambda: torchvision.models.mobilenet_v3_small(num_classes=10)).eval()
    result = attack("auto", observe(model, gradient_of(model, *photos(2)), samples=2), steps=20)
    assert psnr(result.inputs, photos(2)[0]).mean() < 15
    assert not any("could add nothing" in note for note in result.notes)
    assert result.notes[-1].startswith("The attack failed")


def test_the_api_warns_of_a_failure_and_the_notebook_shows_it():
    gradient = gradient_of(mlp(), INPUTS, LABELS)
    with pytest.warns(RuntimeWarning, match="The attack failed.*no sign of safety"):
        failed = api.attack(mlp(), gradient=noisy(gradient, -40), method={"steps": 5}, batch_size=4, **IMAGES)
    assert "no sign of safety" in failed._repr_html_()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert "no sign of safety" not in api.attack(mlp(), gradient=gradient, **IMAGES)._repr_html_()


def crash(*args, **kwargs):
    raise ZeroDivisionError("row 7")


@pytest.mark.parametrize(
    ("module", "function", "stage"),
    [
        (Exact, "run", "The exact attack"),
        (April, "why_not", "The april attack"),
        (Cosine, "run", "Cosine matching"),
        (base, "find_templates", "The matched filter"),
    ],
)
def test_a_crash_costs_only_its_own_stage(monkeypatch, module, function, stage):
    monkeypatch.setattr(module, function, crash)
    update = gradient_of(mlp(), INPUTS, LABELS)
    if module in (Cosine, base):  # Under such noise the search in the hull is not final, and leaves a residual.
        update = noisy(update, 15 if module is base else 5)
    result = attack("auto", observe(mlp(), update, LABELLED, samples=4), steps=100)
    assert any(note.startswith(f"{stage} crashed with ZeroDivisionError") for note in result.notes)
    assert psnr(result.inputs, INPUTS).mean() > 25
    assert result.cut_short is None


@pytest.fixture
def every_search(monkeypatch):
    """Lets every search run in full, however hopeless the noise makes it."""
    monkeypatch.setattr(GradientEstimate, "drowned", False)


@pytest.mark.usefixtures("every_search")
def test_a_crash_cuts_short_an_attack_that_then_fails(monkeypatch):
    monkeypatch.setattr(Exact, "run", crash)
    update = noisy(gradient_of(mlp(), INPUTS, LABELS), -40)
    assert attack("auto", observe(mlp(), update, samples=4), steps=5).cut_short == "the exact attack crashed"
    monkeypatch.setattr(Cosine, "run", crash)
    with pytest.raises(AttackError, match=r"no search gave a result.*Cosine matching crashed"):
        attack("auto", observe(mlp(), update, samples=4), steps=5)


def test_a_named_attack_that_crashes_still_falls_back(monkeypatch):
    monkeypatch.setattr(Exact, "run", crash)
    notes = attack("exact", seen(), steps=5).notes
    assert any(note.startswith("The exact attack crashed") for note in notes)
    assert any(note.startswith("Chose cosine matching") for note in notes)


def test_texts_are_matched_when_the_spans_crash(monkeypatch):
    monkeypatch.setattr(dager, "place_tokens", crash)
    notes = attack("auto", discrete("transformer", TEXTS, 2, {"width": 32}), steps=4).notes
    assert any(note.startswith("The dager attack crashed") for note in notes)
    assert any(note.startswith("Matched the embeddings") for note in notes)


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the test moves."""
    now = [0.0]
    monkeypatch.setattr(deadline, "monotonic", lambda: now[0])
    return now


def slow_passes(model, clock, seconds):
    def wait(_, given):
        given[0].sum().item()  # a model that reads its inputs is run in every step, and not replayed
        clock[0] += seconds

    model.register_forward_pre_hook(wait)


@pytest.mark.parametrize(("seconds", "hurried"), [(100.0, True), (400.0, False)])
def test_only_a_limit_that_takes_usual_steps_away_cuts_a_search_short(monkeypatch, clock, seconds, hurried):
    monkeypatch.setattr(base, "MAX_STEPS", 200)
    observation = observe(mlp(), noisy(gradient_of(mlp(), INPUTS, LABELS), -40), samples=4, defenses=())
    slow_passes(observation.model, clock, 1.0)
    result = attack("cosine", observation, seconds=seconds)
    assert 0.8 * seconds < clock[0] <= seconds
    assert result.cut_short == ("the time limit ended the search early" if hurried else None)


@pytest.mark.parametrize(
    ("module", "function", "stage"),
    [
        (base, "estimate_gradient", "the examination"),
        (Exact, "run", "the exact attack"),
        (base, "find_templates", "the matched filter"),
    ],
)
@pytest.mark.usefixtures("every_search")
def test_a_stage_that_never_looks_at_the_clock_is_interrupted(monkeypatch, clock, module, function, stage):
    def endless(*args, **kwargs):
        for _ in range(1000):
            clock[0] += 1
            torch.zeros(1).expand(2**20).neg()

    monkeypatch.setattr(module, function, endless)
    update = noisy(gradient_of(mlp(), INPUTS, LABELS), -40)
    result = attack("auto", observe(mlp(), update, LABELLED, samples=4), steps=5, seconds=50.0)
    assert clock[0] <= 56
    assert f"The time ran out in {stage}." in result.notes
    assert result.cut_short == "the time limit ended the search early"
    assert torch.is_grad_enabled()


def test_the_scan_of_a_vocabulary_keeps_to_the_limit(monkeypatch, clock):
    monkeypatch.setattr(dager, "CHUNK", 2)
    observation, stages = discrete("transformer", TEXTS, 2, {"width": 64, "causal": True}), []
    del observation.update["words.weight"]
    slow_passes(observation.model, clock, 1.0)
    with reporting(stages.append):
        result = attack("auto", observation, seconds=60.0)
    assert {"the scan of the vocabulary", "the joining of the tokens"} <= set(stages)
    assert clock[0] <= 66
    assert not any("The time ran out" in note for note in result.notes)


ROWS = TableSpace(columns=(Number(name="a"), Category(name="b", values=("x", "y"))))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": torch.full((4,), torch.nan)}, "labels hold NaN"),
        ({"labels": torch.zeros(4, dtype=torch.complex64)}, "labels must be real"),
        ({"labels": torch.zeros(4, 0)}, "labels of"),
        ({"certified": torch.ones(3, dtype=torch.bool)}, "certified is not one boolean"),
        ({"certified": torch.full((4,), torch.nan)}, "certified is not one boolean"),
        ({"certified": "yes"}, "certified cannot be read"),
        ({"confidence": torch.full((4, 2), torch.nan)}, "confidence is not"),
        ({"confidence": torch.ones(4, 3)}, "4 samples × 2 columns"),
        ({"confidence": torch.full((4, 2), 80.0)}, "from 0 to 1"),
        ({"residual": "low"}, "residual is not a number"),
        ({"notes": (1,)}, "notes are not"),
    ],
)
def test_an_unusable_result_is_an_error_that_names_the_plugin(fields, message):
    with pytest.raises(AttackError, match=rf"{message}.*Returns\.reconstruct in .*test_cut_short\.py, line \d+"):
        run_attack(Returns(inputs=torch.zeros(4, 3), **fields), observe(nn.Linear(3, 2), {}, ROWS))
