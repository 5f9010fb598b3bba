"""What every replay gives, whichever engine ran it: a row for each job, the figures, and their files."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.simulator.engine import Segment
from slurm_miso.simulator.traces.jobs import TraceJob
from slurm_miso.tables.rows import save_rows

JOB_COLUMNS = ("job_id", "workload", "submit_s", "duration_s", "start_s", "end_s", "jct_s", "queued_s", "restarts")


class JobTimes(NamedTuple):
    """Its fields and properties are the columns that `jobs.csv` can have."""

    job_id: str
    workload: str
    gpus: int
    submit_s: float
    duration_s: float
    start_s: float
    end_s: float  # NaN for a job that did not end
    restarts: int
    ran_s: float = 0.0
    name: str = ""

    @property
    def jct_s(self) -> float:
        return self.end_s - self.submit_s

    @property
    def queued_s(self) -> float:
        return self.start_s - self.submit_s


@dataclass(frozen=True)
class RunSummary:
    jobs: int
    mean_jct_s: float
    p99_jct_s: float
    makespan_s: float
    restarts_per_job: float
    plan_ms_p99: float


def times_of(jobs: Iterable[TraceJob], segments: Sequence[Segment], restarts: Mapping[str, int]) -> list[JobTimes]:
    starts_s = {it.job_id: it.start_s for it in reversed(segments)}
    ends_s = {it.job_id: it.end_s for it in segments}
    return [
        JobTimes(
            job_id=job.id,
            workload=job.workload,
            gpus=job.gpus,
            submit_s=job.submit_s,
            duration_s=job.duration_s,
            start_s=starts_s.get(job.id, job.submit_s),
            end_s=ends_s.get(job.id, job.submit_s),
            restarts=restarts.get(job.id, 0),
        )
        for job in jobs
    ]


def summary_of(jobs: Sequence[JobTimes], plan_s: Sequence[float] = ()) -> RunSummary:
    jct_s = np.array([job.jct_s for job in jobs])
    return RunSummary(
        jobs=len(jobs),
        mean_jct_s=float(jct_s.mean()),
        p99_jct_s=float(np.percentile(jct_s, 99)),
        makespan_s=max(job.end_s for job in jobs) - min(job.submit_s for job in jobs),
        restarts_per_job=sum(job.restarts for job in jobs) / len(jobs),
        plan_ms_p99=float(np.percentile(plan_s, 99) * 1000) if plan_s else 0.0,
    )


def gpu_seconds_by_job(segments: Iterable[Segment], model: GpuModel) -> dict[str, float]:
    """The jobs on a GPU share all of its time by the sizes of their slices, so a gap between slices is not free."""
    edges = defaultdict[int, list[tuple[float, int, str]]](list)
    for it in segments:
        slots = (model.profile(it.place.profile) or model.whole).slots
        edges[it.place.gpu] += [(it.start_s, slots, it.job_id), (it.end_s, -slots, it.job_id)]
    seconds = defaultdict[str, float](float)
    for own in edges.values():
        held, since_s = Counter[str](), 0.0
        for at_s, change, job_id in sorted(own):
            if at_s > since_s:
                for holder, slots in held.items():
                    seconds[holder] += (at_s - since_s) * slots / held.total()
            since_s = at_s
            held[job_id] += change
            if not held[job_id]:
                del held[job_id]
    return seconds


def write_results(directory: Path, columns: Sequence[str], jobs: Iterable[JobTimes], figures: object) -> None:
    def cell(job: JobTimes, column: str) -> object:
        value = getattr(job, column)
        return round(value, 3) if isinstance(value, float) else value

    save_rows(directory / "jobs.csv", columns, ([cell(job, column) for column in columns] for job in jobs))
    (directory / "summary.json").write_bytes(msgspec.json.encode(figures) + b"\n")
