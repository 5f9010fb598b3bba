"""Admits jobs by removing the gate's licence, and restores the licence once they run."""

import math
from dataclasses import replace

from msgspec import structs

from slurm_miso.daemon.control.gate import head_start, refused_edits, skipped_prologs
from slurm_miso.daemon.control.planning import gpu_memory
from slurm_miso.daemon.control.slurm_rules import limits, timing
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import ShutGate, Update
from slurm_miso.model.cluster import SlurmJob, SlurmNode, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.ticket import LOG_OPENED_BY_US, Assignment, as_note

_RENEW_BEFORE_S = 30 * 86400
_REQUEUE_DELAY_SLACK_S = 5
_NOTES_PER_TICK = 5
_START_S = 3  # an admitted job that nothing holds up starts within this time
# Slurm's reasons when a job waits only for its turn, or for the CPUs and RAM of other jobs.
_BEHIND_OTHERS = ("Priority", "Resources", "Nodes required", "ReqNodeNotAvail, May be reserved for other job")


def stopped_by(tick: Tick, job: SlurmJob) -> str:
    """Slurm's own reason for keeping the job pending.

    The delay after a requeue does not count, as admission lifts it.
    """
    if job.stopped_by not in ("", "BeginTime"):
        return job.stopped_by
    if job.eligible_s is not None and job.eligible_s > tick.now_s + 1 and not _delayed_by_requeue(tick, job):
        return "BeginTime"
    return tick.record(job).limited_by


def _delayed_by_requeue(tick: Tick, job: SlurmJob) -> bool:
    longest_s = tick.input.cluster.requeue_delay_s + _REQUEUE_DELAY_SLACK_S
    return job.run > 0 and job.eligible_s is not None and job.eligible_s - job.submitted_s <= longest_s


def may_start(tick: Tick, job: SlurmJob, node: str) -> bool:
    """Slurm revokes the credential of a run that starts in the clock second in which the previous run was killed."""
    return job.run == 0 or (int(tick.now_s) > job.submitted_s and not skipped_prologs.is_too_soon(tick, job, node))


def admit(tick: Tick, job: SlurmJob, place: Place, reason: str, waits_because: str = "") -> None:
    """With `waits_because`, the admission is a claim: the job cannot start yet."""
    model = tick.model_of(place)
    if not model:
        return
    if routed := tick.routed_sizes.get(job.id):
        reason = f"the job asked for one GPU; {routed.reason}"
    elif job.ticket.routed:
        reason = "the job named this size of static MIG"
    allowed = timing.budget_in(tick, job, place)
    nice = head_start.nice_for(tick, job, place, is_claim=bool(waits_because))
    own_nice = job.ticket.own_nice if nice is None else _own_nice(job)
    ticket = replace(job.ticket, assignment=Assignment(job.run, place), budget=allowed, own_nice=own_nice)
    ticket = replace(ticket, below_request=gpu_memory.is_below_request(tick, job, model, place))
    if ticket.log == LOG_OPENED_BY_US and tick.input.cluster.logs_append:
        ticket = replace(ticket, log="append")  # the site has chosen that for every job
    update = Update(
        job,
        f"{'queue for' if waits_because else 'admit to'} {place}",
        waits_because or reason,
        ticket=replace(ticket, note=waits_because or place.profile, claims=bool(waits_because)),
        gated=False,
        node=place.node,
        compute=place.billed_profile(model).compute,
        mig_type=tick.input.cluster.nodes[place.node].mig_type(place.gpu),
        limit_s=allowed.limit_s if allowed and allowed.limit_s != job.limit_s else None,
        nice=nice,
        start_now=_delayed_by_requeue(tick, job),
        in_comment=bool(waits_because) or _keeps_ticket_in_comment(tick, job, place),
    )
    tick.actions.append(update)
    tick.amend(job, admitted_s=tick.now_s, why=reason)


def _own_nice(job: SlurmJob) -> int:
    return job.nice if job.ticket.own_nice is None else job.ticket.own_nice


def _keeps_ticket_in_comment(tick: Tick, job: SlurmJob, place: Place) -> bool:
    """Usually the admission takes our text out, because a short job may end before the next tick.

    The job then starts only if its node can read the spool. So the prolog takes the text out instead if the job would
    not survive a failed start, or may just have had one.
    """
    was_moved = tick.record(job).was_told_to_go(job.run - 1)
    may_rely_on_spool = job.batch and job.requeue and (job.run == 0 or was_moved)
    return tick.needs_ticket_in_comment(place.node) or not may_rely_on_spool


def regate(job: SlurmJob, what: str, why: str) -> Update:
    own_nice = job.ticket.own_nice
    ticket = None if own_nice is None else replace(job.ticket, own_nice=None)
    return Update(job, what, why, ticket=ticket, gated=True, nice=own_nice, in_comment=job.ticket_in_comment)


def keep_closed(tick: Tick) -> None:
    until_s = tick.input.cluster.gate_until_s
    if until_s is None or until_s < tick.now_s + _RENEW_BEFORE_S:
        tick.actions.append(ShutGate("the reservation is missing" if until_s is None else "the reservation ends soon"))
    for job in tick.jobs.values():
        if job.deadline_s and job.waiting and job.gated:
            _unstretch(tick, job)
        if job.gated or job.claim or job.state is State.COMPLETING:
            continue
        if job.state is not State.PENDING:
            tick.actions.append(regate(job, "gate", "so that the job waits for a new slice if it is requeued"))
            tick.actions.extend(limits.rebilling(tick, job))
        elif not job.place:
            tick.actions.append(regate(job, "gate", "the job was requeued before its licence was restored"))
        else:
            _watch_admission(tick, job, job.place)


