"""Finds the table in a delimited text file, as spreadsheets and people save them."""

import csv
import io
from collections import Counter
from itertools import islice
from pathlib import Path

import pandas as pd

from fedsim.config import Data
from fedsim.core.errors import InputError, abridge, reading

_DELIMITERS = "\t;|,"
"""In order of preference: commas also turn up inside numbers and titles."""
_LOOK_AHEAD = 200


def read_delimited(path: Path, settings: Data, notes: list[str]) -> pd.DataFrame:
    """Cells as stripped text, indexed by line number. Empty rows and any title above the table are left out."""
    with reading(path, "a delimited text table"):
        try:
            text = path.read_text(encoding=settings.encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(
                f'{path} is not {settings.encoding} text ({error}). Set data.encoding, to "cp1252" or "utf-16" say.'
            ) from error
        delimiter = max(_DELIMITERS, key=lambda candidate: _regularity(text, candidate))
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = {}
        for row in reader:
            if "".join(row).strip():
                rows[reader.line_num] = [cell.strip() for cell in row]
    title = _title_lines(rows)
    if title:
        notes.append(f"{path.name}: skipped line(s) {abridge(title)} above the table.")
    for line in title:
        del rows[line]
    if len(rows) < 2:
        raise InputError(f"{path} holds no table with at least two columns and two lines.")
    first = next(iter(rows))
    header = settings.columns or rows[first]
    if [name.casefold() for name in rows[first]] == [name.casefold() for name in header]:
        del rows[first]
    return _frame(path, header, rows, notes)


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first lines this delimiter splits into the same number of cells, two or more."""
    lines = islice(csv.reader(io.StringIO(text[:200_000]), delimiter=delimiter, skipinitialspace=True), _LOOK_AHEAD)
    return max(Counter(len(row) for row in lines if len(row) > 1).values(), default=0)


def _title_lines(rows: dict[int, list[str]]) -> list[int]:
    """The leading lines that fill one cell, or under half as many as the table's lines do."""
    filled = {line: sum(map(bool, row)) for line, row in islice(rows.items(), _LOOK_AHEAD)}
    typical = sorted(filled.values())[len(filled) // 2] if filled else 0
    start = next((line for line, count in filled.items() if count >= max(2, typical / 2)), None)
    return [line for line in rows if start is None or line < start]


def _frame(path: Path, header: list[str], rows: dict[int, list[str]], notes: list[str]) -> pd.DataFrame:
    while not header[-1]:
        header = header[:-1]
    for line, row in rows.items():
        if len(row) < len(header) or any(row[len(header) :]):
            raise InputError(f"{path}, line {line}: {len(row)} cell(s), but the table has {len(header)} columns.")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(
            f"{path}: the header names {abridge(map(repr, repeated))} twice. With no header, set data.columns."
        )
    frame = pd.DataFrame([row[: len(header)] for row in rows.values()], index=list(rows), columns=header, dtype=str)
    if "" in header:
        notes.append(f"{path.name}: left out {header.count('')} column(s) with no name.")
    return frame.drop(columns="", errors="ignore")
