"""Every attack, on what servers really get. Thresholds leave a wide margin: strength is measured in benchmarks/."""

import copy
import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedsim.attacks.analysis.label_recovery import count_labels
from fedsim.attacks.analysis.pipeline import estimate_gradient
from fedsim.attacks.analysis.targets import SoftLabels
from fedsim.attacks.matching.objectives.distance import Misfit
from fedsim.attacks.matching.objectives.local_training import replay
from fedsim.attacks.numerics import deadline
from fedsim.attacks.numerics.low_rank import decompose
from fedsim.attacks.tracing.instrumented_model import Network
from fedsim.core.devices import full_float32
from fedsim.core.errors import AttackError
from fedsim.core.spaces import ArraySpace
from fedsim.defenses import Clip, Prune
from fedsim.models import build_model
from helpers import PHOTOS, attack, gradient_of, make, mlp, noisy, observe, photos, psnr, trained_locally

CPU = torch.device("cpu")
INPUTS, LABELS = photos(4)


def seen(model, count=4, change=lambda update: update, **protocol):
    return observe(model, change(gradient_of(model, INPUTS[:count], LABELS[:count])), **{"samples": count} | protocol)


def quality(name, observation, count=4, **settings):
    return psnr(attack(name, observation, **{"steps": 150} | settings).inputs, INPUTS[:count]).mean()


def cnn(*middle, activation=nn.ReLU):
    def build():
        body = [nn.Conv2d(3, 16, 3, padding=1), *middle, activation(), nn.Conv2d(16, 16, 3, 2, 1), activation()]
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(576, 64), activation(), nn.Linear(64, 10))

    return make(build)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(value.detach() for value in mlp().parameters())

    def forward(self, x):
        a, b, c, d, e, f = self.weights
        hidden = F.linear(x.view(len(x), -1) * 2 - 1, a, b).relu_()
        return F.relu(hidden @ c.T + d, inplace=True) @ e.T + f


@pytest.mark.parametrize("name", ["auto", "cosine", "l2", "hybrid", "affine", "linear", "analytic", "exact"])
def test_every_general_attack_recovers_one_sample_and_its_label(name):
    result = attack(name, seen(mlp(), 1), steps=200)
    assert psnr(result.inputs, INPUTS[:1]) > 30
    assert result.labels.tolist() == LABELS[:1].tolist()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cosine", {}),
        ("cosine", {"optimizer": "adam", "steps": 300}),
        ("cosine", {"per_layer": True}),
        ("cosine", {"labels": "joint"}),
        ("cosine", {"labels": "counts"}),
        ("cosine", {"labels": "free"}),
        ("cosine", {"restarts": 3}),
        ("cosine", {"tv": 0.001}),
        ("l2", {}),
        ("hybrid", {}),
        ("affine", {}),
        ("affine", {"mode": "soft"}),
        ("affine", {"overestimate": 2}),
        ("linear", {"steps": 300}),
        ("linear", {"mode": "soft"}),
    ],
)
def test_the_parts_combine_and_clipping_stops_none(name, settings):
    clipped = seen(mlp(), change=Clip(max_norm=1e-3).apply, defenses=({"name": "clip"},))
    assert quality(name, clipped, **settings) > 25


def test_matching_the_hulls_coordinates_alone_finds_most_of_the_batch():
    assert (psnr(attack("affine", seen(mlp()), unmix=False, steps=300).inputs, INPUTS) > 20).sum() >= 2


def test_l2_with_lbfgs_on_a_smooth_model():
    assert quality("l2", seen(mlp(activation=nn.Tanh), 2, defenses=()), 2, optimizer="lbfgs", labels="counts") > 30


