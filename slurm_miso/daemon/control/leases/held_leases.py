"""Looks after the leases that have started: extends them, gives their GPUs back, and clears those that end early."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from slurm_miso.daemon.control.leases import setbacks
from slurm_miso.daemon.control.leases.lenders import Stock
from slurm_miso.daemon.control.results import Event, Results, amend, amend_lease
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import ActionPhase, CancelLease, EditLease, Preempt, RenewLease, ReturnLease
from slurm_miso.model.cluster import State
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.geometry import GpuId, gpu_key
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.plan import Plan
from slurm_miso.model.pool import LeaseChange
from slurm_miso.model.pool_listing import Lease, LeaseStage
from slurm_miso.model.precedence import EVICTING
from slurm_miso.model.snapshot import Job, Snapshot

_REPEAT_S = 2.0  # the signal is lost if it comes before the lease's script has started
_LAST_MINUTE_S = 60.0
_RENEW_S = 3.0
_UNUSABLE_FIX = "Check the GPU with nvidia-smi. If it needs a reset to change mode, dedicate it: see docs/install.md."


def record_failures(tick: Tick) -> Results:
    for lease_id, (node, index) in tick.pool.leased_gpus.items():
        report = tick.pool.reports[node, index]
        if report.state is LeaseState.UNUSABLE and (node, index) in tick.pool.gpus:
            text = f"GPU {index} of {node} cannot be borrowed: {report.note}"
            yield from setbacks.record(tick, gpu_key((node, index)), text, _UNUSABLE_FIX, lease_id=lease_id)


def follow(tick: Tick, snapshot: Snapshot, plan: Plan, stocks: Mapping[str, Stock], occupied: set[GpuId]) -> Results:
    running = [lease for lease in tick.pool.leases.values() if lease.stage is LeaseStage.RUNNING]
    if not running:
        return
    jobs_on = _jobs_by_gpu(tick, snapshot)
    changes = _lease_changes(tick, plan, jobs_on)
    wanted_on = {node for nodes in tick.ledger.lease_scopes.values() for node in nodes}
    useless = Counter(gpu_id[0] for gpu_id in tick.pool.leased_gpus.values() if not tick.is_in_service(gpu_id))
    for lease in running:
        gpu_id, stock = tick.pool.leased_gpus.get(lease.id), stocks.get(lease.node)
        if not gpu_id:
            yield from _await_report(tick, lease)
        elif gpu_id in occupied:
            yield amend_lease(lease.id, was_used=True, reason="its last job has just left")
            yield from _set_end(tick, lease, changes.get(gpu_id), jobs_on.get(gpu_id, []))
        elif tick.pool.why_lease_ends(gpu_id):
            yield from _outlast_restoring(tick, lease)
        elif tick.pool.is_returned(lease):
            yield from _give_back(tick, lease, tick.pool.entry(lease).reason)
        elif not tick.is_in_service(gpu_id):
            yield from _give_back_useless(tick, lease, stock, lease.node in wanted_on, useless[lease.node])
        elif gpu_id in changes and changes[gpu_id].until_s is None:
            is_wanted = _is_still_wanted(tick, lease, plan, wanted_on)
            yield from _give_back_unused(tick, lease, changes[gpu_id].reason, stock, is_wanted)
        elif gpu_id in changes:
            yield from _set_end(tick, lease, changes[gpu_id], [])


def renew(tick: Tick) -> Results:
    """A lease then ends by itself only if the daemon is silent, and so never just as a job is admitted to its GPU."""
    every_s = min(_RENEW_S, tick.config.lease_idle_s / 3)
    for lease_id, gpu_id in tick.pool.leased_gpus.items():
        lease, gpu = tick.pool.leases[lease_id], tick.gpus.get(gpu_id)
        if not gpu or gpu.slices or tick.pool.is_returned(lease) or tick.pool.why_lease_ends(gpu_id):
            continue
        if tick.now_s > max(lease.start_s or 0, tick.pool.entry(lease).renewed_s) + every_s:
            yield amend_lease(lease_id, renewed_s=tick.now_s)
            yield RenewLease(lease_id)


def _jobs_by_gpu(tick: Tick, snapshot: Snapshot) -> dict[GpuId, list[Job]]:
    jobs_on = defaultdict(list)
    if tick.pool.gpus:
        for job in snapshot.jobs:
            if job.place:
                jobs_on[job.place.gpu_id].append(job)
    return dict(jobs_on)


def _lease_changes(tick: Tick, plan: Plan, jobs_on: Mapping[GpuId, list[Job]]) -> dict[GpuId, LeaseChange]:
    tenants = {it.place.gpu_id: it.job_id for it in plan.changes if it.place}
    tenants |= {gpu_id: jobs[0].id for gpu_id, jobs in jobs_on.items()}
    return {it.gpu_id: _clear_of_reservations(tick, it, tenants.get(it.gpu_id)) for it in plan.lease_changes}


def _outlast_restoring(tick: Tick, lease: Lease) -> Results:
    """The lease's node is restoring the GPU, and would be drained if the lease timed out."""
    if lease.until_s < tick.now_s + _LAST_MINUTE_S:
        yield _edit_end(tick, lease, tick.now_s + _LAST_MINUTE_S, "its GPU has not been restored yet")


def _give_back_useless(tick: Tick, lease: Lease, stock: Stock | None, is_wanted: bool, useless_here: int) -> Results:
    """The lease stays while the node has other GPUs to lend: as it holds the bad one, the next lease gets another."""
    if not (stock and is_wanted and stock.free > useless_here):
        yield from _give_back_unused(tick, lease, "its GPU cannot be used for slices", stock, is_wanted)


