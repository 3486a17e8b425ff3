"""Reads an update: which gradient it amounts to, and what a defense has done to it."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import nn

from fedsim.attacks.analysis.adam_inversion import Undone, undo_adam
from fedsim.attacks.analysis.compression import find_intervals
from fedsim.attacks.analysis.estimate import MAX_SAMPLES, GradientEstimate, Noise, is_centred
from fedsim.attacks.analysis.half_precision import find_rank, unround
from fedsim.attacks.analysis.label_recovery import count_labels
from fedsim.attacks.analysis.targets import SoftLabels, target_model
from fedsim.attacks.analysis.weight_rounding import find_rounding, stored_deviations
from fedsim.attacks.numerics.low_rank import decompose
from fedsim.attacks.tracing.linear_layers import find_structure
from fedsim.core import wire
from fedsim.core.errors import AttackError
from fedsim.core.local_training import LocalTraining
from fedsim.core.observation import Observation
from fedsim.core.seeds import seeded
from fedsim.core.tensors import Tensors, floating, norm

_ADAM_KURTOSIS = 2.3
"""The kurtosis below which an update is taken for Adam's.

That of signs is 1, that of Gaussian noise 3, and that of a gradient higher still.
"""
_MIN_ENTRIES = 500
"""The fewest entries from which the kurtosis is trusted."""
_SCALE_TOLERANCE = 0.05
"""The farthest from 1 that the scale shown by the labels may be, for the gradient to count as a plain mean."""
_NOISE_TOLERANCE = 1.5
"""The factor by which the measured noise must differ from the declared one to overrule it."""


Note = Callable[[str], object]


def estimate_gradient(observation: Observation, device: torch.device, note: Note = lambda _: None) -> GradientEstimate:
    """Return the gradient that the observed update amounts to, with its noise, its intervals and its batch size.

    `note` is told each finding, as a sentence.
    """
    protocol, model = observation.protocol, copy.deepcopy(observation.model).to(device)
    if protocol.sends == "activations":
        received = observation.update[wire.ACTIVATIONS].float().to(device)
        structure = find_structure(model, (), observation.space, len(received))
        return GradientEstimate(
            observation=observation, model=model, gradient={}, activations=received, structure=structure
        )
    parameters = dict(model.named_parameters())
    for parameter in parameters.values():  # weight decay leaves denormals, which worker threads do not flush
        if parameter[tiny := parameter.abs() < 1e-20].any():  # or frozen weights would be copied for nothing
            parameter.data.masked_fill_(tiny, 0)
    update = {key: value.to(device) for key, value in floating(observation.update).items()}
    sent = {key: update[key] for key in parameters if key in update}  # in the model's order, whatever the file's
    if not any(value.any() for value in sent.values()):
        raise AttackError("the update holds no gradient of any parameter")
    rounding = find_rounding(protocol, sent, dict(observation.model.named_parameters(remove_duplicate=False)))
    intervals = None if rounding and rounding.swallows(sent) else find_intervals(sent)
    quantised = intervals and not intervals.pruned
    undone = None if quantised else undo_adam(protocol, sent, parameters)
    if intervals:
        note(intervals.note)
    if undone and intervals:
        undone, intervals = replace(undone, dropped=True), None
    if not (intervals and intervals.pruned):
        sent = {key: value for key, value in sent.items() if value.any()}  # frozen layers
        intervals = intervals and intervals.only(sent)
    structure = find_structure(model, sent, observation.space, protocol.samples or 1)
    effects = protocol.effects or ()
    # DP-SGD clips inside the optimiser, so its steps lie on the weights' grid like any others.
    untouched = protocol.sends == "difference" and rounding and rounding.on_grid
    untouched = untouched and not any(effect.in_optimizer for effect in effects)
    estimate = GradientEstimate(
        observation=observation,
        model=model,
        gradient=sent,
        scaled=protocol.effects is not None and bool(untouched or all(effect.preserves_scale for effect in effects)),
        buffers={key: value.float() for key, value in update.items() if key not in parameters and value.any()},
        intervals=intervals,
        structure=structure,
        samples=min(protocol.samples or 1, MAX_SAMPLES),
        noise=protocol.declared_noise,
        rounding=None if protocol.adaptive or undone or intervals else rounding,
    )
    if not (undone or intervals) and _shows_adam(estimate):
        note("The update's entries are too much alike for SGD, so they were taken for steps of Adam.")
        estimate = _assuming(estimate, optimizer="adam")
    if undone:
        note("The update is one step of Adam, from which the gradient was worked back.")
        gradient = {key: value for key, value in undone.estimate().items() if key in sent}
        estimate = replace(_assuming(estimate, optimizer="adam", steps=1), gradient=gradient, scaled=False)
    elif protocol.sends == "difference":
        estimate = _to_gradient(estimate)
    normalised = not undone and (estimate.protocol.adaptive or _is_signs(sent))
    estimate = replace(estimate, normalised=normalised, noise=_noise(estimate))
    if estimate.noise_regime > Noise.NEGLIGIBLE:
        ratio = 10 * math.log10(1 / estimate.noise_share - 1)
        level = f"about {ratio:.0f} dB" if ratio > -20 else "below -20 dB"  # too little signal is left to measure
        note(f"The update is noisy: its signal-to-noise ratio is {level}.")
    if _ran_in_evaluation_mode(estimate):
        note("The gradient shows that BatchNorm ran in evaluation mode, so the attack did the same.")
        estimate = replace(
            estimate, structure=find_structure(model.eval(), sent, estimate.space, protocol.samples or 1)
        )
    if estimate.rounding and estimate.rounding.coarse and protocol.sends == "difference":
        estimate = _unrounded(estimate, estimate.rounding.precision, note)
    samples, saturated = _count_samples(estimate, note)
    if samples != (protocol.samples or 1):
        estimate = estimate.with_samples(samples)
    if undone:
        estimate = _sharpened(estimate, undone)
    scaled = estimate.scaled or bool(effects and protocol.sends == "gradient" and _labels_show_scale(estimate))
    return replace(estimate, saturated=saturated, scaled=scaled)


def _assuming(estimate: GradientEstimate, **training: object) -> GradientEstimate:
    """Return the estimate with what the update shows of Adam in place of what was declared."""
    observation = replace(estimate.observation, protocol=estimate.protocol.model_copy(update=training))
    return replace(estimate, observation=observation, rounding=None)


def _noise(estimate: GradientEstimate) -> float:
    """Return the declared noise, or the measured one if none is declared or a defense may have changed it."""
    trusted = all(
        effect.noise_std is not None and (effect.preserves_scale or effect.norm_bound or effect.in_optimizer)
        for effect in estimate.protocol.effects or ()
    )
    if estimate.intervals or (estimate.noise and trusted):
        return estimate.noise
    measured, declared = _measured_noise(estimate), estimate.noise
    agree = declared / _NOISE_TOLERANCE <= measured <= declared * _NOISE_TOLERANCE
    return declared if agree or not measured else measured


def _is_signs(update: Tensors) -> bool:
    """Return whether the largest tensor has one size for all its entries, or zero."""
    sizes = max(update.values(), key=torch.numel).abs()
    return bool(sizes.any() and sizes[sizes > 0].min() > 0.999 * sizes.max())


def _shows_adam(estimate: GradientEstimate) -> bool:
    """Return whether an unknown optimiser looks like Adam.

    A gradient's entries have long tails, and Adam's steps are bounded.
    """
    protocol, change = estimate.protocol, max(estimate.gradient.values(), key=torch.numel)
    if protocol.sends != "difference" or protocol.optimizer or (estimate.rounding and estimate.rounding.coarse):
        return False
    squares = change[change != 0].double().square()
    if len(squares) < _MIN_ENTRIES or squares.square().mean() > _ADAM_KURTOSIS * squares.mean().square():
        return False
    spectrum = decompose(change.reshape(len(change), -1))
    return not (spectrum.clean and spectrum.rank < spectrum.capacity / 2)


def _labels_show_scale(estimate: GradientEstimate) -> bool:
    """Return whether the classes' counts come out whole for a plain mean gradient, and for no other multiple of one."""
    if target_model(estimate) is not SoftLabels or not estimate.is_intact(Noise.SLIGHT):
        return False
    with seeded(0, "scale"):  # the search that follows must draw the same numbers as with no defense
        counts = count_labels(estimate, estimate.network(), estimate.samples)
    return counts.sure and abs(counts.scale - 1) < _SCALE_TOLERANCE


