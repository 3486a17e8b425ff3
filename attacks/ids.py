"""Makes ids that a model looks up in embeddings into categories, which every search on tables can move.

An embedding's gradient is zero in each row that no sample looked up, so the ids in the batch can be read off. What is
left to find is which of them go together, and with what other cells. A lookup is the product of a one-hot row with the
table. So the same update is that of a model whose inputs are one-hot over the ids that were read, and whose embeddings
are small linear layers. The method is fedsim's own.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.core.columns import Category, Id
from fedsim.core.lookups import Lookup, OnLookup, find_lookups
from fedsim.core.observation import Observation, Reconstruction
from fedsim.core.spaces import TableSpace
from fedsim.core.tensors import Tensors
from fedsim.core.transcript import Reference, Transcript

UNUSED = 1e-12
"""A row with less than this share of the largest row's energy was not looked up."""
MAX_VALUES = 4096
"""The most values of one column that are searched among. Those whose rows moved the most are kept."""


@dataclass(frozen=True)
class OneHotIds:
    """The translation between a table with ids, and one with a category of the ids that the updates show."""

    space: TableSpace
    values: dict[int, Tensor]
    """The ids that each column may hold, by its place among the inputs."""
    lookups: Sequence[Lookup]
    """The lookups, with a row for each of those `values`."""
    capped: bool = False
    """Whether more ids than `MAX_VALUES` may be in use in some column."""

    @classmethod
    def of(cls, observations: Sequence[Observation], samples: int | None) -> "OneHotIds | None":
        """Return the translation for updates of at most so many `samples`, or None if their space has no ids."""
        first = observations[0]
        if not isinstance(space := first.space, TableSpace) or not space.ids or first.protocol.sends == "activations":
            return None
        every = {place: torch.arange(column.count) for place, column in space.ids.items()}
        lookups = find_lookups(first.model, space.snap(torch.zeros(1, *space.shape))[0], every.items())
        energies = _energies(observations, {own.table for own in lookups if own.table})
        values, capped = {}, False
        for place, ids in every.items():
            own = [energies[at.table][at.rows] for at in lookups if at.column == place and at.table in energies]
            energy = torch.stack(own).sum(0) if own else torch.ones(len(ids))  # a frozen table shows nothing
            sharing = len({at.column for at in lookups if at.table in {b.table for b in lookups if b.column == place}})
            most = min(MAX_VALUES, 2 * samples * max(1, sharing) if samples and own else MAX_VALUES)
            used = int((energy > UNUSED * energy.max()).sum())
            capped |= used > most == MAX_VALUES
            values[place] = energy.topk(max(1, min(most, used))).indices.sort().values
        return cls(space, values, [replace(own, rows=own.rows[values[own.column]]) for own in lookups], capped)

    @functools.cached_property
    def relaxed(self) -> TableSpace:
        names = {place: tuple(map(str, ids.tolist())) for place, ids in self.values.items()}
        columns = {place: Category(name=self.space.ids[place].name, values=own) for place, own in names.items()}
        return self.space.with_columns(columns).model_copy(update={"arguments": ()})

    def observation(self, seen: Observation) -> Observation:
        model = _OneHotModel(seen.model, self)
        update = {f"model.{key}": value for key, value in seen.update.items() if key not in model.rows}
        for number, (table, rows) in enumerate(model.rows.items()):
            if table in seen.update:
                update[f"tables.{number}"] = seen.update[table][rows].T.contiguous()
        earlier = tuple(map(self.observation, seen.earlier))
        return replace(seen, model=model, update=update, space=self.relaxed, earlier=earlier)

    def transcript(self, transcript: Transcript) -> Transcript:
        readers = [functools.partial(lambda read: self.observation(read()), read) for read in transcript.readers]
        known = transcript.reference
        return replace(
            transcript, readers=readers, reference=known and Reference(self.one_hot(known.inputs), known.labels)
        )

    def one_hot(self, inputs: Tensor) -> Tensor:
        """Return rows with ids as relaxed ones. An id that the updates do not show becomes one that they do."""
        blocks = []
        for (place, column), (_, block) in zip(
            self.space.placed_columns().items(), self.space.blocks(inputs), strict=True
        ):
            if isinstance(column, Id):
                ids, values = block[:, 0].long(), self.values[place]
                places = torch.where(torch.isin(ids, values), torch.searchsorted(values, ids), ids % len(values))
                block = F.one_hot(places, len(values)).float()
            blocks.append(block)
        return torch.cat(blocks, 1)

    def blocks(self, relaxed: Tensor) -> dict[int, Tensor]:
        """Return each column's slice of `relaxed` rows, by the column's place among the inputs with ids."""
        return dict(zip(self.space.placed_columns(), (own for _, own in self.relaxed.blocks(relaxed)), strict=True))

    def ids(self, relaxed: Tensor) -> Tensor:
        """Return `relaxed` rows with the likeliest id in place of each category."""
        blocks = self.blocks(relaxed)
        for place, values in self.values.items():
            blocks[place] = values.to(relaxed)[blocks[place].argmax(1, keepdim=True)]
        return torch.cat(list(blocks.values()), 1)

    def restored(self, found: Reconstruction) -> Reconstruction:
        shown = ", ".join(f"{len(ids):,} of {self.space.ids[place].name}" for place, ids in self.values.items())
        notes = (f"Searched among the ids whose embeddings moved: {shown}.", *found.notes)
        cut_short = found.cut_short or (f"it searched among only {MAX_VALUES:,} ids" if self.capped else None)
        return replace(found, inputs=self.ids(found.inputs), templates=None, notes=notes, cut_short=cut_short)


