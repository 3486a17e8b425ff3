"""Inverts the inputs of a linear layer back to the inputs of the model.

The Cocktail Party attack (Kariyappa et al., 2023) also separates features at a fully connected layer and then inverts
each. The features must be a fixed function of one input, and not too few. Our search holds images as cosine waves and
gives max-pooling a soft derivative. Where the features are exact, it matches the last convolution's gradient too.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.analysis.estimate import GradientEstimate
from fedsim.attacks.analysis.label_recovery import output_layer
from fedsim.attacks.analysis.targets import read_labels
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.matching.objectives.trajectory import model_at
from fedsim.attacks.matching.priors.dct import DctParameterization
from fedsim.attacks.method import Schedule, Share, tunable
from fedsim.attacks.methods.exact.factorization import LayerFactorization
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Variable, anneal, minimise
from fedsim.attacks.tracing.fast_ops import convolution_gradient
from fedsim.attacks.tracing.instrumented_model import Network, Pass
from fedsim.attacks.tracing.linear_layers import Layer

MAX_DEPTH = 4
MIN_FEATURES = 1 / 8
"""Past `MAX_DEPTH` layers, or with fewer features than this for each input value, inversion loses to matching."""


@tunable
class FeatureInversion:
    """The way from a linear layer's inputs back to those of the model."""

    pool_width: Schedule = (0.7, 0.12)
    """The width of max-pooling's soft derivative, from the first step to the last."""
    prior: Schedule = (0.06, 0.003)
    """The prior's weight, from the first step to the last."""
    spectral_prior: NonNegativeFloat = 3.0
    """The weight of the prior on an image's spectrum, relative to total variation."""
    gradient_weight: NonNegativeFloat = 0.1
    """The weight of the misfit of the last convolution's gradient."""
    gradient_from: Share = 0.25
    """The progress from which the last convolution's gradient is matched. It shows which pixel won each pooling."""
    few_features: NonNegativeFloat = 0.25
    """With fewer features for each input value, many inputs fit.

    The mean of several searches is then nearer than any one.
    """
    averaged: PositiveInt = 2
    """The number of searches that are then averaged."""
    place_lr: NonNegativeFloat = 0.05
    """The learning rate of each sample's place on the client's way, from 0 at its first step to 1 at its last."""

    def lift(
        self, factors: LayerFactorization, coordinates: Tensor, deadline: Deadline, *, exact: bool = False
    ) -> Candidate:
        """Return the inputs whose features have these `coordinates` (B×r), with the labels that the update implies."""
        features = factors.features(coordinates).nan_to_num(0.0, 0.0, 0.0)
        factors.network.batch = 0  # no dropout below the factorised layer
        if scaling := factors.scaling:
            inputs = ((features - scaling[1]) / scaling[0]).view(-1, *factors.estimate.space.shape)
        else:
            deadline.note(f"Inverted the layers under {factors.layer.weight} for each sample.")
            few = features.shape[1] < self.few_features * math.prod(factors.estimate.space.shape)
            below = _ConvolutionBelow.of(factors, coordinates) if exact else None
            runs = deadline.among(range(self.averaged if few else 1))
            estimate, networks = factors.estimate, [factors.network]
            if not estimate.one_step:
                networks = [Network(model_at(estimate, distance), estimate.structure) for distance in (0.0, 2.0)]
            invert = partial(self.invert, networks, factors.layer, estimate.feasible, features, below=below)
            inputs = torch.stack([invert(share) for _, share in runs]).mean(0)
        labels = _labels(factors, coordinates.nan_to_num(0.0, 0.0, 0.0), deadline)
        return Candidate(inputs, labels, features=None if scaling else features)

    def invert(
        self,
        networks: Sequence[Network],
        layer: Layer,
        feasible: FeasibleSet,
        features: Tensor,
        deadline: Deadline,
        below: "_ConvolutionBelow | None" = None,
    ) -> Tensor:
        """Return inputs that have these `features` as the inputs of `layer`.

        Max-pooling is exact forward and soft backward, so that every pixel of a window learns something. Over several
        local steps each sample met other weights. With two `networks`, its features are sought between theirs.
        """
        places = Variable(features.new_full((len(features), 1), 0.5), self.place_lr, lambda value: value.clamp_(0, 1))
        dct_inputs = DctParameterization(feasible, feasible.start(len(features), 0.02))
        features = features * layer.kept
        # After dropout a zero says nothing about the input.
        known = features.abs() > 1e-4 * features.abs().mean() if layer.kept < 1 else torch.ones_like(features)
        with torch.no_grad():
            blank = networks[0].features(dct_inputs.inputs(), layer).flatten(1)
        unit = (features - (features.mean(0) if len(features) >= 4 else blank)).square().sum(1).median() + 1e-20

        def objective(progress: float) -> tuple[Tensor, Tensor]:
            inputs = dct_inputs.inputs()
            pooling = anneal(self.pool_width, progress)
            seen, *later = (network.until(inputs, layer, pooling) for network in networks)
            guess = seen.inputs[layer.weight].flatten(1)
            guess = guess.lerp(later[0].inputs[layer.weight].flatten(1), places.value) if later else guess
            misfit = ((guess - features) * known).square().sum(1).mean() / unit
            loss = misfit + anneal(self.prior, progress) * dct_inputs.neg_log_prior(inputs, self.spectral_prior)
            return loss + self.gradient_weight * below(
                seen
            ) if below and progress > self.gradient_from else loss, misfit

        minimise(objective, [dct_inputs.variable, places], deadline.steps, deadline, replay=True)
        return dct_inputs.inputs().detach()


