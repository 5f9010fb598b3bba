"""`sacct --parsable2` and `--parsable`. Nothing in them is escaped, so free text can split or shift a row."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.traces.records import UNREADABLE, History
from slurm_miso.traces.sacct.columns import Columns, Step
from slurm_miso.traces.sacct.runs import RunMerger, SacctRun

_FREE_TEXT = re.compile(r"jobname|workdir|submitline|\w*comment|constraints|extra|container|std(in|out|err)|wckey")
_MAX_LINES_PER_ROW = 200


def is_header(line: str) -> bool:
    words = set(re.findall(r"\w+", line[:10_000].lower()))
    return bool(words & {"jobid", "jobidraw"} and words & {"submit", "start", "state", "alloctres", "jobname"})


def read_text(path: Path, lines: Iterable[str]) -> History:
    numbered = enumerate(lines, 1)
    number, header = next(it for it in numbered if is_header(it[1]))
    history = History(path, "sacct", is_dated=True)
    merger, rows = RunMerger(history), _Rows(history, number, header)
    entry = None
    for entry in rows.entries(numbered):
        if isinstance(entry, SacctRun):
            merger.add(entry)
        else:
            merger.add_usage(*entry)
    merger.finish()
    if rows.first_problem and not history.records and history.skipped[UNREADABLE] >= history.jobs:
        raise MisoError(f"{path}, {rows.first_problem}.")
    if entry and not history.jobs:
        raise MisoError(f"{path} has only job steps, whose JobID has a point, as in 12.0. It needs the jobs' own rows.")
    return history


class _Rows:
    def __init__(self, history: History, number: int, header: str) -> None:
        self._history, self._header = history, header.rstrip("\n")
        between = re.search(r"\w([^\w]+)\w", header.replace('"', ""))
        self._delimiter = between[1].strip(" ") if between else ""
        if not self._delimiter:
            raise MisoError(f"{history.path}, line {number}: sacct cuts off padded columns. Export with --parsable2.")
        self._is_csv = self._delimiter in (",", ";", "\t") or (len(self._delimiter) == 1 and '"' in header)
        names = [name.strip().lower() for name in self._split(self._header)]
        self._width, self._columns = len(names), Columns(history.path, number, names)
        if not self._columns.has_submit:
            history.notes.append(
                "The export has no column Submit, so each job is assumed to be submitted at its start."
            )
        self._free = [position for position, name in enumerate(names) if _FREE_TEXT.fullmatch(name)]
        self._ends_in_free_text = self._width - 1 in self._free
        if self._delimiter == "," and "alloctres" in names:
            self._free.insert(0, names.index("alloctres"))
        self.first_problem = ""

    def entries(self, lines: Iterable[tuple[int, str]]) -> Iterator[SacctRun | Step]:
        pieces: list[str] = []  # the lines so far of a row that a line break has split
        first, problem = 0, ""
        for number, typed in lines:
            line = typed.rstrip("\n")
            try:
                entry = self._read(line)
            except ValueError as error:
                if line.lstrip("\ufeff") == self._header or not (pieces or line.strip(f'{self._delimiter} \t"')):
                    continue
                if not pieces:
                    if first and self._ends_in_free_text and self._delimiter not in line:
                        continue  # the rest of the last row's last cell
                    first, problem = number, str(error)
                pieces.append(line)
                try:
                    entry = self._read("\n".join(pieces))
                    pieces.clear()
                except ValueError:
                    if len(pieces) >= _MAX_LINES_PER_ROW or len(self._split("\n".join(pieces))) >= self._width:
                        self._give_up(pieces, first, problem)
                    continue
            if pieces:
                self._give_up(pieces, first, problem)
            first = number
            yield entry
        if pieces:
            self._give_up(pieces, first, problem)

    def _give_up(self, pieces: list[str], first: int, problem: str) -> None:
        self.first_problem = self.first_problem or f"line {first}: {problem}"
        for number, piece in enumerate(pieces, first):
            if piece.strip():
                self._history.skip(UNREADABLE, number)
        pieces.clear()

    def _split(self, text: str) -> list[str]:
        if self._is_csv and '"' in text:  # a spreadsheet has added quotes
            with suppress(csv.Error):
                return next(csv.reader([text], delimiter=self._delimiter, skipinitialspace=True))
        return text.split(self._delimiter)

    def _read(self, text: str) -> SacctRun | Step:
        cells = self._split(text)
        surplus = len(cells) - self._width
        if not surplus:
            return self._columns.read(cells)
        # Try each free-text column as the one that contains the delimiter. All readings that parse must agree.
        readings = []
        for at in self._free if surplus > 0 else ():
            joined = self._delimiter.join(cells[at : at + surplus + 1])
            with suppress(ValueError):
                readings.append(self._columns.read([*cells[:at], joined, *cells[at + surplus + 1 :]]))
        if len({it._replace(name="", partition="") if isinstance(it, SacctRun) else it for it in readings}) != 1:
            raise ValueError(f"it has {len(cells)} values, but the header has {self._width}")
        return readings[0]
