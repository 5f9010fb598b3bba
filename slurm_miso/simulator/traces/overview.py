"""The summary of a job history that `trace info` prints."""

from collections import Counter
from dataclasses import dataclass

from slurm_miso.simulator.traces.records import History


@dataclass(frozen=True)
class Overview:
    format: str
    jobs: int
    gpu_jobs: int
    gpu_seconds: float
    skipped: dict[str, int]
    skipped_lines: dict[str, list[int]]
    single_gpu_jobs: int
    slice_jobs: int
    jobs_with_usage: int
    largest_job_gpus: int
    span_s: float
    gpu_types: dict[str, int]
    notes: list[str]
    jobs_with_mean_use: int = 0


def overview(history: History) -> Overview:
    jobs = history.records
    return Overview(
        format=history.format,
        jobs=history.jobs,
        gpu_jobs=len(jobs),
        gpu_seconds=round(sum(job.gpu_seconds for job in jobs), 3),
        skipped=dict(history.skipped),
        skipped_lines=dict(history.skipped_lines),
        single_gpu_jobs=sum(job.gpus == 1 for job in jobs),
        slice_jobs=sum(job.slice is not None for job in jobs),
        jobs_with_usage=sum(job.memory_mib is not None for job in jobs),
        largest_job_gpus=max((job.gpus for job in jobs), default=0),
        span_s=max((job.submit_s for job in jobs), default=0) - min((job.submit_s for job in jobs), default=0),
        gpu_types=dict(Counter(job.gpu_type for job in jobs if job.gpu_type)),
        notes=history.notes,
        jobs_with_mean_use=sum(job.mean_use is not None for job in jobs),
    )
