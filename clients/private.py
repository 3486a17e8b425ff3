"""DP-SGD's gradient: each sample's is clipped, and their sum is noised."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedsim.clients.training import Backward
from fedsim.core.errors import InputError, abridge, users_code
from fedsim.core.losses import Loss, apply_loss, each_loss
from fedsim.core.seeds import seeded
from fedsim.core.tensors import norm
from fedsim.defenses.budget import Budget
from fedsim.defenses.noise import gaussian

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def without_batch_norm(model: nn.Module) -> int:
    """Replace BatchNorm by GroupNorm in place, and count the layers. Under it no sample has a gradient of its own.

    Opacus's own fix makes groups of one channel, which after a linear layer turn every input into zero.
    """
    count = 0
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, _BATCH_NORMS) and (layer.training or _trains(layer)):
                groups = math.gcd(32, layer.num_features // math.gcd(4, layer.num_features))
                groups = groups if layer.num_features >= 4 * groups else 1
                setattr(parent, name, nn.GroupNorm(groups, layer.num_features, layer.eps, layer.affine))
                count += 1
    return count


class PrivateModel:
    """A copy of a model with Opacus's hooks on it. Where they do not serve, the samples take turns."""

    def __init__(self, model: nn.Module, loss: Loss = cross_entropy) -> None:
        from opacus.grad_sample import GradSampleHooksFastGradientClipping  # slow, so only when asked for

        self.model, self.loss = copy.deepcopy(model), loss
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._hooked = suits_opacus(model)
        if not self._hooked:
            return
        layers = [layer for layer in self.model.modules() if _trains(layer)]
        for layer in layers:
            layer.training = True  # Opacus passes over a layer in evaluation mode
        self._hooks = GradSampleHooksFastGradientClipping(self.model, loss_reduction="sum", strict=False)
        self._layers = [
            (parent, name, layer)
            for parent in self.model.modules()
            for name, layer in parent.named_children()
            if _trains(layer) and not list(layer.children())
        ]

    def clipped_sum(self, inputs: Tensor, labels: Tensor, max_norm: float) -> list[Tensor]:
        """One backward pass finds each sample's norm. A second sums the gradients, weighted by their clipping."""
        if not (self._hooked and len(labels)):
            return self._one_by_one(inputs, labels, max_norm)
        inputs = inputs.detach().requires_grad_()
        self._hooks.max_grad_norm = max_norm
        self._hooks.enable_hooks()
        with self._copying_outputs(), warnings.catch_warnings(action="ignore", category=UserWarning):
            losses = each_loss(self.loss, self.model(inputs.clone()), labels)
            torch.autograd.grad(losses.sum(), inputs, retain_graph=True)
            self._hooks.disable_hooks()
            weighted = (losses * self._hooks.get_clipping_coef()).sum()
            return list(torch.autograd.grad(weighted, self.parameters, materialize_grads=True))

    def _one_by_one(self, inputs: Tensor, labels: Tensor, max_norm: float) -> list[Tensor]:
        totals = [torch.zeros_like(parameter) for parameter in self.parameters]
        for row in range(len(labels)):
            loss = apply_loss(self.loss, self.model(inputs[row : row + 1].clone()), labels[row : row + 1])
            own = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            factor = min(1.0, max_norm / (nn.utils.get_total_norm(own).item() + 1e-6))
            for total, part in zip(totals, own, strict=True):
                total.add_(part, alpha=factor)
        return totals

    def backward(self, budget: Budget, entropy: bool) -> Backward:
        def private(inputs: Tensor, labels: Tensor) -> None:
            bound = budget.settings.max_norm
            for parameter, total in zip(self.parameters, self.clipped_sum(inputs, labels, bound), strict=True):
                noisy = total.add(gaussian(total, entropy), alpha=budget.sigma * bound) if budget.sigma else total
                parameter.grad = noisy / budget.batch

        return private

    @contextmanager
    def _copying_outputs(self) -> Iterator[None]:
        """The output of a hooked layer must not be changed in place, as by ``ReLU(inplace=True)`` or ``out += x``."""
        for parent, name, layer in self._layers:
            setattr(parent, name, _Copying(layer))
        try:
            yield
        finally:
            for parent, name, layer in self._layers:
                setattr(parent, name, layer)


class _Copying(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: Tensor) -> Any:
        outputs = self.layer(*inputs)
        return outputs.clone() if isinstance(outputs, Tensor) else outputs

    def __getattr__(self, name: str) -> Any:
        layer = super().__getattr__("layer")
        return layer if name == "layer" else getattr(layer, name)


def check_private(model: nn.Module, inputs: Tensor, labels: Tensor, loss: Loss = cross_entropy) -> None:
    """Compare with clipping by hand. A weight used outside its layer, or samples that mix, would void ε in silence."""
    from opacus.validators import ModuleValidator

    if not suits_opacus(model):
        with users_code("dp_sgd: the model cannot take one sample at a time"):
            PrivateModel(model, loss).clipped_sum(inputs, labels, 1.0)
        return
    if errors := ModuleValidator.validate(copy.deepcopy(model).train()):
        raise InputError(f"dp_sgd: Opacus cannot train this model: {abridge(errors, 1)}")
    plain = copy.deepcopy(model)
    parameters = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    with seeded(0, "check"):
        given = inputs.clone().requires_grad_()
        losses = each_loss(loss, plain(given.clone()), labels)
    each = [torch.autograd.grad(x, [given, *parameters], retain_graph=True, materialize_grads=True) for x in losses]
    if each[0][0][1:].any():
        raise InputError("dp_sgd: in this model a sample's output depends on the rest of its batch.")
    flat = torch.stack([torch.cat([part.flatten() for part in gradients[1:]]) for gradients in each])
    bound = flat.norm(dim=1).median().item() / 2
    expected = (bound / (flat.norm(dim=1) + 1e-6)).clamp(max=1) @ flat
    with users_code("dp_sgd: Opacus cannot train this model"):
        private = PrivateModel(model, loss)
        with seeded(0, "check"):
            found = torch.cat([part.flatten() for part in private.clipped_sum(inputs, labels, bound)])
    if not norm({"error": found - expected}) <= 2e-3 * norm({"sum": expected}):
        raise InputError("dp_sgd: Opacus clips this model's gradients wrongly. Is a weight used outside its own layer?")


def suits_opacus(model: nn.Module) -> bool:
    """Not with recurrence, embeddings, attention or graphs, where its hooks cannot tell the samples apart."""
    layers = [layer for layer in model.modules() if _trains(layer)]
    foreign = (isinstance(layer, nn.RNNBase | nn.Embedding) or list(layer.children()) for layer in layers)
    return not (model._forward_pre_hooks or any(foreign))


def _trains(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
