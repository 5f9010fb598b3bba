"""For a program that saves by itself: takes back the rows that it appended after its last save, if it then died.

It may have other checkpoints too, so nothing is touched unless it resumes at the batch of that save.
"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Iterable

from slurm_miso import job
from slurm_miso.job import _disk, _folders, _paths, _writers
from slurm_miso.job._resume.lost_work import checksum_before, take_back


class OwnRows:
    def __init__(self, name: str) -> None:
        self._path = _folders.records() / "rows" / _folders.own_run_id() / job._stage() / f"{name}.json"
        self._record: dict[str, Any] = {"batches": None, "endings": {}, "has_resumed": False}

    def before_loop(self, batches: int) -> None:
        with _paths.for_ourselves(), contextlib.suppress(OSError, ValueError):
            if not _folders.is_own(self._path):
                return
            self._record = json.loads(self._path.read_text())
            if self._record["has_resumed"] and self._record["batches"] == batches:
                self._take_back()
            self._write(has_resumed=True)

    def _take_back(self) -> None:
        for path, (size, checksum) in self._record["endings"].items():
            file = Path(path)
            has_grown = file.is_file() and file.stat().st_size > size and checksum_before(file, size) == checksum
            if has_grown and not _writers.has_others(path):
                take_back(file, size, self._path.with_name("undone"))

    def after_save(self, batches: int, appended: Iterable[str]) -> None:
        """`appended` are the files that this run has found to be the job's alone."""
        with _paths.for_ourselves(), contextlib.suppress(OSError):  # the program's own save has succeeded
            self._path.unlink(missing_ok=True)
            endings = {}
            for file in filter(Path.is_file, map(Path, {*appended, *self._record["endings"]})):
                _disk.flush(file)
                endings[str(file)] = [size := file.stat().st_size, checksum_before(file, size)]
            if endings:
                _folders.records().mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._write(batches=batches, endings=endings, has_resumed=False)

    def _write(self, **changes: object) -> None:
        with job.atomic_path(self._path) as draft:
            draft.write_text(json.dumps({**self._record, **changes}))
