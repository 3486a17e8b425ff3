"""Exact recovery near a layer's capacity, through convolutions, and in the spans of deep networks."""

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.matching.priors.dct import DctParameterization
from fedsim.core.spaces import ImageSpace
from helpers import PHOTOS, attack, gradient_of, make, mlp, observe, photos, psnr


def recovered(model, count, steps=10, settings=None, **protocol):
    inputs, labels = photos(count)
    result = attack(
        "exact", observe(model, gradient_of(model, inputs, labels), **protocol), steps=steps, **settings or {}
    )
    return result, psnr(result.inputs, inputs)


def square(width):
    layers = [nn.Flatten(), nn.Linear(432, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)]
    return nn.Sequential(*layers)


def test_a_batch_of_a_quarter_of_the_width_is_exact():
    assert recovered(make(lambda: square(256)), 64)[1].min() > 60


@pytest.mark.parametrize(("share", "final", "decibels"), [(0.03, True, 40), (1.5, False, 17)])
def test_auto_ends_with_the_separation_only_where_noise_leaves_the_samples_apart(share, final, decibels):
    model, (inputs, labels) = make(lambda: square(256)), photos(20)
    update, noise = gradient_of(model, inputs, labels), torch.Generator().manual_seed(0)
    size = share * torch.cat([own.flatten() for own in update.values()]).square().mean().sqrt()
    update = {key: own + size * torch.randn(own.shape, generator=noise) for key, own in update.items()}
    result = attack("auto", observe(model, update, samples=20), steps=150)
    assert ("other searches could add nothing" in result.notes[-1]) == final
    assert psnr(result.inputs, inputs).mean() > decibels


@pytest.mark.slow
def test_at_half_the_width_the_pictures_are_readable_and_none_is_certified():
    result, decibels = recovered(make(lambda: square(160)), 80)
    assert decibels.median() > 20
    assert result.certified is None or not result.certified.any()


def test_a_sample_that_leaves_too_few_units_off_is_exact_all_the_same():
    model, (inputs, labels) = mlp(192), photos(16)
    with torch.no_grad():  # switches all but eight units on for the first sample, and changes nothing for the others
        lacking = (0.05 - model[1](inputs[0].flatten())).clamp(min=0) * (torch.arange(192) >= 16)
        model[1].weight += torch.outer(lacking, torch.linalg.pinv(inputs.flatten(1))[:, 0])
        assert (model[1](inputs[0].flatten()) < 0).sum() < 15
    assert psnr(attack("exact", observe(model, gradient_of(model, inputs, labels)), steps=10).inputs, inputs).min() > 60


class Written(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.last, self.layer = nn.Linear(432, 128), nn.Linear(128, 10), layer

    def forward(self, x):
        return self.layer(self.layer(x.flatten(1), self.first).relu(), self.last)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, part: F.linear(x, part.weight, part.bias),
        lambda x, part: x @ part.weight.T + part.bias,
        lambda x, part: part.bias + torch.matmul(x, part.weight.t()),
        lambda x, part: torch.addmm(part.bias, x, part.weight.t()),
    ],
)
def test_a_linear_layer_is_found_however_it_is_written(layer):
    result, decibels = recovered(make(lambda: Written(layer)), 8)
    assert decibels.min() > 60
    assert result.certified.all()


def test_the_convolutions_gradient_sharpens_what_few_features_leave_open():
    body = make(lambda: [nn.Conv2d(3, 12, 5, padding=2), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten()], seed=1)
    model = make(lambda: nn.Sequential(*body, nn.Linear(108, 96), nn.ReLU(), nn.Linear(96, 10)))
    with_it = recovered(model, 2, steps=300)[1].mean()
    assert with_it > recovered(model, 2, 300, {"inversion": {"gradient_weight": 0.0}})[1].mean() + 1


@pytest.mark.parametrize("norm", ["group", "evaluation", "training"])
@pytest.mark.slow
def test_a_residual_network_gives_its_batch_up_through_the_spans_of_its_patches(norm):
    layer = (lambda channels: nn.GroupNorm(8, channels)) if norm == "group" else nn.BatchNorm2d
    model = make(lambda: torchvision.models.resnet18(num_classes=10, norm_layer=layer)).train(norm == "training")
    result, decibels = recovered(model, 3, steps=100, samples=3)
    assert any("spans" in note for note in result.notes)
    assert decibels.mean() > 20


@pytest.mark.parametrize("space", [PHOTOS, ImageSpace(shape=(1, 5, 9), mean=(0.1,), std=(0.3,))])
def test_waves_hold_any_picture(space):
    domain = FeasibleSet(space, torch.device("cpu"))
    pictures = make(lambda: domain.start(3, 1.0))
    assert torch.allclose(DctParameterization(domain, pictures).inputs(), pictures, atol=1e-4)


@pytest.mark.parametrize(
    ("activation", "seed"),
    [(lambda: nn.LeakyReLU(0.1), 0), pytest.param(lambda: nn.LeakyReLU(0.3), 1, marks=pytest.mark.slow), (nn.PReLU, 2)],
)
def test_units_that_leak_when_off_hide_no_more_than_relus(activation, seed):
    def build():
        body = [nn.Flatten(), nn.Linear(432, 256), activation(), nn.Linear(256, 256), activation()]
        return nn.Sequential(*body, nn.Linear(256, 10))

    assert recovered(make(build, seed), 32)[1].min() > 60
