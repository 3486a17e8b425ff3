"""From the inputs of a linear layer back to the inputs of the model."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.engine import Candidate
from fedsim.attacks.labels import output_layer, read_labels
from fedsim.attacks.priors import Domain
from fedsim.attacks.search import Deadline, Variable, minimise
from fedsim.attacks.subspace import Cut

I = dict(steps=500, lr=0.1, tv0=0.3, tv1=0.009, p0=1.0, p1=0.1)


def lift(cut: Cut, coordinates: Tensor, deadline: Deadline) -> Candidate:
    """The inputs whose features have these coordinates, with the labels that the last layer implies for them."""
    features = cut.features(coordinates).nan_to_num(0.0, 0.0, 0.0)
    cut.network.batch = 0
    if scaling := _scaling(cut):
        inputs = ((features - scaling[1]) / scaling[0]).view(-1, *cut.evidence.observation.space.shape)
    else:
        cut.evidence.notes.append(f"Inverted the layers under {cut.layer.weight} for each sample.")
        inputs = _invert(cut, features, deadline)
    return Candidate(inputs, _labels(cut, coordinates.nan_to_num(0.0, 0.0, 0.0), deadline))


def _labels(cut: Cut, coordinates: Tensor, deadline: Deadline) -> Tensor:
    """From the last layer's gradient or, without it, from the output deltas that best explain the cut layer's."""
    z = cut.preactivations(coordinates.float()).requires_grad_()
    seen = cut.head(len(z)).forward(z)
    seen.inputs[cut.layer.weight] = cut.features(coordinates)
    if output_layer(cut.evidence):
        return read_labels(cut.evidence, seen)
    implied = F.normalize(torch.linalg.pinv(coordinates.T) @ (cut.left @ cut.right).T / cut.rows, eps=1e-300).float()
    outputs = torch.randn(seen.outputs.shape).to(z)

    def objective(_: float) -> tuple[Tensor, Tensor]:
        returned = torch.autograd.grad(seen.outputs, z, outputs, create_graph=True)[0].flatten(1)
        misfit = (F.normalize(returned, eps=1e-30) - implied).square().sum()
        return misfit, misfit

    minimise(objective, [Variable(outputs, 0.2)], 100, deadline)
    return read_labels(cut.evidence, seen, outputs)


def is_transparent(cut: Cut) -> bool:
    """Whether the layer sees the model's inputs themselves, flattened and at most rescaled."""
    return _scaling(cut) is not None


def _scaling(cut: Cut) -> tuple[Tensor, Tensor] | None:
    shape = cut.evidence.observation.space.shape
    probe = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(cut.evidence.device)
    probe[0], probe[1] = 0.0, 1.0
    with torch.no_grad():
        zero, one, other = cut.network.features(probe, cut.layer).flatten(1)
    if len(zero) != math.prod(shape) or (one == zero).any():
        return None
    return (one - zero, zero) if torch.allclose(probe[2].flatten() * (one - zero) + zero, other, atol=1e-4) else None


def _invert(cut: Cut, features: Tensor, deadline: Deadline) -> Tensor:
    """Max-pooling is exact forward and soft backward, so that every pixel of a window learns something."""
    domain = Domain(cut.evidence.observation.space, cut.evidence.device)
    inputs = domain.start(len(features), 0.02)
    with torch.no_grad():
        blank = cut.network.features(inputs, cut.layer).flatten(1)
    unit = (features - (features.mean(0) if len(features) >= 4 else blank)).square().sum(1).median() + 1e-20

    def objective(progress: float) -> tuple[Tensor, Tensor]:
        guess = cut.network.features(inputs, cut.layer, pooling=I["p0"] * (I["p1"] / I["p0"]) ** progress).flatten(1)
        misfit = (guess - features).square().sum(1).mean() / unit
        return misfit + I["tv0"] * (I["tv1"] / I["tv0"]) ** progress * domain.roughness(inputs, 1), misfit

    minimise(objective, [Variable(inputs, I["lr"], domain.project)], I["steps"], deadline)
    return inputs.detach()