def _clear_of_reservations(tick: Tick, change: LeaseChange, job_id: str | None) -> LeaseChange:
    """Slurm lets root extend a job into a reservation, so the daemon has to stop short of one itself."""
    lease = tick.pool.lease_on(change.gpu_id)
    if not (lease and job_id and change.until_s):
        return change
    closes_s = tick.calendar.window(tick.jobs[job_id], lease.node).closes_s
    return replace(change, until_s=min(change.until_s, max(closes_s - 60, lease.until_s)))


def _await_report(tick: Tick, lease: Lease) -> Results:
    node, record = tick.input.cluster.nodes.get(lease.node), tick.pool.entry(lease)
    if tick.pool.is_returned(lease):  # the node has already put the GPU back
        return
    if record.unreported_s is None or (node and node.booting):
        yield amend_lease(lease.id, unreported_s=tick.now_s)
    elif tick.now_s > record.unreported_s + tick.config.start_timeout_s:
        text = f"a lease started on {lease.node}, but the node did not report its GPU"
        fix = f"Run `slurm-miso doctor` on {lease.node}. Its configuration needs the [pool] table too."
        yield from setbacks.record(tick, lease.node, text, fix, lease_id=lease.id, free_gpus=node.gpus if node else 0)
        yield CancelLease(lease.id, text)


def _is_still_wanted(tick: Tick, lease: Lease, plan: Plan, wanted_on: set[str]) -> bool:
    served = tick.pool.entry(lease).job_id
    return lease.node in wanted_on and any(it.job_id == served for it in plan.lease_requests)


def _give_back_unused(tick: Tick, lease: Lease, why: str, stock: Stock | None, is_wanted: bool) -> Results:
    """Without a pause, the next lease would get the same GPU, and be of no more use than this one."""
    if stock and is_wanted and not tick.pool.entry(lease).was_used:
        text = f"the GPU that {lease.node} last lent was of no use to the waiting jobs"
        free = stock.free + 1 if tick.is_in_service(tick.pool.leased_gpus[lease.id]) else stock.free
        yield from setbacks.record(tick, lease.node, text, lease_id=lease.id, free_gpus=free)
    yield from _give_back(tick, lease, why)


def _give_back(tick: Tick, lease: Lease, why: str) -> Results:
    """The ledger is stored before the signal is sent, so no job is admitted to a GPU that is on its way back."""
    returned_s = tick.pool.entry(lease).returned_s
    if returned_s is None or tick.now_s > returned_s + _REPEAT_S:
        yield amend_lease(lease.id, returned_s=tick.now_s, reason=why)
        yield ReturnLease(lease.id, why)


def _set_end(tick: Tick, lease: Lease, change: LeaseChange | None, jobs: list[Job]) -> Results:
    """A lease never runs out under its jobs. Its node would hold the GPU anyway, and start no other job meanwhile."""
    until_s, why = lease.until_s, ""
    if change:
        until_s, why = lease.until_s if change.until_s is None else change.until_s, change.reason
    pinned = (job for job in jobs if not job.resizable and job.ends_by_s and job.ends_by_s > until_s)
    if last := max(pinned, key=lambda job: job.ends_by_s or 0.0, default=None):
        until_s, why = last.ends_by_s or until_s, f"to cover job {last.id}, which cannot be moved"
    if jobs and until_s < tick.now_s + _LAST_MINUTE_S:
        until_s, why = tick.now_s + _LAST_MINUTE_S, "its jobs have not left yet"
    if until_s > lease.until_s or lease.until_s - until_s >= 60:  # Slurm's limits are whole minutes
        yield _edit_end(tick, lease, until_s, why)


def _edit_end(tick: Tick, lease: Lease, until_s: float, why: str) -> EditLease:
    return EditLease(lease.id, why, limit_s=until_s - (lease.start_s or tick.now_s), phase=ActionPhase.LEASE_ENDS)


def preempt_stayers(tick: Tick, snapshot: Snapshot) -> Results:
    """Under a lease that Slurm has preempted, a job that cannot save meets the fate that the site's rules give it."""
    preempted = {it.id: it for it in tick.pool.leases.values() if it.was_preempted}
    if not preempted:
        return
    for seen in snapshot.jobs:
        lease = tick.pool.lease_on(seen.place.gpu_id) if seen.place else None
        job = tick.jobs[seen.id]
        if not (lease and lease.id in preempted and job.state is State.RUNNING and job.place == seen.place):
            continue
        since_s = tick.pool.entry(lease).preempted_s
        if since_s is None:
            since_s = tick.now_s
            yield amend_lease(lease.id, preempted_s=since_s)
        may_save = seen.resizable and tick.now_s < since_s + tick.config.save_timeout_s
        if job.preempt_mode in EVICTING and not may_save and not lease.is_in_grace:
            why = f"Slurm preempted the lease of the job's GPU, job {lease.id}"
            yield Preempt(job, why)
            if tick.record(job).explained_run != job.run:
                yield Event(job, f"Preempted: {why}")
                yield amend(job, explained_run=job.run)


def problems(tick: Tick, snapshot: Snapshot) -> Iterator[Problem]:
    for (node, index), gpu in tick.gpus.items():
        if gpu.lease and gpu.lease.state is LeaseState.STUCK:
            text = f"GPU {index} of {node} cannot be given back to Slurm: {gpu.lease.note}"
            yield Problem(text, f"On {node}, stop what holds the GPU open. The node keeps trying.", is_fatal=True)
    if not tick.pool.gpus:
        return
    for job in snapshot.jobs:
        if job.place and not job.resizable and (why := tick.pool.why_lease_ends(job.place.gpu_id)):
            text = f"job {job.id} cannot be moved off {job.place.node}:{job.place.gpu}, and {why}"
            yield Problem(text, f"The node starts no job until it ends. Wait, or run: scontrol requeue {job.id}")
