"""Gradient matching in the coordinates of a hull. The first layer then costs m·B² a step, not m·d·B."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.attacks.labels import FreeDeltas, SoftLabels, count_labels, is_classifier
from fedsim.attacks.search import Deadline, Variable, minimise
from fedsim.attacks.subspace import Cut, Hulls
from fedsim.attacks.surrogates import Softness

C = dict(lr=0.04, al=0.5, sc=1.0, s0=0.5, s1=0.03, llr=0.01, hull=1.0, later=0.0, hold=0.5, free=0, init=0.1)


def match_coordinates(cut: Cut, samples: int, steps: int, deadline: Deadline) -> Tensor:
    """Cosine matching of the cut layer's gradient, half whitened, with soft ReLU masks and the later layers' hulls."""
    evidence, head = cut.evidence, cut.head(samples)
    turn, values, axes = (part.float() for part in torch.linalg.svd(cut.right))
    values = values / values.norm()
    whiten = axes.T * values ** -C["al"]
    target = F.normalize((cut.left.float() @ turn * values ** (1 - C["al"])).flatten(), dim=0)
    planes, rows = cut.planes.float(), cut.rows.float()
    centre, spread = torch.zeros_like(values), F.normalize(values ** C["sc"], dim=0)[:, None] * axes * cut.size
    if cut.last is not None:
        last = cut.last.float()
        centre = last / last.dot(last)
        spread = spread - torch.outer(spread @ last, centre)
    hulls = Hulls(evidence, affine=cut.last is not None)
    raw = (C["init"] * torch.randn(samples, cut.rank)).to(planes.device)

    with torch.no_grad():
        seen = head.forward((centre + raw @ spread) @ planes.T + cut.offset)
    labels: SoftLabels | FreeDeltas
    if is_classifier(evidence) and not C["free"]:
        labels = SoftLabels(count_labels(evidence, cut.network, samples), seen.outputs.shape[1], C["llr"])
    else:
        labels = FreeDeltas(torch.randn(seen.outputs.shape).to(raw), 0.05)

    def objective(progress: float) -> tuple[Tensor, Tensor]:
        coordinates = centre + raw @ spread
        z = coordinates @ planes.T + cut.offset
        seen = head.forward(z, Softness(C["s0"] * (C["s1"] / C["s0"]) ** progress))
        (deltas,) = torch.autograd.grad(seen.outputs, z, labels.deltas(seen.outputs, 1), create_graph=True)
        guess = ((deltas * rows).T @ (coordinates @ whiten)).flatten()
        misfit = 1 - guess @ target / guess.norm()
        return misfit + C["hull"] * hulls(seen, 1), misfit

    minimise(objective, [Variable(raw, C["lr"]), *labels.variables, *cut.network.mask_variables()], steps, deadline)
    return (centre + raw.detach() @ spread).double()
