"""The gradient that an update amounts to, with what is known of its errors. Every search works from this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property

import torch
from torch import Tensor, nn

from fedsim.attacks.analysis.compression import Intervals
from fedsim.attacks.analysis.weight_rounding import Rounding, largest_singular_value
from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.numerics.low_rank import Spectrum, decompose, is_drowned
from fedsim.attacks.tracing.instrumented_model import Network
from fedsim.attacks.tracing.linear_layers import Layer, Structure, find_structure
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.spaces import Space, TextSpace
from fedsim.core.tensors import Tensors, norm

MAX_SAMPLES = 512
"""The most samples that an attack reconstructs from one update."""
_MAX_SPECTRUM = 4096
"""A layer whose gradient is larger than this both ways is not decomposed: it would take minutes."""
_MAX_RESCALED_ROUNDING = 1e-4
"""The most that rounding is taken to be, as a share of a layer's norm, once a defense may have scaled it down."""


class Noise(float, Enum):
    """The regimes of noise, in rising order. Each value is the largest share of an update's energy that is noise."""

    NONE = 1e-7
    """The noise is float32's own, so a gradient equals its low-rank factors."""
    ROUNDING = 1e-6
    """Closed forms are still exact."""
    NEGLIGIBLE = 1e-4
    """The update counts as undefended."""
    SLIGHT = 1e-3
    """The last bias still counts the labels."""
    MODERATE = 1e-2
    """A replay of the local steps still pays."""
    HEAVY = 0.7
    """The way that the update was made still limits a search."""
    SEVERE = 0.9
    """A longer search still finds more."""
    OVERWHELMING = 1.0


class Obstacle(Enum):
    """The properties of an update that keep several methods from applying. Each value is the reason in words."""

    ACTIVATIONS = "split learning sends activations, and no gradient"
    TOKENS = "the inputs are tokens, and not real numbers"
    COMPRESSION = "the update is pruned or quantised"
    MULTI_STEP_ADAM = "several steps of Adam have scaled each entry by its own history"
    TOO_MANY_SAMPLES = f"more than {MAX_SAMPLES} samples are behind the update"
    BATCH_STATISTICS = "the samples affect each other, as under BatchNorm"