def _labels(factors: LayerFactorization, coordinates: Tensor, deadline: Deadline) -> Tensor:
    """Return labels from the last layer's gradient.

    Without it, they come from the output deltas that best explain the factorised layer's.
    """
    z = factors.preactivations(coordinates.float()).requires_grad_()
    head = factors.head(len(z))
    seen = head.forward(z)
    seen.inputs[factors.layer.weight] = factors.features(coordinates)
    if output_layer(factors.estimate):
        return read_labels(factors.estimate, seen)
    implied = F.normalize(factors.deltas(coordinates), eps=1e-300).float()
    outputs = torch.randn(seen.outputs.shape).to(z)

    def objective(_: float) -> tuple[Tensor, Tensor]:
        returned = torch.autograd.grad(head.forward(z).outputs, z, outputs, create_graph=True)[0].flatten(1)
        misfit = (F.normalize(returned, eps=1e-30) - implied).square().sum()
        return misfit, misfit

    minimise(objective, [Variable(outputs, 0.2)], 100, deadline, replay=True)
    return read_labels(factors.estimate, seen, outputs)


def features_too_deep(estimate: GradientEstimate) -> bool:
    """Return whether the first fully connected layer is too far from the inputs for its features to give them away."""
    if any(estimate.gradient[key].ndim > 1 for key in estimate.structure.others):  # recurrence, attention or graphs
        return estimate.structure.layers[:-1] == [] or any(layer.rows > 1 for layer in estimate.structure.layers)
    for depth, layer in enumerate(estimate.structure.layers):
        if layer.convolution is None and layer.rows == 1:
            features, values = estimate.gradient[layer.weight].shape[1], math.prod(estimate.space.shape)
            return depth > MAX_DEPTH or (depth > 0 and features < MIN_FEATURES * values)
    return False


def is_invertible(factors: LayerFactorization) -> bool:
    """Return whether the features are a fixed function of one input.

    Batch statistics and earlier dropout spoil that.
    """
    structure = factors.estimate.structure
    below = structure.layers[: structure.layers.index(factors.layer)]
    return bool(factors.scaling) or not (structure.batch_statistics or any(layer.kept < 1 for layer in below))


class _ConvolutionBelow:
    """Measures the misfit of the last convolution's gradient.

    Exact features come with exact deltas, so no head runs.
    """

    def __init__(self, factors: LayerFactorization, layer: Layer, coordinates: Tensor) -> None:
        self.factors, self.layer, self.weight = factors, layer, factors.network.tensors[layer.weight]
        assert layer.convolution
        self.feature_gradients = factors.deltas(coordinates).float() @ factors.network.tensors[factors.layer.weight]
        with torch.no_grad():
            probe = factors.estimate.feasible.typical(16)
            maps = factors.network.features(probe, layer)
        stride, padding, dilation, _ = layer.convolution
        patches = F.unfold(maps, tuple(self.weight.shape[2:]), tuple(dilation), tuple(padding), tuple(stride))
        energies, axes = torch.linalg.eigh((patches @ patches.mT).mean(0))
        self.whiten = axes * (energies / energies[-1] + 3e-4).rsqrt()
        self.target = factors.estimate.gradient[layer.weight].float().flatten(1) @ self.whiten

    @classmethod
    def of(cls, factors: LayerFactorization, coordinates: Tensor) -> "_ConvolutionBelow | None":
        layers = factors.estimate.structure.layers
        layer = layers[max(0, layers.index(factors.layer) - 1)]
        plain = layer.convolution and layer.convolution[3] == 1 and not layer.patches and factors.layer.kept == 1
        small = factors.estimate.gradient[layer.weight][0].numel() <= 2500
        return cls(factors, layer, coordinates) if plain and small and factors.estimate.one_step else None

    def __call__(self, seen: Pass) -> Tensor:
        assert self.layer.convolution
        features, z = seen.inputs[self.factors.layer.weight], seen.preactivations[self.layer.weight]
        (deltas,) = torch.autograd.grad(features, z, self.feature_gradients.view(features.shape), create_graph=True)
        guess = convolution_gradient(seen.inputs[self.layer.weight], deltas, self.weight, self.layer.convolution)
        share: Tensor = (guess.flatten(1) @ self.whiten - self.target).square().sum() / self.target.square().sum()
        return share
