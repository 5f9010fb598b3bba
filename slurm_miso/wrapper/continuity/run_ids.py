"""Keeps two jobs from using the same SLURM_MISO_RUN_ID, and so from sharing their checkpoints.

The id that we give a job is unique. An id that a script exports is registered in a file beside the checkpoints.
Another job may take it over only in order to continue a job that stopped before it had finished.
"""

import os
import re
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from urllib.parse import quote

from slurm_miso.errors import MisoError
from slurm_miso.job import _folders
from slurm_miso.slurm.own_job import OwnJobClient
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.wrapper.journal import RECORDS_FOLDER, Journal
from slurm_miso.wrapper.log import say

_NAMES_A_JOB = re.compile(r"(?:.*-)?(\d+(?:_\d+)?)-\d{10}", re.DOTALL)  # a job's id and the time of its submission
_FOLDER_PREFIX, _FILE_NAME = "claims-", "claim.json"  # as stored beside existing checkpoints
_FINISHED_LINES = "lines"  # a folder beside a registration


class RunState(StrEnum):
    RUNNING = "running"  # or the job was killed, or its program failed
    PREEMPTED = "preempted"  # its program has saved, and Slurm will requeue or cancel it
    STOPPED = "stopped"  # its receipt has said how to continue it in a new job
    FINISHED = "finished"


@dataclass(frozen=True)
class Registration:
    job_id: str
    owner: str  # unlike the job id, this is never reused
    run: int = 0
    state: RunState = RunState.RUNNING


def may_continue(
    run_id: str, registration: Registration, job_id: str, queued_ids: Callable[[], Container[str]]
) -> bool:
    """Whether the job `job_id` may take over the checkpoints that another job has registered."""
    task, their_task = job_id.partition("_")[2], registration.job_id.partition("_")[2]
    if registration.state is RunState.FINISHED or (task and their_task and task != their_task):
        return False
    if registration.state is RunState.STOPPED:
        return True
    # Nobody exports the id that we gave to a job by chance, whereas a name such as "sweep" may simply be reused.
    is_meant = registration.state is RunState.PREEMPTED or bool(_NAMES_A_JOB.fullmatch(run_id))
    return is_meant and (registration.job_id == job_id or registration.job_id not in queued_ids())


class RunIds:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._own = Registration(journal.job_id, journal.unique_name, journal.run)

    def substitute_for(self, wanted: str) -> str:
        return f"{wanted}-{self._journal.unique_name}"

    def choose(self, wanted: str) -> str:
        """Returns `wanted` if this job may use it, and otherwise an id that is this job's alone."""
        if wanted == self._journal.default_run_id:
            return wanted
        substitute = self.substitute_for(wanted)
        try:
            if not _latest(substitute)[1] and self._take(wanted):  # an earlier stage may have had to use it
                return wanted
        except (OSError, MisoError) as error:
            say(f"cannot check whether another job uses SLURM_MISO_RUN_ID={wanted}: {error}")
            return substitute if "_" in self._journal.job_id else wanted  # an array's tasks all export the same
        say(
            f"another job has used SLURM_MISO_RUN_ID={wanted}, so this one uses {substitute} and has checkpoints of "
            f"its own. To continue from the other job's instead, remove {_registrations_dir(wanted)} "
            "and submit again."
        )
        return substitute

    def _take(self, run_id: str) -> bool:
        number, registration = _latest(run_id)
        if registration and registration.owner == self._own.owner:
            return True
        if not registration and (named := _NAMES_A_JOB.fullmatch(run_id)) and _folders.last_written_s(run_id):
            registration = Registration(named[1], run_id)
        try:
            if registration and not may_continue(run_id, registration, self._own.job_id, OwnJobClient().queued_ids):
                return False
        except MisoError:
            return False  # Slurm has not answered, so the other job may still be running
        if not _add(run_id, number + 1, self._own):
            return False
        if registration:
            say(f"continuing job {registration.job_id} from its checkpoints, because SLURM_MISO_RUN_ID is {run_id}")
        return True

    def mark(self, run_id: str, state: RunState) -> None:
        is_default = run_id == self._journal.default_run_id
        is_offered = state in (RunState.STOPPED, RunState.PREEMPTED)
        with suppress(OSError, MisoError):  # `choose` has reported a directory that cannot be used
            number, registration = _latest(run_id)
            if registration and registration.owner == self._own.owner:
                # Later stages do not undo a stop.
                if (registration.state, registration.run) != (RunState.STOPPED, self._own.run):
                    write_message(
                        _registrations_dir(run_id) / str(number) / _FILE_NAME, replace(self._own, state=state)
                    )
            elif is_offered if is_default else not registration:
                _add(run_id, number + 1, replace(self._own, state=state))
            self._leave_finished_lines(run_id, is_offered=is_offered)

    def _leave_finished_lines(self, run_id: str, *, is_offered: bool) -> None:
        number, registration = _latest(run_id)
        folder = _registrations_dir(run_id) / str(number) / _FINISHED_LINES
        if registration and registration.owner == self._own.owner and (is_offered or folder.exists()):
            self._journal.leave_finished_lines(folder)

    def inherit_line(self, marker: Path) -> None:
        """A job that continues another skips what that one has finished, until one of its stages takes the id."""
        run_id = os.environ.get("SLURM_MISO_RUN_ID")
        if not run_id or run_id == self._journal.default_run_id or marker.exists():
            return
        with suppress(OSError, MisoError):  # `choose` reports a directory that cannot be used
            number, registration = _latest(run_id)
            folder = _registrations_dir(run_id) / str(number) / _FINISHED_LINES
            if not registration or registration.owner == self._own.owner or not folder.exists():
                return
            if may_continue(run_id, registration, self._own.job_id, OwnJobClient().queued_ids):
                self._journal.inherit_line(marker, folder)


def _registrations_dir(run_id: str) -> Path:
    """A registration that lies among the checkpoints themselves stays in force there."""
    name = f"{_FOLDER_PREFIX}{quote(os.fsencode(run_id), safe='')}"
    among_checkpoints = _folders.visible_root(run_id) / RECORDS_FOLDER / name
    return among_checkpoints if _folders.is_own(among_checkpoints) else _folders.records() / name


def _latest(run_id: str) -> tuple[int, Registration | None]:
    """Registrations are numbered from 1. The latest is the one in force."""
    directory = _registrations_dir(run_id)
    number = max((int(entry.name) for entry in directory.glob("*") if entry.name.isdecimal()), default=0)
    if not number:
        return 0, None
    registration = read_message(directory / str(number) / _FILE_NAME, Registration, max_bytes=4096)
    return number, registration or Registration("", "", state=RunState.FINISHED)  # its owner is still writing it


def _add(run_id: str, number: int, registration: Registration) -> bool:
    """False if another job was first. Only one `mkdir` can succeed, also on NFS."""
    directory = _registrations_dir(run_id) / str(number)
    directory.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.parent.mkdir(exist_ok=True)
    try:
        directory.mkdir()
    except FileExistsError:
        return False
    write_message(directory / _FILE_NAME, registration)
    return True
