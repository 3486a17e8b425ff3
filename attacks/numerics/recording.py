"""Records the kernels that one step of a search calls, and replays them without the model's code or autograd.

A step on a small model spends most of its time in Python and in building graphs. But every step calls the same kernels
on tensors of the same shapes. So the tensors of one step are kept, and a replay writes each kernel's result into its
old place, as a CUDA graph does. Views then need no call at all, and neither does whatever stays constant or goes
unused.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from fedsim.attacks.numerics.kernels import Call, Kernel, call_all, place, repeater, tensors

T = TypeVar("T")

MAX_BYTES = 2**27
"""The most memory that the tensors of a recorded step may take. A larger step spends its time in arithmetic anyway."""
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
"""The methods that hand a tensor's values to Python without calling a kernel."""


class Recording(Generic[T]):
    """A step that has run once. Calling it runs it again, on whatever the `changing` tensors hold by then.

    Python's numbers and branches stay as they were. So a step is not `replayable` if it reads a value that can change.
    Neither is one that draws random numbers, or is large. A replay overwrites the tensors of the `result`.
    """

    def __init__(self, step: Callable[[], T], changing: Iterable[Tensor]) -> None:
        with _Recorder() as recorder, _Reads(recorder.read):
            self.result = step()
        varying = _varying(recorder.kernels, changing)
        self.replayable = recorder.regular and varying.isdisjoint(map(place, recorder.read))
        kernels = _needed(recorder.kernels, varying, tensors([self.result])) if self.replayable else []
        self._calls: list[Call] = []
        with torch.inference_mode():
            for occasion, group in groupby(kernels, recorder.occasions.get):
                calls = [repeater(kernel, varying) for kernel in group]
                self._calls += [partial(occasion, partial(call_all, calls))] if occasion else calls

    def __call__(self) -> T:
        with torch.inference_mode():
            call_all(self._calls)
        return self.result


class Occasionally:
    """Does a part of a step in the second step and then once in each `period`, whether the step is replayed or not."""

    def __init__(self, period: int) -> None:
        self.period, self._steps = period, 0

    def __call__(self, work: Call) -> None:
        self._steps += 1
        if isinstance(recorder := _get_current_dispatch_mode(), _Recorder):
            first = len(recorder.kernels)
            work()
            recorder.occasions |= dict.fromkeys(recorder.kernels[first:], self)
        elif (self._steps - 2) % self.period == 0:
            work()


class _Kind(NamedTuple):
    is_view: bool
    reshapes: bool
    """Whether it changes a tensor's shape or strides in place."""
    written: list[tuple[int, str]]
    """The position and the name of each argument that the operation changes."""
    reads_values: bool
    """Whether it returns a number, or a tensor whose shape depends on the values."""
    irregular: bool
    """Whether it draws random numbers, or keeps a workspace for its derivative as oneDNN's LSTM does."""


@cache
def _kind(operation: Any) -> _Kind:
    tags, arguments = set(operation.tags), enumerate(operation._schema.arguments)
    return _Kind(
        operation.is_view or operation is torch.ops.aten._unsafe_view.default,
        torch.Tag.inplace_view in tags,
        [(position, own.name) for position, own in arguments if own.alias_info and own.alias_info.is_write],
        not tags.isdisjoint({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
        torch.Tag.nondeterministic_seeded in tags or operation is torch.ops.aten.mkldnn_rnn_layer.default,
    )


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor has memory of its own for each entry, unlike a sparse one or autograd's zeros."""
    return tensor.layout == torch.strided and not tensor._is_zerotensor()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[Kernel] = []
        self.read: list[Tensor] = []
        """The tensors whose values Python has seen."""
        self.occasions: dict[Kernel, Occasionally] = {}
        self.regular, self._bytes = True, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, and guard every call against it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind(func)
        if kind.reshapes:  # the kernels before must keep the shape that they knew
            for kernel in self.kernels:
                kernel.part_from(args[0])
        result = func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:  # a tensor of Python's numbers, which the step may write over
            func, args, kind = torch.ops.aten.clone.default, (result.clone(),), _kind(torch.ops.aten.clone.default)
        if kind.is_view or kind.reshapes or not self.regular:
            return result
        if kind.irregular or not all(map(_is_plain, tensors((*args, result)))):
            self._give_up()
            return result
        if func is torch.ops.aten.index.Tensor:  # only a mask decides the result's shape
            self.read += [own for own in tensors(args[1]) if own.dtype == torch.bool]
        elif kind.reads_values:
            self.read += tensors(args)
        changed = [args[position] if position < len(args) else kwargs.get(name) for position, name in kind.written]
        self.kernels.append(kernel := Kernel(func, args, kwargs, tensors(changed or [result]), bool(changed)))
        self._bytes += 0 if changed else sum(own.nbytes for own in kernel.results)
        if self._bytes > MAX_BYTES:
            self._give_up()
        return result

    def _give_up(self) -> None:
        self.regular, self.kernels, self.read[:] = False, [], []


class _Reads(TorchFunctionMode):
    def __init__(self, read: list[Tensor]) -> None:
        super().__init__()
        self.read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            self.read.append(args[0])
        return func(*args, **kwargs or {})


def _varying(kernels: Sequence[Kernel], changing: Iterable[Tensor]) -> set[int]:
    """Return the places whose values may differ in the next step, or must be set again since it writes over them."""
    varying = set(map(place, changing)).union(*(kernel.writes for kernel in kernels if kernel.in_place))
    for kernel in kernels:
        if not varying.isdisjoint(kernel.reads):
            varying |= kernel.writes
    return varying


def _needed(kernels: Sequence[Kernel], varying: set[int], results: Iterable[Tensor]) -> list[Kernel]:
    """Return the kernels whose results can change, and reach the `results` or a tensor that was there before."""
    made = set[int]().union(*(kernel.writes for kernel in kernels if not kernel.in_place))
    wanted, kept = set(map(place, results)) | (varying - made), []
    for kernel in reversed(kernels):
        if not (wanted.isdisjoint(kernel.writes) or varying.isdisjoint(kernel.writes)):
            wanted |= kernel.reads
            kept.append(kernel)
    return kept[::-1]