@pytest.mark.parametrize(
    "model",
    [
        mlp(),
        cnn(),
        cnn(nn.GroupNorm(2, 16)),
        cnn(nn.BatchNorm2d(16)),
        make(Functional),
        make(lambda: build_model("torchvision:resnet18", {}, shape=PHOTOS.shape, classes=10)).eval(),
    ],
    ids=["mlp", "cnn", "groupnorm", "batchnorm", "functional", "resnet"],
)
def test_the_misfit_is_the_cosine_of_the_gradients_that_autograd_forms(model):
    evidence = estimate_gradient(seen(model), CPU)
    network, (inputs, labels) = Network(evidence.model, evidence.structure), photos(4, seed=1)
    layers = evidence.structure.layers
    keys = [key for layer in layers for key in (layer.weight, layer.bias) if key] + evidence.structure.others
    inputs.requires_grad_()
    run = network.forward(inputs)
    misfit = Misfit(evidence, network)
    fast = misfit(run, SoftLabels(evidence, F.one_hot(labels, 10)))
    model = estimate_gradient(seen(model), CPU).model
    formed = torch.autograd.grad(
        F.cross_entropy(model(inputs), labels), [model.get_parameter(k) for k in keys], create_graph=True
    )
    guess, target = (
        torch.cat([t.flatten() for t in side]).double() for side in (formed, [evidence.gradient[k] for k in keys])
    )
    plain = 1 - F.cosine_similarity(guess, target, dim=0)
    assert fast.item() == pytest.approx(plain.item(), rel=1e-4)
    ours, theirs = (torch.autograd.grad(value, inputs)[0] for value in (fast, plain))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(
    ("model", "least"),
    [
        (mlp(activation=nn.LeakyReLU), 60),
        (mlp(activation=nn.GELU), 60),
        (mlp(activation=nn.Tanh), 40),
        (mlp(between=[nn.Dropout(0.3)]), 60),
        (mlp(between=[nn.BatchNorm1d(128).eval()]), 60),
        (mlp(between=[nn.LayerNorm(128)]), 30),
        (mlp(bias=False), 50),
        (make(Functional), 60),
        (cnn(), 25),
        pytest.param(cnn(nn.BatchNorm2d(16)), 20, marks=pytest.mark.slow),
    ],
    ids=["leaky", "gelu", "tanh", "dropout", "frozen-norm", "layernorm", "no-bias", "functional", "cnn", "batchnorm"],
)
def test_auto_finds_its_way_without_labels_or_batch_size(model, least):
    result = attack("auto", seen(model, samples=None), steps=300 if least <= 20 else 150)
    assert len(result.inputs) == 4
    assert psnr(result.inputs, INPUTS).mean() > least
    assert sorted(result.labels.tolist()) == sorted(LABELS.tolist())
    assert any(note.startswith("Chose") for note in result.notes)


@pytest.mark.parametrize(("count", "samples"), [(1, None), (2, None), (2, 2)])
def test_one_layer_for_two_classes_hides_no_second_sample(count, samples):
    model = make(lambda: nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3200, 2)))
    update = gradient_of(model, INPUTS[:count], torch.arange(count))
    result = attack("auto", observe(model, update, samples=samples), steps=150)
    assert (sorted(result.labels.tolist()), psnr(result.inputs, INPUTS[:count]).min() > 16) == ([0, 1][:count], True)


def test_dropout_under_the_head_is_seen_through():
    model = cnn()
    model.insert(5, nn.Dropout(0.2))
    assert quality("auto", seen(model), steps=300) > 19


def test_a_linear_classifier_is_not_taken_for_solved():
    assert quality("auto", seen(make(lambda: nn.Sequential(nn.Flatten(), nn.Linear(432, 10))))) > 25


@pytest.mark.parametrize("training", [False, True])
def test_a_resnets_last_convolutions_count_more_samples_than_it_has_classes(training):
    model = make(lambda: build_model("torchvision:resnet18", {}, shape=PHOTOS.shape, classes=10)).train(training)
    assert estimate_gradient(observe(model, gradient_of(model, *photos(14))), CPU).samples == 14


@pytest.mark.parametrize("training", [False, True])
def test_batchnorms_mode_is_read_from_a_captured_gradient(training):
    model = cnn(nn.BatchNorm2d(16))
    update = {k: v for k, v in gradient_of(model.train(training), INPUTS, LABELS).items() if "running" not in k}
    assert estimate_gradient(observe(model.train(), update), CPU).structure.batch_statistics == training


def test_matching_learns_dropouts_masks():
    assert quality("cosine", seen(mlp(between=[nn.Dropout(0.3)]), 2), 2) > 22


@pytest.mark.parametrize("name", ["auto", "cosine"])
@pytest.mark.slow
def test_running_statistics_count_as_leaked(name):
    model = mlp(between=[nn.BatchNorm1d(128)])
    without = seen(model, change=lambda update: {k: v for k, v in update.items() if "running" not in k}, defenses=())
    assert quality(name, seen(model, defenses=()), steps=300) > quality(name, without, steps=300) + 1


@pytest.mark.parametrize("name", ["exact", "affine", "linear"])
def test_a_hull_that_batchnorm_has_centred_still_gives_a_guess_for_every_sample(name):
    result = attack(name, seen(mlp(between=[nn.BatchNorm1d(128)])), steps=3)
    assert len(result.inputs) == 4
    assert not [note for note in result.notes if "crashed" in note]


@pytest.mark.parametrize("withheld", ["1.", "5.", "bias"])
def test_withheld_layers_do_not_stop_it(withheld):
    observation = seen(mlp(512), 1, lambda update: {key: value for key, value in update.items() if withheld not in key})
    assert quality("auto", observation, 1, steps=300) > 18


