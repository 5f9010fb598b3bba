"""Changes to files, which can be shown as a diff before they are made."""

import difflib
import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.spool.files import replace_file


@dataclass(frozen=True)
class File:
    text: str
    mode: int = 0o644


@dataclass(frozen=True)
class FileChange:
    path: Path
    before: File | None
    after: File | None

    def diff(self) -> str:
        old, new = ((file.text if file else "").splitlines(keepends=True) for file in (self.before, self.after))
        source, target = (str(self.path) if file else os.devnull for file in (self.before, self.after))
        diff = difflib.unified_diff(old, new, source, target, n=1)
        lines = (line if line.endswith("\n") else f"{line}\n" for line in diff)
        shown = "".join(lines).encode(errors="replace").decode()
        return shown or (f"{self.path}: mode {self.after.mode:o}\n" if self.after else "")

    def apply(self) -> None:
        """Write or delete the file. A rewritten file keeps its owner, and a symbolic link is followed, not replaced."""
        if not self.after:
            self.path.unlink(missing_ok=True)
            return
        target = self.path.resolve()
        make_directory(target.parent)
        status = target.stat() if self.before else None
        replace_file(target, self.after.text.encode(errors="surrogateescape"), mode=self.after.mode)
        if status and os.geteuid() == 0:
            os.chown(target, status.st_uid, status.st_gid)


def read_file(path: Path) -> File | None:
    """Returns None if the file does not exist. The text can be written back byte for byte, whatever its encoding."""
    try:
        return File(path.read_bytes().decode(errors="surrogateescape"), stat.S_IMODE(path.stat().st_mode))
    except FileNotFoundError:
        return None


def changes_to(wanted: Mapping[Path, File | None]) -> list[FileChange]:
    changes = (FileChange(path, read_file(path), file) for path, file in wanted.items())
    return [change for change in changes if change.before != change.after]


def apply_all(changes: Iterable[FileChange]) -> None:
    for change in changes:
        change.apply()


def make_directory(path: Path) -> None:
    """Create it with mode 755 regardless of the umask, because users' jobs and SlurmUser read the installed files."""
    for directory in reversed([it for it in (path, *path.parents) if not it.exists()]):
        directory.mkdir()
        directory.chmod(0o755)


def as_files(texts: dict[Path, str]) -> dict[Path, File | None]:
    """Each file keeps its mode. A file that held only our lines maps to None, which deletes it."""
    files: dict[Path, File | None] = {}
    for path, text in texts.items():
        now = read_file(path)
        files[path] = File(text, now.mode if now else 0o644) if text or (now and not now.text) else None
    return files
