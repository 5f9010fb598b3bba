"""`sacct --parsable2` and `--parsable`. Nothing in them is escaped, so free text can split or shift a row."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.records import UNREADABLE, History
from slurm_miso.simulator.traces.sacct.columns import Columns, Step
from slurm_miso.simulator.traces.sacct.runs import RunMerger, SacctRun
from slurm_miso.simulator.traces.sacct.terminal import is_chatter, reports_failure, without_controls

_FREE_TEXT = re.compile(r"jobname|workdir|submitline|\w*comment|constraints|extra|container|std(in|out|err)|wckey")
_MAX_LINES_PER_ROW = 200
_DELIMITED = re.compile(r"\w+([^\w ]+)\w+(?:\1\w+)+\1?")
_LEASES_UNKNOWN = (
    "The export has slurm-miso's slices but no column JobName, so any lease is counted as a user's job. Add JobName."
)


def is_header(line: str) -> bool:
    """A prompt or a banner may show the command, which names the same columns."""
    line = without_controls(line[:10_000]).lower()
    words = set(re.findall(r"\w+", line))
    if words & {"sacct", "sacct_format"} or re.search(r"(?<!\S)(--[a-z]|-o)|format=", line):
        return False
    return bool(words & {"jobid", "jobidraw"} and words & {"submit", "start", "state", "alloctres", "jobname"})


def header_line_in(head: Sequence[str]) -> int:
    """The number of the header's line, or 0. A sentence of a banner may name columns too, but it has no delimiter."""
    found = [number for number, line in enumerate(head, 1) if is_header(line)]
    return next(
        (it for it in found if _DELIMITED.fullmatch(without_controls(head[it - 1]).strip())), min(found, default=0)
    )


def read_text(path: Path, lines: Iterable[str], header_line: int = 0) -> History:
    numbered = enumerate(lines, 1)
    number, header = next(it for it in numbered if is_header(it[1]) and it[0] >= header_line)
    history = History(path, "sacct", is_dated=True)
    merger, rows = RunMerger(history), _Rows(history, number, without_controls(header))
    entry = None
    for entry in rows.entries(numbered):
        if isinstance(entry, SacctRun):
            merger.add(entry)
        else:
            merger.add_step(*entry)
    merger.finish()
    if rows.first_problem and not history.records and history.skipped[UNREADABLE] >= history.jobs:
        raise MisoError(f"{path}, {rows.first_problem}.")
    if rows.failure and not history.jobs:
        raise MisoError(f"{path} has no jobs, as the export failed. {rows.failure}.")
    if rows.failure:
        history.notes.append(f"The export may be incomplete. {rows.failure}.")
    if rows.first_problem:
        history.notes.append(f"The first unreadable row is at {rows.first_problem}.")
    if not rows.has_name and any(job.slice and not job.gpu_type for job in history.records):
        history.notes.append(_LEASES_UNKNOWN)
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
        self._free.sort(key=lambda position: names[position] != "jobname")  # the likeliest to hold a delimiter
        if self._delimiter == "," and "alloctres" in names:
            self._free.insert(0, names.index("alloctres"))
        self.has_name = self._columns.has_name
        self.first_problem = self.failure = ""

    def entries(self, lines: Iterable[tuple[int, str]]) -> Iterator[SacctRun | Step]:
        pieces: list[str] = []  # the lines so far of a row that a line break has split
        first, problem = 0, ""
        for number, typed in lines:
            line = without_controls(typed).rstrip("\n")
            try:
                entry = self._read(line)
            except ValueError as error:
                if line.lstrip("\ufeff") == self._header or not (pieces or line.strip(f'{self._delimiter} \t"')):
                    continue
                if not pieces:
                    if is_chatter(line):
                        if reports_failure(line) and not self.failure:
                            self.failure = f"Line {number} says {line.strip()[:200]!r}"
                        continue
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
        readings, problems = [], []
        for at in self._free if surplus > 0 else ():
            joined = self._delimiter.join(cells[at : at + surplus + 1])
            try:
                readings.append(self._columns.read([*cells[:at], joined, *cells[at + surplus + 1 :]]))
            except ValueError as error:
                problems.append(f", and {error}")
        if len(set(map(_without_text, readings))) != 1:
            cause = problems[0] if problems and not readings else ""
            raise ValueError(f"it has {len(cells)} values, but the header has {self._width}{cause}")
        return readings[0]


def _without_text(entry: SacctRun | Step) -> SacctRun | Step:
    if isinstance(entry, Step):
        return entry
    return entry._replace(name="", partition="", admin_comment="", user="", node_list="")
