"""Gradient matching: move dummy inputs, and their labels, until their update is the observed one."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedsim.attacks.evidence import Evidence
from fedsim.attacks.labels import FreeDeltas, SoftLabels, count_labels, is_classifier, read_labels, seems_reversed, solve_deltas
from fedsim.attacks.misfit import Misfit, Objective
from fedsim.attacks.network import Network
from fedsim.attacks.priors import Domain, statistics_misfit
from fedsim.attacks.search import Deadline, Optimizer, Variable, minimise, minimise_lbfgs
from fedsim.core.errors import AttackError

from fedsim.attacks.subspace import Hulls
from fedsim.attacks.surrogates import X, Softness
from fedsim.attacks.unrolled import unrolled_misfit

Labels = Literal["counts", "joint", "free"]
T = dict(
    gfix=0, body=0.1,
    gmax=1.0,
    gn=0.6,
    dk=0.3,
    wd=0.2,
    lam=0.3,
    wlam=0.02,
    lam1=0.05,
    beta=1.0,
    s0=0.5,
    s1=0.05,
    lr=0.35,
    llr=0.02,
    dlr=0.1,
    init=0.5,
    bn=0.1,
    trust=1.0,
    hull=1.0,
    hold=0.0,
    warm=0.03,
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int
    objective: Objective = "cosine"
    per_layer: bool = False
    optimizer: Optimizer = "signed"
    labels: Labels = "free"
    masked: bool = True
    hull: Literal["affine", "linear"] | None = None
    restarts: int = 1
    tv: float | None = None
    soft_masks: bool = True
    unroll: bool = False
    samples: int | None = None
    """How many dummies to search for, if not as many as the evidence suggests."""


@dataclass(frozen=True)
class Candidate:
    inputs: Tensor
    labels: Tensor
    misfit: float | None = None
    cost: float = math.inf
    """The misfit, plus the prior at the weight that the noise calls for. The lower cost is the likelier guess."""
    doubt: float = 0.1
    """From 0 to 1: how boldly a search that starts here should move."""
    settled: bool = False
    """Solved for, so that no further search could improve it."""
    certified: Tensor | None = None


def match(rounds: Sequence[Evidence], recipe: Recipe, deadline: Deadline, start: Candidate | None = None) -> Candidate:
    """The best of the restarts. `rounds` are updates of the same samples, and are matched together."""
    structure = rounds[0].structure
    if not start and seems_reversed(rounds[0]):
        rounds = [_the_right_way_round(rounds[0], recipe, deadline.share(0.15)), *rounds[1:]]
    together = not (structure.others or structure.batch_statistics or (recipe.masked and rounds[0].intervals))
    groups = (
        [recipe.restarts] if together and recipe.optimizer != "lbfgs" and not recipe.unroll else [1] * recipe.restarts
    )
    found: list[Candidate] = []
    for index, restarts in enumerate(groups):
        found += _Search(rounds, recipe, restarts, start).run(deadline.share(1 / (len(groups) - index)))
    if not found:
        raise AttackError("the attack's loss turned NaN or infinite")
    return min(found, key=lambda candidate: candidate.cost)


def _the_right_way_round(evidence: Evidence, recipe: Recipe, deadline: Deadline) -> Evidence:
    """A weight difference is easily passed for a gradient. Real labels fit only one of the two signs."""
    brief = Recipe(steps=min(max(recipe.steps // 12, 20), 60), labels="joint")
    both = (evidence, evidence.negated())
    tries = [_Search([option], brief, 1, None).run(deadline.share(1 / (2 - i))) for i, option in enumerate(both)]
    if all(tries) and tries[1][0].cost < 0.7 * tries[0][0].cost:
        evidence.notes.append("The update has the sign of a weight difference, not of a gradient, so it was negated.")
        return both[1]
    return evidence


class _Search:
    """Restarts that run side by side as one large batch."""

    def __init__(self, rounds: Sequence[Evidence], recipe: Recipe, restarts: int, start: Candidate | None) -> None:
        self.rounds, self.recipe, self.restarts, self.warm = rounds, recipe, restarts, start is not None
        first = rounds[0]
        self.samples = len(start.inputs) if start else recipe.samples or first.samples
        self.domain = Domain(first.observation.space, first.device)
        self.inputs = self.domain.start(restarts * self.samples, T["init"])
        if start:
            self.inputs = self.domain.project(torch.cat([start.inputs] * restarts))
        self.networks = [Network(evidence.model, evidence.structure, len(self.inputs)) for evidence in rounds]
        self.misfits = [
            Misfit(evidence, network, objective=recipe.objective, per_layer=recipe.per_layer, masked=recipe.masked)
            for evidence, network in zip(rounds, self.networks, strict=True)
        ]
        self.hulls = [Hulls(evidence, affine=recipe.hull == "affine") if recipe.hull else None for evidence in rounds]
        self.labels = self._labels(start)
        self._excess = -1.0, torch.zeros(1)
        self.pace = start.doubt if start else 1.0
        # Gaussian noise and a Laplace prior on the roughness give its weight: β n σ² / (‖G‖² cos).
        shares = [evidence.noise_share for evidence in rounds]
        precision = [
            math.sqrt(1 - share) * e.entries / max(share, 1e-12) for share, e in zip(shares, rounds, strict=True)
        ]
        self.weights = (
            [1 / len(rounds)] * len(rounds) if min(shares) < 1e-4 else [p / sum(precision) for p in precision]
        )
        self.floor = sum(w * (1 - math.sqrt(1 - share)) for w, share in zip(self.weights, shares, strict=True))
        self.gain = min(T["gmax"], X["gain"] + T["gn"] * min(shares))
        self.least_weight = T["beta"] * self.inputs.numel() / restarts / sum(precision)

    def _labels(self, start: Candidate | None) -> list[SoftLabels] | list[FreeDeltas]:
        first, granted = self.rounds[0], self.rounds[0].observation.labels
        with torch.no_grad():
            passes = [network.forward(self.inputs) for network in self.networks]  # also makes the dropout masks
        if not is_classifier(first):
            shape = passes[0].outputs.shape
            solved = [solve_deltas(e, seen) if start else None for e, seen in zip(self.rounds, passes, strict=True)]
            return [FreeDeltas(torch.randn(shape).to(first.device) if d is None else d, T["dlr"]) for d in solved]
        labels = start.labels if start else count_labels(first, self.networks[0], self.samples)
        fixed = self.recipe.labels == "counts" or (granted is not None and not start)
        soft = SoftLabels(labels.repeat(self.restarts), first.structure.outputs[0], 0.0 if fixed else T["llr"])
        if self.recipe.labels == "free" and not self.recipe.unroll and not (fixed and T["gfix"]):
            return [FreeDeltas(soft.deltas(seen.outputs, 1), T["dlr"]) for seen in passes]
        return [soft] * len(self.rounds)

    def run(self, deadline: Deadline) -> list[Candidate]:
        recipe, domain = self.recipe, self.domain
        self.inputs.requires_grad_()
        variables = [
            Variable(
                self.inputs,
                T["lr"] * self.pace,
                domain.project,
                recipe.optimizer == "signed",
                X["b1"],
            )
        ]
        labels = [variable for labels in dict.fromkeys(self.labels) for variable in labels.variables]
        if self.warm and labels:  # until the labels fit the start, the inputs would only be led away from it
            minimise(self._objective, labels, min(40, recipe.steps), deadline.share(0.2))
            labels = [dataclasses.replace(variable, lr=variable.lr * T["wd"]) for variable in labels]
        variables += labels
        variables += [variable for network in self.networks for variable in network.mask_variables()]
        (minimise_lbfgs if recipe.optimizer == "lbfgs" else minimise)(
            self._objective, variables, recipe.steps, deadline
        )
        misfits = self._misfit(1.0)[0].detach()
        inputs = self.inputs.detach()
        costs = misfits + self.least_weight * domain.roughness(inputs, self.restarts)
        parts = zip(
            inputs.chunk(self.restarts),
            self._read().chunk(self.restarts),
            misfits.tolist(),
            costs.tolist(),
            strict=True,
        )
        return [Candidate(*part) for part in parts if math.isfinite(part[3])]

    def _read(self) -> Tensor:
        labels = self.labels[0]
        if isinstance(labels, SoftLabels):
            return labels.shares.detach().argmax(1)
        with torch.no_grad():
            seen = self.networks[0].forward(self.inputs)
        return read_labels(self.rounds[0], seen, labels.values)

    def _objective(self, progress: float) -> tuple[Tensor, Tensor]:
        misfit, extra = self._misfit(progress)
        if self.recipe.optimizer != "lbfgs" or progress != self._excess[0]:  # a line search needs one fixed weight
            self._excess = progress, (misfit.detach() - self.floor).clamp(min=0)
        excess = self._excess[1]
        lam = T["wlam"] if self.warm else T["lam"] * (T["lam1"] / T["lam"]) ** progress
        weight = self.least_weight + lam * excess if self.recipe.tv is None else self.recipe.tv
        loss = misfit + extra + weight * self.domain.roughness(self.inputs, self.restarts)
        return loss, misfit

    def _misfit(self, progress: float) -> tuple[Tensor, Tensor]:
        """The misfit of each restart, and its penalties for leaving hulls and batch statistics."""
        progress = 0.5 + progress / 2 if self.warm else progress
        soft = self.recipe.soft_masks and self.recipe.optimizer != "lbfgs"
        softness = (
            Softness(T["s0"] * (T["s1"] / T["s0"]) ** progress, self.gain) if soft and progress >= T["hold"] else None
        )
        total, extra = torch.zeros(2, self.restarts, device=self.inputs.device)
        for index, evidence in enumerate(self.rounds):
            if self.recipe.unroll and isinstance(labels := self.labels[index], SoftLabels):
                total = total + self.weights[index] * unrolled_misfit(evidence.observation, self.inputs, labels.shares)
                continue
            seen = self.networks[index].forward(self.inputs, softness)
            deltas = self.labels[index].deltas(seen.outputs, self.samples)
            total = total + self.weights[index] * self.misfits[index](seen, deltas, self.restarts, 1.0)
            if seen.statistics:
                extra = extra + T["bn"] * self.weights[index] * statistics_misfit(evidence, seen)
            if hulls := self.hulls[index]:
                extra = extra + T["hull"] * self.weights[index] * hulls(seen, self.restarts)
        return total, extra