@pytest.mark.parametrize("name", ["cosine", "l2", "hybrid"])
def test_a_difference_passed_as_a_gradient_is_matched_all_the_same(name):
    assert quality(name, seen(mlp(), change=lambda update: {key: -0.01 * value for key, value in update.items()})) > 25


def test_pruning_is_recognised_and_undone():
    pruned = seen(mlp(), change=Prune(keep=0.2).apply)
    assert quality("cosine", pruned) > quality("cosine", pruned, masked=False) + 2
    assert quality("auto", pruned) > 28


@pytest.mark.parametrize(
    ("quantise", "steps", "least"),
    [
        (lambda v: (v / v.abs().max() * 7).round() * v.abs().max() / 7, 150, 25),
        pytest.param(torch.sign, 300, 17, marks=pytest.mark.slow),
    ],
)
def test_quantisation_is_recognised(quantise, steps, least):
    result = attack("auto", seen(mlp(), change=lambda update: {k: quantise(v) for k, v in update.items()}), steps=steps)
    assert "quantised" in result.notes[0]
    assert psnr(result.inputs, INPUTS).mean() > least


@pytest.mark.parametrize("keep", [0.2, 0.5])
def test_a_random_mask_is_recognised_and_undone(keep):
    def mask(update):
        return make(lambda: {key: value * (torch.rand_like(value) < keep) / keep for key, value in update.items()})

    result = attack("auto", seen(mlp(), change=mask), steps=150)
    assert "dropped at random" in result.notes[0]
    assert psnr(result.inputs, INPUTS).mean() > 40


@pytest.mark.parametrize(("count", "share"), [(1, 0.1), (4, 0.02), (4, 0.1), (16, 0.02), (16, 0.1), (64, 0.02)])
def test_sparse_inputs_are_not_taken_for_a_random_mask(count, share):
    inputs = make(lambda: (torch.rand(count, 3, 12, 12) < share).float())
    assert (
        estimate_gradient(observe(mlp(), gradient_of(mlp(), inputs, torch.arange(count) % 10)), CPU).intervals is None
    )


def test_natural_zeros_are_not_taken_for_a_defense():
    inputs = (INPUTS > 0).float()
    evidence = estimate_gradient(observe(mlp(), gradient_of(mlp(), inputs, LABELS)), CPU)
    assert (evidence.intervals, evidence.noise, evidence.samples) == (None, 0, 4)


def test_noise_is_measured_and_the_batch_counted_through_it():
    evidence = estimate_gradient(seen(mlp(), change=lambda update: noisy(update, 10), samples=None), CPU)
    assert (evidence.noise_share, evidence.samples) == (pytest.approx(1 / 11, rel=0.1), 4)


@pytest.mark.slow
def test_several_noisy_rounds_beat_one():
    rounds = [seen(mlp(seed=n), change=lambda update, n=n: noisy(update, 0, n)) for n in range(4)]
    together = dataclasses.replace(rounds[0], earlier=tuple(rounds[1:]))
    assert quality("auto", together, steps=300) > quality("auto", rounds[0], steps=300) + 1.5


SGD = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}


def after_three_steps():
    inputs, labels = photos(6)
    change = trained_locally(mlp(), zip(inputs.split(2), labels.split(2), strict=True), **SGD)
    return (
        observe(mlp(), change, sends="difference", samples=6, steps=3, batch_size=2, defenses=(), **SGD),
        inputs,
        labels,
    )


def test_the_replay_of_three_steps_with_momentum_reproduces_the_update():
    observation, inputs, labels = after_three_steps()
    torch.testing.assert_close(replay(observation, inputs, labels), observation.update, atol=1e-7, rtol=1e-4)


def test_the_replay_takes_the_clients_own_settings_of_adam():
    settings, (inputs, labels) = {"lr": 0.01, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1}, photos(6)
    change = trained_locally(mlp(), zip(inputs.split(2), labels.split(2), strict=True), torch.optim.AdamW, **settings)
    observation = observe(mlp(), change, sends="difference", optimizer="adamw", steps=3, batch_size=2, **settings)
    torch.testing.assert_close(replay(observation, inputs, labels), change, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_replay_leaves_the_observed_model_as_it_was(device):
    model = mlp(between=[nn.BatchNorm1d(128)])
    before, observation = copy.deepcopy(model.state_dict()), seen(model, sends="difference", steps=2, lr=0.1)
    assert replay(observation, INPUTS.to(device), LABELS.to(device))["1.weight"].device.type == device
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "least"), [("auto", {}, 60), ("cosine", {}, 20), ("cosine", {"local_steps": "unroll"}, 18)]
)
def test_a_fedavg_difference(name, settings, least):
    observation, inputs, _ = after_three_steps()
    assert psnr(attack(name, observation, steps=150, **settings).inputs, inputs).mean() > least


