"""A client's own settings. None of them comes from the server, which could subtract noise whose seed it knew."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fedsim.clients.training import plan_batches
from fedsim.config import Federation
from fedsim.data.dataset import Rows
from fedsim.defenses import Defense
from fedsim.defenses.budget import Budget


@dataclass(frozen=True)
class Masking:
    """A client's part in secure aggregation."""

    dropout: float = 0.0
    """The chance that it vanishes after sharing its keys."""
    colludes: bool = False
    exponent: int | None = None
    """A bound on its entries that follows from the settings. Without one it must tell the server their magnitude."""


@dataclass(frozen=True)
class Node:
    rows: Rows
    seed: int
    defenses: Sequence[Defense]
    budget: Budget | None = None
    masking: Masking | None = None
    entropy: bool = False

    def batches(self, settings: Federation, server_round: int) -> list[Tensor]:
        if self.budget:
            return self.budget.batches(len(self.rows), self.seed, server_round)
        return plan_batches(len(self.rows), settings, self.seed, server_round)
