"""`auto` on small versions of the models and losses that people really train. No stage of it may crash."""

import copy
import dataclasses
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models
from torchvision.models import efficientnet, mobilenetv2, mobilenetv3, resnet, vgg

from fedsim.attacks.analysis import matrix_completion
from fedsim.attacks.inference import matched_filter
from fedsim.attacks.methods import closed_form, conv_span
from fedsim.attacks.methods.exact import coordinate_matching, feature_inversion, ica, unmixing
from fedsim.attacks.methods.tabular import tableak
from fedsim.attacks.numerics.optimize import minimise
from fedsim.core.columns import Category, Number
from fedsim.core.losses import recognise
from fedsim.core.observation import Protocol
from fedsim.core.spaces import ArraySpace, ImageSpace, SequenceSpace
from helpers import attack, make, noisy, observe

CLASSES = 4
PICTURES = ImageSpace(shape=(3, 16, 16), mean=(0.5,), std=(0.25,))


def small_vgg(outputs):
    head = nn.Linear(128, 32), nn.ReLU(True), nn.Dropout(), nn.Linear(32, outputs)
    return nn.Sequential(vgg.make_layers([4, "M", 8, "M"], batch_norm=True), nn.Flatten(), *head)


def small_resnet(outputs):
    shortcut = nn.Sequential(nn.Conv2d(8, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    stem = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    blocks = resnet.BasicBlock(8, 8), resnet.Bottleneck(8, 8, 2, shortcut), resnet.BasicBlock(32, 32)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, outputs))


def small_mobilenet_v2(outputs):
    stem = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6(True)
    blocks = mobilenetv2.InvertedResidual(8, 16, 2, 2), mobilenetv2.InvertedResidual(16, 16, 1, 2)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, outputs))


def small_mobilenet_v3(outputs):
    block = functools.partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    return models.MobileNetV3([block(8, 3, 8, 8, True, "RE", 2), block(8, 5, 16, 8, True, "HS", 1)], 32, outputs)


def small_efficientnet(outputs):
    blocks = [efficientnet.FusedMBConvConfig(1, 3, 2, 8, 8, 1), efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1)]
    return models.EfficientNet(blocks, 0.2, num_classes=outputs, last_channel=32)


class Encoder(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 16), nn.Linear(16, outputs)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def forward(self, steps):
        return self.head(self.layer(self.embed(steps)).mean(1))


def convolutional(convolution, norm, pool, features):
    def build(outputs):
        layers = convolution(2, 4, 3, padding="same"), norm(4), nn.ReLU(), pool(2), convolution(4, 4, 1), nn.ELU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, outputs))

    return build


def perceptron(bias):
    return lambda outputs: nn.Sequential(
        nn.Linear(12, 32, bias=bias), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, outputs)
    )


MODELS = {
    "vgg": (small_vgg, PICTURES),
    "resnet": (small_resnet, PICTURES),
    "densenet": (lambda outputs: models.DenseNet(4, (1, 1), 8, 2, 0.1, outputs), PICTURES),
    "mobilenet_v2": (small_mobilenet_v2, PICTURES),
    "mobilenet_v3": (small_mobilenet_v3, PICTURES),
    "efficientnet": (small_efficientnet, PICTURES),
    "vit": (lambda outputs: models.VisionTransformer(16, 8, 1, 2, 16, 32, num_classes=outputs), PICTURES),
    "transformer": (Encoder, SequenceSpace(shape=(5, 3))),
    "conv1d": (convolutional(nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, 24), SequenceSpace(shape=(2, 12))),
    "conv3d": (convolutional(nn.Conv3d, nn.InstanceNorm3d, nn.MaxPool3d, 32), ArraySpace(shape=(2, 4, 4, 4))),
    "normed_mlp": (perceptron(bias=True), ArraySpace(shape=(12,))),
    "mlp": (
        lambda outputs: nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, outputs)),
        ArraySpace(shape=(12,)),
    ),
}


def focal(outputs, labels):
    losses = F.cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def weighted_bce(outputs, labels):
    return F.binary_cross_entropy(outputs, labels, torch.tensor([1.0, 3.0])[labels.long()])


LOSSES = {
    "cross_entropy": (nn.CrossEntropyLoss(), CLASSES, nn.Identity()),
    "class_weights": (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]), label_smoothing=0.1), CLASSES, nn.Identity()),
    "nll": (nn.NLLLoss(), CLASSES, nn.LogSoftmax(1)),
    "focal": (focal, CLASSES, nn.Identity()),
    "hinge": (nn.MultiMarginLoss(), CLASSES, nn.Identity()),
    "bce": (nn.BCELoss(), 1, nn.Sigmoid()),
    "weighted_bce": (weighted_bce, 1, nn.Sigmoid()),
    "bce_with_logits": (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])), 1, nn.Identity()),
    "mse": (nn.MSELoss(), 1, nn.Identity()),
    "l1": (nn.L1Loss(), 1, nn.Identity()),
}
"""Each with the number of outputs that it takes, and the model's last activation."""
OPTIMIZERS = {
    "gradient": None,
    "sgd": {"optimizer": "sgd", "lr": 0.01, "steps": 2},
    "adam": {"optimizer": "adam", "lr": 0.001, "steps": 2},
    "one_adam_step": {"optimizer": "adam", "lr": 0.001, "steps": 1},
}


