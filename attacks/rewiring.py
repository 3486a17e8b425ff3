"""Many guesses at a batch of graphs, and the small random changes by which they move."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

DEGREE_WEIGHT = 0.35
HABITS = ((4.0, 5.0), (2.2, 0.0))
"""A usual degree and the weight of triangles: for graphs of nearness, as of proteins, and for molecules."""


@dataclass(frozen=True)
class Population:
    nodes: Tensor
    """Chains × graphs × nodes × types, one-hot."""
    edges: Tensor
    habit: tuple[float, float]

    @classmethod
    def start(cls, chains: int, graphs: int, size: int, shares: Tensor, habit: tuple[float, float]) -> "Population":
        """Bands, in which like nodes lie together. `shares` are those of the types."""
        types = (
            torch.multinomial(shares.cpu() + 1e-30, chains * graphs * size, True)
            .view(chains, graphs, size)
            .sort()
            .values
        )
        apart = (torch.arange(size)[:, None] - torch.arange(size)).abs()
        edges = ((apart > 0) & (apart <= habit[0] / 2)).float().repeat(chains, graphs, 1, 1)
        return cls(F.one_hot(types, len(shares)).to(shares), edges.to(shares), habit)

    def surprise(self) -> Tensor:
        """The prior: few edges at a node, and neighbours that know each other."""
        degrees = self.edges.sum(3)
        closed = (self.edges @ self.edges * self.edges).sum(3) / (degrees * (degrees - 1) + 1)
        return (DEGREE_WEIGHT * (degrees - self.habit[0]).square() - self.habit[1] * closed).mean((1, 2))

    def changed(self) -> "Population":
        """In one graph of each chain: an edge goes, comes or moves, two edges cross over, or types change."""
        chains, graphs, size, _ = self.edges.shape
        every, which = torch.arange(chains), torch.randint(graphs, (chains,))
        nodes, edges, eye = self.nodes[every, which].cpu(), self.edges[every, which].cpu(), torch.eye(size)

        def draw(weights: Tensor) -> Tensor:
            return (weights / torch.empty(chains, size).exponential_()).argmax(1)

        def link(chosen: Tensor, first: Tensor, second: Tensor, value: float) -> None:
            rows = every[chosen & (first != second)]
            edges[rows, first[rows], second[rows]] = edges[rows, second[rows], first[rows]] = value

        luck, (node, other) = torch.rand(chains), torch.randint(size, (2, chains))
        linked = edges[every, node]
        near = draw(linked + 1e-3 * (1 - eye[node]))
        far = draw(((linked[:, None] @ edges)[:, 0] + 0.05) * (1 - linked) * (1 - eye[node]))
        beyond, crossing = draw(edges[every, far] * (1 - eye[near]) + 1e-3), (luck > 0.4) & (luck < 0.55)
        link(luck < 0.55, node, near, 0.0)
        link((luck > 0.15) & (luck < 0.7), node, far, 1.0)
        link(crossing, far, beyond, 0.0)
        link(crossing, near, beyond, 1.0)
        partner, before = torch.where(luck > 0.9, near, other), nodes.clone()
        nodes[luck > 0.7, node[luck > 0.7]] = before[every, partner][luck > 0.7]
        nodes[luck > 0.8, partner[luck > 0.8]] = before[every, node][luck > 0.8]
        pairs = ((self.nodes, nodes), (self.edges, edges))
        nodes, edges = (own.index_put((every, which), new.to(own)) for own, new in pairs)
        return Population(nodes, edges, self.habit)

    def mixed(self, other: "Population", taken: Tensor) -> "Population":
        taken = taken[:, None, None, None]
        return Population(other.nodes.where(taken, self.nodes), other.edges.where(taken, self.edges), self.habit)

    def picked(self, chains: Tensor) -> "Population":
        return Population(self.nodes[chains], self.edges[chains], self.habit)
