"""Sets up the search for one transcript: its clients, its rounds, the reference, and the space of the guesses."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedsim.attacks.analysis.pipeline import estimate_gradient
from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.methods.epochs import plan
from fedsim.attacks.methods.epochs.axes import MAX_AXES, Axes, principal_axes, span_of
from fedsim.attacks.methods.epochs.clients import Clients, SgdClients, Work
from fedsim.attacks.methods.epochs.passes import Probe
from fedsim.attacks.methods.epochs.rounds import Round
from fedsim.attacks.methods.epochs.search import SAMPLE, Fit
from fedsim.attacks.methods.epochs.settings import Settings
from fedsim.attacks.methods.epochs.staged import AdamClients, MomentumClients
from fedsim.attacks.methods.epochs.unknowns import Coordinates, TableRows, Targets, Unknowns
from fedsim.attacks.methods.tabular.schema_inference import infer_schema
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.low_rank import is_drowned
from fedsim.attacks.tracing.instrumented_model import Network
from fedsim.attacks.tracing.linear_layers import Layer
from fedsim.core.columns import Category, Inputs
from fedsim.core.errors import AttackError
from fedsim.core.local_training import LocalTraining
from fedsim.core.observation import Observation
from fedsim.core.spaces import ArraySpace, Space, TableSpace
from fedsim.core.tensors import Tensors, floating, padded
from fedsim.core.transcript import Transcript

CHUNK = 128
"""The most records that pass through convolutions at once, outside the search."""
MADE_UP = 500
"""The number of records that are made up where there is no reference, and the most that pass through convolutions."""
MIN_REFERENCE = 50
"""Fewer reference records than this are filled up with made-up ones."""
MIN_BOUNDED_SHARE = 0.25
"""A span with a smaller share of the inputs' axes binds them enough, and their bounds would only shrink the guesses."""
MAX_SAMPLED_PRODUCTS = 1e10
"""The most multiplications that a forward pass of the records for a covariance may take."""


