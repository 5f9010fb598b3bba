"""Shows the lines before the loop the folders as the first run found them.

Those lines ask whether a result exists, take the next free name, or list the work that is left. After a resize the
folders hold the training's own output, so the real answers would lead them elsewhere.
"""

from __future__ import annotations

import collections
import errno
import os
import pickle
import stat
import sys
import zlib
from types import FrameType
from typing import Any, Callable, Iterator

from slurm_miso.job import _paths
from slurm_miso.job._interception import Interception
from slurm_miso.job._resume.clock_names import NAMING_PACKAGES
from slurm_miso.job._resume.imports import is_user_file

MOST_ANSWERS = 2_000_000
_EVENTS = frozenset(("open", "os.rename", "os.link"))


class _GoneEntry:
    """Stands for an `os.DirEntry` whose file has been removed since the first run listed it."""

    def __init__(self, folder: Any, name: Any, is_folder: bool) -> None:
        self.name, self.path = name, os.path.join(folder, name)
        self._mode = stat.S_IFDIR if is_folder else stat.S_IFREG

    def __fspath__(self) -> Any:
        return self.path

    def is_dir(self, **_: object) -> bool:
        return self._mode == stat.S_IFDIR

    def is_file(self, **_: object) -> bool:
        return self._mode == stat.S_IFREG

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, **_: object) -> os.stat_result:
        return _status_of(self._mode)


class _Entries:
    """Stands for the iterator of `os.scandir`."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _status_of(mode: int) -> os.stat_result:
    return os.stat_result((mode, 0, 0, 1, os.getuid(), os.getgid(), 0, 0, 0, 0))


def _not_found(path: Any) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _is_asked_by_program() -> bool:
    """Or by a library that names its output folder."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        is_standard = file.startswith(("<frozen", _paths.STANDARD_LIBRARY)) and not _paths.is_installed(file)
        if not is_standard and package != "slurm_miso":
            return package in NAMING_PACKAGES or is_user_file(file)
        frame = frame.f_back
    return False


