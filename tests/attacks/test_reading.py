"""What the client's arithmetic and its defenses did is read from the update itself."""

import dataclasses

import pytest
import torch

import fedsim as api
from fedsim.attacks.analysis.pipeline import estimate_gradient
from fedsim.attacks.analysis.targets import guess_targets
from fedsim.defenses import Clip, Noise, Prune, Quantise
from fedsim.models import build_model
from helpers import PHOTOS, attack, gradient_of, make, mlp, noisy, observe, photos, psnr, trained_locally

CPU = torch.device("cpu")


def lenet(seed):
    return make(lambda: build_model("lenet", {}, shape=PHOTOS.shape, classes=10), seed)


def one_image_steps(model, precision, lr, seed):
    """The weights before and after three steps, stored in that precision."""
    inputs, labels = photos(3, seed)
    before = {key: value.to(precision) for key, value in model.state_dict().items()}
    model.load_state_dict(before)
    change = trained_locally(model, zip(inputs.split(1), labels.split(1), strict=True), lr=lr)
    return before, {key: (value + change[key]).to(precision) for key, value in model.state_dict().items()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("build", [lenet, lambda seed: mlp(seed=seed)], ids=["lenet", "mlp"])
@pytest.mark.parametrize(
    ("precision", "lr"), [(torch.float32, 0.001), (torch.float32, 0.01), (torch.float16, 0.02), (torch.bfloat16, 0.1)]
)
def test_rounding_in_the_weights_is_not_rank(precision, lr, build, seed):
    model = build(seed)
    before, after = one_image_steps(model, precision, lr, seed)
    change = {key: value.float() - before[key].float() for key, value in after.items()}
    evidence = estimate_gradient(observe(model, change, sends="difference"), CPU)
    assert (evidence.samples, evidence.intervals) == (3, None)


@pytest.mark.parametrize(("precision", "lr"), [(torch.float32, 0.001), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_three_steps_on_one_image_each_give_three_images(precision, lr):
    model = lenet(1)
    after = one_image_steps(model, precision, lr, 1)[1]
    images = {"input_shape": PHOTOS.shape, "mean": PHOTOS.mean, "std": PHOTOS.std}
    assert len(api.attack(model.to(precision), after=after, batch_size=3, method={"steps": 5}, **images).inputs) == 3


def test_a_difference_that_was_clipped_below_the_weights_spacing_keeps_its_rank():
    change = trained_locally(mlp(), [photos(5)], lr=0.01)
    assert estimate_gradient(observe(mlp(), Clip(max_norm=1e-8).apply(change), sends="difference"), CPU).samples == 5


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_rounding_in_a_gradient_is_not_rank(precision):
    gradient = {key: value.to(precision).float() for key, value in gradient_of(mlp(), *photos(5)).items()}
    assert estimate_gradient(observe(mlp(), gradient), CPU).samples == 5


PLUGIN = ({"name": "own.py:Defense"},)
ADAM = {"sends": "difference", "optimizer": "adam", "lr": 1e-3}
SGD = {"sends": "difference", "optimizer": "sgd", "lr": 0.05, "momentum": 0.0, "weight_decay": 0.0}


def adam_change(model, batches):
    return trained_locally(model, batches, optimizer=torch.optim.Adam)


def sent(model, kind, seed=0):
    """An update of four samples, and what the server knows of it."""
    inputs, labels = photos(4, seed)
    halves = list(zip(inputs.split(2), labels.split(2), strict=True))
    update, protocol = {
        "gradient": lambda: (gradient_of(model, inputs, labels), {}),
        "sgd": lambda: (trained_locally(model, halves, lr=0.05), SGD | {"steps": 2}),
        "adam": lambda: (adam_change(model, [(inputs, labels)]), ADAM | {"steps": 1}),
        "adam twice": lambda: (adam_change(model, halves), ADAM | {"steps": 2, "batch_size": 2}),
    }[kind]()
    return update, protocol | {"samples": 4}


@pytest.mark.parametrize(
    ("kind", "name"), [("adam", "auto"), ("adam twice", "auto"), ("sgd", "auto"), ("sgd", "l2"), ("gradient", "l2")]
)
@pytest.mark.parametrize("build", [lenet, lambda seed: mlp(256, seed=seed)], ids=["lenet", "mlp"])
def test_a_plugin_that_changes_nothing_changes_no_reconstruction(kind, name, build):
    update, protocol = sent(build(1), kind, 1)
    plain, defended = (
        attack(name, observe(build(1), update, defenses=defenses, **protocol), steps=10) for defenses in ((), PLUGIN)
    )
    assert (torch.equal(plain.inputs, defended.inputs), plain.notes) == (True, defended.notes)


def test_a_step_of_adam_leaks_through_a_plugin_that_changes_nothing():
    update, protocol = sent(mlp(256), "adam")
    result = attack("auto", observe(mlp(256), update, defenses=PLUGIN, **protocol), steps=100)
    assert psnr(result.inputs, photos(4)[0]).mean() > 35


def masked(update):
    return make(lambda: {key: value * (torch.rand_like(value) < 0.5) for key, value in update.items()})


@pytest.mark.parametrize("defenses", [PLUGIN, (), None], ids=["plugin", "undeclared", "captured"])
@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda update: update, "one step of Adam"),
        (Clip(max_norm=0.01).apply, "one step of Adam"),
        (lambda update: noisy(update, 20), "noisy"),
        (lambda update: noisy(update, 50), "noisy"),
        (Prune(keep=0.3).apply, "pruned"),
        (Quantise(bits=4).apply, "quantised"),
        (masked, "dropped at random"),
    ],
    ids=["nothing", "clip", "noise", "slight-noise", "prune", "quantise", "mask"],
)
def test_what_was_done_to_a_step_of_adam_is_read_from_it(change, note, defenses):
    update, protocol = sent(mlp(), "adam")
    found = []
    estimate_gradient(observe(mlp(), change(update), defenses=defenses, **protocol), CPU, found.append)
    notes = " ".join(found)
    assert note in notes
    assert ("worked back" in notes) == (note not in ("noisy", "quantised"))