class Problem:
    def __init__(self, settings: Settings, transcript: Transcript, device: torch.device) -> None:
        self.settings, self.transcript, self.device = settings, transcript, device
        moving = (seen for seen in transcript if any(value.any() for value in floating(seen.update).values()))
        self.first = transcript[0]
        self.estimate = estimate = estimate_gradient(next(moving, self.first), device)
        if reason := plan.why_not_model(estimate.observation, estimate.structure):
            raise AttackError(reason)
        self.layers = plan.dense_layers(estimate.structure)
        self._units = len(estimate.gradient[self.layers[0].weight])
        self.adaptive = estimate.protocol.adaptive and estimate.protocol.sends == "difference"
        self.space: Space = self.first.space
        if isinstance(self.space, ArraySpace) and len(self.space.shape) == 1 and not estimate.normalised:
            self.space = infer_schema(estimate)
        columns = self.space.columns if isinstance(self.space, TableSpace) else ()
        self.has_categories = any(isinstance(column, Category) for column in columns)
        self.search = settings.table if self.has_categories else settings.continuous
        self.has_reference = bool(transcript.reference and len(transcript.reference.labels) >= MIN_REFERENCE)
        if self.adaptive and self.has_reference:
            self.search = replace(self.search, refits=0)
        self.sizes = plan.sizes_of(transcript, self.first.protocol)
        self.thinned = min(1.0, plan.MAX_RECORDS / sum(self.sizes.values()))
        """The share of the records that is sought."""
        self.counts = {client: max(1, int(size * self.thinned)) for client, size in self.sizes.items()}
        self.pruned = bool(estimate.intervals and estimate.intervals.pruned)
        few = sum(self.counts.values()) < settings.few_for_a_unit * self._units
        erratic = estimate.structure.batch_statistics or any(layer.kept < 1 for layer in self.layers)
        if few and self.has_categories and not (self.adaptive or self.pruned or erratic):
            self.search = settings.few_rows
        self.in_span = not (self.adaptive or self.pruned or self.has_categories) and self._has_one_way_in()
        """Whether the search is for the inputs of the first fully connected layer, in the span of its updates."""
        self.under_convolutions = self.in_span and self.layers[0] is not estimate.structure.layers[0]
        self.cost = self._cost()
        self.places = self._places()
        self._seen = [transcript[place] for place in self.places]
        self.drowned = all(is_drowned(x.augmented(own.update) for x in self._sent(own)) for own in self._seen)
        """Whether noise hides every direction of every round's update."""
        inputs, self._labels = self._reference()
        self._stand_in = inputs[:2] if self.in_span else None
        self.axes: Axes | None
        self.axes, self._records = (None, inputs) if self.has_categories else self._axes(inputs)

    def _sent(self, seen: Observation) -> list[Layer]:
        return [x for x in self.layers if all(key in seen.update for key in filter(None, (x.weight, x.bias)))]

    def _has_one_way_in(self) -> bool:
        """Return whether the outputs depend on the inputs only through the first fully connected layer."""
        if self.layers[0].rows > 1:
            return False
        model, inputs = self.estimate.model, self.estimate.feasible.typical(5)
        whole = Probe(model, self.layers)
        features = whole.factors(inputs[:3], {}, torch.ones_like)[0].inputs
        try:
            through = Probe(model, self.layers, inputs[3:]).outputs(features, {})
        except RuntimeError:  # the two paths met, with different numbers of rows
            return False
        expected = whole.outputs(inputs[:3], {})
        return through.shape == expected.shape and torch.allclose(through, expected, rtol=1e-3, atol=1e-5)

    def _cost(self) -> plan.Cost:
        records = sum(self.counts.values())
        shapes = [self.estimate.gradient[layer.weight].shape for layer in self.layers]
        weights = sum(shape.numel() for shape in shapes)
        weights -= shapes[0][0] * max(0, shapes[0][1] - min(records, MAX_AXES)) * self.in_span
        products = weights if self.in_span else self.estimate.structure.cost
        work = plan.work_of(self.first.protocol, self.sizes, self.transcript.shares[0])
        model = self.settings.adam if self.adaptive else self.settings.momentum
        most = min(model.stages, *(own.steps for own in work)) if self.adaptive or self._order_matters(work) else 1
        costs = [plan.Cost(records, stages, products, weights) for stages in range(most, 0, -1)]
        least = costs[-min(most, 2 if self.adaptive else 1)]
        return next((own for own in costs if own.affords(model.least_steps)), least)

    def _order_matters(self, work: Sequence[Work]) -> bool:
        """Return whether momentum gives the records of a round very different weights, as it does within one epoch."""
        protocol = self.first.protocol
        if not protocol.training or protocol.sends != "difference" or work[0].passes != 1:
            return False
        if any(own.in_optimizer for own in protocol.effects or ()):  # DP-SGD draws each batch anew
            return False
        gains = torch.tensor(protocol.training.sgd_gains(work[0].steps))
        return (gains / gains.mean() - 1).square().mean().item() > self.settings.momentum.least_spread

    @property
    def default_steps(self) -> int:
        """The steps of a search that is given none. Only Adam's stages are worth further steps."""
        return self.cost.steps(self.search.effort / (1 if self.adaptive else self.cost.stages))

    def _places(self) -> list[int]:
        adam, kept = self.settings.adam, (3 + self.cost.stages) * sum(map(torch.numel, self.first.model.parameters()))
        count = min(self.search.rounds, max(2, int(plan.MAX_KEPT / kept)))
        if self.adaptive and all(layer.kept == 1 for layer in self.layers):  # more rounds average out dropout
            count = min(count, max(adam.rounds, math.ceil(self.cost.records / adam.records_a_round)))
        if self.under_convolutions:  # the features drift as the convolutions learn, so no more rounds than are needed
            count = min(count, math.ceil(2 * self.cost.records / self._units))
        return plan.choose_rounds(self.transcript, count, early=self.adaptive or self.under_convolutions)

    def fit(self) -> Fit:
        """Return a search at its start. Each starts elsewhere."""
        records, known = self.cost.records, len(self._records)
        picks = (torch.randperm(max(records, known))[:records] % known).to(self.device)
        unknowns: Unknowns
        if self.axes:
            unknowns = Coordinates(self.axes, self._records, picks, self.search)
        else:
            assert isinstance(self.space, TableSpace)
            hidden = self.estimate.structure.batch_statistics
            unknowns = TableRows(self.space, self._records, picks, self.search, anchored=hidden)
        tied = isinstance(self.first.task.target, Inputs) and (not self.in_span or self._are_inputs)
        labels = self._labels.flatten(1)[:, :1] if tied else self._labels  # tied targets need no unknowns
        fit = Fit(
            Probe(self.estimate.model, self.layers, self._stand_in),
            [self._round(own, place) for own, place in zip(self._seen, self.places, strict=True)],
            unknowns,
            Targets(self.first.task, math.prod(self.estimate.structure.outputs), labels, picks, self.search),
            self.search,
            prior=self._prior(),
            early_bias=self.settings.adam.early_bias * self.adaptive,
            has_reference=self.has_reference,
            sample=max(CHUNK, min(SAMPLE, int(MAX_SAMPLED_PRODUCTS / self.cost.products))),
            own_targets=(self.axes.lifted if self.axes else torch.clone) if tied else None,
        )
        fit.calibrate()
        return fit

    def _prior(self) -> float:
        """Return the factor on the priors, which count for more where the updates say less of each record."""
        if self.has_categories:
            return self.settings.missing.prior if self.pruned else 1.0
        return min(1.0, math.sqrt(self.cost.records / (2 * self._units))) if self.in_span else 1.0

    def _reference(self) -> tuple[Tensor, Tensor]:
        """Return the reference records, and after them made-up ones of the right form if they are too few."""
        given, parts = self.transcript.reference, []
        if given:
            chosen = torch.randperm(len(given.labels))[: MADE_UP if self.under_convolutions else SAMPLE]
            parts.append((given.inputs[chosen].float(), given.labels[chosen]))
        known = len(given.labels) if given else 0
        if not self.has_reference:
            missing = MADE_UP - known
            inputs = FeasibleSet(self.space, torch.device("cpu")).typical(missing)
            inputs = self.space.snap(inputs + self._centre() - inputs.mean(0) * (not self.has_categories))
            labels = parts[0][1][torch.randint(known, (missing,))] if known else self._targets(missing)
            parts.append((inputs, self.first.task.targets_for(inputs, labels)))
        inputs, labels = (torch.cat(side).to(self.device) for side in zip(*parts, strict=True))
        return inputs, labels

    def _centre(self) -> Tensor | float:
        """Return a weighted mean of real-valued records, ``Gᵀg / ‖g‖²``, where the first layer shows one."""
        layer, estimate = self.layers[0], self.estimate
        direct = layer.bias and estimate.gradient[layer.weight].shape[1] == math.prod(self.space.shape)
        if not (self.in_span and direct) or self.under_convolutions or estimate.structure.batch_statistics:
            return 0.0
        updates = (layer.augmented(self._on_device(own.update)) for own in self._seen)
        products = torch.stack([own[:, -1] @ own / own.square().sum().clamp(min=1e-30) for own in updates]).sum(0)
        return (products[:-1] / products[-1].clamp(min=1e-30)).view(self.space.shape).cpu()

    def _targets(self, count: int) -> Tensor:
        task, outputs = self.first.task, self.estimate.structure.outputs
        if task.reads == "classification":
            return torch.randint(max(2, math.prod(outputs)), (count,))
        return torch.randn(count, *outputs).squeeze(1) if task.reads == "regression" else task.random_targets(count)

    def _axes(self, reference: Tensor) -> tuple[Axes, Tensor]:
        """Return the axes of real-valued guesses, and what they span of each `reference` record."""
        seen = self._seen
        feasible, entry = self.estimate.feasible, self.layers[0]
        bounded = feasible.low.numel() <= MAX_AXES and feasible.low.isfinite().any()
        bounds = (feasible.low, feasible.high) if bounded else None
        if not self.in_span:
            return Axes(principal_axes(reference[:MAX_AXES], MAX_AXES // 2), self.space.shape, bounds), reference
        self._middle = Network(copy.deepcopy(seen[len(seen) // 2].model).to(self.device), self.estimate.structure)
        with torch.no_grad():
            features = torch.cat([self._middle.features(part, entry) for part in _chunks(reference)])
        basis = span_of((self._on_device(own.update)[entry.weight] for own in seen), self.cost.records)
        self._are_inputs = features.numel() == reference.numel() and torch.equal(features, reference.flatten(1))
        shape = self.space.shape if self._are_inputs else (features.shape[1],)
        bounds = bounds if len(basis) > MIN_BOUNDED_SHARE * basis.shape[1] else None
        if not self._are_inputs:  # a rectifier leaves no feature below zero
            bounds = (features.new_zeros(1), features.new_full((1,), math.inf)) if features.min() == 0 else None
        return Axes(basis, shape, bounds, entry), features

    def _on_device(self, tensors: Mapping[str, Tensor]) -> Tensors:
        return {key: value.float().to(self.device) for key, value in floating(tensors).items()}

    def _round(self, seen: Observation, place: int) -> Round:
        shares = {client: share for client in self.counts if (share := self.transcript.shares[place].get(client))}
        sent, update = self._on_device(seen.model.state_dict()), self._on_device(seen.update)
        update = padded(update, sent)
        if self.axes:
            sent, update = self.axes.reduced(sent), self.axes.reduced(update)
        work = [
            replace(own, rows=self.counts[client], batch=math.ceil(own.batch * self.thinned))
            for client, own in zip(shares, plan.work_of(seen.protocol, self.sizes, shares), strict=True)
        ]
        everyone = dict(zip(self.counts, torch.arange(self.cost.records).split([*self.counts.values()]), strict=True))
        rows, clients = torch.cat([everyone[client] for client in shares]), self._clients(seen, update, work)
        return Round(sent, update, seen.protocol, clients, rows.to(self.device), self.search, self.settings.missing)

    def _clients(self, seen: Observation, update: Tensors, work: Sequence[Work]) -> Clients:
        training = seen.protocol.training
        if not self.adaptive and self.cost.stages > 1 and training:
            settings = replace(self.settings.momentum, stages=self.cost.stages)
            return MomentumClients(work, training, self.layers, settings)
        if not self.adaptive:
            steps = seen.protocol.sends == "difference"
            return SgdClients(work, training or LocalTraining(lr=0.01), self.layers, self.search, steps=steps)
        # Adam moves no weight by much more than the learning rate in a step.
        longest = max(update[layer.weight].abs().max().item() for layer in self.layers) / max(own.steps for own in work)
        training = training or LocalTraining(lr=longest + 1e-12)
        training = training if training.optimizer != "sgd" else training.model_copy(update={"optimizer": "adam"})
        return AdamClients(work, training, self.layers, replace(self.settings.adam, stages=self.cost.stages))

    def inputs_of(self, values: Tensor, deadline: Deadline) -> Tensor:
        """Return the model's inputs for the `values` of the guesses."""
        values = self.axes.lifted(values) if self.axes else self.space.snap(values.cpu())
        if not self.in_span or self._are_inputs:
            return values.cpu()
        entry, invert = self.layers[0], self.settings.inversion.invert
        deadline.note(f"Inverted the layers under {entry.weight} for each record.")
        parts = deadline.among(_chunks(values))
        return torch.cat([invert([self._middle], entry, self.estimate.feasible, *part) for part in parts]).cpu()


def _chunks(records: Tensor) -> Sequence[Tensor]:
    return records.tensor_split(math.ceil(len(records) / CHUNK))
