"""The files that a program's first start read: copies of the small ones, and the versions of the others."""

import hashlib
import os
import threading
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_miso.job._requests import LARGEST_KEPT_BYTES, key_of, name_of, path_of
from slurm_miso.spool.files import replace_file
from slurm_miso.wrapper.continuity.sources import version_of

MOST_INPUTS = 200_000
_MOST_KEPT_BYTES = 1 << 25
_LARGEST_DIGESTED_BYTES = 1 << 24
_CHECKPOINT_ENDINGS = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")
_MOST_DIGESTED_FILES = 50


@dataclass(frozen=True, slots=True)
class Input:
    size: int = 0
    mtime_ns: int | None = None  # None on a node's own disk, where each node's copy has another
    digest: str = ""  # a file that has one is compared by it
    is_kept: bool = False  # a restarted program is given a copy, so an edit does no harm
    is_only_named: bool = False  # on the command line, so it may turn out to be an output
    is_read_in_loop: bool = False  # only once so far
    is_out_of_sight: bool = False  # in a container, so that only the program can tell its version


def _content(path: str, most_bytes: int) -> bytes | None:
    version = version_of(path)
    if version and version[1] <= most_bytes:
        with suppress(OSError):
            return Path(path).read_bytes()
    return None


def _digest(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()


def _as_it_is(path: str, content: bytes | None = None) -> Input | None:
    version = version_of(path)
    return Input(version[1], version[2], _digest(content)) if version else None


def _differs(path: str, first: Input) -> bool:
    if first.digest:
        return _digest(_content(path, _LARGEST_DIGESTED_BYTES)) != first.digest
    now = _as_it_is(path)
    return not now or now.size != first.size or first.mtime_ns not in (None, now.mtime_ns)


def _is_needed_as_it_was(path: str, first: Input) -> bool:
    """For a file that the program has overwritten. What it loads from its own checkpoint, the adapter's replaces."""
    is_own_checkpoint = not first.is_kept and path.endswith(_CHECKPOINT_ENDINGS)
    return not (first.is_only_named or first.is_read_in_loop or is_own_checkpoint)


def _is_text(path: str) -> bool:
    with suppress(OSError), Path(path).open("rb") as file:
        return b"\0" not in file.read(1024)
    return False


def is_code(path: str) -> bool:
    return path.endswith((".py", ".so"))


class Inputs:
    """Any thread may call it. The copies stay in memory until `store`, because most jobs are never restarted."""

    def __init__(self, directory: Path, stored: dict[str, Input]) -> None:
        self._directory = directory
        self._inputs = {path_of(name): it for name, it in stored.items()}
        self._unstored: dict[str, bytes] = {}  # by digest
        self._outputs: set[str] = set()
        self._lock = threading.Lock()
        self.is_first_start = not stored
        self.is_overfull = False

    def variable(self) -> str:
        """The value of SLURM_MISO_WATCHED."""
        keys = [key_of(path) for path, first in self._inputs.items() if first.is_kept]
        return " ".join(["first" if self.is_first_start else "again", *keys])

    def note_named(self, paths: Iterable[str]) -> None:
        for number, path in enumerate(paths):
            content = _content(path, _LARGEST_DIGESTED_BYTES) if number < _MOST_DIGESTED_FILES else None
            if found := _as_it_is(path, content):
                self._add(path, replace(found, is_only_named=True))

    def forget_named_text(self, apart_from: Container[str]) -> None:
        """For a Python program, which tells what text it reads. The rest may be a table that other jobs append to."""
        with self._lock:
            named = [path for path, first in self._inputs.items() if first.is_only_named and path not in apart_from]
        self.disregard(filter(_is_text, named))

    def note_read(self, path: str, version: tuple[int, int] | None, *, may_keep: bool) -> bool:
        """Returns False if the file is out of our sight, and is not the one that the first start read."""
        first = self._inputs.get(path)
        if first and first.is_out_of_sight:
            return self.is_first_start or path in self._outputs or version in (None, (first.size, first.mtime_ns))
        if not self.is_first_start and (first or not is_code(path)):
            return True
        has_room = sum(map(len, self._unstored.copy().values())) < _MOST_KEPT_BYTES if may_keep else False
        content = _content(path, LARGEST_KEPT_BYTES) if has_room else None
        found = _as_it_is(path, content)
        if not found:
            if version:
                self._add(path, Input(*version, is_out_of_sight=True))
        elif first and _differs(path, first):  # it has read two versions, and no copy could stand for both
            self._inputs[path] = replace(first, is_kept=False)
        elif content is not None:
            self._unstored[found.digest] = content
            self._add(path, replace(found, is_kept=True))
        elif not (first and first.is_kept):
            self._add(path, replace(found, digest=first.digest if first else ""))
        return True

    def note_read_once(self, path: str) -> None:
        found = _as_it_is(path)
        if found and path not in self._inputs:
            self._add(path, replace(found, is_read_in_loop=True))

    def note_read_again(self, path: str) -> None:
        first = self._inputs.get(path)
        if first and first.is_read_in_loop:
            self.disregard([path])

    def _add(self, path: str, first: Input) -> None:
        with self._lock:
            if len(self._inputs) < MOST_INPUTS:
                self._inputs[path] = first
            else:
                self.is_overfull = True

    def note_written(self, path: str, *, is_in_loop: bool) -> None:
        if not is_in_loop or path in self._inputs:
            with self._lock:
                self._outputs.add(path)

    def disregard(self, paths: Iterable[str]) -> None:
        with self._lock:
            for path in paths:
                self._inputs.pop(path, None)

    def _in_force(self, *, is_adapted: bool) -> dict[str, Input]:
        """A program that saves by itself must find its own output. An adapter's program starts as it first did."""
        with self._lock:
            return {
                path: first
                for path, first in self._inputs.items()
                if path not in self._outputs or (is_adapted and _is_needed_as_it_was(path, first))
            }

    def edited(self, *, is_adapted: bool) -> list[str]:
        """Those with a copy too."""
        in_force = self._in_force(is_adapted=is_adapted).items()
        return [path for path, first in in_force if not first.is_out_of_sight and _differs(path, first)]

    def lost(self, paths: Iterable[str]) -> list[str]:
        """Those of the paths that a restarted program could not read as they were. A copy needs its file to exist."""
        inputs = [(path, self._inputs[path]) for path in paths if path in self._inputs]
        return [path for path, first in inputs if (not version_of(path) if first.is_kept else _differs(path, first))]

    def open_copy(self, path: str) -> int | None:
        """None if the file is as it was. Raises OSError."""
        first = self._inputs.get(path)
        if not first or not first.is_kept or not _differs(path, first):
            return None
        if first.digest in self._unstored:
            descriptor = os.memfd_create("copy")
            os.pwrite(descriptor, self._unstored[first.digest], 0)
            return descriptor
        return os.open(self._copy_of(first.digest), os.O_RDONLY)

    def _copy_of(self, digest: str) -> Path:
        return self._directory / f"input.{digest}"

    def store(self, *, is_adapted: bool, is_shared: Callable[[str], bool]) -> dict[str, Input]:
        """Writes the copies, and returns what the next start needs. Raises OSError."""
        stored = {}
        for path, first in self._in_force(is_adapted=is_adapted).items():
            if first.is_kept and first.digest in self._unstored:
                replace_file(self._copy_of(first.digest), self._unstored[first.digest], mode=0o600)
                del self._unstored[first.digest]
            has_one_time = first.is_out_of_sight or is_shared(path)
            stored[name_of(path)] = first if has_one_time else replace(first, mtime_ns=None)
        return stored
