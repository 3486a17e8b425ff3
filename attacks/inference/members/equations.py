"""Turns one round of a transcript into equations for the weights of some records.

An update is nearly a sum of its members' gradients, each taken at an unknown moment of the round. So a record's
gradient is averaged over several points on the way from the old weights to the new.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.attacks.analysis.compression import find_intervals
from fedsim.attacks.inference.members import client
from fedsim.attacks.inference.members.blocks import Block, Formed, Gradients, Outer, variance_components
from fedsim.attacks.inference.members.client import Bounds, Work
from fedsim.attacks.inference.members.sketch import MAX_ROWS, Sketch, sides, thinned
from fedsim.attacks.inference.members.tracer import Factors, Site, Tracer
from fedsim.attacks.method import tunable
from fedsim.core.errors import AttackError
from fedsim.core.losses import name_of
from fedsim.core.observation import Observation
from fedsim.core.seeds import generator
from fedsim.core.spaces import TextSpace
from fedsim.core.tensors import Tensors, digest, floating, is_finite
from fedsim.core.transcript import Reference, Transcript

T = TypeVar("T")


@tunable
class Reading:
    """How a round is read."""

    points: PositiveInt = 4
    """The number of points on a client's way at which each record's gradient is taken."""
    layers: PositiveInt = 24
    """The most layers that are read, and likewise the most layers of BatchNorm. They are spread over the model."""
    entries: tuple[PositiveInt, PositiveInt] = (2**14, 2**17)
    """The fewest and the most entries that are kept of a large linear layer. Between these it is 64 for each member."""
    formed: tuple[PositiveInt, PositiveInt] = (2**12, 2**14)
    """The same for all layers together whose gradients must be formed. Between these it is 16 for each member."""
    channels: PositiveInt = 128
    """The most channels that are read of one layer of BatchNorm."""
    sample: PositiveInt = 512
    """The number of records that fix a large layer's directions. A quarter as many fix BatchNorm's statistics."""
    max_norm: PositiveFloat = 1.0
    """The norm to which DP-SGD is taken to clip each record's gradient, where the server has not been told."""
    dear: PositiveFloat = 1e9
    """A model of text whose gradient takes more multiplications for one record is read frugally.

    There is then one point, no client is simulated, and more entries make up for that.
    """
    frugal: PositiveInt = 2**17
    """The entries that are kept of all layers together in a frugal reading."""
    seed: NonNegativeInt = 0


@dataclass(frozen=True)
class Equations:
    """Equations in which each record has one weight, which is about 1 for a member that was used."""

    blocks: list[Block]
    work: Work
    scaled: bool = True
    """Whether the targets' scale is known, and not just estimated."""


@dataclass(frozen=True)
class Round:
    """One round's observation, with what follows from it alone."""

    seen: Observation
    work: Work
    start: Tensors
    """The trained weights as they were sent to the client."""
    update: Tensors
    """The part of the update that is of those weights."""
    hidden: Bounds | None