def test_the_sum_of_several_clients():
    inputs, labels = photos(12)
    parts = [gradient_of(mlp(), x, y) for x, y in zip(inputs.split(3), labels.split(3), strict=True)]
    total = {key: sum(part[key] for part in parts) for key in parts[0]}
    assert psnr(attack("auto", observe(mlp(), total)).inputs, inputs).min() > 60


def test_any_input_shape_and_a_regression_loss():
    model = make(
        lambda: nn.Sequential(
            nn.Conv1d(2, 12, 3), nn.Tanh(), nn.Flatten(), nn.Linear(84, 32), nn.ReLU(), nn.Linear(32, 1)
        )
    )
    inputs, targets = make(lambda: (torch.randn(2, 2, 9), torch.randn(2, 1)), seed=3)
    update = gradient_of(model, inputs, targets, F.mse_loss)
    result = attack("auto", observe(model, update, ArraySpace(shape=(2, 9)), F.mse_loss))
    distance, order = torch.cdist(inputs.flatten(1), result.inputs.flatten(1)).min(1)
    assert distance.max() < 0.3
    torch.testing.assert_close(result.labels[order], targets[:, 0], atol=0.05, rtol=0)


@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.Tanh, nn.ReLU])
def test_the_closed_form_goes_down_through_convolutions(activation):
    def build():
        body = [nn.Conv2d(3, 6, 3, padding=1), activation(), nn.Conv2d(6, 24, 3, padding=1, bias=False), activation()]
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(24 * 144, 10))

    assert quality("analytic", seen(make(build), 1), 1) > 50


def test_the_closed_form_picks_out_samples_that_stand_alone():
    assert quality("analytic", seen(mlp(512))) > 60


def test_what_does_not_apply_says_why():
    with pytest.raises(AttackError, match="more than an activation follows"):
        attack("analytic", seen(make(lambda: build_model("cnn", {}, shape=PHOTOS.shape, classes=10)), 1))
    with pytest.raises(AttackError, match="too few to hold the hull"):
        attack("affine", seen(mlp(3, nn.Tanh)))
    notes = attack("exact", seen(mlp(3, nn.Tanh)), steps=5).notes
    assert notes[0].startswith("The attack 'exact' does not apply: 1.weight has 3 outputs")
    assert notes[-1].startswith("Chose cosine matching")


@pytest.mark.parametrize("name", ["cosine", "auto"])
def test_a_loss_that_turns_nan_is_a_failure_and_not_a_grey_image(name):
    class Root(nn.Module):
        def forward(self, x):
            return (x - 100).sqrt()

    model = mlp(3, nn.Tanh)
    broken = nn.Sequential(*model, Root())
    with pytest.raises(AttackError, match="NaN"):
        attack(name, observe(broken, gradient_of(model, INPUTS, LABELS), samples=4), steps=20)


def test_seconds_end_the_search_with_a_result(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(deadline, "monotonic", lambda: next(ticks) / 100)
    assert quality("cosine", seen(mlp()), steps=10**9, seconds=3.0) > 20
    assert next(ticks) < 320


@pytest.mark.parametrize("scale", [1, 0.003])
def test_repeated_labels_are_counted(scale):
    inputs, labels = photos(32)
    update = {key: scale * value for key, value in gradient_of(mlp(), inputs, labels).items()}
    evidence = estimate_gradient(observe(mlp(), update, samples=32), CPU)
    counted = make(lambda: count_labels(evidence, Network(evidence.model, evidence.structure), 32))
    assert counted.labels.tolist() == sorted(labels.tolist())


@given(st.integers(1, 24), st.integers(0, 999), st.sampled_from([1e-12, 1, 1e9]))
def test_a_gradients_row_space_is_the_hull_of_its_inputs(count, seed, scale):
    deltas, inputs = make(
        lambda: (torch.randn(count, 40) * torch.logspace(0, -2, count)[:, None], torch.randn(count, 90)), seed
    )
    spectrum = decompose(scale * deltas.T @ inputs)
    assert (spectrum.rank, spectrum.clean) == (count, True)
    assert (inputs.double() @ spectrum.basis.T @ spectrum.basis - inputs).abs().max() < 1e-2


@pytest.mark.parametrize("recurrent", [False, True])
def test_cuda_is_kept_from_tf32_and_from_cudnns_recurrent_layers_for_the_search_alone(recurrent, request):
    def switches():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.enabled

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with full_float32(recurrent=recurrent):
        assert switches() == (False, False, not recurrent)
    assert switches() == (True, True, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["cosine", "auto"])
def test_on_cuda(name):
    assert quality(name, seen(cnn()), device="cuda", steps=300) > 20
