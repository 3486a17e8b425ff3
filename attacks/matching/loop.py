"""Gradient matching moves dummy inputs, and their labels, until their update is the observed one.

DLG (Zhu et al., 2019) minimises the squared distance by L-BFGS. Inverting Gradients (Geiping et al., 2020) minimises
``1 - cos(∇loss(X, y), G)`` plus total variation by signed Adam within a box, which is the default here. Both need only
the update and a model that can be differentiated twice.

We depart from them in three ways. The prior's weight follows the misfit, so it needs no tuning. ReLU masks get a
sigmoid's derivative. Where the labels' counts are in doubt, the output deltas are the unknowns.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.attacks.analysis.estimate import GradientEstimate, Noise, Rounds
from fedsim.attacks.analysis.label_recovery import output_layer, solve_deltas
from fedsim.attacks.analysis.targets import (
    FreeDeltas,
    OwnInputs,
    SoftLabels,
    TargetModel,
    guess_targets,
    seems_reversed,
    target_model,
)
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.matching.objectives.distance import Distance, Misfit
from fedsim.attacks.matching.objectives.local_training import Replay
from fedsim.attacks.matching.objectives.trajectory import Trajectory, TrajectorySettings, has_trajectory
from fedsim.attacks.matching.parts import Objective, Prior
from fedsim.attacks.matching.priors.batch_norm import BatchStatistics
from fedsim.attacks.matching.priors.hulls import Hulls, hull_layers
from fedsim.attacks.method import Method, Momentum, Schedule, tunable
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Optimizer, Variable, anneal, minimise, minimise_lbfgs
from fedsim.attacks.tracing.surrogate_gradients import Softness
from fedsim.core.columns import Inputs
from fedsim.core.errors import AttackError


@tunable
class Matching(Method):
    """Matches gradients from a random start, or from another method's guess."""

    name = "gradient"
    distance: ClassVar[Distance] = "cosine"

    optimizer: Optimizer = "signed"
    """Adam on the gradient's sign, plain Adam, or L-BFGS, which suits smooth models."""
    per_layer: bool = False
    """Whether every layer has the same say, whatever the size of its gradient."""
    labels: Literal["auto", "free", "joint", "counts"] = "auto"
    """The unknowns for the labels: the output deltas, or labels on the simplex, or none if their counts are kept.

    `auto` keeps the counts where they are sure, which converges fastest, and otherwise frees the deltas.
    """
    restarts: PositiveInt = 1
    """The number of searches, of which the one with the lowest cost is kept."""
    masked: bool = True
    """Whether pruned and quantised entries are matched as the intervals that they are."""
    tv: NonNegativeFloat | None = None
    """A fixed weight for the prior. By default it follows the misfit and the noise."""
    local_steps: Literal["trajectory", "midpoint", "unroll"] = "trajectory"
    """The way to match a FedAvg difference: at points along the way, as one gradient halfway, or by a replay."""
    hull: Literal["none", "auto", "affine", "linear"] = "none"
    """The hulls that the layers' inputs are pulled toward. `auto` takes the affine ones if some layer's is clean."""
    partial_samples: PositiveInt | None = None
    """The number of dummies where more than 512 samples are behind the update. By default it is 512."""
    lr: NonNegativeFloat = 0.3
    """The learning rate of the inputs."""
    momentum: Momentum = 0.6
    """The inputs' momentum. With so short a memory, the jitter of flipping ReLU masks works like annealing."""
    start_spread: NonNegativeFloat = 0.5
    """The standard deviation of the inputs at a random start."""
    label_lr: NonNegativeFloat = 0.02
    """The learning rate of labels on the simplex."""
    delta_lr: NonNegativeFloat = 0.1
    """The learning rate of free output deltas."""
    prior_per_misfit: Schedule = (0.6, 0.1)
    """The prior's weight for each unit of misfit that noise does not explain, from the first step to the last."""
    warm_prior_per_misfit: PositiveFloat = 0.02
    """The prior's weight for each unit of misfit, after a start that is already near the truth."""
    prior_rate: NonNegativeFloat = 1.0
    """The β of the prior ``exp(-β × penalty)`` on each input value."""
    mask_width: Schedule = (0.5, 0.05)
    """The `Softness.width` of the ReLU masks, from the first step to the last."""
    mask_gain: Schedule = (0.04, 0.005)
    """The `Softness.gain` of the masks on a clean update, from the first step to the last.

    With more, the search fits the masks with artefacts. Noise raises it toward 1.
    """
    statistics_weight: NonNegativeFloat = 0.1
    """The weight of the misfit of BatchNorm's running statistics."""
    hull_weight: NonNegativeFloat = 0.2
    """The weight of the distance of the layers' inputs from their hulls."""
    trajectory: TrajectorySettings = TrajectorySettings()
    """The settings that hold where a trajectory is matched."""

    @property
    def title(self) -> str:
        return f"{self.name} matching"

    def run(self, rounds: Rounds, deadline: Deadline, start: Candidate | None = None) -> Candidate:
        return self.match(rounds, deadline, start)

    def dummies(self, estimate: GradientEstimate) -> int:
        """Return the number of samples to search for."""
        return (estimate.exceeds_max_batch and self.partial_samples) or estimate.samples

    def match(self, rounds: Rounds, deadline: Deadline, start: Candidate | None = None, samples: int = 0) -> Candidate:
        """Return the best of the restarts, each of as many dummies as `start` has, or else of `samples` if given."""
        first, settings = rounds[0], self._fitted(rounds[0])
        samples = len(start.inputs) if start else samples or self.dummies(first)
        if not start and seems_reversed(first):
            rounds = [_the_right_way_round(first, deadline.share(0.15)), *rounds[1:]]
        apart = first.structure.others or first.structure.batch_statistics or (self.masked and first.intervals)
        apart = apart or settings.local_steps != "midpoint" or self.optimizer == "lbfgs"
        found: list[Candidate] = []
        for restarts, share in deadline.among([1] * self.restarts if apart else [self.restarts]):
            found += _Search(settings, rounds, samples, restarts, start).run(share)
        if not found:
            raise AttackError("the attack's loss turned NaN or infinite")
        return min(found, key=lambda candidate: candidate.cost)

    def refine(self, rounds: Rounds, deadline: Deadline, start: Candidate, lr_scale: float) -> Candidate:
        """Match gradients from `start`, for half the usual steps and at this share of the learning rate."""
        return self.match(rounds, deadline.with_steps(deadline.steps / 2), replace(start, warm_start_lr_scale=lr_scale))

    def _fitted(self, estimate: GradientEstimate) -> Self:
        """Return these settings with `hull` and `local_steps` as they turn out for this update."""
        hull, local_steps = self.hull, self.local_steps
        if hull == "auto":
            clean = not estimate.intervals and any(estimate.spectrum(layer).clean for layer in hull_layers(estimate))
            hull = "affine" if clean else "none"
        possible = {
            "trajectory": self.distance == "cosine" and self.masked and not self.per_layer and has_trajectory(estimate),
            "unroll": target_model(estimate) is SoftLabels,
        }
        return replace(self, hull=hull, local_steps=local_steps if possible.get(local_steps) else "midpoint")