def _unstretch(tick: Tick, job: SlurmJob) -> None:
    """Slurm ends a pending job whose limit passes its deadline, so a limit for a small slice is taken back."""
    allowed = job.ticket.budget
    if not (allowed and job.limit_s and allowed.limit_s > 60 * math.ceil(allowed.left_s / 60) > 0):
        return
    surplus_s = allowed.limit_s - 60 * math.ceil(allowed.left_s / 60)
    if job.limit_s > surplus_s and not refused_edits.why_set_aside(tick, job):
        ticket = replace(job.ticket, budget=structs.replace(allowed, limit_s=allowed.limit_s - surplus_s))
        why = "so that the job does not miss its deadline while it waits"
        tick.actions.append(Update(job, "shorten", why, ticket=ticket, limit_s=job.limit_s - surplus_s))


def _watch_admission(tick: Tick, job: SlurmJob, place: Place) -> None:
    """The assignment stays in the ticket, in case the job starts just as it is gated again."""
    record = tick.record(job)
    node, gpu = tick.input.cluster.nodes.get(place.node), tick.gpus.get(place.gpu_id)
    if gpu and gpu.fault:
        tick.actions.append(regate(job, "withdraw its admission", f"GPU {place.gpu} of {place.node} has failed"))
        return
    if place.gpu_id in tick.pool.gpus and not tick.pool.is_borrowed(place.gpu_id):
        tick.actions.append(regate(job, "withdraw its admission", "the lease of its GPU has ended"))
        return
    if record.admitted_s is None or (node and node.booting and node.usable):  # ResumeTimeout limits a boot
        tick.amend(job, admitted_s=tick.now_s)
        return
    if tick.now_s <= record.admitted_s + _START_S and node and head_start.past_gpu_queue(tick, job, place):
        why, ticket = "a job that waits for a GPU has come before it", replace(job.ticket, own_nice=_own_nice(job))
        nice = head_start.nice_for(tick, job, place)
        tick.actions.append(Update(job, "advance", why, ticket=ticket, nice=nice, in_comment=job.ticket_in_comment))
        return
    if tick.now_s > record.admitted_s + _START_S and node and _waits_its_turn(tick, job, node):
        why = f"Slurm has other jobs to serve first on {place.node}"
        tick.actions.append(Update(job, "queue", why, ticket=replace(job.ticket, claims=True, note=why)))
        return
    late = tick.now_s > record.admitted_s + tick.config.start_timeout_s
    if late or stopped_by(tick, job):
        why = f"Slurm did not start the job on {place.node} ({job.reason})"
        tick.actions.append(regate(job, "withdraw its admission", why))
        tick.log_event(job, f"The job's admission was withdrawn: {why}")
        if late:
            avoid = {name: until_s for name, until_s in record.avoided_nodes.items() if until_s > tick.now_s}
            tick.amend(job, avoided_nodes=avoid | {place.node: tick.now_s + tick.config.retry_s})


def _waits_its_turn(tick: Tick, job: SlurmJob, node: SlurmNode) -> bool:
    """Whether other jobs in Slurm's queue explain why an admitted job has not started."""
    if not job.reason.startswith(_BEHIND_OTHERS) or "completing" in node.state.lower() or stopped_by(tick, job):
        return False
    claims = (other.claim for other in tick.jobs.values())
    return tick.config.order == "slurm" or bool(tick.input.cluster.cpu_requests) or any(claims)


def tidy_comments(tick: Tick) -> None:
    """Takes our text out of the AdminComment of running jobs that still have it, as after an upgrade.

    Only jobs whose slices exist are looked at, so the cost does not grow with the queue.
    """
    edited = {action.job.id for action in tick.actions if isinstance(action, Update)}
    for gpu_id, gpu in tick.gpus.items():
        for job_id in (name for it in gpu.slices for name in (it.job_id, *it.sharers)):
            job = tick.jobs.get(job_id or "")
            if not (job and job.ticket_in_comment and job.state is State.RUNNING and job.place) or job.id in edited:
                continue
            is_here = job.place.gpu_id == gpu_id and not tick.needs_ticket_in_comment(job.place.node)
            if is_here and not refused_edits.why_set_aside(tick, job):
                why = "to leave AdminComment to the site"
                tick.actions.append(Update(job, "tidy", why, ticket=job.ticket, in_comment=False))


def post_notes(tick: Tick) -> None:
    """Shows in squeue why jobs wait.

    Array tasks that have never run are skipped, because an update would split them from the array's record.
    """
    edited = {action.job.id for action in tick.actions if isinstance(action, Update)}
    gated = (job for job in tick.jobs.values() if job.waiting and job.gated)
    waiting = (job for job in gated if job.id not in edited and (job.run or not job.array))
    # An edit clears Slurm's reason until its next pass, so a note on the reason that we infer would never settle.
    waiting = (job for job in waiting if not (job.stopped_by and job.reason == "None"))
    notes = ((job, as_note(tick.reasons[job.id])) for job in waiting if job.id in tick.reasons)
    stale = (
        (job, note) for job, note in notes if note != job.ticket.note and not refused_edits.why_set_aside(tick, job)
    )
    for (job, note), _ in zip(stale, range(_NOTES_PER_TICK), strict=False):
        tick.actions.append(Update(job, "waits", note, ticket=replace(job.ticket, note=note)))
