"""A model's utility on rows that no client trained on."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsim.core.errors import RunError, blame
from fedsim.core.products import QuickLinear
from fedsim.core.tasks import Task
from fedsim.data.dataset import Rows


def utilities(
    model: nn.Module, task: Task, sets: list[Rows], metric: Callable[[Tensor, Tensor], float] | None = None
) -> list[float]:
    """Return the model's `metric` on each of the `sets`. By default that is the task's utility, such as accuracy."""
    try:
        with torch.no_grad(), QuickLinear():
            model = copy.deepcopy(model).eval()
            outputs = (_outputs(model, task, rows) for rows in sets)
            return [(metric or task.utility)(own, rows.labels) for own, rows in zip(outputs, sets, strict=True)]
    except Exception as error:
        raise RunError(f"The model failed in evaluation: {blame(error)}.") from error


def _outputs(model: nn.Module, task: Task, rows: Rows) -> Tensor:
    return torch.cat([task.condensed(model(own.inputs.clone()), own.labels) for own in rows.chunks(task.chunk)])
