"""Recovers a table's rows by whitened matching within the schema, several times over, and a vote on each cell.

The vote follows TabLeak (Vero et al., 2023). It needs a model of fully connected layers, and infers the schema if none
is given. TabLeak relaxes categories by a softmax and rates cells by an entropy. We project categories onto their
simplex, and rate a cell by the share of the searches that agree with it. Rows on which they disagree are sought again
beside the others, and exact recovery is tried before and after.
"""

import math
from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fedsim.attacks.analysis.estimate import GradientEstimate, Noise, Obstacle, Rounds
from fedsim.attacks.analysis.label_recovery import output_layer
from fedsim.attacks.analysis.targets import FreeDeltas, TargetModel, guess_targets
from fedsim.attacks.candidate import Candidate
from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.matching.objectives.interval import Bounded
from fedsim.attacks.matching.objectives.whitened import Whitened
from fedsim.attacks.matching.parts import Objective
from fedsim.attacks.method import Method, Schedule, Share, tunable
from fedsim.attacks.methods.exact.pipeline import Exact
from fedsim.attacks.methods.tabular.schema_inference import infer_schema
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Variable, anneal, minimise
from fedsim.attacks.tracing.surrogate_gradients import Softness
from fedsim.core.columns import Category
from fedsim.core.errors import AttackError
from fedsim.core.spaces import ArraySpace, TableSpace

MAX_INPUTS = 1500
"""The most input values that a row may have."""
MAX_LOSSY_ENTRIES = 2**21
"""The most entries of a pruned or quantised update. Each step forms its whole gradient for every search."""
QUICK = 1.2e7
"""The multiplications in a forward pass of all searches up to which a generation takes a few seconds."""


@tunable
class TabLeak(Method):
    """Matches a table's rows within their schema several times, and votes on each cell (Vero et al., 2023)."""

    name = "tableak"
    obstacles = (*Method.obstacles, Obstacle.MULTI_STEP_ADAM, Obstacle.TOO_MANY_SAMPLES, Obstacle.BATCH_STATISTICS)

    searches: PositiveInt = 4
    """The number of searches that run side by side in each generation."""
    generation_steps: PositiveInt = 300
    """The most steps that one generation takes."""
    lr: NonNegativeFloat = 0.3
    """The learning rate of the rows."""
    label_lr: PositiveFloat = 0.2
    """The learning rate of the labels, or of the output deltas."""
    powers: tuple[NonNegativeFloat, NonNegativeFloat] = (0.35, 0.5)
    """The powers of the whitening, on the side of the deltas and on that of the inputs."""
    floor: Schedule = (0.03, 0.003)
    """The floor of the whitening, as a share of the largest singular value, from the first step to the last."""
    mask_width: Schedule = (0.4, 0.025)
    """The `Softness.width` of the ReLU masks, from the first step to the last."""
    mask_gain: Share = 0.7
    """The `Softness.gain` of the masks."""
    mask_blur: NonNegativeFloat = 0.5
    """The `Softness.blur` of the masks."""
    one_hot: Schedule = (0.005, 0.2)
    """The weight that pushes categories toward one-hot, for each unit of misfit, from the first step to the last."""
    shrinkage: NonNegativeFloat = 0.3
    """The weight of the numbers' squares, for each unit of misfit."""
    warm_progress: Share = 0.2
    """The progress from which a later generation starts."""
    warm_lr_scale: NonNegativeFloat = 0.6
    """The factor on the rows' learning rate in a later generation."""
    reseed: tuple[Share, Share] = (0.0, 0.4)
    """The shares of the rows that the first and the last search of a later generation start afresh."""
    judge_steps: PositiveInt = 80
    """The number of steps in which output deltas are fitted to rows that are being compared."""
    final_misfit: NonNegativeFloat = 2e-3
    """With a smaller misfit, further generations have nothing to add."""
    least_gain: Share = 0.03
    """A generation is the last if it lowers the misfit by less than this share, and another search did as well."""
    exact: Exact = Exact()
    """The exact recovery that is tried before the search and after it."""

    def why_not(self, estimate: GradientEstimate) -> str | None:
        layers, space = estimate.structure.layers, estimate.space
        if not (isinstance(space, TableSpace | ArraySpace) and len(space.shape) == 1 and space.shape[0] <= MAX_INPUTS):
            return f"the inputs are not rows of at most {MAX_INPUTS:,} values"
        if estimate.intervals and (estimate.protocol.adaptive or estimate.entries > MAX_LOSSY_ENTRIES):
            return f"the update is known only to intervals, and is Adam's or has over {MAX_LOSSY_ENTRIES:,} entries"
        plain = layers and all(layer.convolution is None and layer.rows == 1 for layer in layers)
        return super().why_not(estimate) or (None if plain else "the model is not made of fully connected layers")

    def run(self, rounds: Rounds, deadline: Deadline, start: Candidate | None = None) -> Candidate:
        """Return the rows, or `start` if that fits better.

        Under pruning the general way is better where the hull can be completed. Elsewhere it fits the update with rows
        that are not valid, so the two are compared once both are made valid.
        """
        estimate = rounds[0]
        space = estimate.space if isinstance(estimate.space, TableSpace) else infer_schema(estimate)
        if space is not estimate.space and (groups := sum(isinstance(column, Category) for column in space.columns)):
            deadline.note(f"The gradient shows {groups} one-hot group(s) among the inputs.")
        if not (found := self.exact.find_all(estimate, deadline.share(0.3))):
            search = _Search(self, rounds, space)
            rough = search.run(deadline.share(0.9))
            found = self.exact.find_all(estimate, deadline, rough) or rough
            if start:
                ours, theirs = (search.judge(candidate, deadline.share(0.5)) for candidate in (found, start))
                kept = "Chose those rows" if ours < theirs else "Left those rows"
                deadline.note(f"{kept}: their misfit is {ours:.3g}, against {theirs:.3g} for the best before.")
                if not ours < theirs:
                    return start
        sure = torch.ones(len(found.inputs), len(space.columns)) if found.confidence is None else found.confidence
        return replace(found, confidence=sure if space is estimate.space else None)


