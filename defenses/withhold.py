"""Leaving layers out of the update."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from fedsim.core.errors import InputError, suggest
from fedsim.core.plugins import SETTINGS
from fedsim.core.tensors import Tensors


@dataclass(frozen=True, kw_only=True, config=SETTINGS)
class Withhold:
    """Send nothing for `layers`: modules or tensors as ``state_dict()`` names them, or patterns such as ``*.bias``."""

    layers: Annotated[list[str], Field(min_length=1)]

    def apply(self, update: Tensors) -> Tensors:
        return {key: value for key, value in update.items() if not any(_names(x, key) for x in self.layers)}

    def check(self, keys: Collection[str]) -> None:
        """A misspelt name would withhold nothing, in silence."""
        for layer in self.layers:
            if not any(_names(layer, key) for key in keys):
                raise InputError(f"withhold: the model has no layer {layer!r}. {suggest(layer, keys)}")


def _names(layer: str, key: str) -> bool:
    return fnmatchcase(key, layer) or fnmatchcase(key, f"{layer}.*")
