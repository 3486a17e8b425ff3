"""Tables with mixed columns: numbers are standardised, and categories become one-hot."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedsim.config import Data
from fedsim.core.errors import InputError, abridge, reading, suggest
from fedsim.core.spaces import Category, Column, Number, TableSpace
from fedsim.data.dataset import Loaded, Samples
from fedsim.data.delimited import read_delimited
from fedsim.data.limits import MAX_CATEGORIES, check_size, subsample
from fedsim.data.numbers import parse_numbers

MISSING = "(missing)"
_IDENTIFIER_ROWS = 20
"""With fewer rows than this, distinct values do not show that a column is an identifier."""


def load_tables(paths: list[Path], settings: Data) -> Loaded:
    """The files are encoded together, so that a value means the same in each."""
    if not settings.label:
        raise InputError(f"Set data.label to the column of {paths[0]} that the model should predict.")
    notes: list[str] = []
    frames = [_read(path, settings.label, settings, notes) for path in paths]
    if different := set(frames[0]).symmetric_difference(frames[-1]):
        raise InputError(
            f"{paths[0]} and {paths[-1]} do not both have the column(s) {abridge(sorted(map(str, different)))}."
        )
    places = [f"{path}, line {line}" for path, frame in zip(paths, frames, strict=True) for line in frame.index]
    table = pd.concat(frames, ignore_index=True).set_axis(places)
    labels = _names(table.pop(settings.label).replace(settings.relabel))
    sites = _names(table.pop(settings.site)) if settings.site else None
    encoded = [result for name in table for result in _encode(table[name], settings, notes)]
    if not encoded:
        raise InputError(f"{paths[0]} has no usable column beside the label. {' '.join(notes)}")
    space = TableSpace(columns=tuple(column for column, _ in encoded))
    check_size(len(table), space.shape)
    inputs = torch.cat([_block(column, values) for column, values in encoded], dim=1)
    spans = [slice(0, len(frames[0])), slice(len(frames[0]), None)][: len(frames)]
    return Loaded([Samples(inputs[s], labels[s], None if sites is None else sites[s]) for s in spans], space, notes)


def fit_number(name: str, values: NDArray[np.float64]) -> Number:
    return Number(
        name=name,
        mean=float(values.mean()),
        std=float(values.std()) or 1.0,
        min=float(values.min()),
        max=float(values.max()),
        integer=bool((values == values.round()).all()),
    )


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted without regard to case, and with 2 before 10."""

    def key(name: str) -> list[str | int]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,18})", name.casefold()))]

    return sorted(names, key=key)


def _read(path: Path, label: str, settings: Data, notes: list[str]) -> pd.DataFrame:
    """Text cells, with an empty one for each missing value."""
    if path.suffix.lower() == ".parquet":
        with reading(path, "Parquet"):
            frame = pd.read_parquet(path).astype("string").fillna("").apply(lambda column: column.str.strip())
        frame = frame.set_axis(range(1, len(frame) + 1))
    else:
        frame = read_delimited(path, settings, notes)
    keys = [label, *filter(None, [settings.site])]
    if label == settings.site or set(keys) & set(settings.drop):
        raise InputError("data.label, data.site and data.drop must name different columns.")
    wanted = [*keys, *settings.drop, *settings.categories]
    spelling = {name.casefold(): name for name in wanted if name not in frame}
    frame = frame.rename(columns=lambda name: spelling.get(name.casefold(), name))
    for name in wanted:
        if name not in frame:
            raise InputError(f"{path} has no column {name!r}. {suggest(name, map(str, frame.columns))}")
    missing = [marker.lower() for marker in settings.missing]
    frame = frame.drop(columns=settings.drop).apply(lambda column: column.mask(column.str.lower().isin(missing), ""))
    complete = (frame[keys] != "").all(axis=1)
    if not complete.any():
        raise InputError(f"{path} has no row with a value for {' and '.join(keys)}.")
    if not complete.all():
        lines = frame.index[~complete]
        notes.append(f"{path.name}: left out {len(lines)} row(s) with no {' or '.join(keys)}: line {abridge(lines)}.")
    kept: pd.DataFrame = frame[complete].iloc[subsample(int(complete.sum()), settings.limit)]
    return kept


def _names(cells: "pd.Series[str]") -> NDArray[np.str_]:
    """Join spellings that differ in case, spacing or a trailing ``.0``, under the commonest of them."""
    spelling: dict[str, str] = {}
    joined = {}
    for cell in map(str, cells.value_counts().index):
        plain = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", " ".join(cell.split()))
        joined[cell] = spelling.setdefault(unicodedata.normalize("NFKC", plain).casefold(), plain or MISSING)
    return np.array(cells.map(joined).tolist())


def _encode(cells: "pd.Series[str]", settings: Data, notes: list[str]) -> list[tuple[Column, NDArray[np.generic]]]:
    """The column with its numbers or category codes, or nothing if it is left out."""
    name, present = str(cells.name), cells[cells != ""]
    if present.empty:
        notes.append(f"Left out the column {name!r}: it is empty.")
        return []
    declared = name in settings.categories
    numbers = None if declared else parse_numbers(present, settings.decimal)
    if numbers is not None:
        values = np.full(len(cells), np.sort(numbers)[len(numbers) // 2])
        values[(cells != "").to_numpy()] = numbers
        if gaps := len(cells) - len(present):
            notes.append(f"Filled {gaps:,} missing value(s) of {name!r} with its median.")
        return [(fit_number(name, values), values)]
    names, codes = np.unique(_names(cells), return_inverse=True)
    if not declared and len(present) >= _IDENTIFIER_ROWS and len(names) > 0.9 * len(present):
        notes.append(f"Left out the column {name!r}: nearly every row has its own text, as with an identifier.")
        return []
    if len(names) > MAX_CATEGORIES:
        raise InputError(
            f"The column {name!r} has {len(names):,} different values, and the limit for categories is "
            f"{MAX_CATEGORIES:,}. Leave it out with data.drop."
        )
    order = {value: index for index, value in enumerate(natural_order(names.tolist()))}
    return [(Category(name=name, values=tuple(order)), np.array([order[value] for value in names.tolist()])[codes])]


def _block(column: Column, values: NDArray[np.generic]) -> torch.Tensor:
    if isinstance(column, Category):
        return torch.eye(column.width)[torch.from_numpy(values)]
    return ((torch.from_numpy(values) - column.mean) / column.std).float()[:, None]
