"""Parses the cells of one `sacct --parsable2` row."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.sacct.runs import SacctRun
from slurm_miso.simulator.traces.sacct.tres import allocation_in, usage_in
from slurm_miso.tables.times import epoch_s

_JOB_ID = re.compile(r"(\d+(?:_\d+|_\[[^\]]*\]?|\+\d+)?)(\.[\w+.-]+)?")
_STATE = re.compile(r"([A-Za-z_]*)\+?(?: by \d+)?", re.IGNORECASE)
_ELAPSED = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,5}):)?(\d\d?):(\d\d)")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")  # sacct writes whole seconds, so 3.600 is not 3.6
_NO_TIME = {"unknown", "none", "", "n/a"}
_SHORTEST_TIME = len("20241113T0830")
_USAGE = ("tresusageinmax", "tresusageinave", "tresusageintot")
_FORMAT = (
    "JobID,User,Submit,Start,End,ElapsedRaw,TimelimitRaw,State,Partition,NodeList,AllocTRES,TRESUsageInMax,"
    "AdminComment,JobName"
)
_NEEDED = (("JobID", "JobIDRaw"), ("Start",), ("End", "ElapsedRaw", "Elapsed"), ("AllocTRES", "AllocGRES"))


class Step(NamedTuple):
    job_id: str
    memory_mib: float
    utilisation: float
    is_batch: bool


class Columns:
    def __init__(self, path: Path, line: int, names: Sequence[str]) -> None:
        def position(*choices: str) -> int:
            """The last cell of a padded row is empty, and stands for a column that is missing."""
            return next((names.index(name.lower()) for name in choices if name.lower() in names), -1)

        if missing := [choices[0] for choices in _NEEDED if position(*choices) < 0]:
            raise MisoError(f"{path}, line {line}: no column {missing[0]}. Give sacct --format={_FORMAT}.")
        self.has_submit = position("Submit") >= 0
        self.has_name = position("JobName") >= 0
        self._limit, self._comment = position("TimelimitRaw", "Timelimit"), position("AdminComment")
        self._user, self._nodes = position("User", "UID"), position("NodeList")
        self._has_end = position("End") >= 0
        self._id, self._cluster = position("JobID", "JobIDRaw"), position("Cluster")
        self._usage = [number for number, name in enumerate(names) if name in _USAGE]
        self._run = itemgetter(
            *map(position, ("Submit", "Start", "End", "State", "JobName", "Partition", "AllocTRES", "AllocGRES")),
            position("ElapsedRaw", "Elapsed"),
        )

    def read(self, cells: list[str]) -> SacctRun | Step:
        """Raises ValueError if a cell has the wrong form for its column. That is how a shifted row is detected."""
        cells = [*cells, ""]
        found = _JOB_ID.fullmatch(cells[self._id].strip())
        if not found:
            raise ValueError(f"{cells[self._id][:40]!r} is not a job id")
        # Two clusters of one database may use the same id.
        job_id = f"{cluster}:{found[1]}" if (cluster := cells[self._cluster].strip()) else found[1]
        usage = ",".join([cells[number] for number in self._usage])
        if found[2]:
            return Step(job_id, *(usage_in(usage) if "gpumem" in usage else (0.0, 0.0)), found[2].lower() == ".batch")
        submit, start, end, state, name, partition, tres, gres, elapsed = map(str.strip, self._run(cells))
        submit_s, start_s, end_s = _instant_s(submit), _instant_s(start), _instant_s(end)
        if submit_s is None:
            if self.has_submit:
                raise ValueError(f"Submit is {submit!r}")
            submit_s = start_s or 0.0
        if not (known_state := _STATE.fullmatch(state)):
            raise ValueError(f"{state[:40]!r} is not a job's state")
        if tres and "=" not in tres:
            raise ValueError(f"{tres[:40]!r} is not a list of TRES")
        # Prefer Elapsed: End minus Start is wrong across a suspension or a change to daylight saving time.
        if start_s is None or (end_s is None and self._has_end):
            elapsed_s = None
        elif elapsed or end_s is None:
            elapsed_s = _elapsed_s(elapsed)
        elif (elapsed_s := end_s - start_s) < 0:
            raise ValueError("it ends before it starts")
        given = allocation_in(tres if "gres/" in tres else f"{tres},{gres}")
        state, limit_s, comment = known_state[1].upper(), _limit_s(cells[self._limit].strip()), cells[self._comment]
        user, nodes = cells[self._user].strip(), cells[self._nodes].strip()
        return SacctRun(
            job_id, submit_s, start_s, elapsed_s, state, given, name, partition, limit_s, comment, user, nodes
        )


@lru_cache(maxsize=4096)
def _limit_s(typed: str) -> float | None:
    """TimelimitRaw is in minutes. None for words such as UNLIMITED."""
    try:
        return _elapsed_s(typed) * (1 if ":" in typed else 60) or None
    except ValueError:
        return None


def _instant_s(typed: str) -> float | None:
    try:
        if len(typed) < _SHORTEST_TIME and not (typed.isdigit() and len(typed) > len("20241113")):
            raise ValueError("a date alone would be read as midnight")
        return epoch_s(typed)
    except ValueError:
        if typed.lower() in _NO_TIME:
            return None
        raise ValueError(
            f"{typed[:40]!r} is not a time such as 2024-11-13T08:30:40. "
            "If SLURM_TIME_FORMAT is set, export again with SLURM_TIME_FORMAT=standard"
        ) from None


def _elapsed_s(typed: str) -> float:
    if _GROUPED_THOUSANDS.fullmatch(typed):
        raise ValueError(f"the elapsed time {typed!r} has a thousands separator. Save it as a plain number of seconds")
    if ":" not in typed:
        with suppress(ValueError):
            if 0 <= (seconds := float(typed)) < 1e10:
                return seconds
    if not (found := _ELAPSED.fullmatch(typed)):
        raise ValueError(f"{typed[:40]!r} is not an elapsed time")
    return float(sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True)))
