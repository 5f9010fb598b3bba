"""Writes the files of `simulate --out` for a whole site."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from slurm_miso.simulator.outputs import write_segments
from slurm_miso.simulator.whole_site.description import SiteJob
from slurm_miso.simulator.whole_site.engine import SiteSchedule
from slurm_miso.tables.rows import save_rows

_JOB_COLUMNS = (
    "job_id",
    "workload",
    "gpus",
    "submit_s",
    "duration_s",
    "start_s",
    "end_s",
    "jct_s",
    "queued_s",
    "restarts",
)


def write_site_outputs(directory: Path, jobs: Sequence[SiteJob], schedule: SiteSchedule) -> None:
    starts_s = {it.job_id: it.start_s for it in reversed(schedule.segments)}
    ends_s = {it.job_id: it.end_s for it in schedule.segments}

    def row(job: SiteJob) -> tuple[object, ...]:
        start_s, end_s = starts_s[job.id], ends_s[job.id]
        times = job.submit_s, job.duration_s, start_s, end_s, end_s - job.submit_s, start_s - job.submit_s
        return job.id, job.workload, job.gpus, *(round(it, 3) for it in times), schedule.restarts.get(job.id, 0)

    write_segments(directory / "segments.csv", schedule.segments)
    save_rows(directory / "jobs.csv", _JOB_COLUMNS, map(row, jobs))
    (directory / "summary.json").write_bytes(msgspec.json.encode(schedule.summary()) + b"\n")
