"""What the inputs of a model look like. Every party to a federation knows this, the server included."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    model_validator,
)
from torch import Tensor

from fedsim.core.columns import TOLERANCE, Category, Column, Frozen, Id, Label, LabelSet, Number, Target
from fedsim.core.errors import InputError, reading, validating
from fedsim.core.seeds import seeded

WORD = r"(?:[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+)"
"""The pattern of one word. Chinese and Japanese have no spaces, so there each character counts as a word."""


class _Space(Frozen):
    target: Target | None = None
    """What the model predicts, where that is known: the names of the classes or labels, or a number's unit."""

    dtype: ClassVar[torch.dtype] = torch.float32
    discrete: ClassVar[bool] = False
    """Whether the model can take nothing between two valid samples."""

    def name_labels(self, labels: Tensor) -> list[str]:
        """Return the labels as text, in the user's own words or units."""
        if self.target and not isinstance(self.target, Label):
            return self.target.decode(labels)
        if isinstance(self.target, Number) and labels.numel() == len(labels):
            return self.target.decode(labels.view(-1, 1))
        if isinstance(self.target, LabelSet) and labels.shape[1:] == (self.target.width,):
            return self.target.decode(labels)
        if isinstance(self.target, Category) and labels.ndim == 1:
            numbers = labels.round().clamp(0, self.target.width - 1).long()
            return [self.target.values[number] for number in numbers.tolist()]
        return [" ".join(f"{value:.6g}" for value in row) for row in labels.view(len(labels), -1).tolist()]


class _Unbounded(_Space):
    shape: tuple[PositiveInt, ...] = Field(min_length=1)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return torch.full(self.shape, -torch.inf), torch.full(self.shape, torch.inf)

    def snap(self, inputs: Tensor) -> Tensor:
        return inputs


class ArraySpace(_Unbounded):
    """Real numbers of any shape, of which nothing more is known."""

    kind: Literal["array"] = "array"


class SequenceSpace(_Unbounded):
    """Sequences of real numbers, as steps × channels."""

    kind: Literal["sequence"] = "sequence"


class ImageSpace(_Space):
    """Pixels in [0, 1], which the model takes as ``(pixel - mean) / std``."""

    kind: Literal["image"] = "image"
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]

    @model_validator(mode="after")
    def _one_value_a_channel(self) -> Self:
        if not {len(self.mean), len(self.std)} <= {1, self.shape[0]}:
            raise ValueError(f"mean and std need one value for each of the {self.shape[0]} channel(s)")
        return self

    def encode(self, pixels: Tensor) -> Tensor:
        return (pixels - _channels(self.mean)).div_(_channels(self.std))

    def decode(self, inputs: Tensor) -> Tensor:
        return (inputs * _channels(self.std) + _channels(self.mean)).clamp(0, 1)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.encode(torch.zeros(self.shape)), self.encode(torch.ones(self.shape))

    def snap(self, inputs: Tensor) -> Tensor:
        """Return the nearest valid inputs."""
        return inputs.clamp(*self.bounds())


class Argument(Frozen):
    """One argument of a model's ``forward``, as a slice of a sample's row of floats."""

    name: str | None = None
    """The keyword, unless it is passed by position."""
    shape: tuple[PositiveInt, ...] = ()
    dtype: Literal["float32", "int64", "bool"] = "float32"

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class _Row(_Space):
    """Samples that are one row, which the model may take as several arguments, and which may hold ids."""

    arguments: tuple[Argument, ...] = Field(default=(), exclude_if=lambda arguments: not arguments)

    def placed_columns(self) -> dict[int, Column]:
        """Return the columns by the place of their first input."""
        raise NotImplementedError

    @property
    def ids(self) -> dict[int, Id]:
        return {place: column for place, column in self.placed_columns().items() if isinstance(column, Id)}


