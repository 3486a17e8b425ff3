"""The optimisation loop that every matching attack shares."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.recording import Recording

Optimizer = Literal["adam", "signed", "lbfgs"]

SOLVED = 1e-7
"""A misfit this small is float32 rounding, so the search stops once it stays there."""
_CALM_STEPS = 10
"""The number of steps in a row for which the misfit must stay below `SOLVED`."""
_WARM_UP = 2
"""The steps before the first is recorded. They make masks and fill caches, which later steps do not."""
_MIN_STAGE_STEPS = 25
"""The fewest steps that a recording serves, since making it costs as much as four."""
_REPLAY_ERROR = 0.2
"""The most that a replay's gradient may be off. Rounding flips a few masks, but a wrong replay is off by about 1."""
_MIN_STAGES, _MAX_STAGES = 3, 32
"""A search with fewer stages is not recorded: its schedule would be too coarse."""
_STAGE_STEPS = 50
"""The number of steps in one stage of L-BFGS."""


@dataclass(frozen=True)
class Variable:
    value: Tensor
    lr: float
    project: Callable[[Tensor], object] = lambda value: None
    """The function that moves the value, in place, back into its feasible set."""
    signed: bool = False
    momentum: float = 0.9


def anneal(ends: tuple[float, float], progress: float) -> float:
    """Return the value at `progress` on the way from the first end to the second, by equal ratios."""
    return ends[0] * math.pow(ends[1] / ends[0], progress)


def onto_simplex(rows: Tensor) -> None:
    """Move each row, in place, to the nearest point whose entries are not negative and add up to 1."""
    ordered = rows.sort(dim=1, descending=True).values
    levels = (ordered.cumsum(1) - 1) / torch.arange(1, rows.shape[1] + 1, device=rows.device)
    rows.sub_(levels.amax(1, keepdim=True)).clamp_(min=0)


LossFunction = Callable[[float], tuple[Tensor, Tensor]]
"""A function from progress in [0, 1] to the loss and the misfit without priors, each with one entry a restart."""


class _Measured(NamedTuple):
    misfit: Tensor
    gradients: Sequence[Tensor]


class _Adam:
    """Takes steps of Adam in place.

    The step is written out, because torch's takes 1.2 to 1.8 times as long at these sizes, and its class imports the
    compiler, which costs every process two seconds. Its fused kernel is as quick, but is silently wrong where a
    gradient's strides differ from its value's, as they do behind channels-last convolutions.
    """

    def __init__(self, objective: LossFunction, variables: Sequence[Variable]) -> None:
        self.objective, self.variables = objective, variables
        self.values = [variable.value.requires_grad_() for variable in variables]
        self.means, self.squares = ([torch.zeros_like(value) for value in self.values] for _ in range(2))
        self.lengths = [value.new_zeros(()) for value in self.values]
        """The length of each variable's next step. They are tensors, so that a recorded step follows the schedule."""

    def schedule(self, step: int, progress: float) -> None:
        rate = (1 + math.cos(math.pi * progress)) / 2 * math.sqrt(1 - 0.99 ** (step + 1))
        for variable, length in zip(self.variables, self.lengths, strict=True):
            length.fill_(rate * variable.lr / (1 - variable.momentum ** (step + 1)))

    def measure(self, progress: float) -> _Measured:
        loss, misfit = self.objective(progress)
        return _Measured(misfit.detach(), torch.autograd.grad(loss.sum(), self.values, materialize_grads=True))

    def step(self, progress: float) -> _Measured:
        """Take a step, and return what was measured before it."""
        measured = self.measure(progress)
        with torch.no_grad():
            for parts in zip(self.variables, measured.gradients, self.means, self.squares, self.lengths, strict=True):
                variable, gradient, mean, square, length = parts
                gradient = gradient.sign() if variable.signed else gradient
                mean.lerp_(gradient, 1 - variable.momentum)
                square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
                variable.value.addcdiv_(mean * length, square.sqrt().add_(1e-15), value=-1)
                variable.project(variable.value)
        return measured

    def agrees_with(self, recording: Recording[_Measured], progress: float) -> bool:
        """Return whether a replay has the gradients of the objective itself, since a user's model may do anything."""
        state = [*self.values, *self.means, *self.squares]
        saved, expected = [own.detach().clone() for own in state], self.measure(math.nextafter(progress, 0)).gradients
        try:
            pairs = zip(recording().gradients, expected, strict=True)
            return all((found - own).norm() <= _REPLAY_ERROR * own.norm() for found, own in pairs)
        except (RuntimeError, TypeError, ValueError):
            return False
        finally:
            for own, before in zip(state, saved, strict=True):
                own.detach().copy_(before)