class Reader:
    """Reads rounds for the same `records`. Only the `typical` ones among them decide how."""

    def __init__(self, settings: Reading, transcript: Transcript, records: Reference, typical: slice) -> None:
        self.settings, self.transcript, self.records, self.typical = settings, transcript, records, typical
        first = transcript[0]
        self.tracer = trace_model(transcript, first, records)
        self.work = Work.of(transcript, 0, first)
        """The work of the first round, by which the rest is planned."""
        self.terms = self.tracer.task.terms(records.labels).float()
        self._order: Tensor | None = None
        """The order in which texts are run. Those of like length go together, so that little of a pass is padding."""
        self.filled = 1.0
        """The share of the longest text's work that the average record takes."""
        if isinstance(first.space, TextSpace):
            lengths = records.inputs.ne(first.space.pad).sum(1)
            self.filled, self._order = (
                lengths.float().mean().item() / first.space.shape[0],
                lengths.argsort(stable=True),
            )
        self.frugal = isinstance(first.space, TextSpace) and self.filled * self.tracer.cost > settings.dear
        several = self.work.steps > 1 and first.protocol.sends == "difference" and not self.frugal
        self.points = settings.points if several else 1
        self.random = generator(settings.seed, "reading")
        self._usual = records.take(typical)
        drawn = torch.randperm(len(self._usual.labels), generator=self.random)[
            : settings.sample // (8 if self.frugal else 1)
        ]
        self._sample = self._usual.take(drawn)
        dense = [site for site in self.tracer.sites if not site.lookup]
        self.sites = _spread(dense if self.frugal and dense else self.tracer.sites, settings.layers)
        self.kept = self._allot()
        """The number of outputs and of inputs that are kept of each layer."""

    def _allot(self) -> dict[Site, tuple[int, int]]:
        (least, most), members = self.settings.entries, math.ceil(self.work.records)
        kept = {site: sides(site, min(most, max(least, 64 * members))) for site in self.sites if _is_outer(site)}
        least, most = (self.settings.frugal,) * 2 if self.frugal else self.settings.formed
        left = min(most, max(least, 16 * members), 2**28 // len(self.records.labels))
        waiting = sorted((site for site in self.sites if site not in kept), key=lambda site: math.prod(site.shape))
        for done, site in enumerate(waiting):
            kept[site] = sides(site, left // (len(waiting) - done))
            left -= math.prod(kept[site])
        return kept

    @property
    def held(self) -> int:
        """The entries that the equations of one round hold for each record."""
        sizes = (sum(kept) if _is_outer(site) else math.prod(kept) for site, kept in self.kept.items())
        return sum(sizes) + 2 * self.settings.channels * min(len(self.tracer.momenta), self.settings.layers)

    @property
    def product_cost(self) -> int:
        """The multiplications that take as long as one product with a record's gradients in one round."""
        return sum(math.prod(kept) for site, kept in self.kept.items() if _is_outer(site)) + 8 * self.held

    @property
    def cost(self) -> int:
        """The multiplications that it takes to read one round for one record."""
        forming = sum(site.rows * 60 * sum(site.shape) for site in self.sites if not site.lookup)
        passes = self.tracer.frozen_cost + self.tracer.cost // 3 if self.tracer.momenta else 0
        return round(self.points * self.filled * (self.tracer.cost + forming)) + passes + 4 * self.product_cost

    @property
    def overhead(self) -> int:
        """The multiplications that one round takes however few the records are, for its bases and its noise."""
        return sum(10**8 + 100 * (m**3 + d**3) + 20_000 * m * d for m, d in self.kept.values())

    def open(self, index: int) -> Round | None:
        """Return a round of the transcript, or None if its update is empty or training had diverged."""
        seen = self.transcript[index]
        state = floating(seen.model.state_dict())
        sent = seen.update.values()
        if not all(map(is_finite, (*state.values(), *sent))) or not any(value.any() for value in sent):
            return None
        update = {key: seen.update[key].float() for key in self.tracer.weights if key in seen.update}
        effects, summed = seen.protocol.effects or (), len(self.transcript.shares[index]) > 1
        mixed = any((effect.kept_share or effect.bits) and (summed or effect.stateful) for effect in effects)
        hidden = None if mixed else _bounds(update)
        start = {key: state[key] for key in self.tracer.weights}
        return Round(seen, Work.of(self.transcript, index, seen), start, update, hidden)

    def enter(self, current: Round) -> None:
        """Give the tracer the weights with which a round began."""
        prepare(self.tracer, current.seen)

    def sent(self, current: Round) -> list[Site]:
        """Return the layers that are read and that moved in a round."""
        update = current.update
        sent = [site for site in self.sites if {site.weight, site.bias or site.weight} <= update.keys()]
        return [site for site in sent if update[site.weight].any()]

    def read(self, current: Round, sites: Sequence[Site]) -> list[Equations]:
        """Return the equations of a round at these `sites`, and those of its running statistics."""
        self.enter(current)
        seen, work, sizes = current.seen, current.work, None
        way = current.update if seen.protocol.sends == "difference" else {}
        altered = seen.protocol.lr and not work.clips_records and (current.hidden or client.alters_path(seen))
        if self.frugal:
            way = {} if altered else way
        elif way and sites and (seen.protocol.adaptive or (altered and work.steps > 1)):
            simulated = client.simulate(self.tracer, seen, work, self._usual, self.random)
            sizes = simulated.sizes
            way = client.displacement(seen, way, simulated.change, current.hidden) if altered else way
        way = way if work.steps > 1 else {}

        def point(share: float) -> Tensors:
            return {key: value + share * way.get(key, 0.0) for key, value in current.start.items()}

        points = [point((number + 0.5) / self.points) for number in range(self.points)] if way else [point(0.0)]
        found = [self._of_weights(current, sites, sizes, points), self._of_statistics(seen, work, point)]
        return [own for own in found if own.blocks]

    def _of_weights(
        self, current: Round, sites: Sequence[Site], sizes: Tensors | None, points: Sequence[Tensors]
    ) -> Equations:
        seen, work, update, hidden = current.seen, current.work, current.update, current.hidden or ()
        if not sites:
            return Equations([], work)
        target, *ends = (client.mean_gradient(seen, work, own, sizes) for own in (update, *hidden))
        bounded = [site for site in sites if ends and not site.lookup]
        entrywise = self.frugal and seen.protocol.adaptive and seen.protocol.sends == "difference" and not work.noisy
        plain = [site for site in sites if entrywise and not site.lookup] or bounded
        sketches = {site: Sketch.densest(site.matrix(update), self.kept[site], self.random) for site in plain}
        sketches |= self._principal([s for s in sites if s not in sketches], points[len(points) // 2], seen)
        blocks = []
        for site, gradients in self.gradients(sketches, points, work):
            own, *limits = (sketches[site].matrix(site.matrix(side)) * work.records for side in (target, *ends))
            if entrywise and not site.lookup:
                size = _root_mean_square(gradients[self.typical], work.batch)
                own, *limits = (side * size for side in (own, *limits))
            bounds = (torch.minimum(*limits), torch.maximum(*limits)) if site in bounded else None
            block = Block(gradients, own, self.typical, bounds)
            blocks += [block] if block.power.any() else []
        told = seen.protocol
        known = client.keeps_scale(seen) and not told.adaptive and (told.sends == "gradient" or told.lr)
        if blocks and not (known := bool(known and name_of(seen.loss) and self.tracer.additive)):
            _fit_scale(blocks, work.records)
        return Equations(blocks, work, bool(known))

    def _principal(self, sites: Sequence[Site], point: Tensors, seen: Observation) -> dict[Site, Sketch]:
        large = [site for site in sites if site.lookup or self.kept[site] != site.shape]
        sample: dict[Site, list[Factors]] = {site: [] for site in large}
        if large:
            self._go_to(point)
            chunks = list(chunked(self._sample, self.tracer.chunk))
            for number, (inputs, labels) in enumerate(chunks):
                traced = self.tracer.trace(inputs, labels, ("sample", number))
                for site in large:
                    rows = math.ceil(MAX_ROWS * (16 if site.lookup else 1) / len(chunks))
                    sample[site].append(thinned(traced[site], rows, self.random))
        noisy = bool(seen.protocol.declared_noise)
        made = {site: Sketch.principal(site, self.kept[site], own, noisy, self.random) for site, own in sample.items()}
        return {site: made.get(site, Sketch()) for site in sites}

    def _go_to(self, point: Tensors) -> None:
        self.tracer.load(point)
        self.tracer.calibrate(self._sample.inputs[: max(2, self.settings.sample // 4)], "calibration")

    def gradients(
        self, sketches: dict[Site, Sketch], points: Sequence[Tensors], work: Work
    ) -> Iterator[tuple[Site, Gradients]]:
        """Yield the sketch of each record's gradient at each layer, as a mean over the `points`."""
        tracer, count = self.tracer, len(self.records.labels)
        shapes = {site: self.kept[site] if _is_outer(site) else [self.kept[site]] for site in sketches}
        totals = {
            site: [torch.zeros(count, *([size] if isinstance(size, int) else size)) for size in own]
            for site, own in shapes.items()
        }
        statistics = []
        for point in points:
            self._go_to(point)
            statistics.append(dict(tracer.statistics))
        order, records, weights = self._order, self.records, self.terms / self.terms[self.typical].mean()
        if order is not None:
            records, weights = records.take(order), weights[order]
        for number, (inputs, labels) in enumerate(chunked(records, tracer.chunk)):
            rows, each = slice(number * tracer.chunk, (number + 1) * tracer.chunk), []
            for point, tracer.statistics in zip(points, statistics, strict=True):
                tracer.load(point)
                traced = tracer.trace(inputs, labels, number)
                factors = weights[rows]
                if work.clips_records:
                    norms = torch.stack([own.squares() for own in traced.values()]).sum(0).sqrt()
                    factors = ((work.sample_bound or self.settings.max_norm) / norms).clamp(max=1)
                if factors.ne(1).any():
                    traced = {s: replace(own, deltas=own.deltas * factors[:, None, None]) for s, own in traced.items()}
                each.append({site: traced[site] for site in sketches if _is_outer(site)})
                for site in sketches.keys() - each[-1].keys():
                    own = sketches[site].factors(traced[site])
                    totals[site][0][rows].baddbmm_(own.deltas.mT, own.inputs, alpha=1 / len(points))
            for site in each[0]:
                deltas, layer_inputs = zip(*((own[site].deltas, own[site].inputs) for own in each), strict=True)
                own = sketches[site].factors(
                    Factors(sum(deltas[1:], deltas[0]), sum(layer_inputs[1:], layer_inputs[0]))
                )
                totals[site][0][rows], totals[site][1][rows] = (x[:, 0] / len(points) for x in (own.deltas, own.inputs))
        for site in sketches:
            parts = [part.nan_to_num_(0.0, 0.0, 0.0) for part in totals.pop(site)]
            parts = parts if order is None else [part[order.argsort()] for part in parts]
            yield site, Outer(*parts) if _is_outer(site) else Formed(*parts)

    def _of_statistics(self, seen: Observation, work: Work, point: Callable[[float], Tensors]) -> Equations:
        """Return the equations of BatchNorm's running statistics.

        Those give the mean and the variance of the members' activations. Normalised by them, the members' activations
        add up to zero and their squares to their number, in every layer at once.
        """
        tracer, state = self.tracer, seen.model.state_dict()
        pairs = {key: (key, key.removesuffix("mean") + "var") for key in tracer.momenta if tracer.momenta[key]}
        pairs = {key: pair for key, pair in pairs.items() if all(own in seen.update for own in pair)}
        if not pairs or not client.keeps_scale(seen) or any(e.kept_share for e in seen.protocol.effects or ()):
            return Equations([], work)
        recency = (1 - tracer.momenta[next(iter(pairs))]) ** torch.arange(work.steps - 1, -1, -1.0)
        self._go_to(point((recency @ torch.arange(work.steps).float() / recency.sum()).item() / work.steps))
        calibrated = dict(tracer.statistics)
        for key, pair in pairs.items():
            moved = 1 - (1 - tracer.momenta[key]) ** work.steps
            mean, variance = (state[own] + seen.update[own].float() / moved for own in pair)
            tracer.statistics[key] = mean, torch.maximum(variance, 0.05 * calibrated[key][1])
        parts: dict[str, list[Tensor]] = {key: [] for key in _spread(list(pairs), self.settings.layers)}
        for inputs, _ in chunked(self.records, tracer.chunk):
            moments = tracer.moments(inputs)
            for key, own in parts.items():
                own.append(moments[key].unflatten(1, (2, -1))[..., : self.settings.channels].flatten(1))
        tracer.statistics, blocks = calibrated, []
        for own in parts.values():
            features = torch.cat(own).nan_to_num_(0.0, 0.0, 0.0)
            mean = features[self.typical].mean(0)
            gradients = Outer(features - mean, torch.ones(len(features), 1))
            blocks.append(Block(gradients, -work.records * mean[:, None], self.typical))
        return Equations(blocks, replace(work, spread=(recency.var(correction=0) / recency.mean() ** 2).item()))


def trace_model(transcript: Transcript, first: Observation, records: Reference) -> Tracer:
    """Return the tracer of a transcript's model, or raise an `AttackError` if its updates hold no weights."""
    if first.protocol.sends == "activations":
        raise AttackError("under split learning the server sees activations, and no update of the weights")
    if not len(records.labels):
        raise AttackError("there are no candidates")
    tracer = Tracer(first, {*first.update, *transcript[len(transcript) - 1].update})
    tracer.check_loss(records.inputs[:8], records.labels[:8])
    return tracer


def prepare(tracer: Tracer, seen: Observation) -> None:
    """Give the `tracer` the weights of a round. If most of its work is frozen, it keeps what it has worked out."""
    state = floating(seen.model.state_dict())
    tracer.load(state)
    if tracer.frozen_cost > tracer.cost:
        tracer.prefix.renew(digest(value for key, value in state.items() if key not in seen.update))


def chunked(records: Reference, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(records.inputs.split(size), records.labels.split(size), strict=True)


def _bounds(update: Tensors) -> Bounds | None:
    """Return what each entry may have been, if pruning or coarse rounding has made most of them zero."""
    intervals = find_intervals(update)
    zeros = sum(int((value == 0).sum()) for value in update.values()) / max(1, sum(map(torch.numel, update.values())))
    return (intervals.low, intervals.high) if intervals and (intervals.pruned or zeros > 0.5) else None


def _root_mean_square(gradients: Gradients, batch: int) -> Tensor:
    """Return the usual size of each entry of the mean of a `batch` of these `gradients`, which Adam divides by."""
    even = torch.full((len(gradients),), 1 / len(gradients))
    return torch.lerp(gradients.combine(even).square(), gradients.squared().combine(even), 1 / batch).sqrt()


def _is_outer(site: Site) -> bool:
    return site.rows == 1 and not site.lookup


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Return at `most` so many of the `items`, evenly spaced from the first to the last."""
    return [items[index] for index in torch.linspace(0, len(items) - 1, min(most, len(items))).round().long().tolist()]


def _fit_scale(blocks: Sequence[Block], records: float) -> None:
    """Rescale the targets, so that apart from white noise they are as large as a sum over so many `records`."""
    squares = torch.cat([block.target.flatten() for block in blocks]).double().square()
    expected = torch.cat(
        [(records * (b.power + 1e-3 * b.power.mean()) + (records * b.mean) ** 2).flatten() for b in blocks]
    )
    if not squares.any():
        return
    shaped, _ = variance_components(squares / squares.mean(), expected / expected.mean(), steps=30)
    scale = max(shaped, 1e-4) * squares.mean().item() / expected.mean().item()
    for block in blocks:
        block.rescale(scale**-0.5)
