"""What the wrappers of one job leave for each other, and for its later runs, in the job's part of the spool."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from slurm_miso.spool.files import read_message, replace_file, write_message
from slurm_miso.spool.layout import Spool


@dataclass(frozen=True)
class Stint:
    """One stage's time on one slice."""

    stage: str
    profile: str
    memory_mib: int
    seconds: float
    batches: int
    rate: float | None
    peak_mib: int | None
    peak_is_exact: bool


@dataclass(frozen=True)
class Journal:
    spool: Spool
    job_id: str
    run: int

    @staticmethod
    def of_this_job() -> "Journal | None":
        """None outside a MIG job."""
        if "SLURM_MISO_JOB" not in os.environ or "SLURM_MISO_SPOOL" not in os.environ:
            return None
        spool = Spool(Path(os.environ["SLURM_MISO_SPOOL"]))
        return Journal(spool, os.environ["SLURM_MISO_JOB"], int(os.environ["SLURM_MISO_RUN"]))

    @property
    def directory(self) -> Path:
        return self.spool.job_dir(os.getuid(), self.job_id)

    def reach(self, *name: str) -> tuple[int, Path]:
        """How often this run has been at this line of the script before, and the file that marks it finished."""
        key = hashlib.sha256(os.fsencode("\0".join(name))).hexdigest()[:16]
        for occurrence in count():
            with suppress(FileExistsError):
                (self.directory / f"reached.{key}.{self.run}.{occurrence}").touch(exist_ok=False)
                return occurrence, self.directory / f"finished.{key}.{occurrence}"
        raise AssertionError

    def pin(self, reason: str) -> None:
        """For the rest of this run, whichever wrapper reports. The first reason stands."""
        replace_file(self.directory / f"pinned.{self.run}", (self.pinned_because() or reason).encode(), mode=0o600)

    def pinned_because(self) -> str:
        with suppress(FileNotFoundError):
            return (self.directory / f"pinned.{self.run}").read_text()
        return ""

    def stints(self) -> list[Stint]:
        return read_message(self.directory / "stints.json", list[Stint], max_bytes=1 << 22) or []

    def add_stint(self, stint: Stint) -> None:
        write_message(self.directory / "stints.json", [*self.stints(), stint], mode=0o600)
