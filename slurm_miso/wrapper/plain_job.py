"""The wrapper in a job that has no slice and no spool. It keeps its records in the job's directory."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.job import _folders
from slurm_miso.model.messages import WAITING, Instruction, Report, Verb
from slurm_miso.slurm.own_job import OwnJob, OwnJobClient
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.wrapper.journal import RECORDS_FOLDER, Journal
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.pins import Pins

_PIN_POLL_S = 1.0


@dataclass(frozen=True)
class FirstRun:
    """Slurm resets a job's submit time at a requeue, so we keep the first one."""

    submitted_s: int
    run_id: str


def journal_of_plain_job(slurm: OwnJobClient) -> Journal | None:
    """None unless this is a batch job on one node, and the wrapper is not one of a step's several tasks."""
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return None
    try:
        own = slurm.describe()
        if not (own and own.is_batch and own.nodes == 1):
            return None
        folder = Path(own.work_dir if os.access(own.work_dir, os.W_OK) else _folders.records().parent) / RECORDS_FOLDER
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ |= {"SLURM_MISO_WORK_DIR": own.work_dir, "SLURM_MISO_RUN": str(own.run)}
        first = _first_run(own, folder / f"{own.id}.json")
        journal = Journal(folder / f"{own.id}-{first.submitted_s}", own.id, own.run, first.submitted_s, first.run_id)
        journal.directory.mkdir(mode=0o700, exist_ok=True)
    except (OSError, MisoError) as error:
        say(f"the command runs without supervision, so it will not be saved or resumed: {error}")
        return None
    return journal


def _first_run(own: OwnJob, path: Path) -> FirstRun:
    first = read_message(path, FirstRun, max_bytes=4096)
    if first and (own.run or first.submitted_s == own.submitted_s):
        return first
    # `job.checkpoint_dir()` uses the job id outside the wrapper too, so that is the run id unless Slurm has reused it.
    run_id = os.environ["SLURM_JOB_ID"]
    written_s = _folders.last_written_s(run_id)
    is_reused = first or (not own.run and written_s is not None and written_s < own.submitted_s)
    first = FirstRun(own.submitted_s, f"{own.id}-{own.submitted_s}" if is_reused else run_id)
    write_message(path, first)
    return first


class PlainLink:
    """Stands in for the daemon. A program that stops by itself has no other slice to go to, so it is not restarted."""

    def __init__(self, pins: Pins) -> None:
        self._pins, self._pinned_because, self._read_s = pins, pins.reason(), time.monotonic()
        self._instruction: Instruction | None = None

    def publish(self, report: Report) -> None:
        if report.phase in WAITING:
            self._instruction = Instruction(report.run, 1, Verb.STOP, "")

    def instruction(self) -> Instruction | None:
        return self._instruction

    def pinned_because(self) -> str:
        """Any requeue repeats the script just as a resize does."""
        if time.monotonic() > self._read_s + _PIN_POLL_S:
            self._read_s = time.monotonic()
            with suppress(OSError):
                self._pinned_because = self._pins.reason()
        return self._pinned_because

    def used_mib(self) -> int:
        return 0

    def say(self, text: str) -> None:
        say(text)

    def park(self, report: Report) -> None:
        with suppress(OSError):
            self._pins.redirects.keep()

    def requeue(self) -> None:
        raise AssertionError("only a job that the daemon has told to go requeues itself")
