"""Keeps plans within the QOS and association limits on `gres/mig`.

Slurm checks them only as it starts a job. By then we would have checkpointed others for a move that cannot happen.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from slurm_miso.control.tick import Tick
from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.snapshot import Floor, Job, Snapshot


def within(tick: Tick, snapshot: Snapshot) -> Snapshot:
    """The snapshot with what is left of each limit. A limit on one job's size is a quota of that job's own."""
    if all(job.most_compute is None for job in tick.jobs.values()):
        return snapshot
    left = dict(tick.world.cluster.quotas)
    seen = {job.id: job for job in snapshot.jobs}
    for job in tick.jobs.values():
        for name in job.quotas:
            left[name] -= _held(tick, job, seen.get(job.id))
    jobs = []
    for planned in snapshot.jobs:
        job, quotas = tick.jobs[planned.id], tick.jobs[planned.id].quotas
        # A total that is no larger than the job's own limit already keeps the job within it.
        if job.most_compute is not None and all(tick.world.cluster.quotas[it] > job.most_compute for it in quotas):
            quotas += (f"job {job.id}",)
            left[quotas[-1]] = job.most_compute - _held(tick, job, planned)
        jobs.append(replace(planned, quotas=quotas))
    return replace(snapshot, jobs=tuple(jobs), quotas=left)


def _held(tick: Tick, job: SlurmJob, planned: Job | None) -> int:
    """A job in a move holds the larger of its two sizes, until it has left the old one."""
    shape = tick.shape(planned.place) if planned else None
    return max(0 if job.waiting else job.compute, shape[1].compute if shape else 0)


def affordable(tick: Tick, job: SlurmJob, default: Floor) -> Floor:
    """The site's default floor is only a guess, so it gives way to a limit that would keep the job out for ever."""
    if job.most_compute is None or any(size <= job.most_compute for size in _sizes(tick, default)):
        return default
    return Floor(compute=max((size for size in _sizes(tick, Floor()) if size <= job.most_compute), default=1))


def forbidden_because(tick: Tick, job: SlurmJob, floor: Floor) -> str:
    """Empty unless every slice that would do is above the job's limit."""
    if job.most_compute is None or (least := min(_sizes(tick, floor), default=0)) <= job.most_compute:
        return ""
    return f"it needs gres/mig={least}, and its QOS or association allows {job.most_compute}"


def _sizes(tick: Tick, floor: Floor) -> Iterable[int]:
    return (profile.compute for model in tick.models for profile in model.profiles if floor.admits(model, profile))


def rebilling(tick: Tick, job: SlurmJob) -> Iterator[Update]:
    """Slurm goes on billing a requeued job at its first run's size, until its node is named again."""
    if tick.world.cluster.bills_slices and job.run and job.state is State.RUNNING and job.place:
        yield Update(job, "rebill", "so that Slurm bills the size that it has now", rebill_on=job.place.node)
