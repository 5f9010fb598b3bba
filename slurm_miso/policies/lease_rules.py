"""The part of `validate` that concerns borrowed GPUs (promises P10 and P11)."""

import math
from collections.abc import Iterator, Mapping

from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.plan import Plan
from slurm_miso.model.pool import LeaseTerm
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.queue import run_limit_s

_Targets = Mapping[str, tuple[Job, Place | None]]


def broken_lease_rule(snapshot: Snapshot, plan: Plan, gpus: Mapping[GpuId, Gpu], targets: _Targets) -> str:
    """The first rule that the plan breaks, or an empty string."""
    if snapshot.pool is None and plan.lease_requests:
        return "the plan asks for a lease, and the site lends no GPU."
    faults = (*_request_faults(snapshot, plan), *_change_faults(snapshot, plan, gpus))
    return faults[0] if faults else next(_job_faults(snapshot, plan, gpus, targets), "")


def _request_faults(snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    if not (snapshot.pool and plan.lease_requests):
        return
    job_ids, lenders = {job.id for job in snapshot.jobs}, {it.node for it in snapshot.pool.lenders}
    for request in plan.lease_requests:
        if request.job_id not in job_ids:
            yield f"a lease is requested for job {request.job_id}, which the snapshot does not have."
        if not 0 < request.limit_s < math.inf:
            yield f"the lease for job {request.job_id} must have a positive, finite time limit."
        if request.nodes is not None and not (request.nodes and request.nodes <= lenders):
            yield f"the lease for job {request.job_id} must name only nodes that lend GPUs, and at least one."
    most, running = snapshot.pool.max_leases, sum(gpu.lease is not None for gpu in snapshot.gpus)
    if most is not None and running + len(plan.lease_requests) > most:
        yield f"the plan asks for {len(plan.lease_requests)} leases beside {running} that run, and the limit is {most}."


def _change_faults(snapshot: Snapshot, plan: Plan, gpus: Mapping[GpuId, Gpu]) -> Iterator[str]:
    seen = set()
    for change in plan.lease_changes:
        gpu = gpus.get(change.gpu_id)
        if not (gpu and gpu.lease):
            yield f"the plan changes the lease of {change.gpu_id}, which is not a borrowed GPU."
        elif gpu.id in seen:
            yield f"the lease of {_name(gpu)} has more than one change."
        elif change.until_s is not None and not snapshot.now_s < change.until_s < math.inf:
            yield f"the lease of {_name(gpu)} must end at a time later than Snapshot.now_s."
        seen.add(change.gpu_id)


def _job_faults(snapshot: Snapshot, plan: Plan, gpus: Mapping[GpuId, Gpu], targets: _Targets) -> Iterator[str]:
    ends_s = {change.gpu_id: change.until_s for change in plan.lease_changes}
    for job, place in targets.values():
        gpu = gpus[place.gpu_id] if place else None
        if place and gpu and gpu.lease:
            why = _why_unfit(snapshot.now_s, job, place, gpu, gpu.lease, ends_s.get(gpu.id, gpu.lease.until_s))
            if why:
                yield f"job {job.id} cannot have {place}: {why}."
    if not ends_s:
        return
    for job in snapshot.jobs:
        if job.place and job.id not in targets and job.place.gpu_id in ends_s:
            gpu, until_s = gpus[job.place.gpu_id], ends_s[job.place.gpu_id]
            assert gpu.lease
            if until_s is None:
                yield f"{_name(gpu)} cannot be given back while job {job.id} stays on it."
            elif not job.resizable and job.ends_by_s and until_s < min(job.ends_by_s, gpu.lease.until_s):
                yield f"the lease of {_name(gpu)} cannot end before the time limit of job {job.id}, which is pinned."


def _why_unfit(now_s: float, job: Job, place: Place, gpu: Gpu, lease: LeaseTerm, until_s: float | None) -> str:
    if until_s is None:
        return "the plan gives that GPU back"
    if job.resizable:
        return ""
    if lease.preemptible and not job.preemptible:
        return "the job is pinned, and the GPU's lease can be preempted"
    # A job with no limit fits no lease, so its lease is extended for as long as it runs.
    if until_s < now_s + run_limit_s(job, gpu.model.share(place.guaranteed_profile(gpu.model))) < math.inf:
        return "the job is pinned, and its time limit ends after the GPU's lease"
    return ""


def _name(gpu: Gpu) -> str:
    return f"{gpu.node} GPU {gpu.index}"