def pruned(update):
    least = torch.cat([value.abs().flatten() for value in update.values()]).quantile(0.9)
    return {key: value * (value.abs() >= least) for key, value in update.items()}


def quantised(update):
    units = {key: value.abs().max() / 7 + 1e-30 for key, value in update.items()}
    return {key: (value / units[key]).round() * units[key] for key, value in update.items()}


DEFENSES = {"none": dict, "noise": lambda update: noisy(update, 0), "prune": pruned, "quantise": quantised}


def observation(model_name, loss_name, optimizer, defense, samples=2):
    (build, space), (loss, outputs, last) = MODELS[model_name], LOSSES[loss_name]
    model, loss, training = make(lambda: nn.Sequential(build(outputs), last)), recognise(loss), OPTIMIZERS[optimizer]
    if model_name == "vit":  # Its last layer starts at zero, which leaves no gradient below it.
        make(model[0].heads.head.reset_parameters)
    if loss_name in ("mse", "l1"):
        target, labels = Number(name="y"), torch.linspace(-1, 1, samples)
    else:
        target = Category(name="y", values=tuple("abcd"[: max(outputs, 2)]))
        labels = torch.arange(samples) % target.width
    inputs, client = space.snap(make(lambda: torch.randn(samples, *space.shape))), copy.deepcopy(model)
    space = space.model_copy(update={"target": target})
    task = observe(model, {}, space, loss).task

    def backward():
        client.zero_grad()
        task.loss(client(inputs), labels).backward()

    if training:
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[training["optimizer"]]
        stepper = kind(client.parameters(), lr=training["lr"])
        make(lambda: [stepper.step(backward) for _ in range(training["steps"])])
        update = {key: value - model.state_dict()[key] for key, value in client.state_dict().items()}
        training = training | {"sends": "difference", "batch_size": samples}
    else:
        make(backward)
        update = {key: value.grad for key, value in client.named_parameters()}
    update = DEFENSES[defense]({key: value for key, value in update.items() if value.is_floating_point()})
    return observe(model, update, space, loss, samples=samples, **training or {})


def cases():
    """Every model with every optimizer and defense, while the losses take turns. A quarter of that is quick."""
    for (m, model), (o, optimizer), (d, defense) in itertools.product(*map(enumerate, (MODELS, OPTIMIZERS, DEFENSES))):
        loss = list(LOSSES)[(3 * m + 4 * o + d) % len(LOSSES)]
        yield pytest.param(model, loss, optimizer, defense, marks=() if (m + o - d) % 4 == 0 else pytest.mark.slow)


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """Some searches have a fixed number of steps. Whether one crashes shows in its first few."""
    for module in (coordinate_matching, ica, feature_inversion, conv_span, tableak, unmixing):
        monkeypatch.setattr(module, "minimise", lambda f, v, steps, limit, **_: minimise(f, v, min(steps, 5), limit))
    monkeypatch.setattr(matrix_completion, "STEPS", 5)
    monkeypatch.setattr(closed_form, "_ITERATIONS", 5)
    monkeypatch.setattr(matched_filter, "RANDOM_PROBES", 4)


def assert_whole(seen):
    result = attack("auto", seen, steps=4)
    assert not [note for note in result.notes if "crashed" in note]
    assert result.cut_short is None
    assert 0 <= result.residual <= 1
    return result


@pytest.mark.parametrize(("model", "loss", "optimizer", "defense"), list(cases()))
def test_no_stage_crashes(model, loss, optimizer, defense):
    assert_whole(observation(model, loss, optimizer, defense))


@pytest.mark.parametrize("model", MODELS)
def test_no_stage_crashes_where_the_attacker_knows_nothing_of_the_training(model):
    seen = observation(model, "cross_entropy", "sgd", "none")
    assert_whole(dataclasses.replace(seen, protocol=Protocol(sends="difference")))


@pytest.mark.parametrize("model", [name for name in MODELS if name != "normed_mlp"])
def test_no_stage_crashes_on_one_sample(model):
    assert_whole(observation(model, "cross_entropy", "gradient", "none", samples=1))


@pytest.mark.parametrize("loss", LOSSES)
def test_the_matched_filter_takes_every_loss(loss):
    assert assert_whole(observation("mlp", loss, "gradient", "noise")).templates.any()