def minimise(
    objective: LossFunction, variables: Sequence[Variable], steps: int, deadline: Deadline, *, replay: bool = False
) -> None:
    """Run Adam in place, on a cosine schedule. If time runs out sooner than steps do, progress follows the clock.

    With `replay`, a step is recorded at the start of each stage of the search, for the progress of the stage's middle,
    and then repeated. The objective must then keep whatever changes from step to step in tensors, and change it in
    place.
    """
    adam, recording, span = _Adam(objective, variables), None, deadline.left
    restless = stage_end = 0
    for step in range(steps):
        progress = step / steps if span == math.inf else max(step / steps, 1 - deadline.left / (span + 1e-9))
        if progress >= 1 or (span < math.inf and step and progress + progress / step > 1 + 1e-9):  # no time for another
            deadline.note_stop(step, steps)
            break
        adam.schedule(step, progress)
        if not replay or step < _WARM_UP or steps < _MIN_STAGES * _MIN_STAGE_STEPS:
            misfit = adam.step(progress).misfit
        elif recording and step < stage_end:
            misfit = recording().misfit
        else:
            pace = progress / step
            stage_end = step + max(_MIN_STAGE_STEPS, round(1 / _MAX_STAGES / pace))
            middle, recording = (progress + min(1.0, pace * stage_end)) / 2, None  # frees the last one's tensors
            recording = Recording(functools.partial(adam.step, middle), [*adam.values, *adam.lengths])
            misfit = recording.result.misfit.clone()
            replay = recording.replayable and (step > _WARM_UP or adam.agrees_with(recording, middle))
        if misfit.is_cpu or step % _CALM_STEPS == 0:  # each look makes a GPU wait
            finite = [value for value in misfit.flatten().tolist() if math.isfinite(value)]
            restless = restless if finite and min(finite) < SOLVED else step
            if not finite or step - restless >= _CALM_STEPS:
                break


def minimise_lbfgs(objective: LossFunction, variables: Sequence[Variable], steps: int, deadline: Deadline) -> None:
    """Run L-BFGS in place, in stages. Within a stage the loss stays one function, as a line search needs."""
    values = [variable.value.requires_grad_() for variable in variables]
    stages = max(1, steps // _STAGE_STEPS)

    def evaluate(progress: float, unit: float) -> Tensor:
        if deadline.passed(round(progress * steps), steps):
            raise TimeoutError
        loss = objective(progress)[0].sum() / unit
        for value, gradient in zip(values, torch.autograd.grad(loss, values, materialize_grads=True), strict=True):
            value.grad = gradient.contiguous()
        return loss.detach()

    for stage in range(stages):
        budget, unit = steps // stages, abs(objective(stage / stages)[0].sum().item())
        if not unit > SOLVED or deadline.passed(stage * budget, steps):
            break
        optimizer = torch.optim.LBFGS(values, 1, budget, budget, history_size=20, line_search_fn="strong_wolfe")
        with contextlib.suppress(TimeoutError):
            optimizer.step(functools.partial(evaluate, stage / stages, unit))
        with torch.no_grad():
            for variable in variables:
                variable.project(variable.value)
