"""Keeps plans within the QOS and association limits on `gres/mig` and `gres/gpu`.

Slurm checks a limit only when it starts a job. By then, other jobs would have saved for a move that cannot happen.
It does not know that a slice is part of a GPU, so the limits on `gres/gpu` hold for slices only because of this module.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, partial

from msgspec.structs import replace

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.snapshot import Floor, Job, Snapshot
from slurm_miso.policies.queue import OfferedSizes
from slurm_miso.policies.registry import offered_sizes


def within(tick: Tick, snapshot: Snapshot) -> Snapshot:
    """The snapshot, with the compute slices that are left under each limit."""
    left = dict(tick.input.cluster.quotas)
    if not (left or tick.input.cluster.gpu_quotas):
        return snapshot
    places = {job.id: job.place for job in snapshot.jobs}
    for job in tick.jobs.values():
        for name in job.quotas:
            left[name] -= _held(tick, job, places.get(job.id))
    left |= _left_of_gpu_quotas(tick, places)
    jobs = {job.id: replace(job, quotas=_quotas(tick, tick.jobs[job.id])) for job in snapshot.jobs}
    offered = OfferedSizes(tick.models, partial(offered_sizes, tick.config))
    under = defaultdict(list)
    for planned in jobs.values():
        for name in planned.quotas:
            under[name].append(planned)
    for name, members in under.items():
        ceilings = _ceilings(tick, members, left[name], offered)
        if ceilings is None:  # Slurm would not restart a job that a move had stopped
            jobs |= {job.id: replace(jobs[job.id], movable=False) for job in members if job.place}
            continue
        for job_id, most in ceilings.items():
            floor = jobs[job_id].floor
            jobs[job_id] = replace(jobs[job_id], floor=replace(floor, most_compute=min(floor.most_compute, most)))
    return replace(snapshot, jobs=tuple(jobs.values()), quotas=left)


def _quotas(tick: Tick, job: SlurmJob) -> tuple[str, ...]:
    return job.quotas + _gpu_quotas(tick, job)


def _gpu_quotas(tick: Tick, job: SlurmJob) -> tuple[str, ...]:
    return job.gpu_quotas if tick.config.gpu_limits_cover_slices or job.ticket.routed else ()


def _slices_per_gpu(tick: Tick) -> int:
    return max((model.whole.compute for model in tick.models), default=1)


def _whole_gpus_left(tick: Tick, name: str) -> int:
    """A lease does not count, because the slices on its GPU do."""
    quota = tick.input.cluster.gpu_quotas[name]
    return quota.gpus - sum(gpus for job_id, gpus in quota.whole.items() if job_id not in tick.pool.leases)


def _left_of_gpu_quotas(tick: Tick, places: Mapping[str, Place | None]) -> dict[str, int]:
    """In compute slices. A slice that is held counts as its fraction of its own GPU."""
    quotas, per_gpu = tick.input.cluster.gpu_quotas, _slices_per_gpu(tick)
    left = {name: Fraction(_whole_gpus_left(tick, name)) for name in quotas}
    charges = [(job, name) for job in tick.jobs.values() for name in job.gpu_quotas]
    charges += [(tick.jobs[job_id], name) for name, quota in quotas.items() for job_id in quota.sliced]
    for job, name in charges:
        held = _held(tick, job, places.get(job.id))
        if held and quotas[name].counts_jobs:
            left[name] -= 1
        elif held:
            assignment = job.ticket.assignment
            model = tick.model_of(places.get(job.id) or (assignment.place if assignment else None))
            left[name] -= Fraction(held, model.whole.compute if model else per_gpu)
    served_by = {name: job.compute for job, name in charges if quotas[name].counts_jobs}
    return {name: math.floor(gpus * served_by.get(name, per_gpu)) for name, gpus in left.items()}


def why_no_gpus_are_left(tick: Tick, job: SlurmJob) -> str:
    """Why the job must wait, if whole GPUs have used up one of its limits. Otherwise empty."""
    for name in _gpu_quotas(tick, job):
        if _whole_gpus_left(tick, name) <= 0:
            gpus = tick.input.cluster.gpu_quotas[name].gpus
            limit = f"the limit on {name} is {gpus}"
            return f"{limit}, and jobs with whole GPUs have reached it" if gpus > 0 else limit
    return ""


def _ceilings(tick: Tick, members: Sequence[Job], left: int, offered: OfferedSizes) -> dict[str, int] | None:
    """The most compute slices that each job may have, so that waiting jobs fit under the limit when others shrink.

    A policy redistributes the slots of a GPU, but treats used quota as gone. Without ceilings, a job that had grown to
    the whole limit would keep its owner's next job waiting. The result is None if the limit was lowered to less than
    the running jobs can shrink to.
    """
    smallest = cache(offered.least_compute)
    now = {job.id: _held(tick, tick.jobs[job.id], job.place) for job in members if job.place}
    least = {
        job.id: min(smallest(job.floor) or now[job.id], now[job.id]) for job in members if job.place and job.movable
    }
    spare, running = left + sum(now[job_id] - size for job_id, size in least.items()), len(least)
    if spare < 0:
        return None
    for job in members:
        if not job.place and job.nodes != frozenset() and 0 < smallest(job.floor) <= spare:
            least[job.id] = smallest(job.floor)
            spare -= least[job.id]
    if len(least) == running:
        return {}
    kept = dict(least)
    for job_id in (job_id for job_id in least if job_id in now):
        kept[job_id] = min(now[job_id], least[job_id] + spare)
        spare -= kept[job_id] - least[job_id]
    return {job_id: size + spare for job_id, size in kept.items()}


def _held(tick: Tick, job: SlurmJob, planned: Place | None) -> int:
    """A job in a move holds the larger of its two sizes, until it has left the old one."""
    model = tick.model_of(planned)
    coming = planned.billed_profile(model).compute if planned and model else 0
    return max(0 if job.waiting else job.compute, coming)


def capped(tick: Tick, job: SlurmJob, floor: Floor) -> Floor:
    """The site's default share of memory is only a guess, so it is lowered if a limit would otherwise block the job."""
    if job.most_compute is None:
        return floor
    floor = replace(floor, most_compute=min(floor.most_compute, job.most_compute))
    if not floor.memory_share or any(map(floor.smallest, tick.models)):
        return floor
    sizes = (profile.compute for model in tick.models for profile in model.profiles)
    largest = max((size for size in sizes if size <= floor.most_compute), default=1)
    return replace(floor, memory_share=0.0, compute=max(floor.compute, largest))


def why_over_limit(tick: Tick, job: SlurmJob, floor: Floor) -> str:
    """Why the job can never start, if every slice that is large enough exceeds its limit. Otherwise empty."""
    if job.most_compute is None or any(map(floor.smallest, tick.models)):
        return ""
    uncapped = replace(floor, most_compute=Floor().most_compute)
    least = min((profile.compute for profile in map(uncapped.smallest, tick.models) if profile), default=0)
    return f"the job needs gres/mig={least}, and its QOS or association allows {job.most_compute}" if least else ""


def rebilling(tick: Tick, job: SlurmJob) -> Iterator[Update]:
    """Slurm goes on billing a requeued job at its first run's size, until its node is named again."""
    if job.array:  # Slurm would take that edit for a failed task, and never start the array's dependants
        return
    cluster = tick.input.cluster
    if cluster.bills_slices and cluster.may_rebill and job.run and job.state is State.RUNNING and job.place:
        yield Update(job, "rebill", "so that Slurm bills the job's current size", rebill_on=job.place.node)
