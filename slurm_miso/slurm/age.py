"""Restores the age priority that Slurm resets when it requeues a job."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.slurm.listings import parse_duration


def with_restored_age(jobs: Iterable[SlurmJob], settings: Mapping[str, str], now_s: float) -> tuple[SlurmJob, ...]:
    """Only the planner orders gated jobs, so the priority is corrected here and not written back to Slurm."""
    weight, max_age_s = int(settings.get("PriorityWeightAge", 0)), parse_duration(settings.get("PriorityMaxAge", ""))

    def aged(job: SlurmJob) -> SlurmJob:
        if not (weight and max_age_s and job.run and job.priority):
            return job
        lost_s = min(now_s - job.ticket.since, max_age_s) - min(now_s - job.submitted_s, max_age_s)
        restored = round(weight * max(0, lost_s) / max_age_s)
        return replace(job, priority=job.priority + restored, restored_age=restored)

    return tuple(map(aged, jobs))
