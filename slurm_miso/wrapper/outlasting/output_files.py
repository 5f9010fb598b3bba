"""Keeps what the job has printed whole, and each line there once, from one run to the next.

Slurm empties a job's log at each start, unless it was told to append. So we keep a copy, and put that back. A run that
goes back to a checkpoint prints the later lines again, so the first ones are moved to `undone/` beside the checkpoint.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from slurm_miso.job import _disk, _writers
from slurm_miso.job._requests import key_of, name_of, path_of
from slurm_miso.job._resume.lost_work import checksum_before
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.wrapper.continuity.redirects import Redirects
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.program import processes

_NOT_THE_PROGRAMS = re.compile(rb"^(?:slurm-miso: |.*\*\*\* (?:JOB|STEP) \d).*\n", re.MULTILINE)
_RESUMED = "resumed"  # tells the prolog of a MIG job to leave its logs alone
_Endings = dict[str, tuple[int, int]]  # each file's size, and a checksum of its last bytes


@dataclass(frozen=True)
class _Marks:
    """Where the files ended at the last checkpoint. A save may be killed, so both that one and the next are noted."""

    folder: str = ""  # of the checkpoint
    last: _Endings = field(default_factory=dict)
    next: _Endings = field(default_factory=dict)
    decisive: str = ""  # `next` counts once this file has been replaced
    replaces: tuple[int, int] | None = None

    def in_force(self) -> _Endings:
        is_replaced = self.decisive and _disk.identity(Path(path_of(self.decisive))) != self.replaces
        return self.next if is_replaced else self.last


def _files_of(pid: int | None) -> list[str]:
    """The process's standard output and error, where they are files."""
    links = (Path(f"/proc/{pid}/fd/{stream}") for stream in (1, 2) if pid)
    return list(dict.fromkeys(os.path.realpath(link) for link in links if link.is_file() and link.stat().st_nlink))


def _ending(path: Path) -> tuple[int, int]:
    size = path.stat().st_size
    return size, checksum_before(path, size)


def _begins_with(path: Path, ending: tuple[int, int]) -> bool:
    return path.stat().st_size >= ending[0] and checksum_before(path, ending[0]) == ending[1]


def _is_named_for_this_job(path: str) -> bool:
    return _writers.is_named_for_this_job(path) or bool(re.fullmatch(r"slurm-[\d_]+\.out", Path(path).name))


class OutputFiles:
    """Any method may raise OSError or MisoError."""

    def __init__(self, journal: Journal, marks: Path, redirects: Redirects, slurm_appends: Callable[[], bool]) -> None:
        self._journal, self._path, self._redirects, self._slurm_appends = journal, marks, redirects, slurm_appends
        self._own = _files_of(os.getpid())
        self._begun = {path for path in self._own if not Path(path).stat().st_size} | set(redirects.paths)

    @cached_property
    def _logs(self) -> list[str]:
        return _files_of(processes.batch_script())

    @property
    def _emptied_by_slurm(self) -> list[str]:
        mode = os.environ.get("SLURM_MISO_LOG_MODE") or os.environ.get("SLURM_OPEN_MODE")
        is_emptied = not mode.startswith("a") if mode else bool(self._logs) and not self._slurm_appends()
        return [path for path in self._logs if is_emptied and path not in self._redirects.paths]

    def _read_marks(self) -> _Marks:
        return read_message(self._path, _Marks, max_bytes=1 << 16) or _Marks()

    @cached_property
    def _ours(self) -> list[str]:
        """The files to which no other job is known to print."""
        earlier = map(path_of, self._read_marks().in_force())
        begun = {*self._begun, *self._emptied_by_slurm, *earlier}
        files = dict.fromkeys([*self._own, *self._logs])
        for path in files:
            if not _is_named_for_this_job(path):
                _writers.note(path)
        return [path for path in files if path in begun or _is_named_for_this_job(path)]

    def where_lines_may_repeat(self) -> str:
        """Names a place from which the lines after a checkpoint cannot be taken back, if there is one."""
        if processes.prints_to_pipe():
            return "the pipe that it prints to"
        shared = (path for path in self._own or self._logs if path not in self._ours or _writers.has_others(path))
        return next((Path(path).name for path in shared), "")

    def _endings(self) -> _Endings:
        for path in self._ours:
            _disk.flush(Path(path))
        return {name_of(path): _ending(Path(path)) for path in self._ours if Path(path).is_file()}

    def before_checkpoint(self, decisive: Path) -> None:
        """The program waits, and goes on after its save."""
        self.keep()
        last, name = self._read_marks().in_force(), name_of(str(decisive))
        marks = _Marks(name_of(str(decisive.parent)), last, self._endings(), name, _disk.identity(decisive))
        write_message(self._path, marks, mode=0o600)

    def after_exit(self) -> None:
        """The program has saved all that it has printed."""
        self._path.unlink(missing_ok=True)

    def before_resuming(self, folder: str) -> None:
        write_message(self._path, _Marks(name_of(folder), self._endings()), mode=0o600)

    def _copy_of(self, path: str) -> Path:
        return self._journal.directory / f"log.{key_of(path)}"

    def keep(self) -> None:
        self._redirects.keep()
        if os.environ.get("SLURM_MISO_LOG_MODE") == "ours":
            (self._journal.directory / _RESUMED).touch()
            return
        for log in map(Path, self._emptied_by_slurm):
            copy = self._copy_of(str(log))
            is_continued = copy.exists() and log.exists() and _begins_with(log, _ending(copy))
            with suppress(FileNotFoundError), log.open("rb") as lines, copy.open("ab" if is_continued else "wb") as to:
                lines.seek(to.tell())
                shutil.copyfileobj(lines, to)

    def discard(self) -> None:
        """The program has finished, and another run would start from its beginning."""
        self.after_exit()
        self._redirects.discard()
        if not self._journal.has_finished_lines():
            for copy in self._journal.directory.glob("log.*"):
                copy.unlink()

    def restore(self, *, goes_back: bool) -> None:
        """At the start of a later run."""
        marks, latest = self._read_marks(), {}
        for log in map(Path, self._logs):
            copy = self._copy_of(str(log))
            if copy.exists() and not _begins_with(log, _ending(copy)):
                latest[log] = log.read_bytes()  # what the script's first lines have printed in this run
                shutil.copyfile(copy, log)
        for name, ending in marks.in_force().items() if goes_back else ():
            file = Path(path_of(name))
            if file.is_file() and _begins_with(file, ending) and not _writers.has_others(str(file)):
                self._cut_back(file, ending[0], Path(path_of(marks.folder), "undone", file.name))
        for log, lines in latest.items():
            with log.open("ab") as file_of_log:
                file_of_log.write(lines)

    def _cut_back(self, file: Path, size: int, aside: Path) -> None:
        """Our own lines and Slurm's stay, since they tell why the run ended."""
        with file.open("rb+") as content:
            content.seek(size)
            later = content.read()
            kept = b"".join(_NOT_THE_PROGRAMS.findall(later))
            if kept == later:
                return
            aside.parent.mkdir(exist_ok=True)
            aside.write_bytes(later)
            content.seek(size)
            content.write(kept)
            content.truncate()
        self._redirects.seek_to_end()
        say(f"what the job printed to {file.name} after its last save is now in {aside}")
