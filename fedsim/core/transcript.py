"""The unit of attack: all that the server saw of one client, of one secure sum, or of the released models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import overload

from torch import Tensor

from fedsim.core.observation import Observation


@dataclass(frozen=True)
class Reference:
    """Records of the same kind as the clients', which the threat model grants. No client trained on them."""

    inputs: Tensor
    labels: Tensor

    def take(self, rows: Tensor | slice) -> "Reference":
        return Reference(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True, kw_only=True)
class Transcript(Sequence[Observation]):
    """The observations of several rounds, the oldest first.

    Each is read when it is asked for and is not kept, so memory does not grow with the rounds.
    """

    readers: Sequence[Callable[[], Observation]]
    """For each round, a function that reads its observation."""
    rounds: Sequence[int]
    """The number of each round."""
    sizes: Mapping[int, int | None]
    """The rows that each client behind the transcript holds, by an opaque client index. None means unknown."""
    shares: Sequence[Mapping[int, float]]
    """For each round, the weight in the mean of each client that took part. They add up to 1."""
    reference: Reference | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.readers) == len(self.rounds) == len(self.shares):
            raise ValueError("A transcript needs at least one round, and a number and shares for each.")
        if strangers := {client for shares in self.shares for client in shares}.difference(self.sizes):
            raise ValueError(f"The transcript has shares of clients that have no size: {sorted(strangers)}.")

    @classmethod
    def of(cls, *observations: Observation, reference: Reference | None = None) -> "Transcript":
        """Return the transcript of one client whose observations are in memory. Its rounds count from 1."""
        return cls(
            readers=[functools.partial(replace, observation) for observation in observations],
            rounds=range(1, len(observations) + 1),
            sizes={0: next(filter(None, (seen.protocol.held for seen in observations)), None)},
            shares=[{0: 1.0}] * len(observations),
            reference=reference,
        )

    def latest(self) -> Observation:
        """Return the last round as a plugin's ``reconstruct`` takes it, with the other rounds as its `earlier`.

        This reads every round. It is for a transcript whose rounds all have the same samples behind them.
        """
        *earlier, last = self
        return replace(last, earlier=tuple(earlier)) if earlier else last

    def __len__(self) -> int:
        return len(self.readers)

    @overload
    def __getitem__(self, index: int) -> Observation: ...

    @overload
    def __getitem__(self, index: slice) -> "Transcript": ...

    def __getitem__(self, index: int | slice) -> "Observation | Transcript":
        if isinstance(index, slice):
            return replace(self, readers=self.readers[index], rounds=self.rounds[index], shares=self.shares[index])
        return self.readers[index]()
