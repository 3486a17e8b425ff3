"""Reads the torch calls that a model makes, whether from modules, from functional code or from a stored graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedsim.attacks.tracing.second_derivatives import call_with_curvature

DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout")
_DROPOUT = {"p": 0.5, "training": True}
_NORM_TAIL = {"training": False, "momentum": 0.1, "eps": 1e-5}
_SIGNATURES: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "bias": None},
    "conv2d": {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "leaky_relu": {"negative_slope": 0.01},
    "relu": {},
    "max_pool2d": {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False},
    "batch_norm": {"weight": None, "bias": None, "running_mean": None, "running_var": None, **_NORM_TAIL},
    **dict.fromkeys(DROPOUTS, _DROPOUT),
}
_ATTENTIONS = {
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
    torch.ops.aten.scaled_dot_product_attention.default,
}
_FUNCTIONAL_NORM = {"running_mean": None, "running_var": None, "weight": None, "bias": None, **_NORM_TAIL}


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        """Make the call, so that its result can be differentiated twice."""
        if self.function in _ATTENTIONS:
            with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
                return self.function(*self.args, **self.kwargs)
        return call_with_curvature(self.function, self.args, self.kwargs)

    @property
    def name(self) -> str:
        """The operation's name, which is the same for ``F.relu``, ``Tensor.relu_`` and ``aten.relu.default``."""
        return str(getattr(self.function, "__name__", "")).partition(".")[0].strip("_")

    @property
    def input(self) -> Tensor:
        first: Tensor = self.args[0] if self.args else self.kwargs["input"]
        return first

    @property
    def in_place(self) -> bool:
        return bool(self.kwargs.get("inplace")) or self.function.__name__.partition(".")[0].endswith("_")

    @property
    def normalises_batch(self) -> bool:
        """Whether this is BatchNorm in training mode."""
        return self.name == "batch_norm" and bool(self.arguments()["training"])

    def arguments(self) -> dict[str, Any]:
        """Return the arguments after the input by name, defaults included, for the operations that attacks know."""
        defaults = _FUNCTIONAL_NORM if self.function is F.batch_norm else _SIGNATURES[self.name]
        return defaults | dict(zip(defaults, self.args[1:], strict=False)) | self.kwargs

    def dropout_rate(self) -> float:
        """Return the share that this dropout drops, which is zero in evaluation mode."""
        given = self.arguments()
        return float(given["p"]) if given.get("train", given["training"]) else 0.0

    def tensors(self) -> Iterator[Tensor]:
        for value in (*self.args, *self.kwargs.values()):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, Tensor):
                    yield item


def intercept(model: nn.Module, inputs: Tensor, handle: Callable[[Call], Any]) -> Tensor:
    """Run `model`, with `handle` making each of its torch calls."""
    with _Interceptor(model, handle):
        outputs: Tensor = model(inputs)
    return outputs


def without_dropout(call: Call) -> Any:
    return call.input if call.name in DROPOUTS else call()


class _Interceptor(TorchFunctionMode):
    """Hands each torch call to `handle`, with ``x @ weight.T + bias`` as one call of `linear`, which attacks look for.

    That a bias follows shows only afterwards. So the first pass notes it on the model, and later passes fuse the two.
    """

    def __init__(self, model: nn.Module, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self.model, self.handle = model, handle
        self._biases: dict[str, str] = vars(model).setdefault("_biases_after_products", {})
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}
        self._products: dict[int, tuple[Tensor, str, bool]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if len(args) == 1 and isinstance(args[0], nn.Parameter) and _transposes(call) and args[0].ndim == 2:
            view = call()
            self._weights[id(view)] = view, args[0]
            return view
        if self._weights and not kwargs:
            if call.name == "addmm" and id(args[2]) in self._weights and args[0].ndim == 1:
                return self.handle(Call(F.linear, (args[1], self._weights[id(args[2])][1], args[0]), {}))
            if call.name in ("matmul", "mm") and id(args[1]) in self._weights:
                return self._product(args[0], self._weights[id(args[1])][1])
            if call.name == "add" and (product := self._added(*args[:2])) is not None:
                return product
        return self.handle(call)

    def _product(self, inputs: Tensor, weight: Tensor) -> Tensor:
        name = self._name(weight)
        bias = self.model.get_parameter(self._biases[name]) if name in self._biases else None
        product: Tensor = self.handle(Call(F.linear, (inputs, weight, bias), {}))
        self._products[id(product)] = product, name, bias is not None
        return product

    def _added(self, first: Any, second: Any) -> Tensor | None:
        """Return the product, if this sum adds its bias and it holds that already."""
        product, bias = (first, second) if isinstance(second, nn.Parameter) else (second, first)
        if id(product) not in self._products or not isinstance(bias, nn.Parameter) or bias.shape != product.shape[-1:]:
            return None
        held, name, fused = self._products.pop(id(product))
        self._biases.setdefault(name, self._name(bias))
        return held if fused else None

    def _name(self, parameter: Tensor) -> str:
        return next(name for name, other in self.model.named_parameters() if other is parameter)


def _transposes(call: Call) -> bool:
    attribute = getattr(getattr(call.function, "__self__", None), "__name__", "")
    return call.name in ("t", "numpy_T", "mT") or attribute in ("T", "mT")


def pair(value: int | list[int] | tuple[int, ...] | torch.Size) -> list[int]:
    """Return a size for each axis of an image, whether it was given once for both or once for each."""
    values = [value] if isinstance(value, int) else list(value)
    return values * (2 // len(values))