def _sharpened(estimate: GradientEstimate, undone: Undone) -> GradientEstimate:
    """Complete the first fully connected layer, or take Adam's own weight decay out of the gradient."""
    decay, gradient, intervals = estimate.protocol.weight_decay, dict(estimate.gradient), None
    if decay and not undone.decoupled:
        weights = estimate.model.state_dict()
        gradient = {key: value - decay * weights[key] for key, value in gradient.items()}
    else:
        for layer in [layer for layer in estimate.linear_layers() if layer.convolution is None][:1]:
            completed = undone.complete(layer, estimate.samples * layer.rows)
            gradient[layer.weight] = completed[:, : gradient[layer.weight].shape[1]]
            gradient |= {layer.bias: completed[:, -1]} if layer.bias else {}
        intervals = undone.intervals(gradient)
    estimate = replace(estimate, gradient=gradient, intervals=intervals, _spectra={})
    return replace(estimate, noise=_measured_noise(estimate))


def _unrounded(estimate: GradientEstimate, precision: torch.dtype, note: Note) -> GradientEstimate:
    """Fit the first fully connected layer to the entries that half precision has left most digits of."""
    seen, layer = estimate.observation, next((x for x in estimate.linear_layers() if x.convolution is None), None)
    if not layer or layer.rows > 1:
        return estimate
    before, change = (layer.augmented(own).float() for own in (seen.model.state_dict(), seen.update))
    gradient, known = layer.augmented(estimate.gradient).float(), seen.protocol.samples
    deviations = stored_deviations(before, change, precision, seen.protocol.steps).to(gradient)
    deviations *= gradient.norm().item() / change.norm().item()
    if known:
        rank = known - is_centred(estimate, layer)
    else:
        rank = find_rank(gradient, deviations, estimate.spectrum(layer).rank)
    if not (found := unround(gradient, deviations, rank) if rank else None):
        return estimate
    fitted, spectrum = found
    note(f"The weights are in {str(precision).removeprefix('torch.')}, so the smallest of {layer.weight} counted most.")
    parts = {layer.weight: fitted[:, :-1], layer.bias: fitted[:, -1]} if layer.bias else {layer.weight: fitted}
    return replace(estimate, gradient=estimate.gradient | parts, _spectra={layer.weight: spectrum})


