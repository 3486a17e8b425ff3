"""Tells a table from what people put around it: a title, a header of several lines, notes beside it and below it."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from functools import reduce
from itertools import zip_longest
from pathlib import Path

from fedsim.config import Data
from fedsim.core.errors import InputError, abridge
from fedsim.data.lines import TEXT

LOOK_AHEAD = 200
"""The lines from which the layout is found."""
_MAX_REMARKS = 20
"""The most lines of remarks below a table."""

Line = tuple[int, list[str]]
"""A line's number, and its cells."""


def split_header(path: Path, head: list[Line], settings: Data, notes: list[str]) -> tuple[list[str], list[Line]]:
    """Return the header and the lines below it. With `data.columns`, what is returned as the header may be data."""
    numbers, rows = [number for number, _ in head], [row for _, row in head]
    if settings.header:
        wanted = sorted({settings.header} if isinstance(settings.header, int) else set(settings.header))
        if absent := [number for number in wanted if number not in numbers]:
            raise InputError(f"data.header names line {absent[0]} of {path}, which is empty or not among its first.")
        places = [numbers.index(number) for number in wanted]
    else:
        places = _header_places(rows, settings)
        if places[0]:
            notes.append(f"{path.name}: skipped line(s) {abridge(numbers[: places[0]])} above the table.")
        if len(places) > 1:
            lines = " and ".join(str(numbers[place]) for place in places)
            notes.append(f"{path.name}: read lines {lines} as one header. data.header chooses.")
    if places[-1] + 1 >= len(head):
        raise InputError(f"{path} holds no table with at least two columns and two lines.")
    return reduce(_stacked, (rows[place] for place in places)), head[places[-1] + 1 :]


def table_columns(header: list[str], body: list[Line]) -> list[int]:
    """Return the places of the named columns, but for remarks: those past an empty column that are nearly empty too."""
    filled = Counter(place for _, row in body for place, cell in enumerate(row) if cell)
    named = [place for place, name in enumerate(header) if name]
    gap = next((place for place in range(named[0], len(header)) if not header[place] and not filled[place]), None)
    if gap and all(filled[place] < len(body) / 4 for place in named if place > gap):
        return [place for place in named if place < gap]
    return named


def without_footer(path: Path, lines: Iterator[Line], width: int, settings: Data, notes: list[str]) -> Iterator[Line]:
    """Yield all but the last `data.footer` lines. By default, those are remarks: they fill the first cell alone."""
    held, most = deque[Line](), _MAX_REMARKS if settings.footer is None else settings.footer
    for line in lines:
        held.append(line)
        if len(held) > most:
            yield held.popleft()
    if settings.footer is None:
        remarks: list[int] = []
        while width > 2 and held and not any(held[-1][1][1:]):
            remarks.insert(0, held.pop()[0])
        if remarks:
            notes.append(f"{path.name}: skipped line(s) {abridge(remarks)} below the table. data.footer chooses.")
        yield from held


def _header_places(rows: list[list[str]], settings: Data) -> list[int]:
    """Find the header: the first line that fills half as many cells as the table's do, or else that names the label."""
    filled = [sum(map(bool, row)) for row in rows]
    typical = sorted(filled)[len(filled) // 2] if filled else 0
    first = next((place for place, count in enumerate(filled) if count >= max(2, typical / 2)), len(rows))
    if settings.task == "next_token" and not settings.columns:  # whose table may have one column
        text = (settings.text or TEXT).casefold()
        first = next((place for place, row in enumerate(rows) if text in map(str.casefold, row)), first)
    if settings.columns or first + 1 >= len(rows):
        return [first]
    labels = {label.casefold() for label in settings.label_columns}
    naming = (place for place, row in enumerate(rows) if filled[place] > 1 and labels & set(map(str.casefold, row)))
    first = max(first, next(naming, first))
    if first + 2 < len(rows) and _continues(rows[first], rows[first + 1], rows[first + 2 :]):
        return [first, first + 1]
    if first and filled[first - 1] > 1 and _continues(rows[first - 1], rows[first], rows[first + 1 :]):
        unnamed = any(upper and not lower for upper, lower in zip_longest(rows[first - 1], rows[first]))
        if unnamed or _repeats(rows[first]):
            return [first - 1, first]
    return [first]


def _continues(upper: list[str], lower: list[str], body: list[list[str]]) -> bool:
    """Return whether `lower` is the header's second line: it names columns that `upper` groups, and is no data."""
    above = upper + [""] * (len(lower) - len(upper))
    grouped = [place for place, cell in enumerate(lower) if place and cell and above[place] in ("", above[place - 1])]
    if not grouped or any(map(is_number, lower)):
        return False
    merged = any(cell and cell == own for cell, own in zip(upper, lower, strict=False))
    below = ([row[place] for row in body if place < len(row) and row[place]] for place in grouped)
    return merged or any(len(cells) > len(body) / 2 and all(map(is_number, cells[:3])) for cells in below)


def _stacked(upper: list[str], lower: list[str]) -> list[str]:
    """Return one name for each column of two lines.

    A cell of `upper` that spans several columns leaves their names to `lower`, and is put before any that repeat.
    """
    width, counts, names, group = max(len(upper), len(lower)), Counter(lower), [], ""
    upper, lower = (row + [""] * (width + 1 - len(row)) for row in (upper, lower))
    for place in range(width):
        spans = upper[place] in ("", group) or (upper[place + 1] in ("", upper[place]) and lower[place + 1])
        group, own = upper[place] or group, lower[place]
        names.append((f"{group} {own}".strip() if counts[own] > 1 else own) if spans and own else upper[place])
    return names


def _repeats(row: list[str]) -> bool:
    return any(cell and count > 1 for cell, count in Counter(row).items())


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell))
