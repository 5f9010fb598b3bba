"""Keeps the program's own files whole across a resume.

A resumed program runs its first lines again, and those may empty a log, write its header a second time or clear the
output folder. An audit hook sees each such step before it happens and sets the file aside. When the program reaches the
place where it saved, the files are put back.

The loop may overwrite or remove a file after a checkpoint, and then die. So those files are set aside too, until the
next checkpoint, and a resumed run puts them back before its first line.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import stat
import sys
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from slurm_miso.job import _disk, _paths, _writers
from slurm_miso.job._leaving import flush_files, python_files
from slurm_miso.job._resume.lost_work import LostWork, checksum_before

_EVENTS = frozenset(("open", "os.mkdir", "os.remove", "os.rmdir", "os.rename", "shutil.rmtree"))
_WRITING = os.O_WRONLY | os.O_RDWR
_TIME_STAMP = re.compile(rb"\d+[:/-]\d\d[:/-]\d\d([.,]\d+)?")
_LONGEST_COMPARED_LOG = 1 << 28
_MOST_NOTED = 200_000  # the wrapper pins a program that reads more before its loop


class Creation(NamedTuple):
    """A file or folder that the lines before the loop have made."""

    path: str
    fails_if_it_exists: bool


class OpenFile(NamedTuple):
    path: str
    descriptor: int
    appends: bool


class WrittenFiles:
    def __init__(self, checkpoints: Path, name: str, record: dict[str, Any] | None, saved_s: float = 0.0) -> None:
        """`record` is what `record()` returned when the program last saved, at the time `saved_s` of the disk."""
        self._saved_s = saved_s
        self.keeping_s = 0.0  # spent on copies for going back, which is part of what a checkpoint costs
        self._on_disk: dict[str, tuple[tuple[int, int], int]] = {}  # the version that was flushed, and its checksum
        self._checkpoints, self._kept = str(checkpoints), checkpoints / f"{name}.kept"
        self._at_save: dict[str, tuple[int, int]] = record["sizes"] if record else {}
        self._names = {Path(path).name for path in self._at_save}
        self.is_replaying = record is not None
        self._is_in_loop = self.has_read_its_output = False
        self._only_first = set(record.get("only_first", ())) if record else set()
        self._written = set(self._at_save) - self._only_first  # in the loop, in any run
        self._written_first: set[str] = set()  # by the lines before the loop
        self.appended_first: set[str] = set()
        self.read_first: set[str] = set()
        self.removed_first: set[str] = set()
        self._lost_work = LostWork(checkpoints / name, record)
        self._appended_from: dict[str, int] = {}
        self._pid = os.getpid()
        self.started_s = time.time()
        self.creations: list[Creation] = []
        self.stable_names: list[str] = []
        self.inherited = {(file.path, file.descriptor) for file in self.open_for_writing()}
        sys.addaudithook(self._on_event)

    def note_stable_name(self, name: str) -> str:
        """For a name that holds the time, and yet is the same in every run."""
        self.stable_names.append(name)
        return name

    def begin_loop(self) -> None:
        self._is_in_loop = True
        held = self.open_for_writing()
        appended = (it.path for it in held if it.appends and (it.path, it.descriptor) not in self.inherited)
        self._lost_work.note_held_open(appended, self.stable_names)

    def _is_output(self, path: str) -> bool:
        """What libraries keep for themselves is no result of the program's."""
        is_a_librarys = not _paths.is_users(path) or "/.config/" in path
        return not (is_a_librarys or path.startswith(self._checkpoints + os.sep))

    def is_written_by_loop(self, path: str) -> bool:
        return path in self._written or any(file.path == path for file in self.open_for_writing())

    def shared_file(self) -> str:
        """The name of a file that could not be made as it was at the last checkpoint, if there is one."""
        return self._lost_work.shared_file

    def can_always_go_back(self) -> bool:
        return not (self._lost_work.shared_file or self._lost_work.may_come_to_share)

    def appended_alone(self) -> list[str]:
        return self._lost_work.appended_alone()

    def look_for_other_writers(self) -> None:
        with _paths.for_ourselves():
            self._lost_work.look_for_other_writers()

    def note_exit_after_save(self) -> None:
        self._lost_work.note_none()

    def undo_lost_work(self) -> str:
        """Makes the files as they were at the checkpoint. Returns the name of one for which that cannot be done."""
        with _paths.for_ourselves():
            if not self._lost_work.may_exist():
                return ""
            if shared := self._lost_work.undo(self._at_save):
                return shared
            for kept, file in self._kept_files():
                if not file.exists():
                    self._put_back(kept, file)
                elif not _writers.has_others(str(file)):
                    self._lost_work.copy_aside(file)
                    self._put_back(kept, file)
            shutil.rmtree(self._kept, ignore_errors=True)
        return ""

    def outputs_and_their_folders(self) -> set[str]:
        """The files that the loop has written or holds open, and their folders apart from the working directory."""
        files = self._written | {it.path for it in self.open_for_writing()} - {path for path, _ in self.inherited}
        folders = {folder for path in files for folder in Path(path).parents} - {Path.cwd(), *Path.cwd().parents}
        return files | set(map(str, folders))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or _paths.is_for_ourselves() or isinstance(arguments[0], int):
            return
        is_reading = event == "open" and not arguments[2] & _WRITING
        if os.getpid() != self._pid or (is_reading and self._is_in_loop):
            return
        with _paths.for_ourselves():
            if is_reading:
                self._before_reading(_paths.absolute(arguments[0]))
            else:
                self._before_change(event, arguments)

    def _before_reading(self, path: str) -> None:
        if len(self.read_first) < _MOST_NOTED and _paths.is_users(path):
            self.read_first.add(path)
        if self.is_replaying and Path(path).name in self._names:
            self.has_read_its_output |= os.path.realpath(path) in self._at_save

    def _before_change(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.remove", "os.rename") and Path(os.fsdecode(arguments[0])).is_symlink():
            return  # this does nothing to the file that the link names
        path = os.path.realpath(os.fsdecode(arguments[0]))
        if event == "os.rename":
            if arguments[2:] == (-1, -1):
                self._note_removal(path)
                self._before_rename(path, os.path.realpath(os.fsdecode(arguments[1])))
        elif not self._is_output(path):
            return
        elif event == "open":
            self._before_open(path, arguments[2])
        elif event == "os.mkdir":
            self._before_creation(path, fails_if_it_exists=False)
            if self._is_in_loop and not _paths.is_temporary(path):
                self._lost_work.note_new(path)
        elif event == "shutil.rmtree" or arguments[1] in (-1, None):
            self._note_removal(path)
            if self.is_replaying:
                self._before_removal(Path(path))
            else:
                self._keep_for_going_back(Path(path), may_link=True)

    def _keep_for_going_back(self, path: Path, *, may_link: bool) -> None:
        """A run that goes back to the last checkpoint needs the files that were there then, such as the best model."""
        if not self._saved_s or _paths.is_temporary(str(path)):
            return
        began_s = time.monotonic()
        for file in path.rglob("*") if path.is_dir() else (path,):
            try:
                if self._was_there_at_save(file, is_removed=may_link):
                    self._set_aside(file, may_link=may_link)
            except FileNotFoundError:
                continue
            except OSError:  # a full disk must not fail the program
                self._lost_work.note_lost(str(file))
        self.keeping_s += time.monotonic() - began_s

    def _was_there_at_save(self, file: Path, *, is_removed: bool) -> bool:
        """Data that the program clears from another disk is too much to copy, unless it is the program's output."""
        status = file.lstat()
        if not stat.S_ISREG(status.st_mode) or str(file) in self._at_save:
            return stat.S_ISREG(status.st_mode)
        is_on_another_disk = status.st_dev != Path(self._checkpoints).stat().st_dev
        return status.st_mtime < self._saved_s and not (is_removed and is_on_another_disk)

    def _note_removal(self, path: str) -> None:
        is_its_own = path in self._written_first or any(path == it.path for it in self.creations[-1000:])
        if not self._is_in_loop and not is_its_own and self._is_output(path) and os.path.lexists(path):
            self.removed_first.add(path)

    def _before_open(self, path: str, flags: int) -> None:
        if flags & os.O_CREAT:
            self._before_creation(path, bool(flags & os.O_EXCL))
        if self.is_replaying and path in self._at_save and Path(path).is_file():
            if flags & os.O_TRUNC:
                self._set_aside(Path(path), may_link=False)
            elif flags & os.O_APPEND:
                self._appended_from.setdefault(path, Path(path).stat().st_size)
        elif not self.is_replaying and not flags & (os.O_APPEND | os.O_EXCL) and Path(path).is_file():
            self._keep_for_going_back(Path(path), may_link=False)
        self._note_written(path)
        if flags & os.O_APPEND and not self._is_in_loop:
            self.appended_first.add(path)
        self._lost_work.note_open(path, flags, self.stable_names, is_in_loop=self._is_in_loop)

    def _note_written(self, path: str) -> None:
        (self._written if self._is_in_loop else self._written_first).add(path)

    def _before_rename(self, source: str, target: str) -> None:
        for path in filter(self._is_output, (source, target) if self.is_replaying else ()):
            self._before_removal(Path(path), may_link=False)
        for path in filter(self._is_output, () if self.is_replaying else (source, target)):
            self._keep_for_going_back(Path(path), may_link=True)
        if self._is_output(target):
            self._note_written(target)
            self._lost_work.note_open(target, os.O_CREAT, self.stable_names, is_in_loop=self._is_in_loop)
            for inner in Path(source).rglob("*") if self._is_in_loop and Path(source).is_dir() else ():
                self._lost_work.note_new(str(target / inner.relative_to(source)))

    def _before_creation(self, path: str, fails_if_it_exists: bool) -> None:
        if not self._is_in_loop and not os.path.lexists(path):
            self.creations.append(Creation(path, fails_if_it_exists))

    def _before_removal(self, path: Path, *, may_link: bool = True) -> None:
        made_by_this_run = {creation.path for creation in self.creations}
        for file in (path, *path.rglob("*")) if path.is_dir() else (path,):
            if file.is_file() and str(file) not in made_by_this_run:
                is_from_an_earlier_run = str(file) in self._at_save or file.stat().st_mtime < self.started_s
                if is_from_an_earlier_run:
                    self._set_aside(file, may_link=may_link)

    def _set_aside(self, file: Path, *, may_link: bool) -> None:
        """A copy that is already there stays: a run that was killed before it reached its loop has left it."""
        place = self._kept / f"{zlib.crc32(os.fsencode(file)):08x}"
        if (place / "path").exists():
            return
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir(parents=True)
        try:
            if may_link and file.stat().st_dev == place.stat().st_dev:
                os.link(file, place / "content")
            else:
                shutil.copy2(file, place / "content")
                _disk.flush(place / "content")
            (place / "path").write_text(quote(os.fsencode(file)))
            _disk.flush(place / "path")
        except OSError:
            shutil.rmtree(place, ignore_errors=True)
            raise

    def _kept_files(self) -> list[tuple[Path, Path]]:
        """Each copy, and its file. A run that was killed as it put them back has already moved some."""
        found = []
        for label in self._kept.glob("*/path"):
            name = unquote(label.read_text(), errors="surrogateescape")
            if name and label.with_name("content").exists():
                found.append((label.with_name("content"), Path(name)))
        return found

    def put_back(self) -> list[str]:
        """Undoes what the repeated lines have done to the files. Returns those that are missing all the same."""
        with _paths.for_ourselves():
            return self._put_all_back()

    def _put_all_back(self) -> list[str]:
        self.is_replaying = False
        flush_open_files()
        self._lost_work.note_resumed()
        for kept, file in self._kept_files():
            self._put_back(kept, file)
        shutil.rmtree(self._kept, ignore_errors=True)
        for path, size in self._appended_from.items():
            _drop_repeated_lines(Path(path), size)
        for file in python_files():
            if os.path.realpath(f"/proc/self/fd/{file.fileno()}") in self._at_save:
                file.seek(0, os.SEEK_END)
        return sorted(path for path in self._at_save.keys() - self._only_first if not os.path.lexists(path))

    def put_back_if_still_aside(self) -> None:
        """For a process that ends before it reaches the place where the program saved."""
        if self.is_replaying and os.getpid() == self._pid:
            self.put_back()

    def _put_back(self, kept: Path, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            shutil.move(str(kept), file)
        elif not file.samefile(kept):  # it is the same if its removal has failed
            shutil.copy2(kept, file)  # into the same inode, which the program may hold open
        size, ending = self._at_save.get(str(file), (0, None))
        if size < file.stat().st_size and checksum_before(file, size) == ending:
            os.truncate(file, size)  # the rows after the checkpoint are about to be written again

    def open_for_writing(self) -> list[OpenFile]:
        import fcntl

        found = []
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with contextlib.suppress(OSError):
                status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
                path = os.path.realpath(f"/proc/self/fd/{descriptor}")
                if stat.S_ISREG(status.st_mode) and status.st_nlink and flags & _WRITING and self._is_output(path):
                    found.append(OpenFile(path, descriptor, bool(flags & os.O_APPEND)))
        return found

    def record(self) -> dict[str, Any]:
        """Flushes the files to their disks, since the checkpoint that is to follow counts on them."""
        flush_files()
        own = {file.path for file in self.open_for_writing() if (file.path, file.descriptor) not in self.inherited}
        only_first = {it for it in self._written_first - self._written - own if not _paths.is_temporary(it)}
        files = (Path(path) for path in self._written | own | only_first)
        with _paths.for_ourselves():
            endings = {str(file): self._ending_on_disk(file) for file in files if file.is_file()}
        return {"sizes": endings, "only_first": sorted(only_first), **self._lost_work.record(own)}

    def _ending_on_disk(self, file: Path) -> tuple[int, int]:
        status = file.stat()
        version, known = (status.st_size, status.st_mtime_ns), self._on_disk.get(str(file))
        if not known or known[0] != version:
            _disk.flush(file)
            known = self._on_disk[str(file)] = version, checksum_before(file, status.st_size)
        return status.st_size, known[1]

    def note_checkpoint(self, record: dict[str, Any], saved_s: float) -> None:
        self._at_save, self._saved_s = record["sizes"], saved_s
        self._lost_work.note_checkpoint()


def forget_earlier_checkpoint(checkpoints: Path, name: str) -> None:
    """Removes what was kept in order to go back to it."""
    shutil.rmtree(checkpoints / f"{name}.kept", ignore_errors=True)
    for ending in ("later", "exited"):
        (checkpoints / f"{name}.{ending}").unlink(missing_ok=True)


def flush_open_files() -> None:
    for file in python_files():
        file.flush()


def text_descriptors() -> set[int]:
    return {file.fileno() for file in python_files() if type(file) is io.TextIOWrapper}


def _drop_repeated_lines(file: Path, size_before: int) -> None:
    """Other jobs may append to the same file, so lines are dropped only if the file already had each of them."""
    if not (file.is_file() and size_before < file.stat().st_size <= _LONGEST_COMPARED_LOG):
        return
    content = file.read_bytes()
    old, new = (set(_TIME_STAMP.sub(b"", part).splitlines()) for part in (content[:size_before], content[size_before:]))
    if new <= old and file.stat().st_size == len(content):
        os.truncate(file, size_before)
