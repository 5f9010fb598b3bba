"""Chooses a reader by the file's header."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces import jobs, published
from slurm_miso.simulator.traces.philly_log import read_philly_log
from slurm_miso.simulator.traces.records import History, TraceRecord
from slurm_miso.simulator.traces.sacct.json_export import read_json
from slurm_miso.simulator.traces.sacct.terminal import why_no_export, without_controls
from slurm_miso.simulator.traces.sacct.text_export import header_line_in, read_text
from slurm_miso.tables.files import MAX_LINE, open_text, read_rest, stream_lines
from slurm_miso.tables.rows import DELIMITERS, HEADER_WITHIN, MAX_BYTES, Row, column_names, rows_of

OWN, SITE = "slurm-miso", "site"
_MAX_JSON_BYTES = 1 << 30
_BANNER_LINES, _BANNER_BYTES = 500, 1 << 21
_SACCT_JSON = re.compile(r'^\{\s*"(?:jobs|meta|errors|warnings)"', re.MULTILINE)


class _Format(NamedTuple):
    name: str
    columns: Sequence[str]
    read: Callable[[Iterable[Row], History], Iterator[TraceRecord]]
    is_dated: bool = False


_SENSETIME = ("job_id", "gpu_num", "submit_time", "start_time", "end_time")
_POLLUX = ("name", "time", "application", "num_replicas")
_TABLES = (
    _Format(OWN, jobs.COLUMNS, jobs.own_records),
    _Format(SITE, jobs.SITE_COLUMNS, jobs.site_records),
    _Format("tiresias", ("job_id", "num_gpu", "submit_time", "duration"), published.tiresias),
    _Format("philly", ("timestamp", "duration", "num_gpus"), published.philly, is_dated=True),
    _Format("helios", (*_SENSETIME, "vc"), published.helios_or_acme, is_dated=True),
    _Format("acme", _SENSETIME, published.helios_or_acme, is_dated=True),
    _Format("pollux", _POLLUX, published.pollux_or_deepboot),
    _Format("deepboot", (*_POLLUX, "duration"), published.pollux_or_deepboot),
)


def read_history(path: Path) -> History:
    with open_text(path) as file:
        head = _head_of(file)
        start = "".join(head)
        if not start.strip():
            raise MisoError(f"{path} is empty.")
        if re.match(r'\s*\{\s*["}]', start):
            return read_json(path, _without_logout(start + read_rest(path, file, _MAX_JSON_BYTES)))
        if re.match(r"\s*\[\s*[{\]]", start):
            return read_philly_log(path, start + read_rest(path, file, _MAX_JSON_BYTES))
        if found := _SACCT_JSON.search(plain := without_controls(start)):
            return read_json(path, _without_logout(plain[found.start() :] + read_rest(path, file, _MAX_JSON_BYTES)))
        if header_line := header_line_in(head):
            return read_text(path, stream_lines(path, head, file), header_line)
        table = _nearest_table(path, head)
        rows = rows_of(path, start + read_rest(path, file, MAX_BYTES), table.columns)
    history = History(path, table.name, table.is_dated)
    history.records = list(table.read(rows, history))
    return history


def _head_of(file: TextIO) -> list[str]:
    """Enough lines to get past a login banner."""
    head, size = list[str](), 0
    while len(head) < _BANNER_LINES and size < _BANNER_BYTES and (line := file.readline(MAX_LINE)):
        head.append(line)
        size += len(line)
    return head


def _without_logout(text: str) -> str:
    """sacct ends its JSON with a brace at the start of a line."""
    end = text.rfind("\n}") + 2
    return text[:end] if end > 1 and not re.search(r'[{}"]', text[end:]) else text


def _nearest_table(path: Path, head: Sequence[str]) -> _Format:
    """The format that best matches the header. A partial match counts, so that its reader can name a missing column."""
    headers = [set(column_names(line[:10_000], delimiter)) for line in head[:HEADER_WITHIN] for delimiter in DELIMITERS]

    def match(table: _Format) -> tuple[float, int]:
        found = max(len(header.intersection(table.columns)) for header in headers)
        return found / len(table.columns), found

    best = max(_TABLES, key=match)
    if match(best)[0] >= 0.5:
        return best
    if cause := why_no_export(head):
        raise MisoError(f"{path} {cause}.")
    if "\ufffd" in head[0] or "\0" in head[0]:
        raise MisoError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")
    raise MisoError(
        f"{path}, line 1: not the header of a known trace. The formats are sacct (--parsable2 with its header, "
        f"or --json), {', '.join(table.name for table in _TABLES)}."
    )