def _energies(observations: Iterable[Observation], tables: set[str]) -> Tensors:
    """Return the squared norm of each row's updates, without weight decay, which moves every row alike."""
    total: Tensors = {}
    for seen in observations:
        for table in tables.intersection(seen.update):
            update, weight = seen.update[table].double(), seen.model.get_parameter(table).detach().double()
            decay = ((update * weight).sum(1) / weight.square().sum(1)).nan_to_num(0.0, 0.0, 0.0).median()
            energy = (update - decay * weight).square().sum(1)
            rounding = (1e-6 * weight.square().sum(1).sqrt()).square() * (decay != 0)
            total[table] = total.get(table, 0.0) + energy * (energy > rounding)
    return total


class _OneHotModel(nn.Module):
    """The model with each lookup of an id replaced by a product with those rows of the table that are in question."""

    def __init__(self, model: nn.Module, ids: OneHotIds) -> None:
        super().__init__()
        self.model, self.training, self.ids = model, model.training, ids
        named = [own for own in ids.lookups if own.table]
        self.rows = {
            str(table): torch.cat([own.rows for own in named if own.table == table]).unique()
            for table in dict.fromkeys(own.table for own in named)
        }
        tables = (model.get_parameter(table) for table in self.rows)
        self.tables = nn.ParameterList(
            nn.Parameter(table.detach()[rows].T.contiguous(), table.requires_grad)
            for table, rows in zip(tables, self.rows.values(), strict=True)
        )
        self.calls: dict[int, list[Lookup]] = defaultdict(list)
        for own in named:
            self.calls[own.call].append(replace(own, rows=torch.searchsorted(self.rows[str(own.table)], own.rows)))

    def forward(self, relaxed: Tensor) -> Tensor:
        blocks = self.ids.blocks(relaxed)

        def multiply(call: int, table: Tensor, rows: Tensor) -> Tensor:
            if call not in self.calls:
                return F.embedding(rows, table)
            lookups = self.calls[call]
            weight = self.tables[list(self.rows).index(str(lookups[0].table))]
            empty = relaxed.new_zeros(len(relaxed), weight.shape[1])
            shares = [empty.index_add(1, own.rows.to(rows.device), blocks[own.column]) for own in lookups]
            vectors = (
                F.linear(shares[0], weight)[:, None] if len(shares) == 1 else F.linear(torch.stack(shares, 1), weight)
            )
            places = torch.tensor([own.position for own in lookups], device=rows.device)
            constant = F.embedding(rows.reshape(len(relaxed), -1), table.detach())
            return constant.index_copy(1, places, vectors).view(*rows.shape, -1)

        with OnLookup(multiply):
            outputs: Tensor = self.model(self.ids.ids(relaxed))
        return outputs
