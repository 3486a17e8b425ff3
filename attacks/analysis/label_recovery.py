"""Recovers labels from the last layer's gradient, after iDLG (Zhao et al., 2020) and its successor iLRG.

Under cross-entropy the output deltas of B samples are ``Δ = (p - y) / B`` (B×classes): predictions less one-hot labels.
So the last bias has the gradient ``g = mean(p) - counts / B``. iDLG reads one sample's label from the signs in that
layer's gradient. iLRG ("Instance-wise Batch Label Restoration via Gradients") solves for a batch's counts, with
predictions from features that it recovers for each class.

We take ``mean(p)`` from random probes instead, and search for the scale where a defense hides it. Once there is a guess
at the inputs, ``Δ`` follows by least squares, which serves other losses too.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.analysis.estimate import GradientEstimate, Noise
from fedsim.attacks.tracing.instrumented_model import Network, Pass
from fedsim.attacks.tracing.linear_layers import Layer
from fedsim.core.columns import Category
from fedsim.core.losses import BINARY, Loss
from fedsim.core.tasks import Task

_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)
"""The exceptions that a loss raises when it is given targets that it does not take."""
_RANDOM_PROBES = 64
"""The number of random inputs whose mean prediction is taken for the batch's."""
_FEW_CLASSES = 8
"""With fewer classes, some scale makes any counts whole, and the roundest are those of one class alone."""
_WHOLE = 0.15
"""The farthest that trusted counts lie from whole numbers. Random ones are off by 0.29."""


def output_layer(estimate: GradientEstimate) -> Layer | None:
    """Return the layer whose gradient has a row for each output, if it was sent."""
    layers = estimate.structure.layers
    if layers and layers[-1].convolution is None and layers[-1].rows == 1:
        return layers[-1] if (len(estimate.gradient[layers[-1].weight]),) == estimate.structure.outputs else None
    return None


class Counts(NamedTuple):
    labels: Tensor
    """The label of each sample, in sorted order."""
    sure: bool = False
    """Whether the counts came out nearly whole, while the predictions vary too little for that to be luck."""
    scale: float = math.nan
    """The scale of the gradient, where 1 is a plain mean."""


