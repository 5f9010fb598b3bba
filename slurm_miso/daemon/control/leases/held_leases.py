"""Looks after the leases that have started: extends them, gives their GPUs back, and clears those that end early."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from slurm_miso.daemon.control.leases import lease_setbacks
from slurm_miso.daemon.control.leases.lenders import Stock
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import CancelLease, EditLease, Preempt, ReturnLease
from slurm_miso.model.cluster import State
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.geometry import GpuId, gpu_key
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.ledger import LeaseEntry
from slurm_miso.model.plan import Plan
from slurm_miso.model.pool import LeaseChange
from slurm_miso.model.pool_listing import Lease, LeaseStage
from slurm_miso.model.snapshot import Job, Snapshot

_REPEAT_S = 2.0  # the signal is lost if it comes before the lease's script has started
_LAST_MINUTE_S = 60.0
_UNUSABLE_FIX = "Check the GPU with nvidia-smi. If it needs a reset to change mode, dedicate it: see docs/pool.md."


def record_failures(tick: Tick) -> None:
    for lease_id, (node, index) in tick.pool.leased_gpus.items():
        report = tick.pool.reports[node, index]
        if report.state is LeaseState.UNUSABLE and (node, index) in tick.pool.gpus:
            text = f"GPU {index} of {node} cannot be borrowed: {report.note}"
            lease_setbacks.record(tick, gpu_key((node, index)), text, _UNUSABLE_FIX, lease_id=lease_id)


def follow(tick: Tick, snapshot: Snapshot, plan: Plan, stocks: Mapping[str, Stock], occupied: set[GpuId]) -> None:
    changes = {change.gpu_id: change for change in plan.lease_changes}
    jobs_on = defaultdict(list)
    for job in snapshot.jobs if tick.pool.gpus else ():
        if job.place:
            jobs_on[job.place.gpu_id].append(job)
    tenants = {it.place.gpu_id: it.job_id for it in plan.changes if it.place}
    tenants |= {gpu_id: jobs[0].id for gpu_id, jobs in jobs_on.items()}
    changes = {gpu_id: _clear_of_reservations(tick, it, tenants.get(gpu_id)) for gpu_id, it in changes.items()}
    wanted_on = {node for nodes in tick.pool.scopes.values() for node in nodes}
    useless = Counter(gpu_id[0] for gpu_id in tick.pool.leased_gpus.values() if not tick.is_in_service(gpu_id))
    for lease in (it for it in tick.pool.leases.values() if it.stage is LeaseStage.RUNNING):
        gpu_id, stock = tick.pool.leased_gpus.get(lease.id), stocks.get(lease.node)
        if not gpu_id:
            _await_report(tick, lease, stock)
        elif gpu_id in occupied:
            _amend(tick, lease, was_used=True, reason="its last job has just left")
            _set_end(tick, lease, changes.get(gpu_id), jobs_on[gpu_id])
        elif tick.pool.why_lease_ends(gpu_id):  # its node is restoring the GPU, and would be drained if it timed out
            if lease.until_s < tick.now_s + _LAST_MINUTE_S:
                _edit_end(tick, lease, tick.now_s + _LAST_MINUTE_S, "its GPU has not been restored yet")
        elif tick.pool.is_returned(lease):
            _give_back(tick, lease, _record(tick, lease).reason)
        elif not tick.is_in_service(gpu_id):
            # While this lease holds the bad GPU, Slurm must give the next one another.
            if not (stock and lease.node in wanted_on and stock.free > useless[lease.node]):
                _give_back_unused(tick, lease, "its GPU cannot be used for slices", stock, lease.node in wanted_on)
        elif (change := changes.get(gpu_id)) and change.until_s is None:
            _give_back_unused(tick, lease, change.reason, stock, _is_still_wanted(tick, lease, plan, wanted_on))
        elif change:
            _set_end(tick, lease, change, [])


def _clear_of_reservations(tick: Tick, change: LeaseChange, job_id: str | None) -> LeaseChange:
    """Slurm lets root extend a job into a reservation, so the daemon has to stop short of one itself."""
    lease = tick.pool.lease_on(change.gpu_id)
    if not (lease and job_id and change.until_s):
        return change
    closes_s = tick.calendar.window(tick.jobs[job_id], lease.node).closes_s
    return replace(change, until_s=min(change.until_s, max(closes_s - 60, lease.until_s)))


def _record(tick: Tick, lease: Lease) -> LeaseEntry:
    return tick.pool.records.get(lease.id) or LeaseEntry()


def _amend(tick: Tick, lease: Lease, **changes: object) -> None:
    tick.pool.records[lease.id] = replace(_record(tick, lease), **changes)


def _await_report(tick: Tick, lease: Lease, stock: Stock | None) -> None:
    node, record = tick.input.cluster.nodes.get(lease.node), _record(tick, lease)
    if tick.pool.is_returned(lease):  # the node has already put the GPU back
        return
    if record.unreported_s is None or (node and node.booting):
        _amend(tick, lease, unreported_s=tick.now_s)
    elif tick.now_s > record.unreported_s + tick.config.start_timeout_s:
        text = f"a lease started on {lease.node}, but the node did not report its GPU"
        fix = f"Run `slurm-miso doctor` on {lease.node}. Its configuration needs the [pool] table too."
        lease_setbacks.record(tick, lease.node, text, fix, lease_id=lease.id, free_gpus=node.gpus if node else 0)
        tick.actions.append(CancelLease(lease.id, text))


def _is_still_wanted(tick: Tick, lease: Lease, plan: Plan, wanted_on: set[str]) -> bool:
    served = _record(tick, lease).job_id
    return lease.node in wanted_on and any(it.job_id == served for it in plan.lease_requests)


def _give_back_unused(tick: Tick, lease: Lease, why: str, stock: Stock | None, is_wanted: bool) -> None:
    """Without a pause, the next lease would get the same GPU, and be of no more use than this one."""
    if stock and is_wanted and not _record(tick, lease).was_used:
        text = f"the GPU that {lease.node} last lent was of no use to the waiting jobs"
        free = stock.free + tick.is_in_service(tick.pool.leased_gpus[lease.id])
        lease_setbacks.record(tick, lease.node, text, lease_id=lease.id, free_gpus=free)
    _give_back(tick, lease, why)


def _give_back(tick: Tick, lease: Lease, why: str) -> None:
    """The ledger is stored before the signal is sent, so no job is admitted to a GPU that is on its way back."""
    returned_s = _record(tick, lease).returned_s
    if returned_s is None or tick.now_s > returned_s + _REPEAT_S:
        _amend(tick, lease, returned_s=tick.now_s, reason=why)
        tick.actions.append(ReturnLease(lease.id, why))


def _set_end(tick: Tick, lease: Lease, change: LeaseChange | None, jobs: list[Job]) -> None:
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
        _edit_end(tick, lease, until_s, why)


def _edit_end(tick: Tick, lease: Lease, until_s: float, why: str) -> None:
    """It comes first, so that no job is admitted to a lease that is too short for it."""
    tick.actions.insert(0, EditLease(lease.id, why, limit_s=until_s - (lease.start_s or tick.now_s)))


def preempt_stayers(tick: Tick, snapshot: Snapshot) -> None:
    """Under a lease that Slurm has preempted, a job that cannot save meets the fate that the site's rules give it."""
    preempted = {it.id: it for it in tick.pool.leases.values() if it.was_preempted}
    for seen in snapshot.jobs if preempted else ():
        lease = tick.pool.lease_on(seen.place.gpu_id) if seen.place else None
        job = tick.jobs[seen.id]
        if not (lease and lease.id in preempted and job.state is State.RUNNING and job.place == seen.place):
            continue
        if (since_s := _record(tick, lease).preempted_s) is None:
            _amend(tick, lease, preempted_s=(since_s := tick.now_s))
        may_save = seen.resizable and tick.now_s < since_s + tick.config.save_timeout_s
        if job.preempt_mode in ("requeue", "cancel") and not may_save and not lease.is_in_grace:
            why = f"Slurm preempted the lease of the job's GPU, job {lease.id}"
            tick.actions.append(Preempt(job, why))
            if tick.record(job).explained_run != job.run:
                tick.log_event(job, f"Preempted: {why}")
                tick.amend(job, explained_run=job.run)


def problems(tick: Tick, snapshot: Snapshot) -> Iterator[Problem]:
    for (node, index), gpu in tick.gpus.items():
        if gpu.lease and gpu.lease.state is LeaseState.STUCK:
            text = f"GPU {index} of {node} cannot be given back to Slurm: {gpu.lease.note}"
            yield Problem(text, f"On {node}, stop what holds the GPU open. The node keeps trying.", is_fatal=True)
    for job in snapshot.jobs if tick.pool.gpus else ():
        if job.place and not job.resizable and (why := tick.pool.why_lease_ends(job.place.gpu_id)):
            text = f"job {job.id} cannot be moved off {job.place.node}:{job.place.gpu}, and {why}"
            yield Problem(text, f"The node starts no job until it ends. Wait, or run: scontrol requeue {job.id}")
