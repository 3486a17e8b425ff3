"""Gradient matching in the coordinates of a hull. The first layer then costs m·B² a step, not m·d·B."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.labels import FreeDeltas, SoftLabels, count_labels, is_classifier
from fedsim.attacks.search import Deadline, Variable, anneal, minimise
from fedsim.attacks.subspace import Cut, Hulls
from fedsim.attacks.surrogates import Softness

LR = 0.5
"""Divided by the root of the batch size."""
LABEL_LR = 0.01
DELTA_LR = 0.05
MASK_WIDTH = (0.5, 0.03)
"""A hull has too few unknowns to fit the masks with artefacts, so here their soft derivative has full gain."""


def match_coordinates(cut: Cut, samples: int, steps: int, deadline: Deadline) -> Tensor:
    """Cosine matching of the cut layer's gradient, half whitened, with soft masks and the later layers' hulls."""
    evidence, head = cut.evidence, cut.head(samples)
    turn, values, axes = (part.float() for part in torch.linalg.svd(cut.right))
    values = values / values.norm()
    whiten = axes.T * values.rsqrt()
    target = F.normalize((cut.left.float() @ turn * values.sqrt()).flatten(), dim=0)
    rows = cut.rows.float()
    centre, spread = torch.zeros_like(values), values[:, None] * axes * cut.size
    if cut.last is not None:
        last = cut.last.float()
        centre = last / last.dot(last)
        spread = spread - torch.outer(spread @ last, centre)
    hulls = Hulls(evidence, affine=cut.last is not None)
    raw = (0.1 * torch.randn(samples, cut.rank)).to(rows.device)

    with torch.no_grad():
        seen = head.forward(cut.preactivations(centre + raw @ spread))
    labels: SoftLabels | FreeDeltas
    if is_classifier(evidence):
        labels = SoftLabels(count_labels(evidence, cut.network, samples).labels, seen.outputs.shape[1], LABEL_LR)
    else:
        labels = FreeDeltas(torch.randn(seen.outputs.shape).to(raw), DELTA_LR)

    def objective(progress: float) -> tuple[Tensor, Tensor]:
        coordinates = centre + raw @ spread
        z = cut.preactivations(coordinates)
        seen = head.forward(z, Softness(anneal(MASK_WIDTH, progress)))
        (deltas,) = torch.autograd.grad(seen.outputs, z, labels.deltas(seen.outputs, 1), create_graph=True)
        guess = ((deltas * rows).T @ (coordinates @ whiten)).flatten()
        misfit = 1 - guess @ target / guess.norm()
        return misfit + hulls(seen, 1), misfit

    minimise(
        objective,
        [Variable(raw, LR / max(samples, 8) ** 0.5), *labels.variables, *cut.network.mask_variables()],
        steps,
        deadline,
    )
    return torch.addmm(centre, raw.detach(), spread).double()
