"""Time limits (P6). `--time` is time on the size that the user named, or on a whole GPU if they named none."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import GpuModel, Place
from slurm_miso.model.ledger import JobRecord, Knowledge
from slurm_miso.model.ticket import Budget
from slurm_miso.policies.queue import least_share_within, whole_minutes_s, worst_speed


def stretches(job: SlurmJob) -> bool:
    """Whether the job's `--time` refers to a whole GPU, so that its limit is longer on a smaller slice."""
    return job.ticket.request == "any" and job.batch


def relative_speed(job: SlurmJob, known: Knowledge, model: GpuModel, place: Place) -> float:
    """The job's worst-case speed in this place, relative to the size that its `--time` refers to."""
    profile = place.guaranteed_profile(model)
    assumed = worst_speed(model.share(profile))
    if place.shared:  # neither the job's request nor its measured rates apply to a share
        return round(assumed, 4)
    if not stretches(job) or profile == model.whole:
        return 1.0
    rates = {rate.profile: rate.batches_per_s for rate in known.rates if rate.model == model.name}
    measured = rates.get(profile.name, math.inf) / rates.get(model.whole.name, math.nan)
    return max(round(measured if measured < assumed else assumed, 4), 0.01)


def starts_afresh(job: SlurmJob, record: JobRecord) -> bool:
    """Whether the job waits after a requeue that we did not cause. Slurm gives such a job all of its time again."""
    assignment = job.ticket.assignment
    return bool(assignment and assignment.run < job.run and not record.was_requeued_by_us(assignment.run))


def full_s(job: SlurmJob) -> float:
    """All of the job's time, with any edit of its limit since we last set it."""
    budget, limit_s = job.ticket.budget, job.limit_s or 0
    if not budget:
        return limit_s
    return max(0.0, (budget.full_s or budget.left_s) + (limit_s - budget.limit_s) * budget.relative_speed)


def left_s(job: SlurmJob, record: JobRecord, restart_s: float) -> float | None:
    """The job's remaining time, or None if it has no limit. Restarts are not charged."""
    budget, assignment = job.ticket.budget, job.ticket.assignment
    if job.limit_s is None:
        return None
    if starts_afresh(job, record):
        return full_s(job)
    # A run that died on our slice may have saved none of its work, so it is not charged either.
    is_charged = assignment and assignment.run == record.run != record.died_run
    elapsed_s = record.elapsed_s if is_charged else 0
    charged_s = max(0.0, elapsed_s - restart_s) if record.run else elapsed_s
    if not budget:
        return job.limit_s - charged_s
    edited_s = job.limit_s - budget.limit_s
    return max(0.0, budget.left_s + (edited_s - charged_s) * budget.relative_speed)


def max_time_s(job: SlurmJob, limits: Mapping[str, int]) -> int | None:
    """The longest time limit that the job's partitions, QOS and association all allow."""
    if not limits:
        return job.max_wall_s or None
    return min(filter(None, (job.max_wall_s, *map(limits.get, job.partitions))), default=None)


def for_run(left: float, speed: float, restart_s: float, cap_s: int | None) -> Budget:
    limit_s = _as_limit_s(left / speed + restart_s)
    if cap_s is not None:
        limit_s = min(limit_s, max(cap_s, _as_limit_s(left)))  # an administrator may have allowed more
    return Budget(round(left), speed, limit_s)


def extended(job: SlurmJob, lost_s: float, cap_s: int | None, refunded_s: float = 0.0) -> Budget | None:
    """The budget with `lost_s` refunded, or None if the job has no limit.

    Slurm's limits are whole minutes, so the earlier refunds of this run, `refunded_s`, may have covered a part.
    """
    budget = job.ticket.budget
    if not budget or job.limit_s is None:
        return None
    needed_s = whole_minutes_s(refunded_s + lost_s) - whole_minutes_s(refunded_s)
    added_s = min(needed_s, max(0, (cap_s or 2**31) - job.limit_s))
    refunded = round(budget.left_s + lost_s * budget.relative_speed)
    return replace(budget, left_s=refunded, limit_s=budget.limit_s + added_s)


def least_sm_share(job: SlurmJob, left: float | None, cap_s: int | None) -> float:
    """The smallest share of a GPU on which the job's scaled-up time limit stays within `cap_s`."""
    if not (job.ticket.timed and stretches(job)) or left is None or cap_s is None:
        return 0.0
    return min(1.0, least_share_within(left, cap_s))


def _as_limit_s(seconds: float) -> int:
    return max(60, whole_minutes_s(seconds))
