"""Chooses a reader by the file's header."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slurm_miso.errors import MisoError
from slurm_miso.tables.files import MAX_LINE, open_text, read_rest, stream_lines
from slurm_miso.tables.rows import DELIMITERS, HEADER_WITHIN, MAX_BYTES, Row, column_names, rows_of
from slurm_miso.traces import jobs, published
from slurm_miso.traces.philly_log import read_philly_log
from slurm_miso.traces.records import History, TraceRecord
from slurm_miso.traces.sacct.json_export import read_json
from slurm_miso.traces.sacct.text_export import is_header, read_text

OWN, SITE = "slurm-miso", "site"
_MAX_JSON_BYTES = 1 << 30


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
        head = [line for _ in range(HEADER_WITHIN) if (line := file.readline(MAX_LINE))]
        start = "".join(head)
        if not start.strip():
            raise MisoError(f"{path} is empty.")
        if re.match(r'\s*\{\s*["}]', start):
            return read_json(path, start + read_rest(path, file, _MAX_JSON_BYTES))
        if re.match(r"\s*\[\s*[{\]]", start):
            return read_philly_log(path, start + read_rest(path, file, _MAX_JSON_BYTES))
        if any(map(is_header, head)):
            return read_text(path, stream_lines(path, head, file))
        table = _nearest_table(path, head)
        rows = rows_of(path, start + read_rest(path, file, MAX_BYTES), table.columns)
    history = History(path, table.name, table.is_dated)
    history.records = list(table.read(rows, history))
    return history


def _nearest_table(path: Path, head: Sequence[str]) -> _Format:
    """The format that best matches the header. A partial match counts, so that its reader can name a missing column."""
    headers = [set(column_names(line[:10_000], delimiter)) for line in head for delimiter in DELIMITERS]

    def match(table: _Format) -> tuple[float, int]:
        found = max(len(header.intersection(table.columns)) for header in headers)
        return found / len(table.columns), found

    best = max(_TABLES, key=match)
    if match(best)[0] >= 0.5:
        return best
    if "\ufffd" in head[0] or "\0" in head[0]:
        raise MisoError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")
    raise MisoError(
        f"{path}, line 1: not the header of a known trace. The formats are sacct (--parsable2 with its header, "
        f"or --json), {', '.join(table.name for table in _TABLES)}."
    )
