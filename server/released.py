"""Works out the step of a round from consecutive released models, as anyone who receives them can.

Under FedAvg the step is their difference ``Δ``. Under FedSGD with SGD the mean gradient is
``(momentum × Δ_before - Δ) / lr - weight_decay × weights``. Either has the rounding of float32 weights in it. Adam on
the server mixes the gradients of all rounds so far, and there the step is left as ``Δ``. The optimiser of a Flower
strategy is undone where that is known.
"""

from collections import deque
from dataclasses import replace

from torch import nn

from fedsim.config import Federation
from fedsim.core.frozen import changing_state
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.tensors import Tensors, floating, norm, separate
from fedsim.server.server_optimizer import Undo

MAX_ERROR = 0.01
"""A step that is further from the mean of the updates, as a share of its norm, does not show that mean."""


class ReleasedModels:
    """This holds the last two released models, beginning with the initial one."""

    def __init__(self, model: nn.Module, settings: Federation, undo: Undo | None = None) -> None:
        self._undo, self._undone = undo, Tensors()
        self._settings, self._states = settings, deque([separate(changing_state(model))], maxlen=2)
        self._earlier: Tensors = {}
        """Each tensor's last step before this round's, which momentum repeats in part. An empty round takes none."""
        self._parameters = dict(model.named_parameters())
        self._keys = [*self._parameters, *(key for key, _ in model.named_buffers())]

    def add(self, model: nn.Module, server_round: int = 0) -> None:
        if self._settings.momentum and self._settings.one_batch:
            steps = {key: value - self._states[0][key] for key, value in floating(self._states[-1]).items()}
            self._earlier |= {key: step for key, step in steps.items() if step.any()}
        self._states.append(separate(changing_state(model)))
        if self._undo:
            steps = {key: value - self.before[key] for key, value in floating(self._states[-1]).items()}
            moved = any(step.any() for step in steps.values())  # or the optimiser did not run
            self._undone = {key: self._undo(server_round, key, step) for key, step in steps.items() if moved}

    def shows(self, mean: Tensors) -> bool:
        """Return whether the last `step` is the true `mean`. This only keeps a strategy from credit."""
        step, keys = self.step(), [key for key in mean if key in self._parameters]
        error = norm({key: mean[key] - step.get(key, 0.0) for key in keys})
        return error <= MAX_ERROR * norm({key: mean[key] for key in keys})

    @property
    def before(self) -> Tensors:
        """The weights with which the last round began."""
        return self._states[-2]

    def step(self) -> Tensors:
        """Return the last round's step, without the tensors that did not move."""
        settings, before, after = self._settings, self.before, floating(self._states[-1])
        step = {key: change for key in self._keys if key in after and (change := after[key] - before[key]).any()}
        if self._undo:
            return {key: self._undone[key] for key in self._keys if key in self._undone and self._undone[key].any()}
        if settings.one_batch and settings.optimizer == "sgd":
            for key in step.keys() & self._parameters:
                velocity = settings.momentum * self._earlier.get(key, 0.0)
                step[key] = (velocity - step[key]) / settings.lr - settings.weight_decay * before[key]
        return step

    def describe(self, seen: Observation) -> Observation:
        """Correct the metadata of `seen`, a `step` that is described as the mean of the clients' updates."""
        settings, known = self._settings, seen.protocol
        if not settings.one_batch:  # a clip came before the step was rounded to the weights, as under DP-SGD
            effects = (
                effect.model_copy(update={"in_optimizer": True}) if effect.preserves_scale is False else effect
                for effect in known.effects or ()
            )
            return replace(seen, protocol=known.model_copy(update={"effects": tuple(effects)}))
        if settings.optimizer == "sgd":
            return seen
        steps = 1 if known.round == 1 else None  # the defenses acted before Adam, so their effects are not the step's
        adam = UpdateMetadata(
            sends="difference", round=known.round, samples=known.samples, steps=steps, **settings.optimizing()
        )
        return replace(seen, protocol=adam)
