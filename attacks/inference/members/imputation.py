"""What a hidden column or label is likely to be, from the reference alone: the attack's prior and its baseline."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsim.attacks.inference.members.training import Trainer, forward_cost, losses, predict
from fedsim.core.local_training import LocalTraining
from fedsim.core.observation import Observation
from fedsim.core.tasks import Classification, Task
from fedsim.core.transcript import Reference

WIDTH = 128
"""The units of the hidden layer that imputes a column."""
BATCH = 64
STEPS = 1000
"""The most steps of training."""
PATIENCE = 4
"""Training ends after so many checks in a row at which the loss on held-out records has not fallen."""
WORK = 5e11
"""The most multiplications in training."""


def column_chances(known: Tensor, values: Tensor, classes: int, asked: Tensor) -> Tensor:
    """Return the chance of each of so many `classes` for the rows `asked`, from `known` rows with these `values`."""
    model = nn.Sequential(nn.Linear(known.shape[1], WIDTH), nn.ReLU(), nn.Linear(WIDTH, max(2, classes)))
    mean, spread = known.mean(0), known.std(0).nan_to_num(1.0).clamp(min=1)
    task = Classification(None, nn.functional.cross_entropy)
    trained = _fitted(model, task, Reference((known - mean) / spread, values), 3e-3)
    return predict(trained, (asked - mean) / spread)[:, :classes].softmax(1)


def label_chances(seen: Observation, reference: Reference, options: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit the first model to the reference, and return a function from inputs to the chance of each option."""
    task = seen.task
    trained = _fitted(seen.model, task, reference, 1e-3)
    temperature = 1.0 if task.softmax else 2 * losses(trained, task, reference).mean().item() + 1e-6

    def chances(inputs: Tensor) -> Tensor:
        outputs = predict(trained, inputs)
        each = [task.loss(outputs, option.expand(len(inputs), *option.shape), per_sample=True) for option in options]
        return (torch.stack(each, 1).nan_to_num(1e6, 1e6) / -temperature).softmax(1)

    return chances


def _fitted(model: nn.Module, task: Task, records: Reference, lr: float) -> nn.Module:
    """Train a copy of `model` by Adam, and return it as it was when it did best on a held-out fifth of the records."""
    held = torch.arange(len(records.labels)) % 5 == 4
    if not held.any():
        return model
    trainer = Trainer(
        model,
        task,
        records.take(~held),
        LocalTraining(optimizer="adam", lr=lr),
        BATCH,
    )
    check = Reference(records.inputs[held][:1000], records.labels[held][:1000])
    steps = min(STEPS, math.ceil(WORK / (4 * BATCH * forward_cost(model, records.inputs[:2]))))
    between = min(25, max(5, len(held) // BATCH))
    best, least, waited = model, math.inf, 0
    for _ in range(math.ceil(steps / between)):
        trainer.train(between)
        waited += 1
        if (loss := losses(trainer.model, task, check).mean().item()) < least:
            best, least, waited = copy.deepcopy(trainer.model), loss, 0
        if waited == PATIENCE:
            break
    return best
