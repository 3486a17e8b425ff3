"""The metric in which a layer's misfit is measured.

Wrong guesses leave a residual ``E = ΔᵀA − G`` whose covariance is about ``Cov(Δ) ⊗ Cov(A)``, as in K-FAC. A few
directions hold nearly all of its energy and say little about any one record, so the residual is whitened on both sides.
What is left still has a few large singular values, from the errors of the client's model. Orthogonalising it, as the
Muon optimiser does with a gradient, gives every direction the same say.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.core.products import product

MAX_AXES = 384
"""The most axes of a covariance that are kept, where it has more than twice as many. The rest share one variance."""
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
"""The coefficients of the quintic iteration (Jordan et al., 2024)."""


@dataclass(frozen=True)
class Covariance:
    """The second moments of rows, over their mean. Directions outside the `axes` (d × k) have the variance `rest`."""

    axes: Tensor
    variances: Tensor
    """The variance along each axis, the largest first."""
    rest: float

    @classmethod
    def of(cls, rows: Tensor) -> "Covariance":
        width = rows.shape[1]
        rows = rows / (rows.square().mean() * len(rows)).sqrt().clamp(min=1e-30)
        if width <= 2 * MAX_AXES:
            variances, axes = torch.linalg.eigh(product(rows.T, rows).double())
            return cls(axes.flip(1).to(rows), variances.flip(0).clamp(min=0).to(rows), 0.0)
        _, values, axes = torch.svd_lowrank(rows, min(MAX_AXES, len(rows) // 2 + 1), niter=1)
        return cls(axes, values.square(), max(0.0, width - values.square().sum().item()) / (width - len(values)))

    def power(self, exponent: float, damping: float) -> "Symmetric":
        rest = (self.rest + damping) ** exponent
        scaled = self.axes * ((self.variances + damping) ** exponent - rest * (self.rest > 0))
        return Symmetric(scaled, self.axes.T, rest) if self.rest else Symmetric(product(scaled, self.axes.T))


@dataclass(frozen=True)
class Symmetric:
    """A symmetric matrix: either `first` itself, or ``first @ second + diagonal · I``."""

    first: Tensor
    second: Tensor | None = None
    diagonal: float = 0.0

    def after(self, matrix: Tensor) -> Tensor:
        """Return `matrix` times this one."""
        along = product(matrix, self.first)
        return along if self.second is None else product(along, self.second).add_(matrix, alpha=self.diagonal)

    def before(self, matrix: Tensor) -> Tensor:
        """Return this one times `matrix`."""
        if self.second is None:
            return product(self.first, matrix)
        return product(self.first, product(self.second, matrix)).add_(matrix, alpha=self.diagonal)

    def diagonal_entries(self) -> Tensor:
        return self.first.diag() if self.second is None else (self.first * self.second.T).sum(1) + self.diagonal


@dataclass(frozen=True)
class Kronecker:
    """The linear map ``E ↦ left · E · right``."""

    left: Symmetric
    right: Symmetric

    @classmethod
    def of(cls, deltas: Covariance, inputs: Covariance, exponent: float, damping: float) -> "Kronecker":
        return cls(deltas.power(exponent, damping), inputs.power(exponent, damping))

    def __call__(self, matrix: Tensor) -> Tensor:
        return self.left.before(self.right.after(matrix))

    def diagonal_entries(self) -> Tensor:
        return torch.outer(self.left.diagonal_entries(), self.right.diagonal_entries())


def noise_variance(update: Tensor, deltas: Covariance, inputs: Covariance) -> float:
    """Return the mean square of an `update` in the directions where gradients are weakest, which is mostly noise."""
    left, right = (own.axes[:, : min(own.axes.shape[1], len(own.axes) * 3 // 4)] for own in (deltas, inputs))
    weak = update - left @ (left.T @ update)
    weak = weak - weak @ right @ right.T
    return weak.square().sum().item() / ((len(left) - left.shape[1]) * (len(right) - right.shape[1]))


def orthogonalised(matrix: Tensor, iterations: int) -> Tensor:
    """Return `matrix` with its singular values drawn toward 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T.contiguous(), iterations).T
    matrix, (linear, cubic, quintic) = matrix / matrix.norm().clamp(min=1e-30), _NEWTON_SCHULZ
    for _ in range(iterations):
        gram = product(matrix, matrix.T)
        factor = product(gram, gram).mul_(quintic).add_(gram, alpha=cubic)
        factor.diagonal().add_(linear)
        matrix = product(factor, matrix)
    return matrix


def completed(residual: Tensor, known: Tensor, covariance: Kronecker, ridge: float, iterations: int) -> Tensor:
    """Return the likeliest whole `residual`, given its `known` entries and its `covariance`, by conjugate gradients."""
    diagonal = covariance.diagonal_entries()
    solution, left, scales = torch.zeros_like(residual), residual * known, known / diagonal
    direction = left * scales
    energy = (left * direction).sum()
    for _ in range(iterations):
        image = torch.addcmul(covariance(direction), diagonal, direction, value=ridge).mul_(known)
        length = energy / (direction * image).sum().clamp(min=1e-30)
        solution, left = solution.addcmul_(direction, length), left.addcmul_(image, -length)
        scaled, before = left * scales, energy
        energy = (left * scaled).sum()
        direction = scaled.addcmul_(direction, energy / before.clamp(min=1e-30))
    return covariance(solution)
