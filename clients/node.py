"""A client's settings are its own. None comes from the server, which could subtract noise whose seed it knew."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fedsim.clients.training import plan_batches
from fedsim.config import Federation
from fedsim.core.seeds import derive
from fedsim.data.dataset import Augment, Rows
from fedsim.defenses import Defense, Guard
from fedsim.defenses.budget import Budget


@dataclass(frozen=True)
class Masking:
    """These settings give a client's part in secure aggregation."""

    dropout: float = 0.0
    """The client vanishes with this probability after sharing its keys."""
    colludes: bool = False
    exponent: int | None = None
    """Two to this power bounds its entries, as follows from the settings.

    Without such a bound the client must tell the server their magnitude.
    """


@dataclass(frozen=True)
class Node:
    rows: Rows
    seed: int
    defenses: Sequence[Defense]
    budget: Budget | None = None
    masking: Masking | None = None
    entropy: bool = False
    augment: Augment | None = None
    planted: int = 0
    """The last so many rows are canaries, which are never augmented."""
    index: int = 0
    guard: Guard | None = None
    _drawn: list[tuple[Federation, int, list[Tensor]]] = field(default_factory=list, init=False, compare=False)
    """The batches that were last drawn. Several parts of a round ask for them."""

    def augmentation_seed(self, server_round: int) -> int:
        """Derive the seed of the round's augmentation. Within a round, a row looks the same in every epoch."""
        return derive(self.seed, "augment", server_round)

    def examples(self, rows: Tensor, server_round: int) -> tuple[Tensor, Tensor]:
        batch = self.rows[rows]
        if self.augment:
            real = rows < len(self.rows) - self.planted
            draw = rows[real], self.augmentation_seed(server_round)
            batch.inputs[real] = self.augment(batch.inputs[real], *draw)
            batch.labels[real] = self.augment.targets(batch.labels[real], *draw)
        return batch.inputs, batch.labels

    def batches(self, settings: Federation, server_round: int) -> list[Tensor]:
        if not (self._drawn and self._drawn[0][:2] == (settings, server_round)):
            self._drawn[:] = [(settings, server_round, self._draw(settings, server_round))]
        return self._drawn[0][2]

    def _draw(self, settings: Federation, server_round: int) -> list[Tensor]:
        if self.budget:
            return self.budget.batches(len(self.rows), self.seed, server_round)
        return plan_batches(len(self.rows), settings, self.seed, server_round)
