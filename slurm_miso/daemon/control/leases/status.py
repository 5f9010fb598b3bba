"""Describes each lease for `status`, `explain` and the metrics."""

import math
from collections import defaultdict
from collections.abc import Iterator

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.daemon_status import LeaseStatus
from slurm_miso.model.pool_listing import Lease, LeaseStage

_STARTING_S = 5


def describe(tick: Tick) -> Iterator[LeaseStatus]:
    if not tick.pool.leases:
        return
    tenants = defaultdict(list)
    for job in tick.jobs.values():
        if place := job.place:
            tenants[place.gpu_id].append(job.id)
    for lease in tick.pool.leases.values():
        record, gpu_id = tick.pool.entry(lease), tick.pool.leased_gpus.get(lease.id)
        is_waiting = lease.stage is LeaseStage.WAITING
        why_it_ends = tick.pool.why_lease_ends(gpu_id) if gpu_id and not tick.pool.is_returned(lease) else ""
        yield LeaseStatus(
            lease_id=lease.id,
            state=_state(tick, lease),
            node=lease.node or None,
            gpu=gpu_id[1] if gpu_id else None,
            start_s=lease.start_s,
            until_s=None if is_waiting or math.isinf(lease.until_s) else lease.until_s,
            reason=why_it_ends
            or _in_use_by(tenants[gpu_id] if gpu_id else [])
            or record.reason
            or "MIG jobs wanted slices",
            for_job=record.job_id if is_waiting else "",
        )


def _in_use_by(job_ids: list[str]) -> str:
    if len(job_ids) < 2:
        return "".join(f"job {it} has a slice on it" for it in job_ids)
    return f"jobs {', '.join(job_ids)} have slices on it"


def _state(tick: Tick, lease: Lease) -> str:
    gpu_id = tick.pool.leased_gpus.get(lease.id)
    if lease.stage is LeaseStage.WAITING:
        return "waiting"
    if tick.pool.is_starting(lease):
        return "starting"
    if not gpu_id or tick.pool.why_lease_ends(gpu_id) or tick.pool.is_returned(lease):
        return "returning"
    return "borrowed" if tick.is_in_service(gpu_id) else "unusable"


def is_changing(tick: Tick) -> bool:
    """Whether a GPU may be about to arrive, so that the next tick should come soon."""
    return any(
        tick.pool.is_starting(it) or (it.stage is LeaseStage.WAITING and tick.now_s < it.submitted_s + _STARTING_S)
        for it in tick.pool.leases.values()
    )
