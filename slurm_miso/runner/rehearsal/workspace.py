"""Gives each run a private view of the working directory, so that the user's files are read but never changed."""

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from slurm_miso.runner.rehearsal import linux

_LARGEST_COPIED_BYTES, _COPY_BUDGET_BYTES = 16 << 20, 256 << 20
_MOST_COPIED_ENTRIES = 2000


class Workspace(Protocol):
    directory: Path  # where the program starts; the same path in every run
    needs_write_watch: bool

    def reset(self) -> None:
        """Discards what the last run wrote."""

    def enter(self) -> None:
        """Called in the process that starts the program."""

    def may_write(self, path: Path, opens: bool) -> bool: ...

    def isolates(self, path: Path) -> bool: ...

    def changes(self) -> dict[str, Path | None]:
        """What the run wrote, by its name from the working directory. None stands for a deleted file."""


def directories_to_protect(directory: Path, others: Sequence[Path]) -> list[Path]:
    """A link such as `results -> /scratch/me/results` counts as part of the working directory."""
    entries = _entries(directory)
    links = [
        Path(os.path.realpath(entry))
        for entry in chain(entries, *(_entries(it, 200) for it in entries if it.is_dir(follow_symlinks=False)))
        if entry.is_symlink()
    ]
    targets = {link if link.is_dir() else link.parent for link in links if os.access(link, os.W_OK)}
    targets = {it for it in targets if it.parts[1:2] not in ((), ("dev",), ("proc",), ("sys",))}
    found = {directory, *(other.resolve() for other in others), *targets}
    return sorted(path for path in found if found.isdisjoint(path.parents))


class OverlayWorkspace:
    """The directories keep their paths, and an overlay mount sends every change to the scratch directory."""

    needs_write_watch = False

    def __init__(self, directory: Path, protected: Sequence[Path], scratch: Path) -> None:
        self.directory, self._scratch = directory, scratch / "layers"
        self._layers = {path: self._scratch / str(index) for index, path in enumerate(protected)}

    def reset(self) -> None:
        remove_tree(self._scratch)
        for layer in self._layers.values():
            (layer / "upper").mkdir(parents=True)
            (layer / "work").mkdir()

    def enter(self) -> None:
        linux.enter_mount_namespace()
        for path, layer in self._layers.items():
            linux.mount_overlay(path, layer / "upper", layer / "work")
        os.chdir(self.directory)

    def may_write(self, path: Path, opens: bool) -> bool:
        return True

    def isolates(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._layers))

    def changes(self) -> dict[str, Path | None]:
        found: dict[str, Path | None] = {}
        for path, layer in self._layers.items():
            for file in files_under(layer / "upper"):
                name = os.path.relpath(path / file.relative_to(layer / "upper"), self.directory)
                found[name] = None if stat.S_ISCHR(file.lstat().st_mode) else file  # how an overlay marks a deletion
        return found


class CopiedWorkspace:
    """For machines that allow no overlay: small files are copied, and large ones are linked and guarded."""

    needs_write_watch = True

    def __init__(self, directory: Path, protected: Sequence[Path], scratch: Path) -> None:
        self._original, self._protected, self._scratch, self._root = directory, protected, scratch, scratch / "copy"
        self.directory = self._in_copy(directory)
        self._before: dict[Path, tuple[int, int]] = {}
        self._budget_bytes = 0

    def _in_copy(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def reset(self) -> None:
        remove_tree(self._root)
        self.directory.mkdir(parents=True)
        for parent in self._original.parents:  # so that ../data still leads to the data
            for entry in _entries(parent):
                with suppress(FileExistsError):
                    self._in_copy(Path(entry)).symlink_to(entry.path)
        self._budget_bytes = _COPY_BUDGET_BYTES
        self._copy(self._original)
        self._before = self._versions()

    def _copy(self, directory: Path) -> None:
        for entry in _entries(directory):
            source, copy = Path(entry), self._in_copy(Path(entry))
            size = entry.stat(follow_symlinks=False).st_size
            if entry.is_symlink():
                copy.symlink_to(source.readlink())
            elif entry.is_dir() and source != self._scratch and _has_few_files(source):
                copy.mkdir()
                self._copy(source)
            elif (
                entry.is_file()
                and size <= min(_LARGEST_COPIED_BYTES, self._budget_bytes)
                and os.access(source, os.R_OK)
            ):
                shutil.copy2(source, copy)
                self._budget_bytes -= size
            else:
                copy.symlink_to(source)

    def _versions(self) -> dict[Path, tuple[int, int]]:
        return {file: (file.lstat().st_ino, file.lstat().st_ctime_ns) for file in files_under(self._root)}

    def enter(self) -> None:
        os.chdir(self.directory)

    def may_write(self, path: Path, opens: bool) -> bool:
        target = Path(os.path.realpath(path)) if opens else path
        if target.is_relative_to(self._scratch) or not any(map(target.is_relative_to, self._protected)):
            return True
        if not (self.isolates(path) and target.is_file()):
            return False
        path.unlink()  # a link to a large file, such as an earlier best.pt, which the run now needs its own copy of
        shutil.copy2(target, path)
        return True

    def isolates(self, path: Path) -> bool:
        return path.is_relative_to(self._root)

    def changes(self) -> dict[str, Path | None]:
        now = self._versions()
        changed = [file for file in now.keys() | self._before.keys() if now.get(file) != self._before.get(file)]
        return {os.path.relpath(file, self.directory): file if file in now else None for file in changed}


def files_under(directory: Path) -> Iterator[Path]:
    """Everything but directories. Links are not followed."""
    for entry in _entries(directory):
        if entry.is_dir(follow_symlinks=False):
            yield from files_under(Path(entry))
        else:
            yield Path(entry)


def remove_tree(directory: Path) -> None:
    """Also removes directories without write permission, such as the one that an overlay mount leaves."""
    if directory.exists():
        directory.chmod(0o700)
        for entry in _entries(directory):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(Path(entry))
            else:
                Path(entry).unlink()
        directory.rmdir()


def _has_few_files(directory: Path) -> bool:
    return len(list(islice(files_under(directory), _MOST_COPIED_ENTRIES))) < _MOST_COPIED_ENTRIES


def _entries(directory: os.PathLike[str], most: int | None = None) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(directory) as entries:
        return list(islice(entries, most))
    return []