class _Search:
    def __init__(self, settings: TabLeak, rounds: Rounds, space: TableSpace) -> None:
        self.settings, self.estimate, self.space = settings, rounds[0], space
        self.samples, self.searches = rounds[0].samples, settings.searches
        self.feasible = FeasibleSet(space, self.estimate.device)
        one_hot = [isinstance(column, Category) for column in space.columns for _ in range(column.width)]
        self.one_hot = torch.tensor(one_hot, device=self.estimate.device)
        self.numbers = len(one_hot) - sum(one_hot)
        self.rounds = [(own.network(self.searches * self.samples), self._objective(own)) for own in rounds]
        first = self.estimate.gradient[self.estimate.structure.layers[0].weight]
        if first.shape[1] == len(one_hot) and not self.estimate.intervals:  # no row has a category without a gradient
            self.feasible.high = self.feasible.high * (first.any(0) | ~self.one_hot).where(self.one_hot, 1)

    def _objective(self, estimate: GradientEstimate, restarts: int = 0) -> Objective:
        sent = [layer for layer in estimate.linear_layers() if estimate.gradient[layer.weight].any()]
        if not sent:
            raise AttackError("no layer's weights are left in the update")
        layers = [layer for layer in sent if layer is not output_layer(estimate)]
        kind, powers = Bounded if estimate.intervals else Whitened, self.settings.powers if layers else (0.0, 0.0)
        return kind(estimate, layers or sent, restarts or self.searches, powers, self.settings.floor)

    def run(self, deadline: Deadline) -> Candidate:
        """Run the generations, each from the best result so far, and return the vote."""
        rows, labels = self.feasible.start(self.searches * self.samples, 0.1), self._first_labels()
        generations, best = range(self._generations(deadline.steps)), None
        voters: list[tuple[float, Tensor]] = []
        for generation, share in deadline.among(generations):
            misfits = self._descend(rows, labels, share, warm=generation > 0)
            parts = (part.detach().chunk(self.searches) for part in (rows, labels.values))
            results = zip(misfits.tolist(), *parts, strict=True)
            finite = [result for result in results if math.isfinite(result[0])]
            if not finite:
                raise AttackError("the search among the rows turned NaN or infinite")
            before = best[0] if best else math.inf
            best = min([*finite, *([best] if best else [])], key=lambda result: result[0])
            voters += [(misfit, own) for misfit, own, _ in finite]
            aligned = torch.stack([self._aligned(own, best[1]) for _, own in voters[-3 * self.searches :]])
            stalled = sorted(misfit for misfit, _ in voters)[:2][-1] * (1 - self.settings.least_gain) < best[0]
            stalled &= best[0] > (1 - self.settings.least_gain) * before
            if best[0] < self.settings.final_misfit or stalled or not deadline.left:
                break
            rows, labels = self._offspring(best[1], best[2], self._agreement(aligned, best[1]).mean(1))
        assert best
        near = torch.tensor([misfit < 1.3 * best[0] for misfit, _ in voters[-len(aligned) :]], device=rows.device)
        votes = torch.cat([best[1][None], aligned[near]])
        pooled = self.space.snap(torch.where(self.one_hot, votes.mean(0), votes.median(0).values))
        deadline.note(f"Matched the rows within their schema {len(voters)} times, and voted on each cell.")
        names = replace(labels, values=best[2]).decode(self.rounds[0][0].forward(pooled))
        sure = self._agreement(aligned, pooled) * (1 - min(max(best[0], 0.0), 1.0))
        return Candidate(pooled, names, best[0], confidence=sure.cpu()).solved()

    def judge(self, found: Candidate, deadline: Deadline) -> float:
        """Return the misfit of the nearest valid rows, with the output deltas that suit them best."""
        rows = self.space.snap(found.inputs.cpu()).to(self.estimate.device).requires_grad_()
        network, measure = self.rounds[0][0], self._objective(self.estimate, 1)
        deltas = guess_targets(self.estimate, network, len(rows), 2 * self.settings.label_lr, start=found)
        if not isinstance(deltas, FreeDeltas):  # these start near their place
            deltas = deltas.freed(network.forward(rows).outputs, self.settings.label_lr / 2)

        def objective(_: float) -> tuple[Tensor, Tensor]:
            misfit = measure(network.forward(rows), deltas, 1.0)
            return misfit, misfit

        minimise(objective, deltas.variables, self.settings.judge_steps, deadline, replay=True)
        return objective(1.0)[1].nan_to_num(math.inf).item()

    def _generations(self, steps: int) -> int:
        """Return the number of generations.

        There are fewer where each is slow, since the first three find nearly all, and deep in noise the first alone.
        """
        usual = 3 * steps / self.settings.generation_steps
        work = self.searches * self.samples * self.estimate.structure.cost * len(self.rounds)
        least = min(usual, 1 if self.estimate.noise_regime > Noise.SEVERE else 3)
        return 1 if self.estimate.drowned else max(1, round(max(least, usual / max(1, work / QUICK))))

    def _first_labels(self) -> TargetModel:
        """Return the first labels. Half the searches start from the counts, and half with every label in doubt."""
        labels = guess_targets(self.estimate, self.rounds[0][0], self.samples, self.settings.label_lr, self.searches)
        if self.estimate.observation.labels is not None and not isinstance(labels, FreeDeltas):
            return replace(labels, lr=0.0)
        labels.doubt(slice(len(labels.values) // 2, None))
        return labels

    def _descend(self, rows: Tensor, labels: TargetModel, deadline: Deadline, *, warm: bool) -> Tensor:
        """Optimise `rows` and `labels` in place, and return each search's misfit."""
        settings, groups = self.settings, len(self.space.columns) - self.numbers

        def misfit(progress: float, blur: float) -> Tensor:
            softness = Softness(anneal(settings.mask_width, progress), settings.mask_gain, blur)
            each = [measure(network.forward(rows, softness), labels, progress) for network, measure in self.rounds]
            return torch.stack(each).mean(0)

        def objective(progress: float) -> tuple[Tensor, Tensor]:
            progress = settings.warm_progress + (1 - settings.warm_progress) * progress if warm else progress
            value = misfit(progress, settings.mask_blur * (progress < 0.85))
            mixed = anneal(settings.one_hot, progress) / max(1, groups) * rows * (1 - rows)
            prior = torch.where(self.one_hot, mixed, settings.shrinkage / max(6, self.numbers) * rows.square())
            return value + value.detach() * prior.view(self.searches, -1).sum(1) / self.samples, value

        rows.requires_grad_()
        misfit(0.0, 0.0)  # makes any dropout masks
        masks = [variable for network, _ in self.rounds for variable in network.mask_variables()]
        moved = Variable(rows, settings.lr * (settings.warm_lr_scale if warm else 1), self.feasible.project)
        steps = min(deadline.steps, self.settings.generation_steps)
        minimise(objective, [moved, *labels.variables, *masks], steps, deadline, replay=True)
        return misfit(1.0, 0.0).detach()

    def _offspring(self, rows: Tensor, values: Tensor, trust: Tensor) -> tuple[Tensor, TargetModel]:
        """Return the next generation's start. Its searches keep ever fewer of the best rows, the more trusted first."""
        ranks = (trust + 0.15 * torch.rand(self.searches, self.samples).to(trust)).argsort(1).argsort(1)
        shares = torch.linspace(*self.settings.reseed, self.searches).to(trust)
        fresh = (ranks < shares[:, None] * self.samples).flatten()
        rows = torch.where(fresh[:, None], self.feasible.start(len(fresh), 0.1), rows.repeat(self.searches, 1))
        labels = self._first_labels()
        if labels.variables:
            labels.values.copy_(torch.where(fresh[:, None], values.mean(0), values.repeat(self.searches, 1)))
        return rows, labels

    def _aligned(self, rows: Tensor, like: Tensor) -> Tensor:
        return rows[linear_sum_assignment(torch.cdist(like, rows, p=1).cpu().numpy())[1]]

    def _agreement(self, aligned: Tensor, rows: Tensor) -> Tensor:
        """Return, for each cell of `rows`, the share of the searches that have the same."""
        return torch.stack([same.float().mean(0) for same in self.space.agree(aligned, rows[None])], dim=1)
