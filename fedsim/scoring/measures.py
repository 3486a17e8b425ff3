"""How near a guess is to a sample, for each kind of data. All tensors are as the model takes them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from skimage.metrics import structural_similarity
from torch import Tensor

from fedsim.config import Scoring
from fedsim.core.results import Measure
from fedsim.core.spaces import Category, ImageSpace, Space, TableSpace

EXACT_PSNR = 60.0
EXACT_ERROR = 1e-3
_LEAST_SQUARE = 1e-12
"""Caps PSNR at 120 dB, where float32 rounding takes over."""


class Judge(ABC):
    measure: Measure

    @abstractmethod
    def closeness(self, guesses: Tensor, samples: Tensor) -> Tensor:
        """Guesses × samples. Larger is nearer."""

    @abstractmethod
    def quality(self, guesses: Tensor, samples: Tensor) -> Tensor:
        """One figure for each pair, in the unit of `measure`."""

    @abstractmethod
    def readable(self, quality: Tensor) -> Tensor: ...

    def exact(self, guesses: Tensor, samples: Tensor) -> Tensor:
        return _relative_error(guesses, samples) < EXACT_ERROR

    def cells(self, guesses: Tensor, samples: Tensor) -> Tensor | None:
        """For tables: pairs × columns, true where the cell is right."""
        return None

    def details(self, guesses: Tensor, samples: Tensor) -> dict[str, Any]:
        """Further fields of a `Score`."""
        return {}


@dataclass
class ImageJudge(Judge):
    space: ImageSpace
    threshold: float

    def __post_init__(self) -> None:
        self.measure = Measure(name="PSNR", unit="dB", rule=f"at least {self.threshold:g} dB PSNR")

    def closeness(self, guesses: Tensor, samples: Tensor) -> Tensor:
        a, b = self._pixels(guesses), self._pixels(samples)
        return _decibels(torch.cdist(a, b).square() / a.shape[1])

    def quality(self, guesses: Tensor, samples: Tensor) -> Tensor:
        return _decibels((self._pixels(guesses) - self._pixels(samples)).square().mean(1))

    def readable(self, quality: Tensor) -> Tensor:
        return quality >= self.threshold

    def exact(self, guesses: Tensor, samples: Tensor) -> Tensor:
        return self.quality(guesses, samples) > EXACT_PSNR

    def details(self, guesses: Tensor, samples: Tensor) -> dict[str, Any]:
        window = min(7, (min(self.space.shape[1:]) - 1) // 2 * 2 + 1)
        if window < 3:
            return {}
        pairs = zip(self.space.decode(guesses).numpy(), self.space.decode(samples).numpy(), strict=True)
        scores = [structural_similarity(a, b, win_size=window, data_range=1.0, channel_axis=0) for a, b in pairs]
        return {"ssim": float(sum(scores) / len(scores))}

    def _pixels(self, inputs: Tensor) -> Tensor:
        return self.space.decode(inputs).flatten(1).double()


@dataclass
class TableJudge(Judge):
    space: TableSpace
    threshold: float
    tolerance: float

    def __post_init__(self) -> None:
        rule = (
            f"at least {self.threshold:.0%} of its cells right, numbers within {self.tolerance:g} standard deviations"
        )
        self.measure = Measure(name="Cells right", unit="%", rule=rule)

    def closeness(self, guesses: Tensor, samples: Tensor) -> Tensor:
        """Cells right, with the distance to break ties."""
        right = torch.zeros(len(guesses), len(samples), dtype=torch.float64)
        for column in self._right(guesses[:, None], samples[None]):
            right += column
        distance = torch.cdist(self.space.snap(guesses).double(), samples.double())
        return right - distance / (2 + 2 * distance)

    def quality(self, guesses: Tensor, samples: Tensor) -> Tensor:
        return 100 * self.cells(guesses, samples).double().mean(1)

    def readable(self, quality: Tensor) -> Tensor:
        return quality >= 100 * self.threshold - 1e-9

    def exact(self, guesses: Tensor, samples: Tensor) -> Tensor:
        return super().exact(self.space.snap(guesses), samples)

    def cells(self, guesses: Tensor, samples: Tensor) -> Tensor:
        return torch.stack(self._right(guesses, samples), dim=1)

    def details(self, guesses: Tensor, samples: Tensor) -> dict[str, Any]:
        shares = self.cells(guesses, samples).double().mean(0).tolist()
        return {"columns": {column.name: share for column, share in zip(self.space.columns, shares, strict=True)}}

    def _right(self, guesses: Tensor, samples: Tensor) -> list[Tensor]:
        return [
            a.argmax(-1) == b.argmax(-1)
            if isinstance(column, Category)
            else (a - b)[..., 0].abs() <= self.tolerance * column.spread
            for (column, a), (_, b) in zip(self.space.blocks(guesses), self.space.blocks(samples), strict=True)
        ]


@dataclass
class ArrayJudge(Judge):
    threshold: float

    def __post_init__(self) -> None:
        self.measure = Measure(name="Relative error", unit="%", rule=f"a relative error under {self.threshold:.0%}")

    def closeness(self, guesses: Tensor, samples: Tensor) -> Tensor:
        a, b = guesses.flatten(1).double(), samples.flatten(1).double()
        return _decibels(torch.cdist(a, b).square() / a.shape[1])

    def quality(self, guesses: Tensor, samples: Tensor) -> Tensor:
        return 100 * _relative_error(guesses, samples)

    def readable(self, quality: Tensor) -> Tensor:
        return quality < 100 * self.threshold


def judge_for(space: Space, settings: Scoring) -> Judge:
    if isinstance(space, ImageSpace):
        return ImageJudge(space, settings.psnr)
    if isinstance(space, TableSpace):
        return TableJudge(space, settings.cells, settings.tolerance)
    return ArrayJudge(settings.relative_error)


def _decibels(mean_square: Tensor) -> Tensor:
    return -10 * mean_square.clamp(min=_LEAST_SQUARE).log10()


def _relative_error(guesses: Tensor, samples: Tensor) -> Tensor:
    error: Tensor = (guesses - samples).flatten(1).double().norm(dim=1)
    return error / samples.flatten(1).double().square().sum(1).sqrt().clamp(min=1e-6)
