"""Admits jobs by removing the gate's licence, and restores the licence once they run."""

from dataclasses import replace

from slurm_miso.control import budget, limits, refused_edits, requirements
from slurm_miso.control.tick import Tick
from slurm_miso.model.actions import ShutGate, Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import Verb
from slurm_miso.model.ticket import Assignment, Budget, as_note

_RENEW_BEFORE_S = 30 * 86400
_REQUEUE_DELAY_SLACK_S = 5
_AHEAD_OF_SIBLINGS = 100
_MIN_NICE = -2_147_483_645
_NOTES_PER_TICK = 5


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


def may_start(tick: Tick, job: SlurmJob) -> bool:
    """Slurm revokes the credential of a run that starts in the clock second in which the previous run was killed."""
    return job.run == 0 or int(tick.now_s) > job.submitted_s


def budget_in(tick: Tick, job: SlurmJob, place: Place) -> Budget | None:
    """The time limit that the job gets if its next run is in this place. None if it has no limit."""
    model, left_s = tick.model_of(place), requirements.time_left_s(tick, job)
    if not model or left_s is None:
        return None
    speed = budget.relative_speed(job, tick.record(job).knowledge, model, place)
    restart_s = requirements.restart_s(tick, job) if job.run or job.state is not State.PENDING else 0.0
    return budget.for_run(left_s, speed, restart_s, budget.max_time_s(job, tick.input.cluster.max_time_s))


def admit(tick: Tick, job: SlurmJob, place: Place, reason: str) -> None:
    model = tick.model_of(place)
    if not model:
        return
    if routed := tick.routed_sizes.get(job.id):
        reason = f"the job asked for one GPU; {routed.reason}"
    allowed = budget_in(tick, job, place)
    own_nice = job.nice if job.array and job.ticket.own_nice is None else job.ticket.own_nice
    assignment = Assignment(job.run, place)
    update = Update(
        job,
        f"admit to {place}",
        reason,
        ticket=replace(job.ticket, assignment=assignment, budget=allowed, own_nice=own_nice, note=place.profile),
        gated=False,
        node=place.node,
        compute=place.billed_profile(model).compute,
        mig_type=tick.input.cluster.nodes[place.node].mig_type(place.gpu),
        limit_s=allowed.limit_s if allowed and allowed.limit_s != job.limit_s else None,
        nice=_ahead_of_siblings(tick, job),
        start_now=_delayed_by_requeue(tick, job),
        in_comment=_keeps_ticket_in_comment(tick, job, place),
    )
    tick.actions.append(update)
    tick.amend(job, admitted_s=tick.now_s, why=reason)


def _keeps_ticket_in_comment(tick: Tick, job: SlurmJob, place: Place) -> bool:
    """Usually the admission takes our text out, because a short job may end before the next tick.

    The job then starts only if its node can read the spool. So the prolog takes the text out instead if the job would
    not survive a failed start, or may just have had one.
    """
    order = tick.record(job).order
    was_moved = order is not None and (order.run, order.verb) == (job.run - 1, Verb.GO)
    may_rely_on_spool = job.batch and job.requeue and (job.run == 0 or was_moved)
    return tick.needs_ticket_in_comment(place.node) or not may_rely_on_spool


def _ahead_of_siblings(tick: Tick, job: SlurmJob) -> int | None:
    """A nice value that puts the task first in its array.

    Slurm skips a task while a gated task of the same array outranks it.
    """
    if not job.array:
        return None
    behind = max(0, tick.top_gated_priority_by_array.get(job.array, 0) - job.priority)
    return max(job.nice - behind - _AHEAD_OF_SIBLINGS, _MIN_NICE)


def _regate(job: SlurmJob, what: str, why: str) -> Update:
    own_nice = job.ticket.own_nice
    ticket = None if own_nice is None else replace(job.ticket, own_nice=None)
    return Update(job, what, why, ticket=ticket, gated=True, nice=own_nice, in_comment=job.ticket_in_comment)


def keep_closed(tick: Tick) -> None:
    until_s = tick.input.cluster.gate_until_s
    if until_s is None or until_s < tick.now_s + _RENEW_BEFORE_S:
        tick.actions.append(ShutGate("the reservation is missing" if until_s is None else "the reservation ends soon"))
    for job in tick.jobs.values():
        if job.gated or job.state is State.COMPLETING:
            continue
        if job.state is not State.PENDING:
            tick.actions.append(_regate(job, "gate", "so that the job waits for a new slice if it is requeued"))
            tick.actions.extend(limits.rebilling(tick, job))
        elif not job.place:
            tick.actions.append(_regate(job, "gate", "the job was requeued before its licence was restored"))
        else:
            _watch_admission(tick, job, job.place)


def _watch_admission(tick: Tick, job: SlurmJob, place: Place) -> None:
    """The assignment stays in the ticket, in case the job starts just as it is gated again."""
    record = tick.record(job)
    node, gpu = tick.input.cluster.nodes.get(place.node), tick.gpus.get(place.gpu_id)
    if gpu and gpu.fault:
        tick.actions.append(_regate(job, "withdraw its admission", f"GPU {place.gpu} of {place.node} has failed"))
        return
    if place.gpu_id in tick.pool.gpus and not tick.pool.is_borrowed(place.gpu_id):
        tick.actions.append(_regate(job, "withdraw its admission", "the lease of its GPU has ended"))
        return
    if record.admitted_s is None or (node and node.booting and node.usable):  # ResumeTimeout limits a boot
        tick.amend(job, admitted_s=tick.now_s)
        return
    late = tick.now_s > record.admitted_s + tick.config.start_timeout_s
    if late or stopped_by(tick, job):
        why = f"Slurm did not start the job on {place.node} ({job.reason})"
        tick.actions.append(_regate(job, "withdraw its admission", why))
        tick.log_event(job, f"The job's admission was withdrawn: {why}")
        if late:
            avoid = {name: until_s for name, until_s in record.avoided_nodes.items() if until_s > tick.now_s}
            tick.amend(job, avoided_nodes=avoid | {place.node: tick.now_s + tick.config.retry_s})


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
    waiting = (job for job in tick.jobs.values() if job.waiting and job.id not in edited and (job.run or not job.array))
    notes = ((job, as_note(tick.reasons[job.id])) for job in waiting if job.id in tick.reasons)
    stale = (
        (job, note) for job, note in notes if note != job.ticket.note and not refused_edits.why_set_aside(tick, job)
    )
    for (job, note), _ in zip(stale, range(_NOTES_PER_TICK), strict=False):
        tick.actions.append(Update(job, "waits", note, ticket=replace(job.ticket, note=note)))
