"""Takes back what a run wrote after its last checkpoint, when the next run has to do that work again.

That happens when a run dies, for lack of GPU memory or with its node. Its new files and rows are moved to a folder
beside the checkpoint. The rows of a file that other jobs may append to cannot be told from theirs, and so stay.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any, Collection, Iterable, Mapping

_NAMED_FOR_ONE_RUN = re.compile(r"/version_\d+/|tfevents")
_DATE_ALONE = re.compile(r"\d{4}\D?\d\d\D?\d\d|\d\d\D?\d\d\D?\d{4}")


def checksum_before(file: Path, size: int) -> int:
    with file.open("rb") as content:
        content.seek(max(0, size - 256))
        return zlib.crc32(content.read(min(size, 256)))


def _is_named_for_this_job(path: str, stable_names: Iterable[str]) -> bool:
    if _NAMED_FOR_ONE_RUN.search(path) or os.environ["SLURM_MISO_RUN_ID"] in path:
        return True
    job_id = os.environ.get("SLURM_JOB_ID", "")
    if len(job_id) > 3 and job_id in re.findall(r"\d+", path):
        return True
    # The tasks of an array start in the same second.
    is_alone = "SLURM_ARRAY_JOB_ID" not in os.environ
    return is_alone and any(name in path and not _DATE_ALONE.fullmatch(name) for name in stable_names if len(name) > 5)


class LostWork:
    def __init__(self, stem: Path, record: dict[str, Any] | None) -> None:
        """`stem` begins the names of our files beside the checkpoint."""
        self._exit_mark, self._notes = Path(f"{stem}.exited"), Path(f"{stem}.later")
        self._is_recorded = record is not None and "appended" in record  # format 2 began without this
        self._appended: dict[str, bool] = dict(record.get("appended", {})) if record else {}  # whether it is ours alone
        self._emptied: set[str] = set()
        self._has_checkpoint = record is not None
        self.shares_a_file = not all(self._appended.values())

    def note_open(self, path: str, flags: int, stable_names: Iterable[str], *, is_in_loop: bool) -> None:
        if flags & os.O_TRUNC:
            self._emptied.add(path)
        if not is_in_loop or path.endswith(".log"):
            return
        if flags & os.O_APPEND:
            if path not in self._appended:
                self._note_appending(path, stable_names)
                self._write_note(path, Path(path).stat().st_size if Path(path).exists() else 0, self._appended[path])
        elif self._has_checkpoint and not os.path.lexists(path):
            self._write_note(path, None, True)

    def _write_note(self, path: str, size: int | None, is_ours_alone: bool) -> None:
        """`size` is None for a file that did not exist."""
        if self._has_checkpoint:
            with contextlib.suppress(OSError), self._notes.open("a") as notes:  # a full disk must not fail the program
                print(json.dumps([path, size, is_ours_alone]), file=notes)

    def note_held_open(self, paths: Iterable[str], stable_names: Iterable[str]) -> None:
        """For the files that the lines before the loop have opened for appending."""
        for path in paths:
            if path not in self._appended and not path.endswith(".log"):
                self._note_appending(path, stable_names)

    def _note_appending(self, path: str, stable_names: Iterable[str]) -> None:
        self._appended[path] = path in self._emptied or _is_named_for_this_job(path, stable_names)
        self.shares_a_file |= not self._appended[path]

    def record(self, held_open: Collection[str]) -> dict[str, Any]:
        self._notes.unlink(missing_ok=True)
        self._has_checkpoint = True
        events = {path: True for path in held_open if "tfevents" in path}
        return {"appended": {**self._appended, **events}}

    def note_none(self) -> None:
        """The program exits right after this checkpoint."""
        self._exit_mark.touch()

    def undo(self, at_save: Mapping[str, tuple[int, int]]) -> str:
        """Returns the name of a shared file that has grown since the checkpoint, if there is one."""
        if self._exit_mark.exists() or not self._is_recorded:
            self._exit_mark.unlink(missing_ok=True)
            return ""
        sizes: dict[str, int | None] = {path: at_save[path][0] for path in self._appended if path in at_save}
        notes = self._notes.read_text() if self._notes.exists() else ""
        for line in notes.splitlines():
            path, size, is_ours_alone = json.loads(line)
            if size is not None:
                self._appended[path] = is_ours_alone
            if path not in at_save or size is not None:
                sizes.setdefault(path, size)
        later = {path: size for path, size in sizes.items() if _has_grown(Path(path), size)}
        shared = [Path(path).name for path, size in later.items() if size is not None and not self._appended[path]]
        if shared:
            return shared[0]
        for path, size in later.items():
            if size is None or path not in at_save or checksum_before(Path(path), size) == at_save[path][1]:
                self._take_back(Path(path), size)
        return ""

    def _take_back(self, file: Path, size: int | None) -> None:
        aside = self._notes.with_name("undone") / f"{zlib.crc32(os.fsencode(file)):08x}-{file.name}"
        aside.parent.mkdir(exist_ok=True)
        if size is None:
            shutil.move(str(file), aside)
        else:
            shutil.copyfile(file, aside)
            os.truncate(file, size)


def _has_grown(file: Path, size: int | None) -> bool:
    return file.is_file() and (size is None or file.stat().st_size > size)
