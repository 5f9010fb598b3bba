"""Puts into the overlays, before a run, what the kernel could not copy there when the program writes.

In a user namespace, an overlay cannot copy a file or directory of another user or group, such as a project's. Nor can
it rename a directory that it has not created.
"""

import os
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from slurm_miso.wrapper.isolation.files import entries, files_under, nearest_entries
from slurm_miso.wrapper.isolation.overlays import LARGEST_COPIED_BYTES
from slurm_miso.wrapper.isolation.places import Places

_BUDGET_BYTES = 256 << 20
_MOST_ENTRIES, _MOST_ENTRIES_IN_ALL = 4000, 20_000
_OWNER_BITS = {os.R_OK: stat.S_IRUSR, os.W_OK: stat.S_IWUSR, os.X_OK: stat.S_IXUSR}


def upper_path(uppers: Mapping[Path, Path], path: Path) -> Path | None:
    """Where a write to `path` goes. `uppers` maps each overlaid directory to its upper layer."""
    for directory in (path, *path.parents):
        if directory in uppers:
            return uppers[directory] / path.relative_to(directory)
    return None


class Copier:
    def __init__(self, uppers: Mapping[Path, Path], scratch: Path) -> None:
        self._uppers, self._scratch = uppers, scratch
        self._directories = {upper: target for target, upper in uppers.items()}  # each copy, and its original
        self._bytes_left, self._entries_left = _BUDGET_BYTES, _MOST_ENTRIES_IN_ALL

    def copy_subdirectories(self, directory: Path) -> None:
        """Those that are small. Each then stands alone, so that it can be renamed."""
        for path in (Path(entry) for entry in entries(directory) if entry.is_dir(follow_symlinks=False)):
            files = list(islice(files_under(path), _MOST_ENTRIES))
            copy = upper_path(self._uppers, path)
            if not copy or path in self._uppers or len(files) == _MOST_ENTRIES or self._scratch.is_relative_to(path):
                continue
            with suppress(OSError):  # what has been copied by then is merged with the original
                size = sum(file.lstat().st_size for file in files)
                if size <= self._bytes_left:
                    self._bytes_left -= size
                    self._copy_directory(directory)
                    shutil.copytree(path, copy, symlinks=True)
                    os.setxattr(copy, "user.overlay.opaque", b"y")

    def copy_what_others_own(self, places: Places) -> None:
        for directory in places.likely_written():
            with suppress(OSError):
                self._copy_directory(directory)
            if directory in places.isolated:
                for entry in entries(directory):
                    self._copy_if_foreign(Path(entry), at_any_size=True)
            if directory not in places.temporary:
                for entry in nearest_entries(directory, min(_MOST_ENTRIES, self._entries_left)):
                    self._entries_left -= 1
                    self._copy_if_foreign(Path(entry), at_any_size=False)

    def finish(self) -> None:
        """A copy belongs to the user, so its owner gets the rights that the user has to the original."""
        for copy, original in reversed(self._directories.items()):
            with suppress(OSError):
                status = original.stat()
                rights = sum(bit for access, bit in _OWNER_BITS.items() if os.access(original, access))
                copy.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXU | rights | stat.S_IRUSR)
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _copy_if_foreign(self, path: Path, *, at_any_size: bool) -> None:
        with suppress(OSError):  # the program is told if it writes there
            status = path.lstat()
            if (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid()) or not os.access(path, os.W_OK):
                return
            copy = upper_path(self._uppers, path)
            if not copy or os.path.lexists(copy) or path.is_relative_to(self._scratch):
                return
            fits = at_any_size or status.st_size <= min(LARGEST_COPIED_BYTES, self._bytes_left)
            if stat.S_ISDIR(status.st_mode):
                self._copy_directory(path)
            elif stat.S_ISREG(status.st_mode) and fits:
                self._copy_directory(path.parent)
                self._copy_file(path, copy)
                if not at_any_size:
                    self._bytes_left -= status.st_size

    def _copy_file(self, path: Path, copy: Path) -> None:
        try:
            shutil.copy2(path, copy)
        except OSError:
            copy.unlink(missing_ok=True)  # part of a file would hide the whole
            raise

    def _copy_directory(self, directory: Path) -> None:
        """Without its content, which the overlay shows."""
        copy = upper_path(self._uppers, directory)
        if copy and not copy.exists():
            self._copy_directory(directory.parent)
            copy.mkdir()
            self._directories[copy] = directory
