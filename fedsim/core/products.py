"""Matrix products in float32, by whichever of torch's libraries is quicker.

On AMD's processors MKL, which torch calls by default, leaves half of the vector units idle. oneDNN uses them all. The
choice follows from the shapes and the processor, and never from a clock, so a result can be repeated.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

MIN_PRODUCTS = 2**21
"""With fewer multiplications, calling oneDNN takes longer than it saves."""
MIN_ROWS = 48
"""With fewer rows, or fewer columns of a transposed left factor, oneDNN's copy of the other factor costs too much."""
_WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_large(left: Tensor, right: Tensor) -> bool:
    """Return whether these two matrices are large, and of the kind that oneDNN multiplies."""
    plain = (
        _WIDE_VECTORS and left.is_cpu and left.layout == right.layout == torch.strided and left.dtype == torch.float32
    )
    plain = plain and right.dtype == left.dtype and not torch.is_autocast_enabled("cpu")
    return plain and left.numel() * right.shape[1] >= MIN_PRODUCTS and min(*left.shape, right.shape[1]) >= 4


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    return is_large(left, right) and min(len(left), len(left) if left.is_contiguous() else right.shape[1]) >= MIN_ROWS


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right``. Its derivatives, of any order, are products of the same kind."""
    if left.ndim != 2 or right.ndim != 2 or not suits_onednn(left, right):
        return left @ right
    if not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)):
        return _linear(left, right.T)
    result: Tensor = _Product.apply(left, right)
    return result


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `torch.nn.functional.linear` does."""
    if input.ndim < 2 or weight.ndim != 2 or not suits_onednn(rows := input.flatten(0, -2), weight.T):
        return F.linear(input, weight, bias)
    result = product(rows, weight.T)
    return (result if bias is None else result.add_(bias)).view(*input.shape[:-1], -1)


def quicker(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Make one of a model's calls, by `linear` if it is a fully connected layer's."""
    if function is torch.addmm and len(args) == 3 and args[0].ndim == 1 and not kwargs:  # as in GPT-2
        return linear(args[1], args[2].T, args[0])
    return (linear if function is F.linear else function)(*args, **kwargs)


class QuickLinear(TorchFunctionMode):
    """Within this context a model's fully connected layers use `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return quicker(func, args, kwargs or {})


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _linear(left, right.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return product(grad, right.T) if wanted[0] else None, product(left.T, grad) if wanted[1] else None


def times(right: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    """Return the function that multiplies so many `rows` by a large matrix, which is laid out for that once."""
    packed = torch.ops.mkldnn._reorder_linear_weight(right.T.contiguous(), rows)
    return lambda left: _linear(left, packed)


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # with gaps between its rows, oneDNN takes a thousand times as long
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return result
