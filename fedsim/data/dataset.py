"""Data in memory, encoded as the model takes it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.spaces import Space


@dataclass(frozen=True)
class Rows:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return Rows(self.inputs[index], self.labels[index])

    @staticmethod
    def join(parts: list["Rows"]) -> "Rows":
        return Rows(torch.cat([part.inputs for part in parts]), torch.cat([part.labels for part in parts]))


@dataclass(frozen=True)
class Samples:
    """What a reader makes of one file or folder. Labels and sites are still the user's text."""

    inputs: Tensor
    labels: NDArray[np.str_]
    sites: NDArray[np.str_] | None = None


@dataclass(frozen=True)
class Loaded:
    """The source and, if there is one, the test set, in one encoding."""

    parts: list[Samples]
    space: Space
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Client:
    name: str
    train: Rows
    decoys: Rows
    """A random share of this client's rows, never trained on."""
    test: Rows
    """What this client's accuracy is measured on."""


@dataclass(frozen=True)
class FederatedData:
    clients: list[Client]
    test: Rows
    space: Space
    classes: list[str]
    notes: list[str]
