"""Infers from updates which canaries a client trained on. The scores are fedsim's own.

A record that a client trained on pulls the update ``U`` along its own gradient. So a canary ``(x, y)`` scores by
``⟨∇loss(x, y), U⟩``, which is a difference of two forward passes, at weights a little either way along ``U``. That
needs the canaries, the model that was sent and the update, but no reference data.
"""

import copy
import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.attacks.feasible_set import FeasibleSet
from fedsim.attacks.numerics.low_rank import is_white
from fedsim.attacks.tracing.intercept import Call, intercept
from fedsim.core.columns import Tokens
from fedsim.core.frozen import changing_state
from fedsim.core.observation import Observation
from fedsim.core.products import QuickLinear, product
from fedsim.core.spaces import GraphSpace, Space, TextSpace, with_random_ids
from fedsim.core.tasks import Task
from fedsim.core.tensors import Tensors, norm

SPREAD = 1.5
"""The standard deviation of a canary's inputs, before they are cut to the box."""
STEP = 0.05
"""The distance that the weights move along the update, either way, to measure the loss's gradient along it."""
SPIKES = 0.25
"""The weight of a score's square. A record that is in few batches shows as a rare large score, not as a shift."""
FAINT = 0.01
"""Directions weaker than this share of the strongest count as outside the span: pruning and rounding fill them."""
MAX_UNITS = 4096
"""The most outputs of a layer whose span is tested. A wider one would take too long in every round."""
LEAST_SPREAD = 0.01
"""The deviation of the scores counts as at least this share of their mean distance from the median."""
GROUP = 5
"""The fewest canaries from which the effect of their label is estimated."""
WORDS = 8
"""The number of words in a language model's canary. Each is a target of its own, so a few stand out enough."""


def make_canaries(space: Space, task: Task, count: int) -> tuple[Tensor, Tensor]:
    """Return valid records of pure noise, with random targets.

    They are unlike the data and each other, so their gradients stand out.
    """
    if isinstance(space, TextSpace) and isinstance(task.target, Tokens):
        inputs = space.frame(space.random(count)[:, len(space.start) : -len(space.end) or None][:, :WORDS].tolist())
    elif isinstance(space, TextSpace | GraphSpace):
        inputs = space.random(count)
    else:
        feasible = FeasibleSet(space, torch.device("cpu"))
        inputs = (SPREAD * torch.randn(count, *space.shape) + feasible.start(1, 0.0)).clamp(feasible.low, feasible.high)
        ties = 1e-3 * torch.rand(inputs.shape)  # among the categories that the box has cut to the same height
        inputs = with_random_ids(space, space.snap(inputs - ties))
    return inputs, task.targets_for(inputs, task.random_targets(count))


class CanaryScores:
    """Adds up, over the updates that it is shown, the evidence that each canary was trained on.

    There are three rows of scores. The whole update serves best under noise. Where the real data is what drowns a
    canary, the first layer does, with its strong directions damped. A canary that is in a few small updates among many
    shows by lying in their span.
    """

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels
        self.updates = 0
        self._by_label = _label_effects(labels)
        self._totals = torch.zeros(2, len(labels), dtype=torch.float64)
        self._nearness: list[Tensor] = []
        self._spanning = ""
        """The layer whose span was last tested."""
        self._models: list[nn.Module] = []

    @property
    def scores(self) -> Tensor:
        if not self._nearness:
            return self._totals
        near = torch.stack(self._nearness)
        # Some canaries are near every span, so each is also compared with its own usual nearness.
        peaks = _standardised(torch.cat([near, near - near.mean(0)])).amax(0, keepdim=True)
        return torch.cat([self._totals, peaks])

    def add(self, observation: Observation) -> None:
        """Add an update's evidence. A layer in which noise hides every direction counts only as part of the whole."""
        whole = {k: observation.update[k] for k, _ in observation.model.named_parameters() if k in observation.update}
        first = next((key for key, value in whole.items() if value.ndim > 1 and value.any()), None)
        self.updates += 1
        if norm(whole):
            self._totals[0] += self._evidence(observation, whole)
        directions = functools.cache(lambda key: None if is_white(whole[key].flatten(1)) else _Directions(whole[key]))
        if first and (own := directions(first)):
            self._totals[1] += self._evidence(observation, {first: own.damped().view(whole[first].shape)})
        if self._spanning in whole and whole[self._spanning].any() and not directions(self._spanning):
            return
        if found := _first_linear(observation, self.inputs):
            self._spanning = found[0]
            self._nearness += [own.nearness(found[1]) for own in [directions(found[0])] if own]

    @torch.no_grad()
    def _evidence(self, observation: Observation, direction: Tensors) -> Tensor:
        task, models = observation.task, self._models or [copy.deepcopy(observation.model).eval() for _ in range(2)]
        self._models, sent = models, changing_state(observation.model)
        length = norm(direction)  # a model that is sure of its batch sends a gradient whose inverse overflows float32
        unit = {key: (value.double() / length).float() for key, value in direction.items()}
        uphill = STEP * (1 if observation.protocol.sends == "gradient" else -1)
        for model, move in zip(models, (uphill, -uphill), strict=True):
            model.load_state_dict(sent, strict=False)
            for key, value in unit.items():
                model.get_parameter(key).add_(value, alpha=move)
        parts = []
        for inputs, labels in zip(self.inputs.split(task.chunk), self.labels.split(task.chunk), strict=True):
            with QuickLinear():
                ahead, behind = (model(inputs.clone()) for model in models)
            # The gradient of the loss along the update, for an output delta of unit length: clipping hides the length.
            with torch.enable_grad():
                middle = ((ahead + behind) / 2).requires_grad_()
                (deltas,) = torch.autograd.grad(task.loss(middle, labels) * len(middle), middle)
            parts.append((F.normalize(deltas.flatten(1), eps=0.05) * (ahead - behind).flatten(1)).sum(1).double())
        alignments = torch.cat(parts).nan_to_num(0.0, 0.0, 0.0)
        standard = _standardised(alignments - self._by_label @ (self._by_label.T @ alignments))
        return standard.add(standard.clamp(0, 100).square(), alpha=SPIKES)


