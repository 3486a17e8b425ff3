"""A call of one of torch's kernels, and the quickest way to repeat it into the tensors that it once returned."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.core.products import is_large, product, suits_onednn, times

Call = Callable[[], object]

_ARITHMETIC = {"add", "sub", "mul", "div"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_BOUND = _ARITHMETIC | _PRODUCTS | {"abs", "addcdiv", "addcmul", "cat", "clamp", "copy", "exp", "gt", "lerp", "mean"}
_BOUND |= {"neg", "pow", "reciprocal", "rsqrt", "sigmoid", "sign", "sqrt", "stack"}
"""Common operations whose functions in `torch` take the kernel's own arguments. Those cost half as much to call."""


def tensors(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among the `values`, and in their lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors(value)
    return found


def place(tensor: Tensor) -> int:
    """Return the address of a tensor's memory, which a view shares with its base."""
    return tensor.untyped_storage().data_ptr()


class Kernel:
    def __init__(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor], in_place: bool
    ) -> None:
        """The `results` are the tensors that it made or, if it works `in_place`, that it changed."""
        self.operation, self.args, self.kwargs, self.results, self.in_place = operation, args, kwargs, results, in_place
        self.reads, self.writes = set(map(place, tensors((*args, *kwargs.values())))), set(map(place, results))

    def part_from(self, tensor: Tensor) -> None:
        """Hold a view of the `tensor` in its place."""
        if place(tensor) in self.reads | self.writes:
            held = self.args, self.kwargs, self.results
            self.args, self.kwargs, self.results = tree_map_only(Tensor, Tensor.detach, held)


def repeater(kernel: Kernel, varying: Collection[int]) -> Call:
    """Return a call that repeats the `kernel`. Only the tensors at the `varying` places change between such calls."""
    operation, args, kwargs, results = kernel.operation, kernel.args, kernel.kwargs, kernel.results
    name = operation.overloadpacket.__name__
    if name == "pow" and isinstance(args[1], int | float) and args[1] == 2:
        return partial(torch.mul, args[0], args[0], out=results[0])
    if name.rstrip("_") in _ARITHMETIC and not isinstance(args[1], Tensor) and args[0].is_floating_point():
        args = (args[0], torch.scalar_tensor(args[1], dtype=args[0].dtype), *args[2:])
    if name.rstrip("_") in _PRODUCTS and not kwargs and (parts := _large_products(args, results[0], varying)):
        return partial(call_all, parts)
    if kernel.in_place:
        return partial(getattr(Tensor, name) if name[:-1] in _BOUND else operation, *args, **kwargs)
    if name in ("clone", "_to_copy"):
        return partial(results[0].copy_, args[0])
    if name in _BOUND:
        return partial(getattr(torch, name), *args, **kwargs, out=results[0])
    if writer := _writer(operation):
        return partial(writer[0], *args, **kwargs, **dict(zip(writer[1], results, strict=True)))

    def copying() -> None:
        for old, new in zip(results, tensors([operation(*args, **kwargs)]), strict=True):
            old.copy_(new)

    return copying


def call_all(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def _large_products(args: Sequence[Tensor], result: Tensor, varying: Collection[int]) -> list[Call]:
    """Return a call of oneDNN for each matrix of a product's `result`, or none if it would be no quicker."""
    *added, left, right = args
    parts = [result, left, right, *(own.expand_as(result) for own in added)]
    each = zip(*parts, strict=True) if result.ndim == 3 else [parts]
    calls = [_large_product(varying, *own) for own in each]
    return list(filter(None, calls))


def _large_product(
    varying: Collection[int], result: Tensor, left: Tensor, right: Tensor, *added: Tensor
) -> Call | None:
    if not is_large(left, right):
        return None
    if place(left) not in varying and left.numel() > right.numel() and not added:
        left, right, result = right.T, left.T, result.T
    if place(right) not in varying:
        multiply = times(right, len(left))
    elif suits_onednn(left, right):
        multiply = partial(product, right=right.detach())
    else:
        return None
    left = left.detach()
    return (lambda: torch.add(multiply(left), added[0], out=result)) if added else lambda: result.copy_(multiply(left))


@cache
def _writer(operation: Any) -> tuple[Any, list[str]] | None:
    """Return the form of an operation that writes into given tensors, and their names, unless it merely copies."""
    packet = operation.overloadpacket
    for other in (getattr(packet, own) for own in sorted(packet.overloads())):
        outs = [own.name for own in other._schema.arguments if own.is_out]
        if outs and _inputs(other) == _inputs(operation) and torch.Tag.generated not in other.tags:
            return other, outs
    return None


def _inputs(operation: Any) -> list[tuple[str, str]]:
    return [(own.name, str(own.type)) for own in operation._schema.arguments if not own.is_out]
