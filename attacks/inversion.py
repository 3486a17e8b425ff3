"""From the inputs of a linear layer back to the inputs of the model."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.engine import Candidate
from fedsim.attacks.evidence import Evidence
from fedsim.attacks.labels import output_layer, read_labels
from fedsim.attacks.priors import Domain
from fedsim.attacks.search import Deadline, Variable, anneal, minimise
from fedsim.attacks.subspace import Cut

LR = 0.4
MOMENTUM = 0.7
POOL_WIDTH = (1.5, 0.15)
PRIOR = (0.3, 0.015)
MAX_DEPTH = 4
MIN_FEATURES = 1 / 8
"""Past `MAX_DEPTH` layers, or with fewer features than this for each input value, inversion loses to matching."""


def lift(cut: Cut, coordinates: Tensor, steps: int, deadline: Deadline) -> Candidate:
    """The inputs whose features have these coordinates, with the labels that the last layer implies for them."""
    features = cut.features(coordinates).nan_to_num(0.0, 0.0, 0.0)
    cut.network.batch = 0  # no dropout below the cut
    if scaling := _scaling(cut):
        inputs = ((features - scaling[1]) / scaling[0]).view(-1, *cut.evidence.observation.space.shape)
    else:
        cut.evidence.notes.append(f"Inverted the layers under {cut.layer.weight} for each sample.")
        inputs = _invert(cut, features, steps, deadline)
    return Candidate(inputs, _labels(cut, coordinates.nan_to_num(0.0, 0.0, 0.0), deadline))


def _labels(cut: Cut, coordinates: Tensor, deadline: Deadline) -> Tensor:
    """From the last layer's gradient or, without it, from the output deltas that best explain the cut layer's."""
    z = cut.preactivations(coordinates.float()).requires_grad_()
    head = cut.head(len(z))
    seen = head.forward(z)
    seen.inputs[cut.layer.weight] = cut.features(coordinates)
    if output_layer(cut.evidence):
        return read_labels(cut.evidence, seen)
    implied = F.normalize(torch.linalg.pinv(coordinates.T) @ (cut.left @ cut.right).T / cut.rows, eps=1e-300).float()
    outputs = torch.randn(seen.outputs.shape).to(z)

    def objective(_: float) -> tuple[Tensor, Tensor]:
        returned = torch.autograd.grad(head.forward(z).outputs, z, outputs, create_graph=True)[0].flatten(1)
        misfit = (F.normalize(returned, eps=1e-30) - implied).square().sum()
        return misfit, misfit

    minimise(objective, [Variable(outputs, 0.2)], 100, deadline)
    return read_labels(cut.evidence, seen, outputs)


def is_buried(evidence: Evidence) -> bool:
    """Whether the first fully connected layer is too far from the inputs for its features to give them away."""
    for depth, layer in enumerate(evidence.structure.layers):
        if layer.convolution is None and layer.rows == 1:
            features, values = evidence.gradient[layer.weight].shape[1], math.prod(evidence.observation.space.shape)
            return depth > MAX_DEPTH or (depth > 0 and features < MIN_FEATURES * values)
    return False


def is_invertible(cut: Cut) -> bool:
    """Whether the features are a fixed function of one input. Batch statistics and earlier dropout spoil that."""
    structure = cut.evidence.structure
    below = structure.layers[: structure.layers.index(cut.layer)]
    return is_transparent(cut) or not (structure.batch_statistics or any(layer.kept < 1 for layer in below))


def is_transparent(cut: Cut) -> bool:
    """Whether the layer sees the model's inputs themselves, flattened and at most rescaled."""
    return _scaling(cut) is not None


def _scaling(cut: Cut) -> tuple[Tensor, Tensor] | None:
    shape = cut.evidence.observation.space.shape
    probe = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(cut.evidence.device)
    probe[0], probe[1] = 0.0, 1.0
    with torch.no_grad():
        zero, one, other = cut.network.features(probe, cut.layer).flatten(1)
    if cut.layer.kept < 1 or len(zero) != math.prod(shape) or (one == zero).any():
        return None
    return (one - zero, zero) if torch.allclose(probe[2].flatten() * (one - zero) + zero, other, atol=1e-4) else None


def _invert(cut: Cut, features: Tensor, steps: int, deadline: Deadline) -> Tensor:
    """Max-pooling is exact forward and soft backward, so that every pixel of a window learns something."""
    domain = Domain(cut.evidence.observation.space, cut.evidence.device)
    inputs, features = domain.start(len(features), 0.02), features * cut.layer.kept
    # After dropout a zero says nothing about the input.
    known = features.abs() > 1e-4 * features.abs().mean() if cut.layer.kept < 1 else torch.ones_like(features)
    with torch.no_grad():
        blank = cut.network.features(inputs, cut.layer).flatten(1)
    unit = (features - (features.mean(0) if len(features) >= 4 else blank)).square().sum(1).median() + 1e-20

    def objective(progress: float) -> tuple[Tensor, Tensor]:
        guess = cut.network.features(inputs, cut.layer, pooling=anneal(POOL_WIDTH, progress)).flatten(1)
        misfit = ((guess - features) * known).square().sum(1).mean() / unit
        return misfit + anneal(PRIOR, progress) * domain.roughness(inputs, 1), misfit

    minimise(objective, [Variable(inputs, LR, domain.project, momentum=MOMENTUM)], steps, deadline)
    return inputs.detach()