class FolderAnswers:
    def __init__(self, checkpoints: str, record: dict[str, Any] | None, *, is_resuming: bool) -> None:
        """`record` is what `record()` returned in the first run. A checkpoint of format 2 may have none."""
        record = record or {}
        self._checkpoints, self._is_recording = checkpoints, not is_resuming
        self._absences: collections.Counter[str] = record.get("absences", collections.Counter())
        self._modes: dict[str, int] = record.get("modes", {})  # of the paths that were there
        self._listings: dict[str, list[bytes]] = record.get("listings", {})
        self._made: set[str] = record.get("made", set())
        self._absences_to_give = collections.Counter(self._absences if is_resuming else {})
        self._listings_given: collections.Counter[str] = collections.Counter()
        self._missed_by_program: set[str] = set()
        self._to_make = set(self._made)
        self.is_incomplete = False
        self._exists = os.access
        replacements = {"stat": self._stat, "lstat": self._stat, "access": self._access, "mkdir": self._mkdir}
        replacements.update(listdir=self._listdir, scandir=self._scandir, symlink=self._symlink)
        self._interceptions = [Interception(os, name, it) for name, it in replacements.items()]  # type: ignore[arg-type]
        sys.addaudithook(self._on_event)

    def end(self) -> None:
        while self._interceptions:
            self._interceptions.pop().end()
        if self._is_recording:
            # What a library has missed and then built is its cache, which it could not build over the first one.
            for path in self._absences.keys() - self._missed_by_program:
                if os.path.lexists(path):
                    del self._absences[path]

    def record(self) -> dict[str, Any]:
        return {"absences": self._absences, "modes": self._modes, "listings": self._listings, "made": self._made}

    def was_missed(self, path: str) -> bool:
        return path in self._absences

    def _watched(self, target: Any, options: dict[str, Any]) -> str:
        """The absolute path, or nothing if this question is left to the file system."""
        path = _paths.absolute(target) if options.get("dir_fd") is None and not _paths.is_for_ourselves() else ""
        if not _paths.is_users(path) or f"{path}{os.sep}".startswith(self._checkpoints + os.sep):
            return ""
        if len(self._absences) + len(self._modes) + len(self._listings) > MOST_ANSWERS:
            self.is_incomplete = True
            return ""
        return path

    def _ask(self, path: str, target: Any, question: Callable[[], Any]) -> Any:
        if self._absences_to_give[path] > 0:
            self._absences_to_give[path] -= 1
            raise _not_found(target)
        try:
            return question()
        except FileNotFoundError:
            if self._is_recording:
                self._note_absence(path)
            raise

    def _note_absence(self, path: str) -> None:
        self._absences[path] += 1
        if _is_asked_by_program():
            self._missed_by_program.add(path)

    def _stat(self, original: Callable[..., os.stat_result], path: Any, **options: Any) -> os.stat_result:
        watched = self._watched(path, options)
        if not watched:
            return original(path, **options)
        is_to_be_absent = self._absences_to_give[watched] > 0
        try:
            status: os.stat_result = self._ask(watched, path, lambda: original(path, **options))
        except FileNotFoundError:
            if self._is_recording or is_to_be_absent or watched not in self._modes or watched in self._absences:
                raise
            return _status_of(self._modes[watched])
        if self._is_recording and os.path.dirname(watched) not in self._listings:  # a data set is noted by its folders
            self._modes[watched] = status.st_mode
        return status

    def _access(self, original: Callable[..., bool], path: Any, mode: int, **options: Any) -> bool:
        watched = self._watched(path, options)
        if watched and not self._is_there(watched):
            return False
        return original(path, mode, **options)

    def _is_there(self, path: str) -> bool:
        if self._absences_to_give[path] > 0:
            self._absences_to_give[path] -= 1
            return False
        if self._is_recording and not self._exists(path, os.F_OK):
            self._note_absence(path)
        return True  # the real call will tell

    def _mkdir(self, original: Callable[..., None], path: Any, *arguments: Any, **options: Any) -> None:
        self._make(self._watched(path, options), lambda: original(path, *arguments, **options))

    def _symlink(self, original: Callable[..., None], src: Any, dst: Any, *arguments: Any, **options: Any) -> None:
        self._make(self._watched(dst, options), lambda: original(src, dst, *arguments, **options))

    def _make(self, path: str, make: Callable[[], None]) -> None:
        """What the first run could make, a later one finds made."""
        try:
            make()
        except FileExistsError:
            if path not in self._to_make:
                raise
        self._to_make.discard(path)
        self._absences_to_give.pop(path, None)
        if path and self._is_recording:
            self._made.add(path)

    def _as_first_listed(self, path: str, entries: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        """Each entry is a name, and whether it is a folder's."""
        if self._is_recording:
            self._listings.setdefault(path, []).append(zlib.compress(pickle.dumps(entries, 4), 1))
            return entries
        number, listings = self._listings_given[path], self._listings.get(path, [])
        self._listings_given[path] += 1
        return pickle.loads(zlib.decompress(listings[number])) if number < len(listings) else entries

    def _listdir(self, original: Callable[..., list[Any]], path: Any = None) -> list[Any]:
        watched = self._watched("." if path is None else path, {})
        if not watched:
            return original(path)
        names = self._ask(watched, path, lambda: original(path))
        return [name for name, _ in self._as_first_listed(watched, [(name, False) for name in names])]

    def _scandir(self, original: Callable[..., Any], path: Any = None) -> Any:
        folder = "." if path is None else path
        watched = self._watched(folder, {})
        if not watched:
            return original(path)
        with self._ask(watched, path, lambda: original(path)) as found:
            real = {entry.name: entry for entry in found}
        listed = self._as_first_listed(watched, [(name, it.is_dir(follow_symlinks=False)) for name, it in real.items()])
        return _Entries([real.get(name) or _GoneEntry(folder, name, is_folder) for name, is_folder in listed])

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not self._interceptions:
            return
        path = self._watched(arguments[0 if event == "open" else 1], {})
        if not path:
            return
        if event == "open" and not arguments[2] & os.O_CREAT:
            if not self._is_there(path):
                raise _not_found(arguments[0])
            return
        self._absences_to_give.pop(path, None)
