"""Operations whose values are exact, but whose derivatives are more useful to a search, or quicker."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

Convolution = tuple[list[int], list[int], list[int], int]
"""Stride, padding, dilation and groups."""


class Softness(NamedTuple):
    width: float
    """Of the sigmoid, in standard deviations of a unit's preactivation."""
    gain: float = 1.0
    """The share of the sigmoid's derivative that is passed on."""
    blur: float = 0.0
    """If positive, the mask itself is a sigmoid, of this share of the width: its mean over the likely inputs."""


def soft_relu(z: Tensor, slope: float, softness: Softness) -> Tensor:
    """A (leaky) ReLU whose on/off mask has a sigmoid's derivative.

    A ReLU network's gradient depends on the input mostly through these masks, which autograd takes for constants.
    """
    result: Tensor = _SoftRelu.apply(z, slope, softness)
    return result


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
        ctx.mask = _sigmoid(z * (ctx.sharpness / softness.blur)).mul_(1 - slope).add_(slope)
        masked: Tensor = delta * ctx.mask
        return masked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (delta, z), (width, gain, blur) = ctx.saved_tensors, ctx.softness
        sharpness = ctx.sharpness if blur else _sharpness(z, width)
        toward_z = torch.ops.aten.sigmoid_backward(grad * delta, _sigmoid(z * sharpness))
        toward_delta = grad * ctx.mask if blur else _masked(grad, z, ctx.slope)
        return toward_delta, toward_z.mul_(sharpness * (gain * (1 - ctx.slope))), None, None


def _sharpness(z: Tensor, width: float) -> Tensor:
    if z.ndim == 2 and len(z) >= 4:  # each unit has its own spread over the batch
        spread = (z - z.mean(0)).square_().mean(0).sqrt_()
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
    """`pooled`, with the derivatives of a log-sum-exp, which near-largest entries share. Windows must not overlap."""
    covered = inputs[..., : pooled.shape[-2] * window[0], : pooled.shape[-1] * window[1]]
    width = softness * torch.linalg.vector_norm(covered.detach()).item() / covered.numel() ** 0.5 + 1e-12
    gaps = (covered - F.interpolate(pooled, size=covered.shape[-2:])) / width
    soft: Tensor = width * F.avg_pool2d(gaps.clamp(min=-20).exp(), window).log()
    return soft + (pooled - soft).detach()


class Constant:
    """A fixed matrix, kept in both layouts. With it on the left, a product with a few rows uses every core."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix.contiguous()
        self._transposed = matrix.T.contiguous() if matrix.numel() >= 2**19 and matrix.is_cpu else None

    def apply(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        """``rows @ matrix.T + bias``."""
        if self._transposed is None or not 1 < rows.numel() // rows.shape[-1] <= 64:
            return F.linear(rows, self.matrix, bias)
        product: Tensor = _Product.apply(rows, self.matrix, self._transposed)
        return product if bias is None else product + bias


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, transposed: Tensor) -> Tensor:
        ctx.pair = transposed, matrix
        return (matrix @ rows.reshape(-1, rows.shape[-1]).T).T.contiguous().view(*rows.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Product.apply(grad, *ctx.pair), None, None


def convolution_gradient(inputs: Tensor, deltas: Tensor, weight: Tensor, settings: Convolution) -> Tensor:
    """A convolution's weight gradient. It is bilinear, so its own derivative is two more convolutions."""
    result: Tensor = _ConvolutionGradient.apply(inputs, deltas, weight, settings)
    return result


class _ConvolutionGradient(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, deltas: Tensor, weight: Tensor, settings: Convolution) -> Tensor:
        ctx.save_for_backward(inputs, deltas)
        ctx.settings = settings
        return _convolution_backward(deltas, inputs, weight, settings, wanted=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs, deltas = ctx.saved_tensors
        toward_inputs = _convolution_backward(deltas, inputs, grad, ctx.settings, wanted=0)
        return toward_inputs, F.conv2d(inputs, grad, None, *ctx.settings), None, None


def _convolution_backward(deltas: Tensor, inputs: Tensor, weight: Tensor, settings: Convolution, wanted: int) -> Tensor:
    stride, padding, dilation, groups = settings
    which = [index == wanted for index in range(3)]
    gradients = torch.ops.aten.convolution_backward(
        deltas, inputs, weight, None, stride, padding, dilation, False, [0, 0], groups, which
    )
    gradient: Tensor = gradients[wanted]
    return gradient
