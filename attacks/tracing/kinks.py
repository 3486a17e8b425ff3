"""Rectifiers and max-pooling with exact values and deltas, whose derivatives are those of smoothed versions.

A search that is still far from the truth has the wrong units on, and the wrong winners in each pool. The smooth
derivative averages over those that may be right, so it points the way from much farther off.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from fedsim.attacks.tracing.intercept import Call
from fedsim.attacks.tracing.surrogate_gradients import Softness

_POOLS = {f"max_pool{axes}d": getattr(F, f"avg_pool{axes}d") for axes in (1, 2, 3)}
_CLAMPS = {"relu6": {"min_val": 0.0, "max_val": 6.0}, "hardtanh": {"min_val": -1.0, "max_val": 1.0}}
_POOL_DEFAULTS = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}

Backward = Callable[[Tensor, Tensor], Tensor]
"""A function from an operation's inputs and the deltas of its outputs to the deltas of its inputs."""


def softened(softness: Softness, call: Call) -> Any:
    """Make the call, with a smooth derivative for the backward passes if it has a kink."""
    smooth = _rectifier(call, softness.width) or _pool(call, 2 * softness.width)
    return _Kink.apply(call.input, call, smooth, softness.gain) if smooth else call()


def linearised(width: float, call: Call) -> Any:
    """Make the call, with a smooth derivative for forward-mode differentiation if it is a rectifier."""
    if not (smooth := _rectifier(call, width)):
        return call()
    z = call.input.detach()
    return smooth(z, call.input - z) + call().detach()


def _rectifier(call: Call, width: float) -> Backward | None:
    if call.name in ("relu", "leaky_relu"):
        return partial(_rectified, 0.0, None, call.arguments().get("negative_slope", 0.0), _width(call.input, width))
    if call.name in _CLAMPS:
        given = _given(call, _CLAMPS[call.name])
        return partial(_rectified, given["min_val"], given["max_val"], 0.0, _width(call.input, width))
    return None


def _pool(call: Call, width: float) -> Backward | None:
    if call.name not in _POOLS or torch.tensor((given := _given(call, _POOL_DEFAULTS))["dilation"]).max() > 1:
        return None
    window = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["ceil_mode"]
    average = _POOLS[call.name]
    return partial(_pooled, lambda z: average(z, *window), _width(call.input, width))


def _given(call: Call, defaults: dict[str, Any]) -> dict[str, Any]:
    return defaults | dict(zip(defaults, call.args[1 : len(defaults) + 1], strict=False)) | call.kwargs


def _width(z: Tensor, width: float) -> Tensor:
    """Return `width` in units of each channel's spread, or of the whole's where a channel has few values."""
    z = z.detach()
    axes = [0, *range(2, z.ndim)] if z.ndim > 2 and z[:, 0].numel() >= 16 else list(range(z.ndim))
    spread = (z - z.mean(axes, keepdim=True)).square_().mean(axes, keepdim=True).sqrt_()
    return width * (spread + 1e-3 * spread.mean()) + 1e-30


def _rectified(low: float, high: float | None, slope: float, width: Tensor, z: Tensor, deltas: Tensor) -> Tensor:
    on = ((z - low if low else z) / width).clamp(-15, 15).sigmoid()
    if high is not None and z.max() > high - 5 * width.max():
        on = on - ((z - high) / width).clamp(-15, 15).sigmoid()
    return deltas * (slope + (1 - slope) * on if slope else on)


def _pooled(average: Callable[[Tensor], Tensor], width: Tensor, z: Tensor, deltas: Tensor) -> Tensor:
    """Share each delta among its window by a softmax."""
    top = z.detach().amax(list(range(2, z.ndim)), keepdim=True)
    weights, differentiable = ((z - top) / width).clamp(min=-30).exp(), torch.is_grad_enabled()
    with torch.enable_grad():
        blank = weights.detach().requires_grad_()
        sums = average(blank)
    shares = deltas / (average(weights) if differentiable else sums)
    return weights * torch.autograd.grad(sums, blank, shares, create_graph=differentiable)[0]


class _Kink(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, call: Call, smooth: Backward, gain: float) -> Tensor:
        ctx.save_for_backward(z)
        with torch.enable_grad():
            ctx.inputs = z.detach().requires_grad_()
            ctx.outputs = call.function(
                ctx.inputs.clone() if call.in_place else ctx.inputs, *call.args[1:], **call.kwargs
            )
        ctx.smooth, ctx.gain = smooth, gain
        outputs: Tensor = ctx.outputs.detach()
        return outputs

    @staticmethod
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor, None, None, None]:
        (z,) = ctx.saved_tensors
        if not torch.is_grad_enabled():  # The search's own derivative is wanted, and not the client's deltas.
            return ctx.smooth(z, deltas), None, None, None
        (exact,) = torch.autograd.grad(ctx.outputs, ctx.inputs, deltas, create_graph=True)
        smooth = ctx.smooth(z, ctx.gain * deltas.detach())
        return exact + (smooth - smooth.detach()), None, None, None
