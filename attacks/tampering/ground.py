"""All that a tampering server prepares once: the place for its traps, the front before them, and its stand-ins."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from fedsim.attacks.tampering.anatomy import Anatomy
from fedsim.attacks.tampering.bait import Bait, saturated, unsure
from fedsim.attacks.tampering.front import Front, LinearFront
from fedsim.attacks.tampering.stand_ins import stand_ins
from fedsim.attacks.tampering.tokens import TokenFront
from fedsim.attacks.tampering.wiring import Design
from fedsim.core.errors import AttackError
from fedsim.core.frozen import changing_state
from fedsim.core.observation import Observation
from fedsim.core.spaces import TextSpace
from fedsim.core.tensors import Tensors, separate
from fedsim.core.transcript import Reference

Client = Callable[[Tensors, Tensor, Tensor], Tensors | None]
"""A client's round, from weights, inputs and labels to the defended update. It is None if the client refuses."""
FELT = 5e-3
"""A record whose delta is below this counts as having no gradient."""
SOFT_MARGIN = 12.0
"""Under outputs of this size, a final sigmoid still passes a gradient in float32."""


@dataclass(frozen=True)
class Ground:
    known: Observation
    """The model that the server should have sent, and what it knows of how the clients train."""
    anatomy: Anatomy
    front: Front
    base: Tensors
    """The weights with the front set, and no traps yet."""
    records: Reference
    features: Tensor
    """Those of the stand-ins, which are the `records`."""

    @classmethod
    def prepare(cls, known: Observation, reference: Reference | None, client: Client) -> "Ground":
        """Prepare for clients like this one. A few stand-ins show which layers they send."""
        space, records = known.space, stand_ins(known.space, known.task, reference)
        if space.discrete and not isinstance(space, TextSpace):
            raise AttackError("there are no traps for graphs")
        weights = changing_state(known.model)
        sent = client(weights, records.inputs[:8], records.labels[:8]) or weights
        anatomy = Anatomy.of(copy.deepcopy(known.model), space, sent)
        if isinstance(space, TextSpace):
            front: Front = TokenFront.plant(anatomy, space)
        else:
            front = LinearFront.plant(anatomy, space, records.inputs)
            with torch.no_grad():
                if anatomy.model(records.inputs[:2]).numel() != 2 * anatomy.above[-1].units:
                    raise AttackError("its outputs do not come straight from a fully connected layer")
        features = front.features(records.inputs).double()
        return cls(known, anatomy, front, separate(changing_state(anatomy.model)), records, features)

    def __getitem__(self, which: slice) -> "Ground":
        """Return the ground with only some of the stand-ins."""
        records = self.records.take(which)
        return replace(self, records=records, features=self.features[which])

    @property
    def in_a_block(self) -> bool:
        """Whether the traps are inside a Transformer, and so do not decide the outputs."""
        return isinstance(self.front, TokenFront)

    @functools.cached_property
    def mean(self) -> Tensor:
        return self.features.mean(0)

    @functools.cached_property
    def spread(self) -> float:
        """The usual distance of a record's features from their mean."""
        return float((self.features - self.mean).norm(dim=1).median())

    @functools.cached_property
    def finest(self) -> float:
        """The least magnitude of a feature that is not zero."""
        return float(self.features.abs().where(self.features != 0, torch.inf).min().nan_to_num(posinf=0))

    def baits(self, design: Design) -> list[Bait]:
        outputs, task = self.anatomy.above[-1].units, self.known.task
        if self.in_a_block:
            return [Bait(torch.zeros(outputs), torch.arange(outputs).mul(2.0).sin() / (outputs / 2) ** 0.5)]
        if not design.margin:
            return [unsure(task, outputs)]
        baits = saturated(task, outputs, design.margin)
        if not all(map(self.share, baits)):
            baits = saturated(task, outputs, min(design.margin, SOFT_MARGIN))
        return [min(baits, key=self.share)] if design.minority else baits

    def active(self, bait: Bait, targets: Tensor) -> Tensor:
        """Return whether a record of each target has a gradient under a bait."""
        return self.deltas(bait, targets).abs() > FELT if len(targets) else torch.zeros(0, dtype=torch.bool)

    def share(self, bait: Bait) -> float:
        """Return the share of the stand-ins that have a gradient under a bait."""
        return float(self.active(bait, self.records.labels).double().mean())

    def deltas(self, bait: Bait, targets: Tensor) -> Tensor:
        """Return the factor with which a record of each target is caught, where the server knows it, and else 1."""
        if self.in_a_block:
            return torch.ones(len(targets))
        answer, slope = self._answer(bait)
        outputs = answer.expand(len(targets), *answer.shape).clone().requires_grad_()
        (gradient,) = torch.autograd.grad(self.known.task.loss(outputs, targets) * len(targets), outputs)
        return gradient.reshape(len(targets), -1) @ slope.flatten()

    def _answer(self, bait: Bait) -> tuple[Tensor, Tensor]:
        """Return the model's output under a bait, after any sigmoid or softmax, and its derivative along the pull."""
        model = self.anatomy.model

        def answer(outputs: Tensor) -> Tensor:
            last = model.get_submodule(self.anatomy.above[-1].name)
            with last.register_forward_hook(lambda _, __, own: outputs.expand_as(own).clone()):
                return cast(Tensor, model(self.records.inputs[:2].clone())[0])

        return cast(tuple[Tensor, Tensor], torch.autograd.functional.jvp(answer, bait.outputs, bait.pull))

    def reach(self) -> float:
        """Return the derivative of a text's loss by a trap in a block, for a weight of 1 above it."""
        model, (bait,), task = self.anatomy.model, self.baits(Design(wiring="caps")), self.known.task
        sizes, probe = [], torch.zeros((), requires_grad=True)
        layer = model.get_submodule(self.anatomy.above[0].name)
        with layer.register_forward_hook(lambda _, __, outputs: 0 * outputs + probe * bait.pull):
            for inputs, labels in zip(self.records.inputs[:7].split(1), self.records.labels.split(1), strict=False):
                sizes.append(torch.autograd.grad(task.loss(model(inputs), labels), probe)[0].abs())
        return float(torch.stack(sizes).quantile(0.7).clamp(min=1e-12))
