"""Builds the model that an experiment names, and checks that it fits the data."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fedsim.core.errors import InputError, suggest, users_code
from fedsim.core.plugins import construct, resolve
from fedsim.models.builtin import BUILTINS


def build_model(name: str, args: Mapping[str, Any], *, shape: tuple[int, ...], classes: int) -> nn.Module:
    """A new model, initialised from torch's global generator."""
    if name.startswith("torchvision:"):
        return _torchvision(name.partition(":")[2], args, shape, classes)
    fitted = {key: functools.partial(factory, shape, classes) for key, factory in BUILTINS.items()}
    model = construct(f"model {name!r}", resolve("model", name, fitted), args)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def try_model(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """The outputs of a copy of `model`, or an error that says why it cannot take these inputs."""
    shape = tuple(inputs.shape)
    with users_code(f"The model does not fit the data, a batch of shape {shape}"):
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            with torch.no_grad():
                model(inputs.clone())
        outputs = copy.deepcopy(model)(inputs.clone())
    if not isinstance(outputs, torch.Tensor):
        raise InputError(f"The model returns a {type(outputs).__name__}. It must return one tensor.")
    if outputs.shape[:1] != shape[:1]:
        raise InputError(f"The model does not fit the data: it turns shape {shape} into {tuple(outputs.shape)}.")
    if not outputs.requires_grad:
        raise InputError("The model's output depends on no trainable parameter.")
    return outputs


def check_classifier(model: nn.Module, inputs: torch.Tensor, classes: int) -> None:
    outputs = try_model(model, inputs)
    if outputs.ndim != 2 or outputs.shape[1] < classes:
        raise InputError(
            f"The model does not fit the data: it gives outputs of shape {tuple(outputs.shape[1:])} for a sample, "
            f"but needs one score for each of the {classes} classes."
        )
    with users_code("The model cannot be differentiated"):
        outputs.sum().backward()


def _torchvision(name: str, args: Mapping[str, Any], shape: tuple[int, ...], classes: int) -> nn.Module:
    import torchvision  # slow, so only when asked for

    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(f"torchvision has no classifier {name!r}. {suggest(name, known)}")
    if len(shape) != 3:
        raise InputError(f"torchvision:{name} takes images, but the samples have shape {shape}. Use mlp.")
    one_output = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    settings = {"num_classes": classes, **one_output, **args}
    model: nn.Module = construct(f"model {name!r}", torchvision.models.get_model_builder(name), settings)
    stem = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    if stem.in_channels != shape[0]:
        stem.in_channels = shape[0]
        stem.weight = nn.Parameter(torch.empty(stem.out_channels, shape[0], *stem.kernel_size))
        stem.reset_parameters()
    return model