def _the_right_way_round(estimate: GradientEstimate, deadline: Deadline) -> GradientEstimate:
    """Return the estimate, negated if that fits clearly better.

    A weight difference is easily passed for a gradient, and real labels fit only one of the two signs.
    """
    brief, signs = Matching(labels="joint", local_steps="midpoint"), [estimate, estimate.negated()]
    shares = deadline.with_steps(min(max(deadline.steps // 16, 20), 60)).among(signs)
    given, opposite = (_Search(brief, [signed], estimate.samples).run(share) for signed, share in shares)
    if given and opposite and opposite[0].cost < 0.7 * given[0].cost:
        deadline.note("The update has the sign of a weight difference, not of a gradient, so it was negated.")
        return signs[1]
    return estimate


class _Round:
    """Holds one update's parts in a search: its objective, and its priors with their weights."""

    def __init__(self, settings: Matching, estimate: GradientEstimate, batch: int, restarts: int) -> None:
        self.estimate, self.network = estimate, estimate.network(batch)
        options: dict[str, Any] = {key: getattr(settings, key) for key in ("distance", "per_layer", "masked")}
        objectives: dict[str, Callable[[], Objective]] = {
            "midpoint": lambda: Misfit(estimate, self.network, restarts, **options),
            "trajectory": lambda: Trajectory(estimate, self.network, settings.trajectory),
            "unroll": lambda: Replay(estimate.observation),
        }
        self.objective = objectives[settings.local_steps]()
        self.priors: list[tuple[float, Prior]] = []
        self.guides: list[tuple[float, Prior]] = []
        """The priors that only some searches have. They are no part of the cost, which must be comparable."""
        if settings.local_steps != "unroll":
            self.priors.append((settings.statistics_weight, BatchStatistics(estimate)))
            if settings.hull != "none" and settings.hull_weight:
                self.guides.append((settings.hull_weight, Hulls(estimate, restarts, affine=settings.hull == "affine")))
        self.precision = math.sqrt(1 - estimate.noise_share) * estimate.entries / max(estimate.noise_share, 1e-12)
        """Under Gaussian noise, the negative log-likelihood is this times the cosine misfit."""


class _Search:
    """Runs restarts side by side, as one large batch."""

    def __init__(
        self, settings: Matching, rounds: Rounds, samples: int, restarts: int = 1, start: Candidate | None = None
    ) -> None:
        self.settings, self.samples, self.restarts, self.start = settings, samples, restarts, start
        self.feasible = rounds[0].feasible
        if start:
            self.inputs = self.feasible.project(torch.cat([start.inputs] * restarts))
        else:
            self.inputs = self.feasible.start(restarts * samples, settings.start_spread)
        self.rounds = [_Round(settings, estimate, len(self.inputs), restarts) for estimate in rounds]
        self.targets = self._first_targets()
        self.inputs.requires_grad_()

        self.noise, precision = min(own.noise_share for own in rounds), sum(part.precision for part in self.rounds)
        noisy = self.noise > Noise.NEGLIGIBLE
        self.weights = [part.precision / precision if noisy else 1 / len(rounds) for part in self.rounds]
        self.floor = sum(weight * own.true_misfit for weight, own in zip(self.weights, rounds, strict=True))
        """The misfit of the truth itself."""
        self.least_prior = settings.prior_rate * self.inputs.numel() / restarts / precision
        """The prior's weight in the posterior."""
        self.rates, self.least_gain, self.crowding = settings.prior_per_misfit, 0.0, 1.0
        """`crowding` is a factor on the prior: the more unknowns for each entry, the more they fit our errors."""
        if settings.local_steps == "trajectory":
            along = settings.trajectory
            self.rates, self.least_gain = along.prior_per_misfit, along.least_mask_gain
            if rounds[0].normalised:  # what passes for noise is mostly Adam's division
                self.floor = self.noise = 0.0
                self.crowding = min(max(self.inputs.numel() / rounds[0].entries / along.usual_crowding, 0.3), 2.0)
        if start and start.warm_start_lr_scale < 0.3:
            self.rates = settings.warm_prior_per_misfit, settings.warm_prior_per_misfit
        self._excess = -1.0, torch.zeros(1)

    def _first_targets(self) -> list[TargetModel]:
        """Return the targets to start from for each round. Rounds share labels, but each has its own output deltas."""
        estimate, network, start = self.rounds[0].estimate, self.rounds[0].network, self.start
        settings, mode = self.settings, self.settings.labels
        with torch.no_grad():
            passes = [part.network.forward(self.inputs) for part in self.rounds]  # also makes the dropout masks
        if isinstance(estimate.space.target, Inputs) and mode != "free":
            return [OwnInputs(estimate, self.inputs)] * len(passes)
        targets = guess_targets(estimate, network, self.samples, settings.label_lr, self.restarts, start)
        if isinstance(targets, FreeDeltas):
            pairs = zip(self.rounds, passes, strict=True)
            solved = (solve_deltas(part.estimate, seen) if start else None for part, seen in pairs)
            return [
                FreeDeltas.along(estimate, targets.values if own is None else own, settings.delta_lr) for own in solved
            ]
        if mode == "auto":
            mode = "counts" if targets.sure else "joint" if settings.local_steps == "trajectory" else "free"
        # The last layer's gradient alone factors into free deltas in endless ways. Only real labels choose among them.
        last_alone = estimate.structure.layers == [output_layer(estimate)]
        if mode == "free" and settings.local_steps != "unroll" and not last_alone:
            return [targets.freed(seen.outputs, settings.delta_lr) for seen in passes]
        fixed = mode == "counts" or (estimate.observation.labels is not None and not start)
        return [replace(targets, lr=0.0) if fixed else targets] * len(passes)

    def run(self, deadline: Deadline) -> list[Candidate]:
        """Search, and return the restarts that stayed finite."""
        settings, pace = self.settings, self.start.warm_start_lr_scale if self.start else 1.0
        signed = settings.optimizer == "signed"
        others = [variable for targets in dict.fromkeys(self.targets) for variable in targets.variables]
        others += [variable for part in self.rounds for variable in part.objective.variables]
        if self.start and others:  # until the labels fit the start, the inputs would only be led away from it
            minimise(self._loss, others, min(40, deadline.steps), deadline.share(0.2))
            others = [replace(variable, lr=variable.lr * max(pace, 0.2)) for variable in others]
        inputs = Variable(self.inputs, settings.lr * pace, self.feasible.project, signed, settings.momentum)
        masks = [variable for part in self.rounds for variable in part.network.mask_variables()]
        adam = partial(minimise, replay=len(self.rounds) == 1)  # several rounds gain from a smooth schedule
        optimise = minimise_lbfgs if settings.optimizer == "lbfgs" else adam
        optimise(self._loss, [inputs, *others, *masks], deadline.steps, deadline)

        misfits, penalties, found = (value.detach() for value in (*self._misfit(1.0, guided=False), self.inputs))
        costs = misfits + penalties + self.least_prior * self.feasible.neg_log_prior(found, self.restarts)
        with torch.no_grad():
            labels = self.targets[0].decode(self.rounds[0].network.forward(found))
        parts = found.chunk(self.restarts), labels.chunk(self.restarts), misfits.tolist(), costs.tolist()
        return [c for c in (Candidate(*part) for part in zip(*parts, strict=True)) if math.isfinite(c.cost)]

    def _loss(self, progress: float) -> tuple[Tensor, Tensor]:
        """Return the loss and the misfit of each restart.

        The prior's weight follows the misfit down, to what the noise calls for, so no one has to tune it.
        """
        misfit, penalty = self._misfit(progress)
        if progress != self._excess[0]:  # during a line search the weight must stay fixed
            self._excess = progress, (misfit.detach() - self.floor).clamp(min=0)
        following = self.least_prior + anneal(self.rates, progress) * self.crowding * self._excess[1]
        weight = following if self.settings.tv is None else self.settings.tv
        return misfit + penalty + weight * self.feasible.neg_log_prior(self.inputs, self.restarts), misfit

    def _misfit(self, progress: float, *, guided: bool = True) -> tuple[Tensor, Tensor]:
        """Return the misfit of each restart, and its penalties under the rounds' priors."""
        width = anneal(self.settings.mask_width, 0.5 + progress / 2 if self.start else progress)
        gain = min(1.0, anneal(self.settings.mask_gain, 0.0 if self.start else progress) + self.noise)
        softness = None if self.settings.optimizer == "lbfgs" else Softness(width, max(gain, self.least_gain))
        total, penalty = torch.zeros(2, self.restarts, device=self.inputs.device)
        for part, targets, weight in zip(self.rounds, self.targets, self.weights, strict=True):
            seen = part.network.forward(self.inputs, softness)
            total = total + weight * part.objective(seen, targets, progress)
            for strength, prior in part.priors + part.guides * guided:
                penalty = penalty + weight * strength * prior(seen)
        return total, penalty
