"""Where a program is likely to write, and which of the files that it writes are results."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.wrapper.isolation.files import entries

SHARED_MEMORY = Path("/dev/shm")
_CACHE_PATH = re.compile(r"^/(dev|run|var/cache)/|/(__pycache__|\.cache|\.nv|\.triton|torchinductor_[^/]*)/")
_CACHE_VARIABLE = re.compile(r".*CACHE.*|HF_HOME|TORCH_HOME|TORCH_EXTENSIONS_DIR|TRITON_HOME|MPLCONFIGDIR|XDG_.*")
_MOST_ENTRIES_SEARCHED_FOR_LINKS = 200


@dataclass(frozen=True)
class Places:
    """All paths are absolute, and contain no link."""

    directory: Path  # where the program starts
    isolated: list[Path]  # given with --isolate
    named: list[Path]  # by the command, or by a link in `directory`. They need not exist.
    in_environment: list[Path]
    caches: list[Path]
    temporary: list[Path]
    home: Path

    @classmethod
    def of(cls, command: Sequence[str], isolate: Sequence[Path]) -> "Places":
        directory, home = Path.cwd(), Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111 - never raises
        values = [word.rpartition("=")[2] for word in command[1:]]
        caches = [value for name, value in os.environ.items() if _CACHE_VARIABLE.fullmatch(name)]
        return cls(
            directory=directory,
            isolated=_resolved(isolate),
            named=_resolved([*(value for value in values if "/" in value), *_links_in(directory)]),
            in_environment=_resolved(value for value in os.environ.values() if value.startswith("/")),
            caches=_resolved([home / ".cache", *(value for value in caches if value.startswith("/"))]),
            temporary=_resolved([tempfile.gettempdir(), "/tmp", "/var/tmp", SHARED_MEMORY]),
            home=home,
        )

    def likely_written(self) -> list[Path]:
        """Existing directories, the most likely first."""
        paths = *self.isolated, self.directory, *self.named, *self.caches, self.home, *self.in_environment
        directories = [nearest_directory(path) for path in (*paths, *self.temporary)]
        return [it for it in dict.fromkeys(directories) if os.access(it, os.W_OK) and it != it.parent]

    def is_result(self, path: Path) -> bool:
        is_own_project = self.directory not in (self.home, *self.home.parents, *self.temporary)
        if _is_in(path, self.isolated) or (is_own_project and path.is_relative_to(self.directory)):
            return True
        is_setting = path.is_relative_to(self.home) and str(path.relative_to(self.home)).startswith(".")
        if is_setting or _is_in(path, self.caches) or _CACHE_PATH.search(str(path)):
            return False
        # A temporary file lies directly in a temporary directory, or in a directory that the program made there.
        return _is_in(path, [self.directory, *self.named]) or nearest_directory(path.parent) not in self.temporary


def nearest_directory(path: Path) -> Path:
    return next(filter(os.path.isdir, (path, *path.parents)))


def _is_in(path: Path, directories: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, directories))


def _resolved(paths: Iterable[str | Path]) -> list[Path]:
    return [Path(os.path.realpath(path)) for path in paths]


def _links_in(directory: Path) -> list[str]:
    """Those in its top two levels, such as `results -> /scratch/me/results`."""
    found = entries(directory)
    for folder in [entry for entry in found if entry.is_dir(follow_symlinks=False)]:
        found += entries(Path(folder), _MOST_ENTRIES_SEARCHED_FOR_LINKS)
    return [entry.path for entry in found if entry.is_symlink()]