class TableSpace(_Row):
    """Rows of numbers and categories, laid side by side in the order of `columns`. It is also the ``--schema`` file."""

    format: Literal[1] = 1
    kind: Literal["table"] = "table"
    columns: tuple[Column, ...] = Field(min_length=1)

    @property
    def shape(self) -> tuple[int]:
        return (sum(column.width for column in self.columns),)

    def placed_columns(self) -> dict[int, Column]:
        return dict(zip(accumulate((column.width for column in self.columns), initial=0), self.columns, strict=False))

    def with_columns(self, changed: Mapping[int, Column]) -> Self:
        """Return the space with other columns at some places."""
        return self.model_copy(update={"columns": tuple({**self.placed_columns(), **changed}.values())})

    def blocks(self, inputs: Tensor) -> Iterator[tuple[Column, Tensor]]:
        """Pair each column with its slice of `inputs`."""
        return zip(self.columns, inputs.split([column.width for column in self.columns], dim=-1), strict=True)

    def bounds(self) -> tuple[Tensor, Tensor]:
        low, high = torch.tensor([column.bounds() for column in self.columns for _ in range(column.width)]).T
        return low, high

    def snap(self, inputs: Tensor) -> Tensor:
        """Return the nearest valid rows."""
        return torch.cat([column.snap(block) for column, block in self.blocks(inputs)], dim=1)

    def agree(self, first: Tensor, second: Tensor, tolerance: float = TOLERANCE) -> Iterator[Tensor]:
        """Yield, for each column, where the two have the same cell."""
        for (column, a), (_, b) in zip(self.blocks(first), self.blocks(second), strict=True):
            if isinstance(column, Category):
                yield a.argmax(-1) == b.argmax(-1)
            elif isinstance(column, Id):
                yield a[..., 0].round() == b[..., 0].round()
            else:
                yield (a - b)[..., 0].abs() <= tolerance * column.spread

    def decode(self, inputs: Tensor) -> list[tuple[str, ...]]:
        """Return the rows as text, in the user's own units."""
        return list(zip(*(column.decode(block) for column, block in self.blocks(inputs)), strict=True))


class JointSpace(_Row):
    """Samples of several inputs, such as an image with a few numbers, flattened and laid side by side."""

    kind: Literal["joint"] = "joint"
    parts: tuple[Annotated[ArraySpace | SequenceSpace | ImageSpace | TableSpace, Field(discriminator="kind")], ...]

    @property
    def shape(self) -> tuple[int]:
        return (sum(self._widths),)

    @property
    def _widths(self) -> list[int]:
        return [math.prod(part.shape) for part in self.parts]

    @property
    def largest(self) -> int:
        """The number of the largest part that is not a table."""
        return max(range(len(self.parts)), key=lambda at: (len(self.parts[at].shape) > 1, self._widths[at]))

    def split(self, inputs: Tensor) -> list[Tensor]:
        blocks = zip(self.parts, inputs.split(self._widths, 1), strict=True)
        return [block.reshape(len(inputs), *part.shape) for part, block in blocks]

    def _tables(self) -> dict[int, TableSpace]:
        starts = zip(accumulate(self._widths, initial=0), self.parts, strict=False)
        return {start: part for start, part in starts if isinstance(part, TableSpace)}

    def placed_columns(self) -> dict[int, Column]:
        return {start + at: own for start, part in self._tables().items() for at, own in part.placed_columns().items()}

    def with_columns(self, changed: Mapping[int, Column]) -> Self:
        parts = dict(zip(accumulate(self._widths, initial=0), self.parts, strict=False))
        for start, part in self._tables().items():
            parts[start] = part.with_columns(
                {at: changed[start + at] for at in part.placed_columns() if start + at in changed}
            )
        return self.model_copy(update={"parts": tuple(parts.values())})

    def bounds(self) -> tuple[Tensor, Tensor]:
        low, high = (
            torch.cat([own.flatten() for own in side]) for side in zip(*(p.bounds() for p in self.parts), strict=True)
        )
        return low, high

    def snap(self, inputs: Tensor) -> Tensor:
        return torch.cat(
            [part.snap(own).flatten(1) for part, own in zip(self.parts, self.split(inputs), strict=True)], 1
        )


