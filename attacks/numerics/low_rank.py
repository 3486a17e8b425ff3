"""The subspace that a linear layer's gradient confines its inputs to.

For inputs ``A`` (B×d) and output deltas ``Δ`` (B×m), ``[G, g] = Δᵀ[A, 1]``. Wherever ``Δ`` has rank B, the
rows of ``[A, 1]`` therefore span exactly the row space of ``[G, g]``. That is the affine hull of the batch.
Without ``g`` it is the linear span.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

GAP = 20.0
"""A fall by this factor from one singular value to the next separates signal from rounding."""
FLOOR = 3e-8
"""Singular values below this share of the largest are float32 rounding."""
STEP = 1.5
"""The singular values of rounding errors lie closer together than this factor."""
POWER_STEPS = 12
"""The steps of power iteration that show a direction a fifth stronger than noise."""
MIN_WHITE = 32
"""The fewest rows and columns of a matrix in which noise can be told from a gradient by its spectrum."""


@dataclass(frozen=True)
class Spectrum:
    """The decomposition ``matrix ≈ left @ diag(values) @ basis``, in float64, with `left` m×k and `basis` k×d."""

    left: Tensor
    values: Tensor
    basis: Tensor
    rank: int
    """The number of directions that stand out from rounding and noise."""
    capacity: int
    """The largest rank that the rows and columns in use could have."""
    noise: float
    """The standard deviation of an entry's noise, estimated from the other directions."""
    clean: bool
    """Whether a gap, and not a noise floor, ends the signal."""

    def leading(self, count: int) -> "Spectrum":
        return replace(self, left=self.left[:, :count], values=self.values[:count], basis=self.basis[:count])


def decompose(matrix: Tensor, keep: int = 0, rounding: float = 0.0) -> Spectrum:
    """Return the leading directions of `matrix`: as many as its rank, and at least `keep` where it has that many.

    `rounding` is about the largest singular value of the errors that the matrix is known to hold.
    """
    matrix = matrix.double()
    rows, columns = int(matrix.any(1).sum()), int(matrix.any(0).sum())
    capacity, wide = min(rows, columns), len(matrix) <= matrix.shape[1]
    short = matrix if wide else matrix.T
    squares, vectors = torch.linalg.eigh(short @ short.T)  # far quicker than an SVD, and float64 has digits to spare
    values = squares.flip(0)[:capacity].clamp(min=0).sqrt()
    rank, noise, clean = _rank(values, rows, columns, rounding)
    count = max(1, min(max(rank, keep), capacity))
    vectors = vectors.flip(1)[:, :count]
    other, values, turn = torch.linalg.svd(short.T @ vectors, full_matrices=False)
    left, basis = (vectors @ turn.T, other.T) if wide else (other, turn @ vectors.T)
    return Spectrum(left, values, basis.contiguous(), rank, capacity, noise, clean)


def is_white(matrix: Tensor) -> bool:
    """Return whether no direction of the `matrix` stands out from those of white noise with the same energy.

    Such noise reaches a singular value of ``σ(√m + √d)``. A larger one shows after a few steps of power iteration.
    """
    if min(matrix.shape) < MIN_WHITE:
        return False
    size = torch.linalg.vector_norm(matrix, dtype=torch.float64).item()
    if not 0 < size < math.inf:
        return False
    matrix = (matrix / size).float()
    vector = matrix.T @ torch.linspace(0, 1e3, len(matrix), device=matrix.device).sin()
    for _ in range(POWER_STEPS):
        vector = matrix.T @ (matrix @ F.normalize(vector, dim=0))
    return bool(vector.norm() < 1.04 * sum(side**-0.5 for side in matrix.shape) ** 2)


def is_drowned(gradients: Iterable[Tensor]) -> bool:
    """Return whether some of these layers' `gradients` are wide enough to tell, and all of those are white."""
    wide = [own for own in gradients if min(own.shape) >= MIN_WHITE]
    return bool(wide) and all(map(is_white, wide))


def _rank(values: Tensor, rows: int, columns: int, rounding: float) -> tuple[int, float, bool]:
    """Return the rank, the noise level, and whether a clear gap gave the rank."""
    if len(values) < 2:
        return len(values), 0.0, False
    taken = torch.arange(len(values), dtype=values.dtype, device=values.device)
    noise = (values.square().flip(0).cumsum(0).flip(0) / ((rows - taken) * (columns - taken))).sqrt()
    floored = values.clamp(min=FLOOR * values[0])
    # Noise of this level reaches the edge of the Marchenko-Pastur law, and no further.
    edge = 1.05 * noise * ((rows - taken).sqrt() + (columns - taken).sqrt())
    within = int((values <= edge.clamp(min=3 * FLOOR * values[0])).int().argmax())
    gaps = (floored[:-1] > GAP * floored[1:]).nonzero()[:, 0] + 1
    gaps = gaps[(floored[gaps] < 1e-3 * values[0]) & (floored[gaps - 1] > 5 * rounding)]  # rounding too may end in one
    if len(gaps):
        return int(gaps[-1]), float(noise[gaps[-1]]), True
    above = int((values > rounding).sum())
    if rounding > 10 * FLOOR * values[0] and above < len(values) and values[above] > rounding / GAP:
        # The bound is cautious, so a direction below it still counts if the rest lie clearly lower.
        steps = ((values[:-1] > STEP * values[1:]) & (values[1:] > rounding / 4)).nonzero()[:, 0] + 1
        rank = max(1, above, *steps[steps < len(values) / 2].tolist())
        rank = min(rank, within or rank)
        return rank, float(noise[rank]), False
    if values[within] < 10 * FLOOR * values[0]:
        return int((values > 10 * FLOOR * values[0]).sum()), float(noise[within]), True
    if within > 0.8 * len(values):  # so few directions are left that they say nothing about noise
        return len(values), 0.0, False
    return within, float(noise[within]), False
