"""One module for each kind of data: how near a guess is to a sample, and how to show the two."""

from collections.abc import Callable
from typing import Any

from fedsim.config import Scoring
from fedsim.core.spaces import Space
from fedsim.kinds.array import Arrays
from fedsim.kinds.base import Kind
from fedsim.kinds.graph import Graphs
from fedsim.kinds.image import Images
from fedsim.kinds.sequence import Sequences
from fedsim.kinds.table import Tables
from fedsim.kinds.text import Texts

__all__ = ["Kind", "kind_of"]

_KINDS: dict[str, Callable[[Any, Scoring], Kind]] = {
    "array": Arrays,
    "graph": Graphs,
    "image": Images,
    "sequence": Sequences,
    "table": Tables,
    "text": Texts,
}


def kind_of(space: Space, thresholds: Scoring | None = None) -> Kind:
    return _KINDS[space.kind](space, thresholds or Scoring())
