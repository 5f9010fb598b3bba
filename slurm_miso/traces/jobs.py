"""A trace: the jobs to simulate, as `job_id,submit_s,duration_s,workload`."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.speed.curve import Curve
from slurm_miso.traces.table import read_rows, write_rows

COLUMNS = ("job_id", "submit_s", "duration_s", "workload")


@dataclass(frozen=True, slots=True)
class TraceJob:
    id: str
    submit_s: float
    duration_s: float  # on a whole GPU
    workload: str


def read_trace(path: Path, curves: Mapping[str, Curve], model: GpuModel) -> list[TraceJob]:
    jobs: dict[str, TraceJob] = {}
    spellings = {name.lower(): name for name in curves}
    for row in read_rows(path, COLUMNS):
        job_id, typed = row.text("job_id"), row.text("workload")
        workload = typed if typed in curves else spellings.get(typed.lower())
        if job_id in jobs:
            raise row.problem(f"the job_id {job_id!r} comes twice.")
        if not workload:
            nearest = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(typed, curves, n=1))
            raise row.problem(f"the workload {typed[:80]!r} is not in the profiles.{nearest} See --profiles.")
        if not curves[workload].floor.admits(model, model.whole):
            raise row.problem(f"job {job_id} ({workload}) fits no slice of the {model.name}.")
        jobs[job_id] = TraceJob(job_id, row.number("submit_s"), row.number("duration_s", positive=True), workload)
    if not jobs:
        raise MisoError(f"{path} has no jobs.")
    return list(jobs.values())


def write_trace(file: TextIO, jobs: Sequence[TraceJob]) -> None:
    write_rows(file, COLUMNS, ((job.id, round(job.submit_s), round(job.duration_s), job.workload) for job in jobs))
