"""Reads the torch calls that a model makes, whether from modules, from functional code or from a stored graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
_FUNCTIONAL_NORM = {"running_mean": None, "running_var": None, "weight": None, "bias": None, **_NORM_TAIL}


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        """The same for ``F.relu``, ``Tensor.relu_`` and ``aten.relu.default``."""
        return str(getattr(self.function, "__name__", "")).partition(".")[0].strip("_")

    @property
    def input(self) -> Tensor:
        first: Tensor = self.args[0] if self.args else self.kwargs["input"]
        return first

    @property
    def in_place(self) -> bool:
        return bool(self.kwargs.get("inplace")) or self.function.__name__.partition(".")[0].endswith("_")

    def arguments(self) -> dict[str, Any]:
        """The arguments after the input by name, defaults included, for the operations that attacks know."""
        defaults = _FUNCTIONAL_NORM if self.function is nn.functional.batch_norm else _SIGNATURES[self.name]
        return defaults | dict(zip(defaults, self.args[1:], strict=False)) | self.kwargs

    def dropout_rate(self) -> float:
        """Zero in evaluation mode."""
        given = self.arguments()
        return float(given["p"]) if given.get("train", given["training"]) else 0.0

    def tensors(self) -> Iterator[Tensor]:
        for value in (*self.args, *self.kwargs.values()):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, Tensor):
                    yield item


def intercept(model: nn.Module, inputs: Tensor, handle: Callable[[Call], Any]) -> Tensor:
    """Run `model`, with `handle` making each of its torch calls."""
    with _Interceptor(handle):
        outputs: Tensor = model(inputs)
    return outputs


class _Interceptor(TorchFunctionMode):
    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(Call(func, args, kwargs or {}))


def pair(value: int | list[int] | tuple[int, ...] | torch.Size) -> list[int]:
    """A size given once for both axes of an image, or once for each."""
    values = [value] if isinstance(value, int) else list(value)
    return values * (2 // len(values))
