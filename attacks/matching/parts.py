"""The two kinds of part that a search's loss is made of.

Restarts run side by side, as one batch in which each has its own consecutive rows. Steps are replayed, so a part keeps
whatever changes from step to step in tensors, and changes it in place.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from fedsim.attacks.analysis.targets import TargetModel
from fedsim.attacks.numerics.optimize import Variable
from fedsim.attacks.tracing.instrumented_model import Pass


class Objective(Protocol):
    """Measures how far the update of a guess is from the observed one: 0 for a perfect match, about 1 for chance."""

    variables: Sequence[Variable] = ()
    """The objective's own unknowns, which the search moves with the inputs."""

    def __call__(self, seen: Pass, targets: TargetModel, progress: float) -> Tensor:
        """Return the misfit of each restart, at this `progress` of the search, from 0 to 1."""


class Prior(Protocol):
    """Measures how implausible a guess is, by what is known of the inputs and of the activations that they cause."""

    def __call__(self, seen: Pass) -> Tensor:
        """Return the penalty of each restart."""


def by_restart(rows: Tensor, restarts: int) -> Tensor:
    """Return a layer's inputs or deltas as restarts × rows × width."""
    return rows.reshape(restarts, -1, rows.shape[-1])