def _to_gradient(estimate: GradientEstimate) -> GradientEstimate:
    """Turn a change of the weights into a mean gradient, and move the estimate's model to where that is matched.

    SGD gives ``after - before = decay × before - gain × (a weighted mean of the steps' gradients)``. The mean is
    matched halfway between the two sets of weights (Zhu et al., 2023).
    """
    protocol, parameters = estimate.protocol, dict(estimate.model.named_parameters())
    change = estimate.gradient
    gain, decay = 1.0, 0.0
    known = None not in (protocol.lr, protocol.steps, protocol.momentum, protocol.weight_decay)
    if protocol.lr and protocol.steps:
        assert protocol.training
        gain, decay = _sgd_response(protocol.training, protocol.steps)
    if adaptive := protocol.adaptive:
        decay *= protocol.optimizer == "adamw"
    scaled, intervals = estimate.scaled and known and not adaptive, estimate.intervals
    if not (intervals or adaptive or scaled) and protocol.weight_decay != 0:  # clipping shrinks the decay too
        decay = _measured_decay(estimate)
    drift = {key: decay * parameters[key].detach().double() for key in change}
    if not estimate.one_step:
        signal = max(0.0, 1 - estimate.noise**2 * estimate.entries / norm(change) ** 2)
        for key, value in change.items():
            parameters[key].data.add_(value.float(), alpha=0.5 * signal * (1 - 1 / (protocol.steps or 4)))
    return replace(
        estimate,
        gradient={key: (drift[key] - value) / gain for key, value in change.items()},
        scaled=scaled,
        intervals=intervals and intervals.mapped(lambda key, bound: ((drift[key] - bound) / gain).float()),
        noise=estimate.noise / gain,
        rounding=estimate.rounding and estimate.rounding.divided(gain),
    )


def _sgd_response(training: LocalTraining, steps: int) -> tuple[float, float]:
    """Return how far a constant unit gradient moves a weight, and how weight decay alone changes a weight of 1."""

    def final(weight: float, gradient: float) -> float:
        velocity, start = 0.0, weight
        for _ in range(steps):
            pull = training.weight_decay * weight + training.proximal_mu * (weight - start)
            velocity = training.momentum * velocity + gradient + pull
            weight -= training.lr * velocity
        return weight

    return -final(0.0, 1.0), final(1.0, 0.0) - 1


