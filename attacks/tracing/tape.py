"""Records a forward pass as a list of calls, so that any stretch of a model can be run on its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.attacks.tracing.intercept import DROPOUTS, Call, intercept
from fedsim.attacks.tracing.linear_layers import normalise_batch

Handler = Callable[[Call], Any]


@dataclass(frozen=True)
class _Result:
    """Stands for the result of a step, or for one `part` of it."""

    step: int
    part: int | None = None


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    return type(value)(_mapped(change, item) for item in value) if type(value) in (list, tuple) else change(value)


@dataclass(frozen=True, eq=False)
class Step:
    number: int
    call: Call
    """The call, with a stand-in for each argument that depends on the model's inputs."""
    reads: tuple[int, ...]
    """The numbers of the steps whose results it takes. The model's inputs are number 0."""
    shape: torch.Size
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """The model's parameters and buffers among the arguments, by name."""

    @property
    def normalises_batch(self) -> bool:
        return self.call.normalises_batch

    def name_of(self, argument: object) -> str | None:
        """Return the name that the model has for an `argument`, if it is a parameter or a buffer."""
        return next((key for key, value in self.parameters.items() if value is argument), None)

    def bound(self, results: dict[int, Any]) -> Call:
        """Return the call with its arguments filled in from earlier `results`."""

        def fill(value: Any) -> Any:
            if not isinstance(value, _Result):
                return value
            return results[value.step] if value.part is None else results[value.step][value.part]

        args = _mapped(fill, self.call.args)
        if self.call.in_place and args:
            args = args[0].clone(), *args[1:]
        return Call(self.call.function, args, _mapped(fill, self.call.kwargs))


class Tape:
    """The calls that a model makes on a batch of one size, with no dropout and no change of running statistics."""

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        names = {id(value): key for key, value in (*model.named_parameters(), *model.named_buffers())}
        inputs = inputs.clone()
        self.steps = [Step(0, Call(torch.clone, (), {}), (), inputs.shape)]
        self.kept: dict[int, float] = {}
        """The share that dropout kept, for each step whose result the client passed through it."""
        known = {id(inputs): (_Result(0), inputs)}  # Holding each tensor keeps its id from being used again.

        def record(call: Call) -> Any:
            reads = tuple(known[id(tensor)][0].step for tensor in call.tensors() if id(tensor) in known)
            if call.name in DROPOUTS:
                self.kept.update(dict.fromkeys(reads, 1 - call.dropout_rate()))
                return call.input
            result = _make(call, Call.__call__)
            parts = dict(enumerate(result)) if isinstance(result, list | tuple) else {None: result}
            tensors = {part: value for part, value in parts.items() if isinstance(value, Tensor)}
            if reads and tensors:
                args, kwargs = _mapped(lambda value: known.get(id(value), (value,))[0], (call.args, call.kwargs))
                own = {names[id(tensor)]: tensor for tensor in call.tensors() if id(tensor) in names}
                number, shape = len(self.steps), result.shape if None in tensors else torch.Size()
                self.steps.append(Step(number, Call(call.function, args, kwargs), reads, shape, own))
                known.update({id(value): (_Result(number, part), value) for part, value in tensors.items()})
            return result

        with torch.no_grad():
            self.outputs = intercept(model, inputs, record)
        self.end = known[id(self.outputs)][0].step
        """The step that gives the model's outputs."""

    def between(self, start: int, stop: int) -> list[Step]:
        """Return the steps after `start` on which the result of `stop` depends, with `stop` itself."""
        needed = {stop}
        for step in reversed(self.steps[start + 1 : stop + 1]):
            if step.number in needed:
                needed.update(step.reads)
        return [step for step in self.steps[start + 1 : stop + 1] if step.number in needed]

    def cuts(self) -> Iterator[int]:
        """Yield the steps through whose results alone the outputs depend on the inputs, from the last to the first."""
        lowest = self.end
        for step in reversed(self.between(0, self.end)):
            if step.number == lowest and step.shape:
                yield step.number
            lowest = min(lowest, *step.reads)
        yield 0

    def run(self, value: Tensor, start: int, stop: int, handle: Handler = Call.__call__) -> dict[int, Tensor]:
        """Return the results of the steps up to `stop`, as `handle` makes them from the `value` of the cut `start`."""
        results = {start: value}
        for step in self.between(start, stop):
            results[step.number] = _make(step.bound(results), handle)
        return results

    def readers(self, number: int) -> list[Step]:
        return [step for step in self.steps if number in step.reads]


def _make(call: Call, handle: Handler) -> Any:
    if call.normalises_batch:
        return normalise_batch(call)
    if call.name == "view" and not call.input.is_contiguous():
        return Call(call.function, (call.input.contiguous(), *call.args[1:]), call.kwargs)()
    return handle(call)
