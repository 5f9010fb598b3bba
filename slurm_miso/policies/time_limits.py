"""How long a job may hold a slice, which decides the leases that it fits under."""

import math

from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.speed.similar_jobs import SLOWDOWN_MARGIN


def longest_run_s(job: Job, model: GpuModel, profile: Profile) -> float:
    """The time limit that the job would be given on this size, before rounding. It is infinite if the job has none."""
    if job.limit_s is None:
        return math.inf
    stretch = SLOWDOWN_MARGIN / model.share(profile) if job.limit_stretches and profile != model.whole else 1.0
    return job.limit_s * stretch + job.restart_cost_s * job.started
