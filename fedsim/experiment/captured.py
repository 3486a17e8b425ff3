"""Makes an observation of an update that was captured outside fedsim."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import ValidationError
from torch import nn
from torch.nn import functional as F

from fedsim.core.errors import InputError, abridge, explain, reading
from fedsim.core.observation import Loss, Observation, Protocol
from fedsim.core.plugins import construct, resolve
from fedsim.core.seeds import seeded
from fedsim.core.spaces import ArraySpace, ImageSpace, Space, TableSpace
from fedsim.core.tensors import Tensors, fault, floating, read_tensors
from fedsim.models import build_model, try_model
from fedsim.server.archive import load_observation

N = TypeVar("N", int, float)

LOSSES: dict[str, Loss] = {
    "cross_entropy": F.cross_entropy,
    "nll": F.nll_loss,
    "mse": F.mse_loss,
    "bce": F.binary_cross_entropy_with_logits,
}


@dataclass(frozen=True, kw_only=True)
class Captured:
    """The options of ``fedsim attack``, as typed."""

    model: str | None = None
    weights: Path | None = None
    gradient: Path | None = None
    after: Path | None = None
    lr: float | None = None
    steps: int | None = None
    input_shape: str | None = None
    mean: str | None = None
    std: str | None = None
    schema: Path | None = None
    batch_size: int | None = None
    loss: str | None = None


def observe(options: Captured) -> Observation:
    if not options.model or not options.weights or bool(options.gradient) == bool(options.after):
        raise InputError("Give --observation, or else --model, --weights and one of --gradient and --after.")
    if options.gradient and (options.lr or options.steps):
        raise InputError("--lr and --steps describe local training, so they go with --after, not with --gradient.")
    space, before = _space(options), read_tensors(options.weights)
    model = _rebuild(options.model, space, before)
    _check(options.weights, before, model)
    if missing := [key for key in floating(model.state_dict()) if key not in before and not _tied(key, model, before)]:
        raise InputError(f"{options.weights} lacks {abridge(missing)}. It must hold the model's whole state_dict().")
    model.load_state_dict(before, strict=False)

    path = options.gradient or options.after
    assert path
    update = floating(_check(path, read_tensors(path), model))
    if options.after:
        update = {key: value.double() - before[key].double() for key, value in update.items() if key in before}
    if not any(value.any() for value in update.values()):
        cause = f"equals {options.weights}" if options.after else "is all zero"
        raise InputError(f"{path} {cause}, so there is no update to attack.")
    try:
        protocol = Protocol(
            sends="difference" if options.after else "gradient",
            samples=options.batch_size,
            lr=options.lr,
            steps=options.steps,
        )
    except ValidationError as error:
        raise InputError(explain(error)) from error
    return Observation(model=model, update=update, space=space, protocol=protocol, loss=_loss(options.loss))


def replay(path: Path, options: Captured) -> Observation:
    """A saved observation. ``--model`` stands in for an architecture that could not be stored."""
    if extra := [key for key, value in vars(options).items() if value is not None and key != "model"]:
        flags = ", ".join("--" + key.replace("_", "-") for key in extra)
        raise InputError(f"An observation holds all that the attack needs. Leave out {flags}.")
    return load_observation(path, functools.partial(_rebuild, options.model) if options.model else None)


def _rebuild(name: str, space: Space, weights: Tensors) -> nn.Module:
    """The named model, checked against the inputs. A built-in one gets as many classes as `weights` have."""

    def build(classes: int) -> nn.Module:
        with seeded(0, "model"):
            return build_model(name, {}, shape=space.shape, classes=classes).float()

    model = build(2)
    last, value = list(model.state_dict().items())[-1] if model.state_dict() else ("", torch.empty(0))
    if (
        last in weights
        and weights[last].ndim
        and not nn.parameter.is_lazy(value)
        and weights[last].shape != value.shape
    ):
        model = build(len(weights[last]))
    for parameter in model.parameters():
        parameter.requires_grad = True  # what the client trained shows in the update's keys
    with seeded(0, "trial"):
        try_model(model, torch.randn(2, *space.shape))
    return model


def _check(path: Path, tensors: Tensors, model: nn.Module) -> Tensors:
    if reason := fault(tensors, model.state_dict()):
        raise InputError(f"{path} cannot be used: {reason}.")
    return tensors


def _tied(key: str, model: nn.Module, given: Tensors) -> bool:
    """safetensors stores a shared tensor under only one of its names."""
    state = model.state_dict(keep_vars=True)
    return any(state[other] is state[key] for other in given)


def _space(options: Captured) -> Space:
    shape = _numbers("--input-shape", options.input_shape, int)
    mean, std = _numbers("--mean", options.mean, float), _numbers("--std", options.std, float)
    if options.schema:
        with reading(options.schema, "a table's schema in JSON"):
            table = TableSpace.model_validate_json(options.schema.read_text(encoding="utf-8-sig"))
        if mean or std:
            raise InputError("--schema describes a table, and --mean and --std describe images. Give one or the other.")
        if shape and shape != table.shape:
            raise InputError(f"{options.schema} describes {table.shape[0]} inputs, but --input-shape is {shape}.")
        return table
    if not shape:
        raise InputError("Give --input-shape, the shape of one sample, such as 3,32,32.")
    if bool(mean) != bool(std) or (mean and len(shape) != 3):
        raise InputError("--mean and --std go together, and with an --input-shape of CHANNELS,HEIGHT,WIDTH.")
    try:
        return (
            ImageSpace.model_validate({"shape": shape, "mean": mean, "std": std}) if mean else ArraySpace(shape=shape)
        )
    except ValidationError as error:
        raise InputError(explain(error)) from error


def _numbers(option: str, text: str | None, kind: Callable[[str], N]) -> tuple[N, ...]:
    try:
        return tuple(map(kind, text.strip("()[], ").split(","))) if text else ()
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them, not {text!r}.") from None


def _loss(name: str | None) -> Loss:
    found = resolve("loss", name or "cross_entropy", LOSSES)
    loss: Loss = construct(f"loss {name!r}", found, {}) if isinstance(found, type) else found
    return loss
