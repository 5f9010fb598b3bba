"""Keeps the program's own files whole across a resume.

A resumed program runs its first lines again, and those may empty a log, write its header a second time or clear the
output folder. An audit hook sees each such step before it happens and sets the file aside. When the program reaches the
place where it saved, the files are put back.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import shutil
import stat
import sys
import time
import zlib
from pathlib import Path
from types import FrameType
from typing import Any, Iterator, NamedTuple
from urllib.parse import quote, unquote

from slurm_miso import job

_EVENTS = frozenset(("open", "os.mkdir", "os.remove", "os.rename", "shutil.rmtree"))
_WRITING = os.O_WRONLY | os.O_RDWR
# What libraries keep for themselves is no result of the program's.
_NOT_OUTPUT = re.compile(
    r"^/(dev|proc|sys|run)/|/(__pycache__|\.cache|\.config|\.triton|\.nv|torchinductor_[^/]*|wandb)(/|$)|\.lock$"
)
_TIME_STAMP = re.compile(rb"\d+[:/-]\d\d[:/-]\d\d([.,]\d+)?")
_LONGEST_COMPARED_LOG = 1 << 28


class Creation(NamedTuple):
    """A file or folder that the lines before the loop have made."""

    path: str
    stack: tuple[tuple[str, int], ...]  # the file and line of each caller, innermost first
    fails_if_it_exists: bool


class OpenFile(NamedTuple):
    path: str
    descriptor: int
    appends: bool


class WrittenFiles:
    def __init__(self, checkpoints: Path, kept_name: str, record: dict[str, Any] | None) -> None:
        """`record` is what `record()` returned when the program last saved."""
        self._checkpoints, self._kept = str(checkpoints), checkpoints / kept_name
        self._at_save: dict[str, tuple[int, int]] = record["sizes"] if record else {}
        self._names = {Path(path).name for path in self._at_save}
        self.is_replaying = record is not None
        self._is_in_loop = self._is_busy = self.has_read_its_output = False
        self._written = set(self._at_save)  # in the loop, in any run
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

    def _is_output(self, path: str) -> bool:
        return not (_NOT_OUTPUT.search(path) or path.startswith(self._checkpoints + os.sep))

    def before_native_write(self, path: object) -> None:
        """For a library that opens the file in C, where the audit hook does not see it."""
        self._on_event("open", (path, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))

    def outputs_and_their_folders(self) -> set[str]:
        """The files that the loop has written or holds open, and their folders apart from the working directory."""
        files = self._written | {it.path for it in self.open_for_writing()} - {path for path, _ in self.inherited}
        folders = {folder for path in files for folder in Path(path).parents} - {Path.cwd(), *Path.cwd().parents}
        return files | set(map(str, folders))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or self._is_busy or isinstance(arguments[0], int):
            return
        if event == "open" and not arguments[2] & _WRITING:
            if self.is_replaying and not self._is_in_loop and Path(os.fsdecode(arguments[0])).name in self._names:
                self.has_read_its_output |= os.path.realpath(os.fsdecode(arguments[0])) in self._at_save
            return
        if os.getpid() != self._pid:
            return
        self._is_busy = True
        try:
            path = os.path.realpath(os.fsdecode(arguments[0]))
            if event == "os.rename" and arguments[2:] == (-1, -1):
                self._before_rename(path, os.path.realpath(os.fsdecode(arguments[1])))
            if event == "os.rename" or not self._is_output(path):
                return
            if event == "open":
                self._before_open(path, arguments[2])
            elif event == "os.mkdir":
                self._before_creation(path, _must_not_exist(sys._getframe(1)))
            elif self.is_replaying and (event == "shutil.rmtree" or arguments[1] in (-1, None)):
                self._before_removal(Path(path))
        finally:
            self._is_busy = False

    def _before_open(self, path: str, flags: int) -> None:
        if flags & os.O_CREAT:
            self._before_creation(path, bool(flags & os.O_EXCL))
        if self.is_replaying and path in self._at_save and Path(path).is_file():
            if flags & os.O_TRUNC:
                self._set_aside(Path(path), may_link=False)
            elif flags & os.O_APPEND:
                self._appended_from.setdefault(path, Path(path).stat().st_size)
        if self._is_in_loop:
            self._written.add(path)

    def _before_rename(self, source: str, target: str) -> None:
        for path in filter(self._is_output, (source, target) if self.is_replaying else ()):
            self._before_removal(Path(path), may_link=False)
        if self._is_in_loop and self._is_output(target):
            self._written.add(target)

    def _before_creation(self, path: str, fails_if_it_exists: bool) -> None:
        if not self._is_in_loop and not os.path.lexists(path):
            callers = list(_callers(sys._getframe()))
            if not any(frame.f_code is job.checkpoint_dir.__code__ for frame in callers):
                stack = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in callers)
                self.creations.append(Creation(path, stack, fails_if_it_exists))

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
        if may_link and file.stat().st_dev == place.stat().st_dev:
            os.link(file, place / "content")
        else:
            shutil.copy2(file, place / "content")
        (place / "path").write_text(quote(os.fsencode(file)))

    def put_back(self) -> list[str]:
        """Undoes what the repeated lines have done to the files. Returns those that are missing all the same."""
        self.is_replaying = False
        flush_open_files()
        for label in self._kept.glob("*/path"):
            self._put_back(label.with_name("content"), Path(unquote(label.read_text(), errors="surrogateescape")))
        shutil.rmtree(self._kept, ignore_errors=True)
        for path, size in self._appended_from.items():
            _drop_repeated_lines(Path(path), size)
        for file in _python_files():
            if os.path.realpath(f"/proc/self/fd/{file.fileno()}") in self._at_save:
                file.seek(0, os.SEEK_END)
        return sorted(path for path in self._at_save if not os.path.lexists(path))

    def put_back_if_still_aside(self) -> None:
        """For a process that ends before it reaches the place where the program saved."""
        if self.is_replaying and os.getpid() == self._pid:
            self.put_back()

    def _put_back(self, kept: Path, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists():
            shutil.copy2(kept, file)  # into the same inode, which the program may hold open
        else:
            shutil.move(str(kept), file)
        size, ending = self._at_save.get(str(file), (0, None))
        if size < file.stat().st_size and _checksum_before(file, size) == ending:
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
        flush_open_files()
        own = {file.path for file in self.open_for_writing() if (file.path, file.descriptor) not in self.inherited}
        files = (Path(path) for path in self._written | own)
        sizes = {file: file.stat().st_size for file in files if file.is_file()}
        return {"sizes": {str(file): (size, _checksum_before(file, size)) for file, size in sizes.items()}}


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _must_not_exist(caller: FrameType) -> bool:
    return not (caller.f_code.co_name in ("makedirs", "mkdir") and caller.f_locals.get("exist_ok"))


def _python_files() -> list[Any]:
    """The open files that Python code writes to, text files before the buffers under them."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    files = sorted((it for it in gc.get_objects() if type(it) in kinds), key=lambda file: kinds.index(type(file)))
    found = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # closed, detached, or not on a disk
            if file.writable() and file.fileno() > 2 and file.seekable():
                found.append(file)
    return found


def flush_open_files() -> None:
    for file in _python_files():
        file.flush()


def text_descriptors() -> set[int]:
    return {file.fileno() for file in _python_files() if type(file) is io.TextIOWrapper}


def _checksum_before(file: Path, size: int) -> int:
    with file.open("rb") as content:
        content.seek(max(0, size - 256))
        return zlib.crc32(content.read(min(size, 256)))


def _drop_repeated_lines(file: Path, size_before: int) -> None:
    """Other jobs may append to the same file, so lines are dropped only if the file already had each of them."""
    if not (file.is_file() and size_before < file.stat().st_size <= _LONGEST_COMPARED_LOG):
        return
    content = file.read_bytes()
    old, new = (set(_TIME_STAMP.sub(b"", part).splitlines()) for part in (content[:size_before], content[size_before:]))
    if new <= old and file.stat().st_size == len(content):
        os.truncate(file, size_before)
