"""The metrics that ``scoring.metric`` names, as scikit-learn computes them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.columns import Number
from fedsim.core.errors import InputError
from fedsim.core.results import PERPLEXITY, Utility
from fedsim.core.tasks import Classification, MultiLabel, Regression, Task
from fedsim.scoring.intervals import mean_interval

_OFFERED: dict[Callable[..., float], tuple[str, ...]] = {
    Classification.utility: ("accuracy", "balanced_accuracy", "auc", "f1"),
    MultiLabel.utility: ("auc", "f1"),
    Regression.utility: ("r2", "rmse"),
}
"""The metrics of the tasks with each of these utilities. The first is that utility itself.

A task with a utility of its own reads its outputs in its own way, so none of the metrics applies to it.
"""


def own_utility(task: Task, values: Sequence[float], targets: Tensor) -> Utility:
    """Return a policy's utility by the task's own measure, from its value in each repeat."""
    metric = _OFFERED.get(type(task).utility, (task.utility_name,))[0]
    figures = np.array([np.mean(values), task.baseline(targets), *(mean_interval(values) or ())])
    mean, constant, *ends = (1 / figures.clip(min=1e-30) if metric == PERPLEXITY else figures).tolist()
    return Utility(metric=metric, value=mean, baseline=constant, interval=(min(ends), max(ends)) if ends else None)


def chosen_utility(metric: str, task: Task, values: Sequence[float], targets: Tensor) -> Utility:
    """Return a policy's utility by ``scoring.metric``, from its value in each repeat."""
    within = {"r2": (-np.inf, 1.0), "rmse": (0.0, np.inf)}.get(metric, (0.0, 1.0))
    mean, interval = float(np.mean(values)), mean_interval(values, within)
    return Utility(metric=metric, value=mean, baseline=baseline(metric, task, targets), interval=interval)


def check_metric(metric: str, task: Task, targets: Tensor) -> None:
    """Refuse a metric that does not fit the task, or that these held-out `targets` leave undefined."""
    if metric not in (offered := _OFFERED.get(type(task).utility, ())):
        advice = f"Choose {' or '.join(offered)}" if offered else f"Remove it, and {task.utility_name} is used"
        raise InputError(f"scoring.metric = {metric!r} does not fit this task. {advice}.")
    if metric not in ("accuracy", "rmse") and len(targets.unique(dim=0)) < 2:
        raise InputError(f"scoring.metric = {metric!r} is undefined, since all the held-out rows have the same label.")


def measure(metric: str, task: Task, outputs: Tensor, targets: Tensor) -> float:
    """Return the `metric` of a model's outputs. An output that is not finite counts as zero, which says nothing."""
    outputs = outputs.double().nan_to_num(0.0, 0.0, 0.0)
    if isinstance(task, Regression):
        return _of_numbers(metric, task, outputs[:, 0].numpy(), targets.double().numpy())
    if targets.ndim == 1 and outputs.shape[1] > 1:
        scores, decisions = outputs.log_softmax(1), outputs.argmax(1)
    else:
        decisions = (outputs > _threshold(task, outputs.shape[1])).long().view_as(targets)
        scores = torch.cat([-outputs, outputs], 1) if targets.ndim == 1 else outputs
    if metric == "auc":
        return _auc(scores.numpy(), targets.long().numpy())
    return _of_decisions(metric, decisions.numpy(), targets.long().numpy())


def baseline(metric: str, task: Task, targets: Tensor) -> float:
    """Return the `metric` of the best constant guess."""
    if isinstance(task, Regression):
        true = targets.double().numpy()
        return _of_numbers(metric, task, np.full_like(true, true.mean()), true)
    if metric == "auc":
        return 0.5
    labels = targets.long().numpy()
    counts = np.bincount(labels) if labels.ndim == 1 else None
    constants = [1] if counts is None else [counts.argmax(), _rarest(labels)]
    return max(_of_decisions(metric, np.full_like(labels, constant), labels) for constant in constants)


def _of_numbers(metric: str, task: Task, guessed: NDArray[Any], true: NDArray[Any]) -> float:
    from sklearn.metrics import r2_score, root_mean_squared_error  # slow, so only when asked for

    unit = task.target.std if isinstance(task.target, Number) else 1.0
    return float(r2_score(true, guessed) if metric == "r2" else unit * root_mean_squared_error(true, guessed))


def _of_decisions(metric: str, guessed: NDArray[Any], true: NDArray[Any]) -> float:
    """F1 is that of the rarer of two classes. Of more classes or of labels, it is the mean over those that occur."""
    from sklearn.metrics import accuracy_score, f1_score, recall_score

    if metric == "accuracy":
        return float(accuracy_score(true, guessed))
    present = np.unique(true) if true.ndim == 1 else np.flatnonzero(true.any(0))
    if metric == "balanced_accuracy":
        return float(recall_score(true, guessed, labels=present, average="macro"))
    counted = [_rarest(true)] if true.ndim == 1 and len(present) == 2 else present
    return float(f1_score(true, guessed, labels=counted, average="macro", zero_division=0.0))


def _auc(scores: NDArray[Any], true: NDArray[Any]) -> float:
    """Return the mean AUC of each class or label against the rest, over those that some rows have and some lack."""
    from sklearn.metrics import roc_auc_score

    having = true[:, None] == np.arange(scores.shape[1]) if true.ndim == 1 else true > 0
    mixed = np.flatnonzero(having.any(0) & ~having.all(0))
    return float(np.mean([roc_auc_score(having[:, column], scores[:, column]) for column in mixed]))


def _rarest(labels: NDArray[Any]) -> int:
    """Return the class that the fewest rows have. Of equally rare ones it is the last."""
    classes, counts = np.unique(labels, return_counts=True)
    return int(classes[counts == counts.min()][-1])


def _threshold(task: Task, width: int) -> float:
    """Return the output above which the answer is yes: 0.5 if the loss takes probabilities, and otherwise 0."""
    no, yes = (task.loss(torch.full((2, width), 0.25), torch.full((2, *task.target_shape), n)) for n in (0, 1))
    return 0.5 if no < yes else 0.0
