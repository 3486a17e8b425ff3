"""The axes along which real-valued records are sought.

Under SGD a layer's update is ``ΔᵀA``, so its rows lie in the span of the N records' inputs. Stacked over the rounds,
they fill that span once rounds × units exceed N. The search then needs only N coordinates a record, and the layer's
weights shrink to as many columns. Adam and pruning leave the span, and there the reference's principal axes serve.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.tracing.linear_layers import Layer
from fedsim.core.products import product
from fedsim.core.tensors import Tensors

MAX_AXES = 1024
"""The most coordinates of a record. Inputs with no more values than this are kept within their bounds too."""
MAX_STACKED = 4096
"""The most rows of updates from which the span is computed."""


@dataclass(frozen=True)
class Axes:
    basis: Tensor
    """Orthonormal rows, r × d."""
    shape: tuple[int, ...]
    """The shape of the d values that they span."""
    bounds: tuple[Tensor, Tensor] | None = None
    entry: Layer | None = None
    """The layer whose inputs they span, and at which the coordinates enter the model. None means the model's inputs."""

    def coordinates(self, records: Tensor) -> Tensor:
        return product(records.flatten(1), self.basis.T)

    def lifted(self, coordinates: Tensor) -> Tensor:
        return product(coordinates, self.basis).view(-1, *self.shape)

    def reduced(self, tensors: Tensors) -> Tensors:
        """Return weights, or an update, with the entry's matrix in these coordinates."""
        return tensors | {self.entry.weight: tensors[self.entry.weight] @ self.basis.T} if self.entry else tensors


def span_of(updates: Iterable[Tensor], records: int) -> Tensor:
    """Return the basis that a layer's `updates` give for the inputs of so many `records`."""
    stacked = torch.cat([update / update.norm().clamp(min=1e-30) for update in updates])
    return principal_axes(stacked[:MAX_STACKED], records)


def principal_axes(rows: Tensor, count: int = MAX_AXES) -> Tensor:
    """Return up to `count` of the leading right singular vectors of `rows`."""
    rows, wide = rows.flatten(1).double(), len(rows) <= rows[0].numel()
    energies, axes = torch.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    rank = max(1, min(count, MAX_AXES, int((energies > 1e-12 * energies[-1]).sum())))
    axes = axes.flip(1)[:, :rank].T
    return F.normalize(axes @ rows if wide else axes, eps=1e-300).float()
