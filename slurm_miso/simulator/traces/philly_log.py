"""Philly's own `cluster_job_log`: a JSON list of jobs, each with its attempts."""

from pathlib import Path

import msgspec
from msgspec import Struct

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.records import NEVER_RAN, NO_GPU, NOT_ENDED, History, TraceRecord
from slurm_miso.tables.times import epoch_s

_NO_TIME = (None, "", "None")


class _Machine(Struct):
    gpus: list[str] = []


class _Attempt(Struct):
    start_time: str | None = None
    end_time: str | None = None
    detail: list[_Machine] = []


class _Job(Struct):
    jobid: str
    submitted_time: str
    attempts: list[_Attempt]
    vc: str = ""


def read_philly_log(path: Path, text: str) -> History:
    history = History(path, "philly-json", is_dated=True)
    try:
        for job in msgspec.json.decode(text, type=list[_Job]):
            _add(job, history)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MisoError(f"{path} is not a Philly job log: {error}.") from error
    return history


def _add(job: _Job, history: History) -> None:
    begun = [it for it in job.attempts if it.start_time not in _NO_TIME]
    if not begun or begun[-1].end_time in _NO_TIME:
        history.skip(NOT_ENDED if begun else NEVER_RAN)
    elif not (gpus := sum(len(machine.gpus) for machine in begun[0].detail)):
        history.skip(NO_GPU)
    else:
        runs = [(epoch_s(str(it.start_time)), epoch_s(str(it.end_time))) for it in begun if it.end_time not in _NO_TIME]
        duration_s, submit_s = sum(max(0.0, end_s - start_s) for start_s, end_s in runs), epoch_s(job.submitted_time)
        wait_s = max(0.0, runs[0][0] - submit_s)
        history.records.append(
            TraceRecord(job.jobid, submit_s, duration_s, gpus, gpus * duration_s, wait_s=wait_s, partition=job.vc)
        )