@pytest.mark.parametrize("kind", ["gradient", "sgd"])
@pytest.mark.parametrize("factor", [1, 0.01, 0.5, 0.8, 2, 3])
def test_a_plugin_that_rescales_is_found_out(kind, factor):
    update, protocol = sent(mlp(), kind)
    update = {key: factor * value for key, value in update.items()}
    assert estimate_gradient(observe(mlp(), update, defenses=PLUGIN, **protocol), CPU).scaled == (factor == 1)


@pytest.mark.parametrize("factor", [1, 0.1, 10])
def test_declared_noise_is_not_believed_behind_a_plugin(factor):
    update = {
        key: factor * value
        for key, value in make(lambda: Noise(multiplier=1e-3).apply(sent(mlp(), "gradient")[0])).items()
    }
    defenses = ({"name": "noise", "multiplier": 1e-3, "scale": 1.0}, *PLUGIN)
    noise = estimate_gradient(observe(mlp(), update, defenses=defenses, samples=4), CPU).noise
    assert noise == pytest.approx(factor * 1e-3, rel=0.05)


def test_the_gradient_is_in_the_models_order_whatever_the_files():
    update = gradient_of(mlp(), *photos(4))
    assert list(estimate_gradient(observe(mlp(), dict(reversed(update.items()))), CPU).gradient) == list(update)


def test_granted_labels_are_sure_on_any_model():
    inputs, labels = photos(4)
    seen = dataclasses.replace(observe(mlp(), noisy(gradient_of(mlp(), inputs, labels), 0), samples=4), labels=labels)
    estimate = estimate_gradient(seen, CPU)
    assert guess_targets(estimate, estimate.network(), 4, 0.1).sure
