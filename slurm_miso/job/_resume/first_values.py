"""Gives variables the values that the lines before the loop computed in the first run.

Those lines run again at a resume, and now find the files that the training has written. So they may choose `runs/exp1`
instead of `runs/exp0`, or load the program's own `last.pt` and compute another first epoch.
"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path, PurePath
from typing import Any, Collection

from slurm_miso.job._resume.snapshot import ObjectSnapshot
from slurm_miso.job._resume.written_files import WrittenFiles

_MONTH_S = 30 * 86400
_SMALLEST_ADDRESS = 1 << 40


def record(snapshot: ObjectSnapshot, files: WrittenFiles) -> dict[str, Any]:
    outputs = files.outputs_and_their_folders()
    names = {os.path.basename(path) for path in outputs}  # noqa: PTH119
    paths, numbers = {}, {}
    for place, value in snapshot.first_values():
        if _is_a_path(value) and PurePath(value).name in names and os.path.realpath(value) in outputs:
            paths[place] = value
        elif type(value) in (bool, int, float) and not _belongs_to_this_process(value, files.started_s):
            numbers[place] = value
    return {"paths": paths, "numbers": numbers, "arguments": sys.argv[1:]}


def _is_a_path(value: object) -> bool:
    return issubclass(type(value), PurePath) or (type(value) is str and "\0" not in value)


def _belongs_to_this_process(number: float, started_s: float) -> bool:
    """A reading of a clock, a process id or an address."""
    now_s, ticks_s = time.time(), time.monotonic()
    is_a_reading = type(number) is float and ticks_s - (now_s - started_s) - 1 <= number <= ticks_s
    return abs(number) > _SMALLEST_ADDRESS or is_a_reading or abs(number - now_s) < _MONTH_S or number == os.getpid()


def restore_paths(snapshot: ObjectSnapshot, recorded: dict[str, Any], created: Collection[str]) -> list[str]:
    """Returns the files and folders that this run has already created in place of the first run's."""
    if recorded["arguments"] != sys.argv[1:]:
        return []
    existing = {place: path for place, path in recorded["paths"].items() if Path(path).exists()}
    replaced = snapshot.replace_first_values(existing)
    return sorted({str(it) for it in replaced if _is_a_path(it) and os.path.realpath(it) in created})


def restore_numbers(snapshot: ObjectSnapshot, recorded: dict[str, Any], files: WrittenFiles) -> bool:
    """Returns whether it did. Only a program that has read its own output needs this.

    In any other, a number that differs was meant to: it follows the slice's memory, or a new job's arguments.
    """
    is_needed = files.has_read_its_output and recorded["arguments"] == sys.argv[1:]
    if is_needed:
        snapshot.replace_first_values(recorded["numbers"])
    return is_needed
