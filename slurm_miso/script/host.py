"""What the test needs from the machine on which a script runs."""

import glob
import os
import re
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.script.values import UNKNOWN

MAX_SCRIPT_BYTES = 1 << 22  # Slurm's own default limit
SCRATCH_VARIABLES = (
    *("TMPDIR", "TMP", "TEMP", "SLURM_TMPDIR", "SLURM_SCRATCH", "SLURM_JOB_TMPDIR", "LOCAL", "LOCAL_SCRATCH"),
    *("LOCALSCRATCH", "LSCRATCH", "L_SCRATCH", "L_SCRATCH_JOB", "SNIC_TMP", "JOBSCRATCH", "PFSDIR", "XDG_RUNTIME_DIR"),
)
_LOCAL_FOLDER = re.compile(r"/(tmp|var/tmp|dev/shm|local|l_?scratch|local[-_]?scratch|scratch[-_/.]?local)(?=/|$)")


def decoded(content: bytes) -> str:
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


@dataclass(frozen=True)
class Host:
    environment: Mapping[str, str]
    work_dir: str  # where the job starts

    @staticmethod
    def of_this_job() -> "Host":
        return Host(dict(os.environ), os.environ.get("SLURM_MISO_WORK_DIR") or str(Path.cwd()))

    def read(self, path: str, limit: int = MAX_SCRIPT_BYTES) -> str | None:
        """None for anything but a readable regular file. A pipe is not opened, since that would take its content."""
        with suppress(OSError, ValueError):
            if stat.S_ISREG(Path(path).stat().st_mode):
                with Path(path).open("rb") as file:
                    return decoded(file.read(limit))
        return None

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)  # noqa: PTH112 - it takes any text

    def names_matching(self, folder: str, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=folder))  # noqa: PTH207 - like a shell, it leaves hidden files out

    def may_be_link(self, path: str) -> bool:
        """A link such as `latest` may point elsewhere in the next run."""
        return UNKNOWN in path or os.path.islink(path)  # noqa: PTH114 - it takes any text

    def which(self, name: str, search_path: str) -> str | None:
        with suppress(ValueError):
            return shutil.which(name, path=search_path)
        return None

    def is_node_local(self, path: str) -> bool:
        """A job that starts in such a folder itself is on a site of one machine, where that folder does last."""
        named = (self.environment.get(name, "").rstrip("/") for name in SCRATCH_VARIABLES)
        folders = [folder for folder in named if folder and Path(path).is_relative_to(folder)]
        if usual := _LOCAL_FOLDER.match(path):
            folders.append(usual[0])
        work_dirs = Path(self.work_dir), Path(os.path.realpath(self.work_dir))
        return bool(folders) and not any(it.is_relative_to(folder) for it in work_dirs for folder in folders)

    def names_node_local_path(self, word: str) -> bool:
        """Also finds the path in `--data=/tmp/x`, and in the text that `sh -c` is given."""
        return any(map(self.is_node_local, re.findall(r"(?<![^\s=:,>'\"])/[^\s:,;'\"]*", word)))