class TextSpace(_Space):
    """Texts as rows of token numbers: `start`, the text, `end`, and then padding."""

    format: Literal[1] = 1
    kind: Literal["text"] = "text"
    name: str = "text"
    shape: tuple[PositiveInt]
    tokens: tuple[str, ...] = Field(min_length=2, repr=False)
    """What each token adds to a text, with any space before it. It is empty for padding and for special tokens."""
    pad: int
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    dtype = torch.int64
    discrete = True

    def bounds(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(self.shape), torch.full(self.shape, len(self.tokens) - 1.0)

    def snap(self, inputs: Tensor) -> Tensor:
        return inputs.round().long().clamp(0, len(self.tokens) - 1)

    def decode(self, inputs: Tensor) -> list[str]:
        return ["".join(self.tokens[number] for number in row).strip() for row in self.snap(inputs).tolist()]

    def frame(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Return the `texts` as the model takes them: cut to length, put between `start` and `end`, and padded."""
        room = self.shape[0] - len(self.start) - len(self.end)
        rows = ([*self.start, *text[:room], *self.end] for text in texts)
        return torch.tensor([row + [self.pad] * (self.shape[0] - len(row)) for row in rows])

    def random(self, count: int) -> Tensor:
        words = torch.tensor([number for number, token in enumerate(self.tokens) if token])
        return self.frame(words[torch.randint(len(words), (count, *self.shape))].tolist())


class GraphSpace(_Space):
    """Graphs with a row for each node: its type, one-hot, and then its edges. The rows of absent nodes are zero."""

    format: Literal[1] = 1
    kind: Literal["graph"] = "graph"
    nodes: PositiveInt
    """The most nodes that a graph has."""
    types: tuple[str, ...] = Field(min_length=1)
    discrete = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.nodes, len(self.types) + self.nodes

    def split(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the node types and of the adjacency matrix."""
        return inputs[..., : len(self.types)], inputs[..., len(self.types) :]

    def join(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Join node types and adjacency matrices into inputs, and pad smaller graphs."""
        missing = self.nodes - edges.shape[-1]
        return torch.nn.functional.pad(torch.cat([nodes, edges], -1), (0, missing, 0, missing))

    def bounds(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(self.shape), torch.ones(self.shape)

    def snap(self, inputs: Tensor) -> Tensor:
        nodes, edges = self.split(inputs)
        present = nodes.sum(2, keepdim=True) >= nodes.sum(2, keepdim=True).amax(1, keepdim=True).clamp(max=0.5)
        links = ((edges + edges.mT > 1) & present & present.mT).triu(1)
        types = torch.nn.functional.one_hot(nodes.argmax(2), len(self.types)) * present
        return self.join(types.float(), (links | links.mT).float())

    def random(self, count: int) -> Tensor:
        """Return random graphs with about four edges at a node."""
        links = (torch.rand(count, self.nodes, self.nodes) < min(0.5, 4 / self.nodes)).triu(1)
        return self.snap(self.join(1 + torch.rand(count, self.nodes, len(self.types)), (links | links.mT).float()))


Space = Annotated[
    ArraySpace | SequenceSpace | ImageSpace | TableSpace | JointSpace | TextSpace | GraphSpace,
    Field(discriminator="kind"),
]


def examples(space: Space, count: int) -> Tensor:
    """Return inputs to try a model on. They are always the same, and draw on no one else's random numbers."""
    with seeded(0, "examples"):
        if isinstance(space, TextSpace | GraphSpace):
            return space.random(count)
        return with_random_ids(space, torch.randn(count, *space.shape))


def with_random_ids(space: Space, inputs: Tensor) -> Tensor:
    """Draw any ids among the `inputs` anew, in place, with each as likely as any other."""
    for place, column in space.ids.items() if isinstance(space, _Row) else ():
        inputs[:, place] = torch.randint(column.count, (len(inputs),))
    return inputs


def real_arrays(shape: Sequence[int]) -> ArraySpace | SequenceSpace:
    return (SequenceSpace if len(shape) == 2 else ArraySpace)(shape=tuple(shape))


def describe_inputs(
    shape: Sequence[int] | None, mean: Sequence[float] | None, std: Sequence[float] | None, schema: str | Path | None
) -> Space:
    """Return the space of a captured update's inputs, from what the user says of them."""
    shape = () if shape is None else tuple(shape)
    mean, std = (() if values is None else tuple(values) for values in (mean, std))
    if schema:
        with reading(Path(schema), "a schema in JSON"):
            document = {"kind": "table"} | json.loads(Path(schema).read_text(encoding="utf-8-sig"))
            space: Space = TypeAdapter(Space).validate_python(document)
        if mean or std:
            raise InputError("--mean and --std describe images, and so do not go with --schema.")
        if shape and shape != space.shape:
            raise InputError(f"{schema} describes {math.prod(space.shape)} inputs, but --input-shape is {shape}.")
        return space
    if not shape:
        raise InputError("Give --input-shape, the shape of one sample, such as 3,32,32.")
    if bool(mean) != bool(std) or (mean and len(shape) != 3):
        raise InputError("--mean and --std go together, and with an --input-shape of CHANNELS,HEIGHT,WIDTH.")
    with validating():
        given = {"shape": shape, "mean": mean, "std": std}
        return ImageSpace.model_validate(given) if mean else real_arrays(shape)


def _channels(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values).view(-1, 1, 1)
