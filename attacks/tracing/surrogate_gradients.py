"""Operations whose values are exact, but whose derivatives are more useful to a search."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from fedsim.attacks.tracing.intercept import Call

SPREAD_SAMPLE = 256
"""The rows from which a unit's spread is estimated, where a batch has at least twice as many."""


class Softness(NamedTuple):
    width: float
    """The width of the sigmoid, in standard deviations of a unit's preactivation."""
    gain: float = 1.0
    """The share of the sigmoid's derivative that is passed on."""
    blur: float = 0.0
    """If positive, the mask itself is a sigmoid, of this share of the width: its mean over the likely inputs."""


def soft_relu(z: Tensor, slope: float, softness: Softness) -> Tensor:
    """Apply a (leaky) ReLU whose on/off mask has a sigmoid's derivative.

    A ReLU network's gradient depends on the input mostly through these masks, which autograd takes for constants.
    """
    result: Tensor = _SoftRelu.apply(z, slope, softness)
    return result


def soft_rectifier(call: Call, softness: Softness) -> Tensor:
    """Make a model's call of a ReLU, leaky or not and in place or not, as `soft_relu`."""
    slope = call.arguments().get("negative_slope", 0.0)
    if call.in_place:
        return call.input.copy_(soft_relu(call.input.clone(), slope, softness))
    return soft_relu(call.input, slope, softness)


class _SoftRelu(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, slope: float, softness: Softness) -> Tensor:
        ctx.save_for_backward(z)
        ctx.slope, ctx.softness = slope, softness
        return F.leaky_relu(z, slope)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor, None, None]:
        (z,) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return _masked(delta, z, ctx.slope), None, None
        return _SoftMask.apply(delta, z, ctx.slope, ctx.softness), None, None


class _SoftMask(Function):
    @staticmethod
    def forward(ctx: Any, delta: Tensor, z: Tensor, slope: float, softness: Softness) -> Tensor:
        ctx.save_for_backward(delta, z)
        ctx.slope, ctx.softness = slope, softness
        if not softness.blur:
            return _masked(delta, z, slope)
        ctx.sharpness = _sharpness(z, softness.width)
        ctx.mask = _sigmoid(z * (ctx.sharpness / softness.blur))
        if slope:
            ctx.mask.mul_(1 - slope).add_(slope)
        masked: Tensor = delta * ctx.mask
        return masked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (delta, z), (width, gain, blur) = ctx.saved_tensors, ctx.softness
        sharpness = ctx.sharpness if blur else _sharpness(z, width)
        toward_z = _sigmoid(z * sharpness)
        toward_z.addcmul_(toward_z, toward_z, value=-1).mul_(grad).mul_(delta)
        toward_delta = grad * ctx.mask if blur else _masked(grad, z, ctx.slope)
        return toward_delta, toward_z.mul_(sharpness * (gain * (1 - ctx.slope))), None, None


def _sharpness(z: Tensor, width: float) -> Tensor:
    if z.ndim == 2 and len(z) >= 4:  # each unit has its own spread over the batch
        sample = z[:: max(1, len(z) // SPREAD_SAMPLE)]
        spread = (sample - sample.mean(0)).square_().mean(0).sqrt_()
        spread += 0.05 * spread.mean()
    else:
        spread = torch.linalg.vector_norm(z) / z.numel() ** 0.5
    return (width * spread + 1e-12).reciprocal()


def _sigmoid(scratch: Tensor) -> Tensor:
    return scratch.clamp_(-12, 12).sigmoid_()  # no denormals


def _masked(delta: Tensor, z: Tensor, slope: float) -> Tensor:
    masked: Tensor = torch.ops.aten.leaky_relu_backward(delta, z, slope, False)
    return masked


def soft_max_pool(inputs: Tensor, pooled: Tensor, window: list[int], softness: float) -> Tensor:
    """Return `pooled` with a log-sum-exp's derivatives, which near-largest entries share. Windows must not overlap."""
    covered = inputs[..., : pooled.shape[-2] * window[0], : pooled.shape[-1] * window[1]]
    width = softness * torch.linalg.vector_norm(covered.detach()) / covered.numel() ** 0.5 + 1e-12
    gaps = (covered - F.interpolate(pooled, size=covered.shape[-2:])) / width
    soft: Tensor = width * F.avg_pool2d(gaps.clamp(min=-20).exp(), window).log()
    return soft + (pooled - soft).detach()
