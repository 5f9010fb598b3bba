"""A trace: the jobs to simulate, as `job_id,submit_s,duration_s,workload`."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.policies.speed.curve import Curve
from slurm_miso.simulator.traces.records import MAX_GPUS, History, TraceRecord
from slurm_miso.tables.rows import Row, read_rows, write_rows

COLUMNS = ("job_id", "submit_s", "duration_s", "workload")
SITE_COLUMNS = (*COLUMNS, "gpus")  # and optionally `limit_s` and `kind`


@dataclass(frozen=True, slots=True)
class TraceJob:
    id: str
    submit_s: float
    duration_s: float  # on a whole GPU
    workload: str
    gpus: int = 1


def read_trace(path: Path, curves: Mapping[str, Curve], model: GpuModel) -> list[TraceJob]:
    history = History(path, "slurm-miso")
    history.records = list(own_records(read_rows(path, COLUMNS), history))
    return with_named_workloads(path, history.replayable(), curves, model)


def own_records(rows: Iterable[Row], _: History) -> Iterator[TraceRecord]:
    for row in with_unique_ids(rows):
        duration_s = row.number("duration_s", positive=True)
        yield TraceRecord(
            row.text("job_id"),
            row.number("submit_s"),
            duration_s,
            gpu_seconds=duration_s,
            workload=row.text("workload"),
            line=row.line,
        )


def site_records(rows: Iterable[Row], _: History) -> Iterator[TraceRecord]:
    """A job with no workload takes whole GPUs, as every job of several GPUs does."""
    for row in with_unique_ids(rows):
        duration_s, gpus = row.number("duration_s", positive=True), row.whole("gpus", positive=True)
        if gpus > MAX_GPUS:
            raise row.problem(f"gpus is {gpus:,}, but can be at most {MAX_GPUS:,}.")
        yield TraceRecord(
            row.text("job_id"),
            row.number("submit_s"),
            duration_s,
            gpus,
            gpus * duration_s,
            workload=row.cells.get("workload", ""),
            line=row.line,
            limit_s=row.number("limit_s", positive=True) if row.cells.get("limit_s") else None,
            kind=row.cells.get("kind", ""),
        )


def with_unique_ids(rows: Iterable[Row]) -> Iterator[Row]:
    seen = set()
    for row in rows:
        if (job_id := row.text("job_id")) in seen:
            raise row.problem(f"the job_id {job_id!r} comes twice.")
        seen.add(job_id)
        yield row


def with_named_workloads(
    path: Path, records: Iterable[TraceRecord], curves: Mapping[str, Curve], model: GpuModel
) -> list[TraceJob]:
    jobs = []
    spellings = {name.lower(): name for name in curves}
    for record in records:
        typed, where = record.workload, f"{path}, line {record.line}"
        workload = typed if typed in curves else spellings.get(typed.lower())
        if not workload:
            nearest = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(typed, curves, n=1))
            raise MisoError(f"{where}: the workload {typed[:80]!r} is not in the profiles.{nearest} See --profiles.")
        if not curves[workload].floor.admits(model, model.whole):
            raise MisoError(f"{where}: job {record.id} ({workload}) fits no slice of the {model.name}.")
        jobs.append(TraceJob(record.id, record.submit_s, record.duration_s, workload))
    return jobs


def write_trace(file: TextIO, jobs: Sequence[TraceJob]) -> None:
    write_rows(file, COLUMNS, ((job.id, round(job.submit_s), round(job.duration_s), job.workload) for job in jobs))