@dataclass(frozen=True, kw_only=True)
class GradientEstimate:
    """What the analysis read from one update. Every method works from this, and none changes it."""

    observation: Observation
    model: nn.Module
    """The model, with the weights at which `gradient` is best matched."""
    gradient: Tensors
    """A mean gradient where `scaled`, and otherwise some multiple of one. It keeps the precision in which it came."""
    activations: Tensor | None = None
    """What was received under split learning, where `gradient` is empty."""
    scaled: bool = False
    buffers: Tensors = field(default_factory=dict)
    """The changes of BatchNorm's running statistics."""
    intervals: Intervals | None = None
    """The bounds on each entry, where pruning or quantisation leaves entries uncertain."""
    structure: Structure
    samples: int = 1
    saturated: bool = False
    """Whether `samples` is only the highest rank that the gradient can have."""
    noise: float = 0.0
    """The standard deviation of the noise on each entry of `gradient`."""
    rounding: Rounding | None = None
    """The errors that the precision of the client's numbers left in `gradient`."""
    normalised: bool = False
    """Whether each entry of `gradient` was divided by its own size, as by Adam or by taking signs."""
    _spectra: dict[str, Spectrum] = field(default_factory=dict)

    @property
    def space(self) -> Space:
        return self.observation.space

    @property
    def protocol(self) -> UpdateMetadata:
        return self.observation.protocol

    @property
    def one_step(self) -> bool:
        return self.protocol.sends == "gradient" or self.protocol.steps == 1

    @property
    def multi_step_adam(self) -> bool:
        """Whether several steps of Adam have scaled each entry by its own history. No one gradient then fits."""
        return self.protocol.adaptive and not self.one_step

    @property
    def exceeds_max_batch(self) -> bool:
        """Whether more samples are behind the update than are searched for. Then only a partial leak can be found."""
        return (self.protocol.samples or (self.samples == MAX_SAMPLES and self.protocol.held) or 0) > MAX_SAMPLES

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def feasible(self) -> FeasibleSet:
        return FeasibleSet(self.space, self.device)

    @cached_property
    def noise_share(self) -> float:
        """The share of the gradient's energy that is noise."""
        return min(0.999, self.noise**2 * self.entries / norm(self.gradient) ** 2) if self.noise else 0.0

    @property
    def noise_regime(self) -> Noise:
        return next(regime for regime in Noise if self.noise_share <= regime)

    @cached_property
    def drowned(self) -> bool:
        """Whether noise hides every direction of the wide layers' gradients, so that none of them has a hull."""
        matrices = (layer.augmented(self.gradient) for layer in self.structure.layers)
        return self.noise_regime > Noise.SEVERE and is_drowned(matrices)

    @property
    def true_misfit(self) -> float:
        """The cosine misfit that the noise leaves to the true samples."""
        return 1 - math.sqrt(1 - self.noise_share)

    @property
    def entries(self) -> int:
        return sum(value.numel() for value in self.gradient.values())

    def is_intact(self, noise: Noise = Noise.NEGLIGIBLE) -> bool:
        """Return whether the update is neither pruned nor quantised, and has no more than that `noise`."""
        return not self.intervals and self.noise_regime <= noise

    def has(self, obstacle: Obstacle) -> bool:
        return {
            Obstacle.ACTIVATIONS: self.activations is not None,
            Obstacle.TOKENS: isinstance(self.space, TextSpace),
            Obstacle.COMPRESSION: self.intervals is not None,
            Obstacle.MULTI_STEP_ADAM: self.multi_step_adam,
            Obstacle.TOO_MANY_SAMPLES: self.exceeds_max_batch,
            Obstacle.BATCH_STATISTICS: self.structure.batch_statistics,
        }[obstacle]

    def network(self, batch: int = 0) -> Network:
        """Return a copy of the model with its layers in view. Passes of `batch` samples go through dropout's masks."""
        return Network(self.model, self.structure, batch)

    def with_samples(self, samples: int) -> "GradientEstimate":
        return replace(self, samples=samples, structure=find_structure(self.model, self.gradient, self.space, samples))

    def negated(self) -> "GradientEstimate":
        intervals = self.intervals and self.intervals.mapped(lambda _, bound: -bound)
        return replace(self, gradient={k: -v for k, v in self.gradient.items()}, intervals=intervals, _spectra={})

    def linear_layers(self) -> list[Layer]:
        """Return the linear layers that are small enough for their spectrum to be read."""
        layers = [layer for layer in self.structure.layers if layer.is_linear]
        return [layer for layer in layers if min(layer.matrix(self.gradient[layer.weight]).shape) <= _MAX_SPECTRUM]

    def rounding_floor(self, layer: Layer) -> float:
        """Return about the largest singular value that rounding alone gives ``[G, g]``."""
        if not self.rounding:
            return 0.0
        floor = largest_singular_value(layer.augmented(self.rounding.deviations))
        if self.rounding.on_grid:
            return floor
        return min(floor, _MAX_RESCALED_ROUNDING * self.gradient[layer.weight].norm().item())

    def spectrum(self, layer: Layer) -> Spectrum:
        """Return the spectrum of the layer's ``[G, g]``, which is cached."""
        keep, known = self.samples * layer.rows, self._spectra.get(layer.weight)
        if known is None or (not known.clean and len(known.values) < min(keep, known.capacity)):
            found = decompose(layer.augmented(self.gradient), keep, self.rounding_floor(layer))
            self._spectra[layer.weight] = _blurred(found, keep) if self.protocol.adaptive else found
        return self._spectra[layer.weight]


Rounds = Sequence[GradientEstimate]
"""The update under attack, and then those of other rounds that are known to come from the same samples."""


def _blurred(spectrum: Spectrum, keep: int) -> Spectrum:
    """Take the steepest fall for the rank. Adam's errors grow with the entries, so they make no flat floor."""
    values = spectrum.values[: max(2, spectrum.rank // 2 + 1)]
    falls = (values[:-1] / values[1:]).log() * torch.arange(1, len(values), device=values.device).clamp(max=64)
    rank = int(falls.argmax()) + 1 if len(falls) and spectrum.rank > keep else spectrum.rank
    rest = spectrum.values[max(rank, keep) :].square().sum().item() / len(spectrum.left) / spectrum.basis.shape[1]
    return replace(spectrum, rank=rank, clean=False, noise=math.hypot(spectrum.noise, math.sqrt(rest)))


def is_centred(estimate: GradientEstimate, layer: Layer) -> bool:
    """Return whether BatchNorm in training mode follows the layer.

    The deltas then sum to zero, and only the centred batch shows.
    """
    gradient, weight = estimate.gradient[layer.weight], estimate.model.get_parameter(layer.weight)
    along: Tensor = nn.functional.cosine_similarity(gradient.flatten(1), weight.flatten(1).to(gradient), dim=1)
    # Scaling a unit's weights then changes nothing, so the gradient is orthogonal to them.
    return estimate.structure.batch_statistics and along.abs().mean().item() * weight[0].numel() ** 0.5 < 0.05
