"""Small standard models, sized to the data."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

from pydantic import PositiveInt, validate_call
from torch import nn

from fedsim.core.errors import InputError
from fedsim.core.plugins import SETTINGS

Activation = Literal["relu", "leaky_relu", "gelu", "tanh", "sigmoid"]
ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


@validate_call(config=SETTINGS)
def mlp(
    shape: tuple[int, ...], classes: int, *, hidden: Sequence[PositiveInt] = (512, 512), activation: Activation = "relu"
) -> nn.Module:
    return nn.Sequential(*_head([math.prod(shape), *hidden, classes], activation))


@validate_call(config=SETTINGS)
def cnn(shape: tuple[int, ...], classes: int, *, activation: Activation = "relu") -> nn.Module:
    """On 3×32×32: convolutions of 32 and 64 channels, then 4096-512-classes."""
    return _convnet("cnn", shape, (32, 64), (2, 2), (512, classes), activation)


@validate_call(config=SETTINGS)
def lenet(shape: tuple[int, ...], classes: int, *, activation: Activation = "relu") -> nn.Module:
    """On 28×28 and 32×32: convolutions of 6 and 16 channels, then 400-120-84-classes. Smaller images are padded."""
    side = min(shape[-2:])
    paddings = (0, 0) if side >= 32 else (2, 0) if side >= 20 else (2, 2)
    return _convnet("lenet", shape, (6, 16), paddings, (120, 84, classes), activation)


BUILTINS: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn, "lenet": lenet}


def _convnet(
    name: str,
    shape: tuple[int, ...],
    channels: Sequence[int],
    paddings: Sequence[int],
    widths: Sequence[int],
    activation: Activation,
) -> nn.Module:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(f"The model {name!r} takes images of at least 4×4, not samples of shape {shape}. Use mlp.")
    body: list[nn.Module] = []
    depth, *sides = shape
    for width, padding in zip(channels, paddings, strict=True):
        body += [nn.Conv2d(depth, width, 5, padding=padding), ACTIVATIONS[activation](), nn.MaxPool2d(2)]
        depth, sides = width, [(side + 2 * padding - 4) // 2 for side in sides]
    return nn.Sequential(*body, *_head([depth * math.prod(sides), *widths], activation))


def _head(widths: Sequence[int], activation: Activation) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return layers[:-1]
