"""Numbers as people write them: either decimal mark, grouped thousands, a currency or per cent sign."""

import re
import unicodedata

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.core.errors import InputError

_MOSTLY = 0.8
"""A column with this share of numbers is a column of numbers with mistakes in it, not a column of categories."""


def parse_numbers(cells: "pd.Series[str]", decimal: str | None) -> NDArray[np.float64] | None:
    """The column's numbers, or None if it holds categories. The index says where each cell stands."""
    codes, texts = pd.factorize(cells)
    readings = {mark: np.array([_parse(text, mark) for text in texts])[codes] for mark in decimal or ".,"}
    mark = max(readings, key=lambda key: np.isfinite(readings[key]).sum())
    values, readable = readings[mark], np.isfinite(readings[mark])
    if np.any([np.isfinite(reading) for reading in readings.values()], axis=0).mean() < _MOSTLY:
        return None
    if not readable.all():
        odd = int(readable.argmin())
        raise InputError(
            f"{cells.index[odd]}: {cells.iloc[odd]!r} is not a number like the rest of the column {cells.name!r}. "
            "Correct it, or list it in data.missing, or list the column in data.categories."
        )
    for other in readings.values():
        if np.isfinite(other).all() and (row := _first_ambiguous(cells, values != other)) is not None:
            raise InputError(
                f"{cells.index[row]}: {cells.iloc[row]!r} in the column {cells.name!r} could be {values[row]:g} or "
                f'{other[row]:g}. Set data.decimal to "." or ",".'
            )
    return values


def _first_ambiguous(cells: "pd.Series[str]", differs: NDArray[np.bool_]) -> int | None:
    """A point in every cell, as in 1.250 and 3.125, is a decimal point. Beside 950, or with a comma, it is unclear."""
    if not differs.any() or (differs.all() and not cells.str.contains(",", regex=False).any()):
        return None
    return int(differs.argmax())


def _parse(text: str, mark: str) -> float:
    group = "[ '’" + ("," if mark == "." else ".") + "]"
    plain = re.sub(
        r"^(-?)[$€£¥]\s?|\s?[$€£¥%]$",
        r"\1",
        re.sub(r"^\((.+)\)$", r"-\1", unicodedata.normalize("NFKC", text).replace("−", "-")),
    )
    whole, fraction = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)", re.escape(mark)
    if not re.fullmatch(rf"[+-]?(?:{whole}(?:{fraction}\d*)?|{fraction}\d+)(?:[eE][+-]?\d+)?", plain):
        return np.nan
    return float(re.sub(group, "", plain).replace(",", "."))
