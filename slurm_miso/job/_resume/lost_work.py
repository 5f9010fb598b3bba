"""Takes back what a run wrote after its last checkpoint, when the next run has to do that work again.

That happens when a run dies, for lack of GPU memory or with its node. Its new files and rows are moved to a folder
beside the checkpoint. The rows of a file that other jobs may append to cannot be told from theirs, and so stay.

A file is the job's alone if the job created or emptied it, or its path holds the job's id, a Lightning version or the
time of day, and no other wrapped job from the same directory has written to it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any, Collection, Iterable, Iterator, Mapping

from slurm_miso.job import _writers

_NAMED_FOR_ONE_RUN = re.compile(r"/version_\d+/|tfevents")
_DATE_ALONE = re.compile(r"\d{4}\D?\d\d\D?\d\d|\d\d\D?\d\d\D?\d{4}")
_LOST = -1  # in place of a size
_MOST_MARKED = 100  # a program that writes to more files has one for each item


def checksum_before(file: Path, size: int) -> int:
    with file.open("rb") as content:
        content.seek(max(0, size - 256))
        return zlib.crc32(content.read(min(size, 256)))


def _is_named_for_this_job(path: str, stable_names: Iterable[str]) -> bool:
    if _NAMED_FOR_ONE_RUN.search(path) or _writers.is_named_for_this_job(path):
        return True
    # The tasks of an array start in the same second.
    is_alone = "SLURM_ARRAY_JOB_ID" not in os.environ
    return is_alone and any(name in path and not _DATE_ALONE.fullmatch(name) for name in stable_names if len(name) > 5)


def _may_repeat_lines(path: str) -> bool:
    return path.endswith(".log")


class LostWork:
    def __init__(self, stem: Path, record: dict[str, Any] | None) -> None:
        """`stem` begins the names of our files beside the checkpoint."""
        self._exit_mark, self._notes = Path(f"{stem}.exited"), Path(f"{stem}.later")
        self._is_recorded = record is not None and "appended" in record  # format 2 began without this
        self._appended: dict[str, bool] = dict(record.get("appended", {})) if record else {}  # whether it is ours alone
        self._begun: set[str] = set(record.get("begun", ())) if record else set()  # created or emptied by this job
        self._emptied: set[str] = set()
        # It appends to a file that is its alone only for having come first, as the first job of a sweep does.
        self.may_come_to_share = bool(record and record.get("may_come_to_share"))
        self._marked: set[str] = set(record.get("marked", ())) if record else set()
        self._has_checkpoint = record is not None
        self.shared_file = ""  # the name of one whose later rows could not be taken back
        self.look_for_other_writers()

    def look_for_other_writers(self) -> None:
        for path, is_ours_alone in list(self._appended.items()):
            self._set_owner(path, is_ours_alone and not (path in self._marked and _writers.has_others(path)))

    def _set_owner(self, path: str, is_ours_alone: bool) -> None:
        self._appended[path] = is_ours_alone
        if not is_ours_alone and not _may_repeat_lines(path):
            self.shared_file = self.shared_file or Path(path).name

    def note_open(self, path: str, flags: int, stable_names: Iterable[str], *, is_in_loop: bool) -> None:
        is_new = bool(flags & os.O_CREAT) and not os.path.lexists(path)
        if flags & os.O_TRUNC:
            self._emptied.add(path)
        if is_new or flags & os.O_TRUNC:
            self._begun.add(path)
        if not is_in_loop:
            return
        if is_new:
            self._write_note(path, None, True)
        if flags & os.O_APPEND and path not in self._appended:
            self._note_appending(path, stable_names)
            if Path(path).exists():
                self._write_note(path, Path(path).stat().st_size, self._appended[path])
        elif not is_new:
            self._mark(path)

    def note_new(self, path: str) -> None:
        """For a file or a folder that the loop is about to make."""
        if not os.path.lexists(path):
            self._write_note(path, None, True)

    def note_lost(self, path: str) -> None:
        """The file is about to change, and no copy of it could be made."""
        self._write_note(path, _LOST, False)

    def appended_alone(self) -> list[str]:
        return [path for path, is_ours_alone in self._appended.items() if is_ours_alone]

    def _write_note(self, path: str, size: int | None, is_ours_alone: bool) -> None:
        """`size` is None for a file that did not exist."""
        if self._has_checkpoint:
            with contextlib.suppress(OSError), self._notes.open("a") as notes:  # a full disk must not fail the program
                print(json.dumps([path, size, is_ours_alone]), file=notes)

    def _read_notes(self) -> Iterator[tuple[str, int | None, bool]]:
        for line in self._notes.read_bytes().splitlines() if self._notes.exists() else ():
            with contextlib.suppress(ValueError):  # a power cut or a full disk leaves a part of a line
                yield json.loads(line)

    def note_held_open(self, paths: Iterable[str], stable_names: Iterable[str]) -> None:
        """For the files that the lines before the loop have opened for appending."""
        for path in paths:
            if path not in self._appended:
                self._note_appending(path, stable_names)

    def _note_appending(self, path: str, stable_names: Iterable[str]) -> None:
        self._mark(path)
        is_named = _is_named_for_this_job(path, stable_names)
        self.may_come_to_share |= not (is_named or path in self._emptied or _may_repeat_lines(path))
        self._set_owner(path, is_named or path in self._begun)

    def _mark(self, path: str) -> None:
        is_in_a_job = "SLURM_MISO_WATCHED" in os.environ  # and not in a rehearsal
        if is_in_a_job and path not in self._marked and len(self._marked) < _MOST_MARKED:
            self._marked.add(path)
            _writers.note(path)

    def record(self, held_open: Collection[str]) -> dict[str, Any]:
        events = {path: True for path in held_open if "tfevents" in path}
        return {
            "appended": {**self._appended, **events},
            "begun": list(self._begun),
            "marked": list(self._marked),
            "may_come_to_share": self.may_come_to_share,
        }

    def note_checkpoint(self) -> None:
        self._has_checkpoint = True

    def note_none(self) -> None:
        """The program exits right after this checkpoint."""
        self._exit_mark.touch()

    def note_resumed(self) -> None:
        self._exit_mark.unlink(missing_ok=True)

    def may_exist(self) -> bool:
        return self._is_recorded and not self._exit_mark.exists()

    def undo(self, at_save: Mapping[str, tuple[int, int]]) -> str:
        """Returns the name of a file that cannot be made as it was, and then changes nothing."""
        sizes: dict[str, int | None] = {path: at_save[path][0] for path in self._appended if path in at_save}
        ours = dict(self._appended)
        for path, size, is_ours_alone in self._read_notes():
            if size == _LOST:
                return Path(path).name
            ours[path] = ours.get(path, True) and is_ours_alone
            if path not in at_save or size is not None:
                sizes.setdefault(path, size)
        later = {path: size for path, size in sizes.items() if _has_grown(Path(path), size)}
        shared = [path for path in later if not ours[path] or _writers.has_others(path)]
        for path in shared:
            if not _may_repeat_lines(path):
                return Path(path).name
            del later[path]
        for path, size in later.items():
            if size is None or path not in at_save or checksum_before(Path(path), size) == at_save[path][1]:
                take_back(Path(path), size, self._notes.with_name("undone"))
        for folder in sorted((path for path, size in sizes.items() if size is None), reverse=True):
            with contextlib.suppress(OSError):  # it is a file's name, or others have put files there
                Path(folder).rmdir()
        self._notes.unlink(missing_ok=True)
        return ""

    def copy_aside(self, file: Path) -> None:
        shutil.copy2(file, _place_for(file, self._notes.with_name("undone")))


def take_back(file: Path, size: int | None, folder: Path) -> None:
    """Moves what the file holds after `size` to the folder, or all of the file."""
    if size is None:
        shutil.move(str(file), _place_for(file, folder))
        return
    with file.open("rb") as rows, _place_for(file, folder).open("wb") as copy:
        rows.seek(size)
        shutil.copyfileobj(rows, copy)
    os.truncate(file, size)


def _place_for(file: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    return folder / f"{zlib.crc32(os.fsencode(file)):08x}-{file.name[-200:]}"


def _has_grown(file: Path, size: int | None) -> bool:
    return file.is_file() and (size is None or file.stat().st_size > size)
