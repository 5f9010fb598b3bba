"""What the wrappers of one job leave for each other, and for its later runs, in a directory of the job's own."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from slurm_miso.spool.files import read_message, replace_file, write_message
from slurm_miso.spool.layout import Spool

RECORDS_FOLDER = f".slurm-miso-{os.getuid()}"  # for records outside the spool, in a directory that a group may share
_MARKER = re.compile(r"finished\.\w+\.\d+")  # a longer name is that of the line's output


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


def _key(*words: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]


def _commands_of(marker: Path) -> list[Path]:
    """The files that tell which command a stage has run. The marker of a `once` tells that itself."""
    _, key, occurrence = marker.name.split(".")
    return list(marker.parent.glob(f"command.{key}.*.{occurrence}"))


def _copy_line(marker: Path, folder: Path) -> None:
    outputs = marker.parent.glob(f"{marker.name}.*")
    for path in (*outputs, *_commands_of(marker), marker):  # the marker comes last, since it makes the others count
        shutil.copy(path, folder)


@dataclass(frozen=True)
class Journal:
    directory: Path
    job_id: str
    run: int
    since: int  # when the job was first submitted
    default_run_id: str  # the job's SLURM_MISO_RUN_ID unless its script exports another
    spool: Spool | None = None  # None for a job without a slice

    @staticmethod
    def of_this_job() -> "Journal | None":
        """None outside a MIG job."""
        if not all(f"SLURM_MISO_{name}" in os.environ for name in ("JOB", "RUN", "SINCE", "SPOOL")):
            return None
        spool, job_id = Spool(Path(os.environ["SLURM_MISO_SPOOL"])), os.environ["SLURM_MISO_JOB"]
        since, run = int(os.environ["SLURM_MISO_SINCE"]), int(os.environ["SLURM_MISO_RUN"])
        return Journal(spool.job_dir(os.getuid(), job_id), job_id, run, since, f"{job_id}-{since}", spool)

    @property
    def unique_name(self) -> str:
        return f"{self.job_id}-{self.since}"

    def reach(self, *name: str, start: str = "") -> tuple[int, Path]:
        """Returns how often this run has already run the named command, and the file that marks it as finished.

        A wrapped script can start several times in one run. Each `start` of it counts from 0.
        """
        return self._reach(_key(*name), count(), f"{self.run}-{_key(start)}" if start else str(self.run))

    def reach_stage(self, stage: str, command: Sequence[str]) -> tuple[int, Path]:
        """As `reach`. Wrappers that start together may arrive in another order in each run, so where a command had a
        number of its own in an earlier run, it gets that number again."""
        key, command_key = _key("stage", stage), _key(*command)
        names = (path.name for path in self.directory.glob(f"command.{key}.{command_key}.*"))
        earlier = sorted(int(name.rpartition(".")[2]) for name in names)
        occurrence, marker = self._reach(key, chain(earlier, count()), str(self.run))
        (self.directory / f"command.{key}.{command_key}.{occurrence}").touch()
        return occurrence, marker

    def _reach(self, key: str, occurrences: Iterable[int], start: str) -> tuple[int, Path]:
        for occurrence in occurrences:
            with suppress(FileExistsError):
                (self.directory / f"reached.{key}.{start}.{occurrence}").touch(exist_ok=False)
                return occurrence, self.directory / f"finished.{key}.{occurrence}"
        raise AssertionError

    def times_of_calls(self) -> list[int]:
        """When this run reached each `run` and `once` so far, in nanoseconds."""
        return sorted(path.stat().st_mtime_ns for path in self.directory.glob(f"reached.*.{self.run}.*"))

    def note_concurrent_wrappers(self) -> None:
        (self.directory / f"concurrent.{self.run}").touch()

    def has_concurrent_wrappers(self) -> bool:
        return (self.directory / f"concurrent.{self.run}").exists()

    def has_finished_lines(self) -> bool:
        return any(self.directory.glob("finished.*"))

    def leave_finished_lines(self, folder: Path) -> None:
        """For a new job that continues this one."""
        folder.mkdir(mode=0o700, exist_ok=True)
        for marker in self.directory.glob("finished.*"):
            if _MARKER.fullmatch(marker.name) and not (folder / marker.name).exists():
                _copy_line(marker, folder)

    def inherit_line(self, marker: Path, folder: Path) -> None:
        """The line counts as finished if the job that has left `folder` finished it with the same command."""
        is_same = all((folder / command.name).exists() for command in _commands_of(marker))
        if is_same and (folder / marker.name).exists():
            _copy_line(folder / marker.name, self.directory)

    def times_continued(self) -> int:
        """How often --continue has given the job another period of its time limit."""
        return len(list(self.directory.glob("continued.*")))

    def note_continued(self) -> None:
        (self.directory / f"continued.{self.run}").touch()

    def note_progress(self) -> None:
        """This period has finished a line of the script, or has saved new work."""
        (self.directory / f"progressed.{self.times_continued()}").touch()

    def has_progressed(self) -> bool:
        return (self.directory / f"progressed.{self.times_continued()}").exists()

    def pin(self, reason: str) -> None:
        """Pins the job for the rest of this run, also under later wrappers. The first reason is kept."""
        replace_file(self.directory / f"pinned.{self.run}", (self.pinned_because() or reason).encode(), mode=0o600)

    def pinned_because(self) -> str:
        with suppress(FileNotFoundError):
            return (self.directory / f"pinned.{self.run}").read_text()
        return ""

    def stints(self) -> list[Stint]:
        return read_message(self.directory / "stints.json", list[Stint], max_bytes=1 << 22) or []

    def add_stint(self, stint: Stint) -> None:
        write_message(self.directory / "stints.json", [*self.stints(), stint], mode=0o640)
