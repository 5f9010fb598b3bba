"""Tells whether other jobs write to a file too. Each job that appends to it or rewrites it leaves a mark."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
from pathlib import Path

from slurm_miso.job import _folders, _requests

_ENDED = ".ended"
_TOGETHER_S = 60  # jobs that begin a file within this time may each have found it missing


def _own_mark(path: str) -> Path:
    return _folders.records() / "writers" / _requests.key_of(path) / _requests.key_of(_folders.own_run_id())


def note(path: str) -> None:
    mark = _own_mark(path)
    with contextlib.suppress(OSError):  # it is there already, or the disk is full
        _folders.records().mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.parent.mkdir(parents=True, exist_ok=True)
        atexit.register(_note_end, mark)
        mark.with_suffix(_ENDED).unlink(missing_ok=True)
        mark.touch(exist_ok=False)  # it keeps the time of the job's first write


def _note_end(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.with_suffix(_ENDED).touch()


def has_others(path: str) -> bool:
    """An older mark is that of a job which had the file before this one began it anew."""
    mark = _own_mark(path)
    try:
        times_s = {it.name: it.stat().st_mtime for it in mark.parent.iterdir()}
        since_s = times_s.pop(mark.name)
    except (OSError, KeyError):
        return False
    others = (name for name in times_s if not name.endswith(_ENDED) and times_s[name] > since_s - _TOGETHER_S)
    return any(times_s.get(name + _ENDED, since_s) >= since_s for name in others)


def is_named_for_this_job(path: str) -> bool:
    job_id, run_id = os.environ.get("SLURM_JOB_ID", ""), _folders.own_run_id()
    if len(job_id) > 3 and job_id in re.findall(r"\d+", path):
        return True
    return not run_id.isdecimal() and run_id in path