def _label_effects(labels: Tensor) -> Tensor:
    """Return an orthonormal basis, canaries × effects, of the scores that the labels alone explain.

    The real data pulls all canaries of one label alike. An effect is fitted only where it has `GROUP` canaries.
    """
    if labels.ndim > 1:
        few = labels[0].numel() <= len(labels) // GROUP  # the entries of a mask or a text are too many to fit
        design = F.pad(labels.flatten(1)[:, : None if few else 0], (0, 1), value=1.0)
    else:
        design = labels[:, None] == labels.unique()
    basis: Tensor = torch.linalg.qr(design[:, design.count_nonzero(0) >= GROUP].double())[0]
    return basis


def _standardised(scores: Tensor) -> Tensor:
    """Standardise along the last axis by the median and its deviation, which members among the canaries hardly move."""
    centred = scores - scores.median(-1, keepdim=True).values
    spread = 1.48 * centred.abs().median(-1, keepdim=True).values
    # Where most scores are equal, as under saturated outputs, that deviation is zero and the rest would be infinite.
    return centred / (torch.maximum(spread, LEAST_SPREAD * centred.abs().mean(-1, keepdim=True)) + 1e-300)


@torch.no_grad()
def _first_linear(observation: Observation, inputs: Tensor) -> tuple[str, Tensor] | None:
    """Return the weight's name and the inputs of the first linear layer that was sent and takes one row a sample."""
    model, update = copy.deepcopy(observation.model).eval(), observation.update
    names = {id(value): key for key, value in model.named_parameters() if key in update}
    taken: dict[str, list[Tensor]] = {}

    def watch(call: Call) -> object:
        if call.name == "linear" and call.input.ndim == 2:
            key = names.get(id(call.arguments()["weight"]))
            if key and len(update[key]) <= MAX_UNITS and update[key].any():
                taken.setdefault(key, []).append(call.input.float())
        return call()

    for chunk in inputs.split(observation.task.chunk):
        with QuickLinear():
            intercept(model, chunk.clone(), watch)
        if not taken:
            return None
    return next(((key, torch.cat(own)) for key, own in taken.items() if sum(map(len, own)) == len(inputs)), None)


class _Directions:
    """The singular values of a layer's update, and its right singular vectors."""

    def __init__(self, update: Tensor) -> None:
        matrix = update.flatten(1).double()
        matrix = matrix / matrix.abs().max()
        self._wide = len(matrix) <= matrix.shape[1]
        short = matrix if self._wide else matrix.T
        squares, vectors = torch.linalg.eigh(short @ short.T)  # far quicker than an SVD
        self._values, self._vectors = squares.clamp(min=0).sqrt().float(), vectors.float()
        self._along = product(self._vectors.T, short.float())

    def nearness(self, rows: Tensor) -> Tensor:
        """Return each row's nearness to the update's span, as minus the logarithm of the share that lies outside."""
        scaled = self._along if self._wide else (self._vectors * self._values).T
        weights = 1 / (self._values.square() + (FAINT * self._values[-1]) ** 2)
        inside: Tensor = product(F.normalize(rows), scaled.T).square().double() @ weights.double()
        return -(1 - inside).clamp(min=1e-6).log().nan_to_num(0.0)

    def damped(self) -> Tensor:
        """Return the update with the singular values that are well above the median divided by their square."""
        middle = self._values[self._values > 1e-5 * self._values[-1]].median()
        damped: Tensor = product(self._vectors / (1 + 2 * self._values / middle) ** 2, self._along)
        return (damped if self._wide else damped.T).contiguous()
