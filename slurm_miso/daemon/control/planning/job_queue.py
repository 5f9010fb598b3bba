"""Puts the jobs in order, and finds the waiting ones that the policy is not shown."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from slurm_miso.daemon.control.gate import admission, refused_edits
from slurm_miso.daemon.control.planning import requirements
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.queue_window import FAR_BEHIND, QueueWindow
from slurm_miso.daemon.control.planning.view import RoutedSizes
from slurm_miso.daemon.control.results import Reasons, Results, amend
from slurm_miso.daemon.control.slurm_rules import limits
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, job_number

_ELIGIBLE_LAG_S = 5


@dataclass(frozen=True)
class JobQueue:
    jobs: list[SlurmJob]  # oldest first; all but those that are far behind
    held: Mapping[str, str]  # the waiting jobs that are not eligible, and why
    eligible: list[SlurmJob]
    far_behind: list[str]  # eligible jobs behind many just like them


def sort_out(tick: Tick, capacity: Capacity, routed_sizes: RoutedSizes) -> JobQueue:
    moving = {leg.job_id for leg in tick.legs}
    window = QueueWindow(tick, capacity)
    active = Counter(job.array for job in tick.jobs.values() if job.array and (not job.waiting or job.id in moving))
    jobs, held, eligible, far_behind = [], {}, [], []
    for job in sorted(tick.jobs.values(), key=_age_in_slurm if tick.config.order == "slurm" else _age):
        if job.id in moving or not job.waiting:
            jobs.append(job)
        elif reason := _why_not_eligible(tick, job, active, routed_sizes):
            held[job.id] = reason
            jobs.append(job)
        elif window.shows(job):
            eligible.append(job)
            jobs.append(job)
            active[job.array or ""] += 1
        else:
            eligible.append(job)
            far_behind.append(job.id)
    return JobQueue(jobs=jobs, held=held, eligible=eligible, far_behind=far_behind)


def record_waits(tick: Tick, queue: JobQueue) -> Results:
    """Waiting counts only while a job is eligible."""
    yield Reasons(queue.held)
    yield Reasons(dict.fromkeys(queue.far_behind, FAR_BEHIND))
    for job_id in queue.held:
        job = tick.jobs[job_id]
        if tick.record(job).held_since_s is None:
            yield amend(job, held_since_s=tick.now_s)
    for job in queue.eligible:
        if job.is_only_offered:  # it keeps its age among the whole-GPU jobs, which counts from its submission
            continue
        record = tick.ledger.jobs.get(job.id)  # most waiting jobs have none
        held_s = record.held_s if record else 0.0
        if record and record.held_since_s is not None:
            held_s = held_s + tick.now_s - record.held_since_s
            yield amend(job, held_s=held_s, held_since_s=None)
        # Slurm's EligibleTime covers a first hold that we did not see.
        by_slurm_s = job.eligible_s - job.ticket.since if job.eligible_s and not job.run else 0
        if by_slurm_s > _ELIGIBLE_LAG_S and by_slurm_s > held_s:
            yield amend(job, held_s=float(by_slurm_s))


def _age(job: SlurmJob) -> tuple[int, int, bool, int]:
    """In an array, tasks that have run before come first, so that its % limit does not keep them from resuming."""
    number, task = job_number(job.id)
    return job.ticket.since, number, job.run == 0, task


def _age_in_slurm(job: SlurmJob) -> tuple[int, int, bool, int]:
    """Among equal priorities, Slurm puts a requeued job behind those that were submitted before the requeue."""
    number, task = job_number(job.id)
    return job.submitted_s, number, job.run == 0, task


def _why_not_eligible(tick: Tick, job: SlurmJob, active: Mapping[str, int], routed_sizes: RoutedSizes) -> str:
    if reason := admission.stopped_by(tick, job):
        return f"Slurm is keeping the job pending ({reason})"
    if reason := refused_edits.why_set_aside(tick, job) or limits.why_no_gpus_are_left(tick, job):
        return reason
    for licence in job.own_licences:
        name, _, count = licence.partition(":")
        if tick.input.cluster.free_licences.get(name, math.inf) < (int(count) if count.isdecimal() else 1):
            return f"too few {name} licences are free"
    array_limit = job.array_limit or job.ticket.array_limit  # squeue's listing has the second only from AdminComment
    if array_limit and job.array and active[job.array] >= array_limit:
        return f"the job's array may run at most {array_limit} at a time"
    if job.most_compute is None:
        return ""
    return limits.why_over_limit(tick, job, requirements.floor(tick, job, routed_sizes))
