"""Reads and writes CSV files."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from slurm_miso.errors import MisoError
from slurm_miso.tables.files import open_text, read_rest
from slurm_miso.tables.times import epoch_s

MAX_BYTES = 1 << 28
MAX_LINES = 10_000_000  # short lines cost far more memory and time than their bytes suggest
HEADER_WITHIN = 20  # lines
DELIMITERS = ",;\t| "
_LARGEST = 1e12


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    decimal_comma: bool

    def problem(self, text: str) -> MisoError:
        return MisoError(f"{self.path}, line {self.line}: {text}")

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise self.problem(f"{column} is empty.")
        return self.cells[column]

    def signed(self, column: str) -> float:
        typed = self.text(column)
        if self.decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", typed):
            raise self.problem(f"{column} is {typed!r}, whose point may group thousands. Save the file with commas.")
        try:
            value = float(typed.replace(",", ".") if self.decimal_comma else typed)
        except ValueError:
            value = math.nan
        if not abs(value) <= _LARGEST:
            raise self.problem(f"{column} is {typed[:40]!r}, but must be a plain number up to {_LARGEST:g}.")
        return value

    def number(self, column: str, *, positive: bool = False) -> float:
        value, typed = self.signed(column), self.cells[column]
        if value < 0 or (positive and value == 0):
            raise self.problem(f"{column} is {typed}, but must {'be above 0' if positive else 'not be negative'}.")
        return value

    def whole(self, column: str, *, positive: bool = False) -> int:
        value = self.number(column, positive=positive)
        if not value.is_integer():
            raise self.problem(f"{column} is {self.cells[column]}, but must be a whole number.")
        return int(value)

    def instant(self, column: str) -> float:
        try:
            return epoch_s(self.text(column))
        except ValueError:
            typed = self.cells[column][:40]
            raise self.problem(f"{column} is {typed!r}, but must be a time such as 2024-11-13 08:30:40.") from None


def read_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    """Columns may come in any order and letter case, below a title, with commas, semicolons or tabs between."""
    with open_text(path) as file:
        text = read_rest(path, file, MAX_BYTES)
    yield from rows_of(path, text, required)


def rows_of(path: Path, text: str, required: Sequence[str]) -> Iterator[Row]:
    if "\ufffd" in text:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise MisoError(f"{path}, line {line}: this is not UTF-8 text. Save the file as 'CSV UTF-8'.")
    if text.count("\n") > MAX_LINES:
        raise MisoError(f"{path} has more than {MAX_LINES:,} lines. Remove any blank ones, or use a shorter period.")
    start, delimiter, columns = _header(path, list(islice(_lines(text), HEADER_WITHIN)), required)
    reader = csv.reader(islice(_lines(text), start + 1, None), delimiter=delimiter, skipinitialspace=True)
    try:
        for typed in reader:
            cells = [cell.strip() for cell in typed]
            row = Row(path, start + 1 + reader.line_num, dict(zip(columns, cells, strict=False)), delimiter == ";")
            if any(cells[len(columns) :]):
                raise row.problem(f"it has {len(cells)} values, but the header has {len(columns)}.")
            if cells and cells[0].lower() in ("total", "totals", "grand total"):
                raise row.problem("this looks like a row of totals. Remove it.")
            is_comment = len(cells) < len(columns) and "".join(cells).startswith("#")  # an id may begin with # too
            if any(cells) and not is_comment:
                yield row
    except csv.Error as error:
        raise MisoError(f"{path}, line {start + 1 + reader.line_num}: {error}.") from error


def _lines(text: str) -> Iterator[str]:
    """One at a time, since a list of them takes several times the memory of the text."""
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def column_names(line: str, delimiter: str) -> list[str]:
    names = line.split() if delimiter == " " else line.split(delimiter)
    return [re.sub(r"[\s-]+", "_", name.strip().strip('"').lower()) for name in names]


def _header(path: Path, lines: Sequence[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    candidates = (
        (number, delimiter, column_names(line, delimiter))
        for number, line in enumerate(lines)
        for delimiter in DELIMITERS
    )
    best = max(candidates, key=lambda it: len(set(required) & set(it[2])), default=None)
    if not best:
        raise MisoError(f"{path} is empty. It needs the columns {', '.join(required)}.")
    number, _, columns = best
    if missing := [name for name in required if name not in columns]:
        raise MisoError(f"{path}, line {number + 1}: no column {missing[0]}. It needs {', '.join(required)}.")
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise MisoError(f"{path}, line {number + 1}: the column {repeated[0]} comes twice.")
    return best


def write_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(columns)
    # Text that starts with one of these characters gets a quote, or a spreadsheet would run it as a formula.
    writer.writerows(
        [f"'{c}" if isinstance(c, str) and c.startswith(tuple("=+-@\t\r")) else c for c in row] for row in rows
    )


def save_rows(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        write_rows(file, columns, rows)
