"""One layer's equations in one round: ``target = Σ weightᵢ × gradientᵢ + noise``, with a weight for each record.

Both sides are written in the eigenvectors of the layer's deltas and of its inputs, where the entries of the noise are
nearly independent. Each has its own variance, which is learned from what a fit leaves unexplained.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.core.products import product

DAMPING = 0.01
"""The share of the mean eigenvalue that is added to each, in the first guess at the noise's shape."""
BANDS = 1.5
"""The number of bands for each doubling of an eigenvector's rank. The noise has one level in each pair of bands."""
PENALTY = 0.01
"""ADMM's penalty, as a share of the median precision."""
SOFTNESS = 2.0
"""Where entries are hidden, the misfit's curvature is about the precision times this many times the known share."""
TINY = 1e-30


class Gradients(ABC):
    """The gradients of some records at one layer, each a matrix of the same shape."""

    @abstractmethod
    def __getitem__(self, records: slice | Tensor) -> "Gradients": ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def combine(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the gradients."""

    @abstractmethod
    def products(self, matrix: Tensor) -> Tensor:
        """Return the inner product of each gradient with `matrix`."""

    @abstractmethod
    def squared(self) -> "Gradients":
        """Return the gradients with each entry squared."""

    @abstractmethod
    def covariances(self) -> tuple[Tensor, Tensor]:
        """Return ``Σ GGᵀ`` and ``Σ GᵀG``."""

    @abstractmethod
    def transformed(self, left: Tensor, right: Tensor) -> "Gradients":
        """Return ``leftᵀ G right`` for each gradient."""

    @abstractmethod
    def gram(self, other: "Gradients") -> Tensor:
        """Return the inner product of each gradient with each of `other`."""


class Outer(Gradients):
    """Gradients of rank one, ``δaᵀ``, which are never formed."""

    def __init__(self, deltas: Tensor, inputs: Tensor) -> None:
        self.deltas, self.inputs = deltas, inputs

    def __getitem__(self, records: slice | Tensor) -> "Outer":
        return Outer(self.deltas[records], self.inputs[records])

    def __len__(self) -> int:
        return len(self.deltas)

    def combine(self, weights: Tensor) -> Tensor:
        if self.deltas.shape[1] < self.inputs.shape[1]:
            return product((self.deltas * weights[:, None]).T, self.inputs)
        return product(self.deltas.T, self.inputs * weights[:, None])

    def products(self, matrix: Tensor) -> Tensor:
        if self.deltas.shape[1] < self.inputs.shape[1]:
            return product(self.inputs, matrix.T).mul_(self.deltas).sum(1)
        return product(self.deltas, matrix).mul_(self.inputs).sum(1)

    def squared(self) -> "Outer":
        return Outer(self.deltas.square(), self.inputs.square())

    def covariances(self) -> tuple[Tensor, Tensor]:
        left = self.deltas * self.inputs.norm(dim=1, keepdim=True)
        right = self.inputs * self.deltas.norm(dim=1, keepdim=True)
        return product(left.T, left), product(right.T, right)

    def transformed(self, left: Tensor, right: Tensor) -> "Outer":
        return Outer(product(self.deltas, left), product(self.inputs, right))

    def gram(self, other: Gradients) -> Tensor:
        assert isinstance(other, Outer)
        return product(self.deltas, other.deltas.T).mul_(product(self.inputs, other.inputs.T))


class Formed(Gradients):
    """Gradients that are sums over tokens or positions. A small part of each is formed."""

    def __init__(self, matrices: Tensor) -> None:
        self.matrices = matrices

    def __getitem__(self, records: slice | Tensor) -> "Formed":
        return Formed(self.matrices[records])

    def __len__(self) -> int:
        return len(self.matrices)

    def combine(self, weights: Tensor) -> Tensor:
        return (weights @ self.matrices.flatten(1)).view(self.matrices.shape[1:])

    def products(self, matrix: Tensor) -> Tensor:
        return self.matrices.flatten(1) @ matrix.flatten()

    def squared(self) -> "Formed":
        return Formed(self.matrices.square())

    def covariances(self) -> tuple[Tensor, Tensor]:
        left, right = self.matrices.mT.flatten(0, 1), self.matrices.flatten(0, 1)
        return left.T @ left, right.T @ right

    def transformed(self, left: Tensor, right: Tensor) -> "Formed":
        return Formed((left.T @ (self.matrices @ right)).contiguous())

    def gram(self, other: Gradients) -> Tensor:
        assert isinstance(other, Formed)
        return product(self.matrices.flatten(1), other.matrices.flatten(1).T)


class Block:
    """A layer's equations in its eigenbasis. The basis comes from the `typical` records alone."""

    def __init__(
        self, gradients: Gradients, target: Tensor, typical: slice, bounds: tuple[Tensor, Tensor] | None = None
    ) -> None:
        left, right = gradients[typical].covariances()
        (self.left_values, self.left), (self.right_values, self.right) = _eigen(left), _eigen(right)
        self.gradients, self.target = gradients.transformed(self.left, self.right), self._inward(target)
        usual = self.gradients[typical]
        even = torch.full((len(usual),), 1 / len(usual))
        self.mean, self.power = usual.combine(even), usual.squared().combine(even)
        """The mean of a typical record's gradient, and of its square."""
        self.shape = torch.outer(*(own + DAMPING * own.mean() for own in (self.left_values, self.right_values)))
        self.shape /= self.shape.mean()
        self.precision = torch.zeros_like(self.target)
        """The inverse of each entry's noise variance."""
        self.bounds = bounds
        """The interval of each of the target's entries in the original basis, where pruning has hidden some."""
        self._sent = int((bounds[0] * bounds[1] > 0).sum()) if bounds else target.numel()
        self._completed, self._dual = target, torch.zeros_like(target)

    @property
    def equations(self) -> int:
        """The number of entries that some gradient reaches. With bounds, only those that were sent count."""
        reached = int((self.power > 1e-6 * self.power.mean()).sum())
        return max(1, min(reached, self._sent))

    @property
    def stiffness(self) -> Tensor:
        """The curvature of the misfit in each entry. Where entries are hidden, that is less than the precision."""
        return (
            self.precision * min(1.0, SOFTNESS * self.equations / self.target.numel())
            if self.bounds
            else self.precision
        )

    def rescale(self, factor: float) -> None:
        self.target, self._completed = self.target * factor, self._completed * factor
        self.bounds = self.bounds and (self.bounds[0] * factor, self.bounds[1] * factor)

    def residual(self, weights: Tensor, steps: int = 2) -> Tensor:
        """Return what these `weights` leave unexplained.

        Hidden entries take the likeliest values within their bounds, by a few `steps` of ADMM from the last call's.
        """
        predicted = self.gradients.combine(weights)
        if self.bounds is None or not self.precision.any():
            return self.target - predicted
        penalty = PENALTY * self.precision.median()
        for _ in range(steps):
            free = self._inward(self._completed - self._dual)
            residual = (free - predicted) * penalty / (self.precision + penalty)
            moved = product(product(self.left, predicted + residual), self.right.T) + self._dual
            self._completed = moved.clamp(*self.bounds)
            self._dual = moved - self._completed
        return residual

    def learn_noise(self, residual: Tensor, inflation: float, floor: float) -> None:
        """Set the `precision` from a `residual`, whose variance is too small by the factor `inflation`.

        No entry's variance is less than `floor` times the power of one record.
        """
        squares = residual.square() * inflation
        if self.bounds is not None and self.precision.any():
            variance = self.shape * (squares / self.shape).sum() / self.equations
        else:
            shaped, white = variance_components(squares, self.shape)
            variance = shaped * self.shape + white + TINY
            ratios, rows, columns = squares / variance, _bands(len(squares)), _bands(squares.shape[1])
            levels = (rows.T @ ratios @ columns + 2) / (torch.outer(rows.sum(0), columns.sum(0)) + 2)
            variance = variance * (rows @ levels @ columns.T)
        self.precision = 1 / (variance + floor * (self.power + 1e-4 * self.power.mean()) + TINY)

    def _inward(self, matrix: Tensor) -> Tensor:
        return product(product(self.left.T, matrix), self.right)


def variance_components(squares: Tensor, shape: Tensor, steps: int = 12) -> tuple[float, float]:
    """Return the likeliest ``a`` and ``b`` for Gaussians with these `squares` and variances ``a × shape + b``."""
    stride = 1 + squares.numel() // 2**14 | 1
    squares, shape = squares.flatten()[::stride].double(), shape.flatten()[::stride].double()
    shaped, white = (squares.mean() / (shape.mean() + TINY)) / 2, squares.median() / 2
    for _ in range(steps):
        inverse = 1 / (shaped * shape + white + TINY)
        excess = squares * inverse.square()
        shaped = shaped * (excess @ shape) / (inverse @ shape + TINY)
        white = white * excess.sum() / inverse.sum()
    return shaped.item(), white.item()


def _eigen(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues over their mean, largest first, and the eigenvectors."""
    values, vectors = torch.linalg.eigh(covariance.double().nan_to_num(0.0, 0.0, 0.0))
    values = values.flip(0).clamp(min=0) + TINY
    return (values / values.mean()).float(), vectors.flip(1).float()


def _bands(size: int) -> Tensor:
    """Return which band each rank is in, as ranks × bands."""
    return F.one_hot((torch.arange(1.0, size + 1).log2() * BANDS).long().unique(return_inverse=True)[1]).float()
