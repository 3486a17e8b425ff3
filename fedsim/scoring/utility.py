"""A model's utility on rows that no client trained on."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsim.core.devices import computing_on, find_device
from fedsim.core.errors import RunError, blame
from fedsim.core.products import QuickLinear
from fedsim.core.tasks import Task
from fedsim.data.dataset import Rows


def utilities(
    model: nn.Module,
    task: Task,
    sets: list[Rows],
    metric: Callable[[Tensor, Tensor], float] | None = None,
    device: str = "cpu",
) -> list[float]:
    """Return the model's `metric` on each of the `sets`. By default that is the task's utility, such as accuracy."""
    try:
        with torch.no_grad(), QuickLinear(), computing_on(on := find_device(device)):
            model = copy.deepcopy(model).to(on).eval()
            outputs = (_outputs(model, task, rows, on) for rows in sets)
            return [(metric or task.utility)(own, rows.labels) for own, rows in zip(outputs, sets, strict=True)]
    except Exception as error:
        raise RunError(f"The model failed in evaluation: {blame(error)}.") from error


def _outputs(model: nn.Module, task: Task, rows: Rows, device: torch.device) -> Tensor:
    chunks = ((model(own.inputs.to(device, copy=True)).cpu(), own.labels) for own in rows.chunks(task.chunk))
    return torch.cat([task.condensed(*own) for own in chunks])
