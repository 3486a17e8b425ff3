"""Separates a hull by what its samples look like, where the gradient's own structure is lost.

The edges of an image are sparse, and those of a mixture of images are less so. Hence the basis of the hull with the
sparsest edges is the batch: this is independent component analysis, as in the Cocktail Party attack (Kariyappa et al.,
2023). We need a layer that sees the images themselves, and has a bias to give their scale.

That attack also unmixes the features of convolutional networks. We unmix only the edges of images, by an r×r matrix,
and only after several steps of Adam, which leave nothing for `unmixing` to work on.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.method import tunable
from fedsim.attacks.methods.exact.factorization import LayerFactorization
from fedsim.attacks.numerics.deadline import Deadline
from fedsim.attacks.numerics.optimize import Variable, minimise


@tunable
class Ica:
    """The separation of images by the sparsity of their edges."""

    steps: PositiveInt = 400
    """The number of steps."""
    lr: NonNegativeFloat = 0.05
    """The learning rate of the unmixing matrix."""
    softness: PositiveFloat = 0.03
    """An edge's square counts as nothing below this share of the mean."""
    min_edges: PositiveInt = 20
    """The fewest edges for each sample. With fewer, chance makes mixtures as sparse as samples."""

    def separate(self, factors: LayerFactorization, deadline: Deadline) -> Tensor | None:
        """Return the samples' coordinates (r×r), or None unless the layer has a bias and sees enough of the images."""
        feasible = factors.estimate.feasible
        if factors.last is None or not factors.scaling or not feasible.is_image:
            return None
        grey = (factors.basis[:, :-1].float() / factors.scaling[0]).view(factors.rank, *feasible.shape).mean(1)
        edges = torch.stack([grey.diff(dim=1)[:, :, 1:], grey.diff(dim=2)[:, 1:]], 1).flatten(2)
        if edges.shape[2] < self.min_edges * factors.rank:
            return None
        energies, axes = torch.linalg.eigh(edges.flatten(1) @ edges.flatten(1).T / edges.shape[2])
        whiten = (axes * energies.clamp(min=1e-8 * energies[-1]).rsqrt()).T
        white = whiten @ edges.flatten(1)
        raw = torch.linalg.qr(torch.randn(factors.rank, factors.rank))[0].contiguous().to(white)

        def objective(_: float) -> tuple[Tensor, Tensor]:
            unmixing = F.normalize(raw)
            sizes = (unmixing @ white).view(edges.shape).square().sum(1)
            return (sizes + self.softness).log().mean() * factors.rank / 2 - torch.linalg.slogdet(unmixing)[
                1
            ], torch.ones(1)

        minimise(objective, [Variable(raw, self.lr)], self.steps, deadline, replay=True)
        coordinates: Tensor = (raw.detach() @ whiten).double()
        weights, shortest = coordinates @ factors.last, coordinates.norm(dim=1) / (3 * factors.size)
        return coordinates / torch.maximum(weights.abs(), shortest).copysign(weights)[:, None]