def count_labels(estimate: GradientEstimate, network: Network, samples: int) -> Counts:
    """Return the labels that ``g = mean(p) - counts / B`` implies, with ``mean(p)`` taken from random probes.

    They are exact on an untrained model, which predicts much the same for every input. On a trained one they are a
    first guess.
    """
    if (granted := estimate.observation.labels) is not None:
        return Counts(
            granted[torch.arange(samples) * len(granted) // samples].to(estimate.device), sure=len(granted) == samples
        )
    with torch.no_grad():
        seen = network.forward(estimate.feasible.typical(_RANDOM_PROBES))
    spread, prediction = torch.std_mean(seen.outputs.softmax(1).double(), dim=0)
    layer = output_layer(estimate)
    if layer is None:
        return Counts(_allot(torch.ones_like(prediction), samples))
    gradient = layer.augmented(estimate.gradient).double()
    if layer.bias and estimate.is_intact(Noise.SLIGHT):
        excess = gradient[:, -1]
    else:  # every column is roughly g times a mean feature, and together they outvote noise and pruning
        features = seen.rows(layer).detach().mean(0).double()
        excess = gradient @ features / features.square().sum().clamp(min=1e-30)
    scales = torch.ones(1).to(excess)
    if not estimate.scaled:
        # No count is negative, which bounds the hidden scale. Above that, take the one that gives the roundest counts.
        least = (excess / (prediction + 0.1 / len(prediction))).max().clamp(min=1e-30)
        scales = least * torch.logspace(-0.1, 1, 200).to(excess)
    counts = samples * (prediction - excess / scales[:, None])
    error = (counts - counts.round().clamp(min=0)).square().mean(1).sqrt()
    best = (error * scales).argmin()
    plain = estimate.one_step and estimate.is_intact(Noise.SLIGHT) and samples == estimate.samples
    if not estimate.scaled and len(prediction) < _FEW_CLASSES:
        mixed = samples > 1 and seen.inputs[layer.weight].min() >= 0 and _all_occur(gradient)
        unscaled = (samples * (prediction - excess)).clamp(1, samples - 1)
        return Counts(_allot(unscaled if mixed else counts[best], samples))
    sure = plain and error[best] < _WHOLE and spread.mean() * samples**0.5 < _WHOLE
    return Counts(_allot(counts[best], samples), bool(sure), scales[best].item())


def _all_occur(gradient: Tensor) -> bool:
    """Return whether every class occurs. After a ReLU, only a class that occurs has negative entries in its row."""
    return bool((gradient.amin(1) < -0.1 * gradient.abs().amax(1)).all())


def _allot(counts: Tensor, samples: int) -> Tensor:
    """Return `samples` sorted labels, whose whole counts are nearest to `counts`."""
    surplus = counts[:, None] - torch.arange(samples).to(counts)
    return (surplus.flatten().topk(samples).indices // samples).sort().values


def solve_deltas(estimate: GradientEstimate, seen: Pass) -> Tensor | None:
    """Return the output deltas (B×outputs), by least squares from the last layer's ``[G, g] = Δᵀ[A, 1]``.

    Return None if that layer's gradient was not sent.
    """
    layer = output_layer(estimate)
    if layer is None:
        return None
    features = seen.rows(layer).detach().double()
    gram = features @ features.T
    gram += 1e-9 * gram.diagonal().mean() * torch.eye(len(gram)).to(gram) + 1e-30 * torch.eye(len(gram)).to(gram)
    deltas: Tensor = torch.linalg.solve(gram, features @ layer.augmented(estimate.gradient).double().T)
    return deltas.float()


def is_reversed(deltas: Tensor) -> bool:
    """Return whether the output `deltas` (B×classes) have the wrong sign.

    A true delta has one negative entry, as large as all the rest. Two classes cannot show the sign.
    """
    return bool(F.normalize(deltas - deltas.mean(1, keepdim=True)).pow(3).sum(1).mean() > 0.1)


def fit_targets(task: Task, outputs: Tensor, deltas: Tensor) -> Tensor:
    """Return the task's targets that give these `deltas`, under a loss other than the plain cross-entropy.

    That is a set of labels, the class whose delta points the same way, or else a number for each output. Every usual
    loss falls as an output moves toward its target. So the deltas' signs give the labels of a set, and any labels where
    the loss fails on a batch of the attacker's making.
    """
    loss, deltas, outputs = task.criterion, deltas.view_as(outputs), outputs.detach().requires_grad_()
    if task.reads == "multilabel":
        return (deltas < 0).float()

    def loss_gradient(targets: Tensor) -> Tensor:
        value = task.loss(outputs, targets) if task.target else loss(outputs, targets)
        return torch.autograd.grad(value, outputs, create_graph=targets.requires_grad)[0]

    several, signs = outputs.ndim == 2 and outputs.shape[1] > 1, (deltas < 0).float().squeeze(1)
    classes = task.target.width if isinstance(task.target, Category) else 0
    with suppress(*_REFUSALS), torch.enable_grad():
        if several and (classes or _takes_classes(loss, outputs)):
            each = torch.arange(classes or outputs.shape[1], device=outputs.device)[:, None].repeat(1, len(outputs))
            return torch.stack([F.cosine_similarity(loss_gradient(labels), deltas) for labels in each]).argmax(0)
        if _takes(loss, outputs, torch.full_like(outputs, 2.0)):
            targets, binary = _solve_targets(loss_gradient, deltas), classes or loss in BINARY
            # Deltas of an unknown scale give targets far outside the range, but their signs still hold.
            return signs if binary and (targets - 0.5).abs().max() > 0.6 else targets
        if _takes(loss, outputs, torch.ones_like(outputs)):  # It takes probabilities only, as BCELoss does.
            return signs
    return deltas.argmin(1) if several else signs


def _solve_targets(loss_gradient: Callable[[Tensor], Tensor], deltas: Tensor) -> Tensor:
    """Return the real targets at which the loss has these `deltas`, by Newton's method."""
    targets = torch.full_like(deltas, 0.5).requires_grad_()
    for _ in range(5):
        error = loss_gradient(targets) - deltas
        (rate,) = torch.autograd.grad(error.sum(), targets, materialize_grads=True)
        targets = (targets - (error / rate).nan_to_num(0, 0, 0)).detach().requires_grad_()
    return targets.detach().squeeze(1)


def _takes_classes(loss: Loss, outputs: Tensor) -> bool:
    """Return whether the loss takes class indices.

    It is tried on a batch that no broadcast can match to the outputs by accident.
    """
    rows = outputs.shape[1] + 1
    return _takes(loss, outputs[:1].expand(rows, -1), torch.zeros(rows, dtype=torch.long, device=outputs.device))


def _takes(loss: Loss, outputs: Tensor, targets: Tensor) -> bool:
    if loss is F.binary_cross_entropy:  # On a GPU, a target out of its range spoils every later call.
        return targets.is_floating_point() and bool(targets.max() <= 1)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            loss(outputs, targets)
    except _REFUSALS:
        return False
    return True
