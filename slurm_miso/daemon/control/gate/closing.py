"""Keeps the gate shut: gates jobs again once they run, and withdraws admissions that lead to no start."""

from dataclasses import replace

from msgspec import structs

from slurm_miso.daemon.control.gate import head_start, refused_edits
from slurm_miso.daemon.control.gate.admission import own_nice, regate, stopped_by
from slurm_miso.daemon.control.results import Event, Results, amend
from slurm_miso.daemon.control.slurm_rules import limits
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import ShutGate, Update
from slurm_miso.model.cluster import SlurmJob, SlurmNode, State
from slurm_miso.model.geometry import Place
from slurm_miso.policies.queue import whole_minutes_s

_RENEW_BEFORE_S = 30 * 86400
_START_S = 3  # an admitted job that nothing holds up starts within this time
# Slurm's reasons when a job waits only for its turn, or for the CPUs and RAM of other jobs.
_BEHIND_OTHERS = ("Priority", "Resources", "Nodes required", "ReqNodeNotAvail, May be reserved for other job")


def keep_closed(tick: Tick) -> Results:
    until_s = tick.input.cluster.gate_until_s
    if until_s is None and tick.input.cluster.drift.lacks_gate:  # Slurm would refuse each of these edits
        return
    if until_s is None or until_s < tick.now_s + _RENEW_BEFORE_S:
        yield ShutGate("the reservation is missing" if until_s is None else "the reservation ends soon")
    for job in tick.jobs.values():
        if job.ticket.own:  # it is never gated: see routing/undoing.py
            continue
        if job.deadline_s and job.waiting and job.gated:
            yield from _unstretch(tick, job)
        if job.gated or job.claim or job.state is State.COMPLETING:
            continue
        if job.state is not State.PENDING:
            yield regate(job, "gate", "so that the job waits for a new slice if it is requeued")
            yield from limits.rebilling(tick, job)
        elif not job.place:
            yield regate(job, "gate", "the job was requeued before its licence was restored")
        else:
            yield from _watch_admission(tick, job, job.place)


def _unstretch(tick: Tick, job: SlurmJob) -> Results:
    """Slurm ends a pending job whose limit passes its deadline, so a limit for a small slice is taken back."""
    allowed = job.ticket.budget
    if not (allowed and job.limit_s and allowed.limit_s > whole_minutes_s(allowed.left_s) > 0):
        return
    surplus_s = allowed.limit_s - whole_minutes_s(allowed.left_s)
    if job.limit_s > surplus_s and not refused_edits.why_set_aside(tick, job):
        ticket = replace(job.ticket, budget=structs.replace(allowed, limit_s=allowed.limit_s - surplus_s))
        why = "so that the job does not miss its deadline while it waits"
        yield Update(job, "shorten", why, ticket=ticket, limit_s=job.limit_s - surplus_s)


def _watch_admission(tick: Tick, job: SlurmJob, place: Place) -> Results:
    """The assignment stays in the ticket, in case the job starts just as it is gated again."""
    admitted_s, node = tick.record(job).admitted_s, tick.input.cluster.nodes.get(place.node)
    if why := why_place_is_lost(tick, place):
        yield regate(job, "withdraw its admission", why)
    elif admitted_s is None or (node and node.booting and node.usable):  # ResumeTimeout limits a boot
        yield amend(job, admitted_s=tick.now_s)
    elif tick.now_s <= admitted_s + _START_S and node and head_start.past_gpu_queue(tick, job, place):
        why, ticket = "a job that waits for a GPU has come before it", replace(job.ticket, own_nice=own_nice(job))
        nice = head_start.nice_for(tick, job, place)
        yield Update(job, "advance", why, ticket=ticket, nice=nice, in_comment=job.ticket_in_comment)
    elif tick.now_s > admitted_s + _START_S and node and _waits_its_turn(tick, job, node):
        why = f"Slurm has other jobs to serve first on {place.node}"
        yield Update(job, "queue", why, ticket=replace(job.ticket, claims=True, note=why))
    elif tick.now_s > admitted_s + tick.config.start_timeout_s:
        yield from _withdraw_unstarted(job, place)
        avoided = {name: until_s for name, until_s in tick.record(job).avoided_nodes.items() if until_s > tick.now_s}
        yield amend(job, avoided_nodes=avoided | {place.node: tick.now_s + tick.config.retry_s})
    elif stopped_by(tick, job):
        yield from _withdraw_unstarted(job, place)


def why_place_is_lost(tick: Tick, place: Place) -> str:
    gpu = tick.gpus.get(place.gpu_id)
    if gpu and gpu.fault:
        return f"GPU {place.gpu} of {place.node} has failed"
    if place.gpu_id in tick.pool.gpus and not tick.pool.is_borrowed(place.gpu_id):
        return "the lease of its GPU has ended"
    return ""


def _withdraw_unstarted(job: SlurmJob, place: Place) -> Results:
    why = f"Slurm did not start the job on {place.node} ({job.reason})"
    yield regate(job, "withdraw its admission", why)
    yield Event(job, f"The job's admission was withdrawn: {why}")


def _waits_its_turn(tick: Tick, job: SlurmJob, node: SlurmNode) -> bool:
    """Whether other jobs in Slurm's queue explain why an admitted job has not started."""
    if not job.reason.startswith(_BEHIND_OTHERS) or "completing" in node.state.lower() or stopped_by(tick, job):
        return False
    claims = (other.claim for other in tick.jobs.values())
    return tick.config.order == "slurm" or bool(tick.input.cluster.cpu_requests) or any(claims)