def _measured_decay(estimate: GradientEstimate) -> float:
    """Return the multiple of the old weights whose removal gives the first wide layer's change its lowest rank."""
    layers = [layer for layer in estimate.linear_layers() if min(layer.augmented(estimate.gradient).shape) >= 32]
    if not layers:
        return 0.0
    change, weights = (
        layers[0].augmented(source).detach().double() for source in (estimate.gradient, estimate.model.state_dict())
    )
    if (weights.any(1) & ~change.any(1)).any():  # decay would have moved the units that no sample switched on
        return 0.0
    rank, decay = min(estimate.protocol.samples or MAX_SAMPLES, min(change.shape) * 3 // 4), 0.0
    for _ in range(6):
        top = decompose(change - decay * weights, rank)
        left, basis = top.left[:, :rank], top.basis[:rank]
        rest = weights - left @ (left.T @ weights)
        rest -= (rest @ basis.T) @ basis
        step = ((change - decay * weights) * rest).sum().item() / (rest.square().sum().item() + 1e-300)
        decay += step
        if abs(step) < 1e-9:
            break
    return min(decay, 0.0)


def _measured_noise(estimate: GradientEstimate) -> float:
    """Return the deviation of the noise, from the floor that it gives a low-rank gradient's spectrum.

    Noise leaves no entry zero, unless it is rounding.
    """
    layers = [layer for layer in estimate.linear_layers() if layer.convolution is None]
    zeros = sum(int((value == 0).sum()) for value in estimate.gradient.values())
    if not layers or (zeros > 1e-3 * estimate.entries and not (estimate.rounding and estimate.rounding.coarse)):
        return 0.0
    spectrum = estimate.spectrum(max(layers, key=lambda layer: min(estimate.gradient[layer.weight].shape)))
    return spectrum.noise if spectrum.rank < spectrum.capacity / 2 or spectrum.clean else 0.0


def _ran_in_evaluation_mode(estimate: GradientEstimate) -> bool:
    """Return whether BatchNorm ran in evaluation mode.

    A captured gradient need not come from the mode in which ``build()`` returns the model.
    """
    captured = estimate.protocol.effects is None and estimate.one_step and not estimate.buffers
    if not (captured and estimate.is_intact() and estimate.structure.batch_statistics):
        return False
    inner = estimate.structure.layers[:-1]
    return bool(inner) and not any(is_centred(estimate, layer) for layer in inner) and _follows_a_layer(estimate.model)


def _follows_a_layer(model: nn.Module) -> bool:
    """Return whether some BatchNorm comes straight after a linear map. Only there does training mode leave a trace."""
    pairs = pairwise(module for module in model.modules() if not list(module.children()))
    return any(
        isinstance(a, nn.Linear | nn.Conv2d) and isinstance(b, nn.BatchNorm1d | nn.BatchNorm2d) for a, b in pairs
    )


def _count_samples(estimate: GradientEstimate, note: Note) -> tuple[int, bool]:
    """Return the batch size, and whether that is only the highest rank that the gradient can have."""
    observation = estimate.observation
    if known := observation.protocol.samples or (observation.labels is not None and len(observation.labels)):
        if known > MAX_SAMPLES:
            note(f"Searched for at most {MAX_SAMPLES} of the {known} samples behind the update.")
        return min(known, MAX_SAMPLES), False
    linear = estimate.linear_layers()
    convolutions = [layer for layer in linear if layer.convolution]
    layers = [layer for layer in linear if not layer.convolution] + convolutions[-2:]  # the last have fewest positions
    held, sure, saturated = observation.protocol.held, False, False
    if not layers and held:
        return min(held, MAX_SAMPLES), False
    if not layers:
        note("No linear layer shows the batch size, so 1 was assumed. Give --batch-size.")
        return 1, False
    if estimate.intervals and estimate.intervals.pruned:
        count, how = estimate.intervals.rank(layers, estimate.gradient), "a rough estimate from the surviving entries"
    else:
        # Later layers see a sample anew at every local step, so only the first counts it once.
        candidates = layers if estimate.one_step and not observation.protocol.adaptive else layers[:1]
        counts = {x: math.ceil((estimate.spectrum(x).rank + is_centred(estimate, x)) / x.rows) for x in candidates}
        layer, count = max(counts.items(), key=lambda item: item[1])
        spectrum = estimate.spectrum(layer)
        sure = spectrum.clean and spectrum.rank < spectrum.capacity - 1
        saturated = not held and spectrum.rank >= spectrum.capacity - 1
        how = f"the rank of the gradient of {layer.weight}" + ("" if sure else ", which may be too low")
    if held and (count >= 0.9 * held or not sure):
        count, how = held, "the number of examples that the client reported"
    count = min(max(count, 1), MAX_SAMPLES)
    note(f"Took the batch size to be {count}: {how}.")
    return count, saturated
