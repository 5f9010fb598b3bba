"""The move protocol: save, go, requeue, admit. docs/architecture.md has the table of its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace

from slurm_miso.daemon.control.gate import admission, refused_edits
from slurm_miso.daemon.control.learning.measurements import LONGEST_RESTART_S
from slurm_miso.daemon.control.moves import instructions
from slurm_miso.daemon.control.pauses import doubling_pause_s
from slurm_miso.daemon.control.planning import budget
from slurm_miso.daemon.control.results import Event, MoveProgress, Results, amend, amend_ledger
from slurm_miso.daemon.control.slurm_rules import timing
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuId
from slurm_miso.model.ledger import Leg, Move, gpus_of
from slurm_miso.model.messages import Phase, Verb
from slurm_miso.model.plan import Change

_MAX_DOUBLINGS = 6  # of the pause after a failed save
_MIN_REFUND_S = 10.0  # each refund costs a Slurm update, so smaller ones wait until the limit has to rise


def begin(tick: Tick, changes: Sequence[Change]) -> Results:
    for move_id, group in enumerate(by_shared_gpu(legs_of(tick, changes)), start=tick.next_move_id):
        move = Move(move_id, tick.now_s, group)
        yield amend_ledger(last_move=move_id)
        for job, leg in _running(tick, move):
            # The wrapper's timeout is longer than the daemon's, so that it is the daemon that cancels a move.
            yield instructions.give(job, move.id, Verb.SAVE, _destination(leg), 2 * tick.config.save_timeout_s)
            yield amend(job, saves_asked_for=tick.record(job).saves_asked_for + 1)
            yield Event(job, f"Asked to save, {_destination(leg)}")
        yield from _next_step(tick, move)


def advance(tick: Tick) -> Results:
    for move in tick.ledger.moves:
        yield from _next_step(tick, move)


def refund_stalls(tick: Tick) -> Results:
    for job in tick.jobs.values():
        if job.state is State.RUNNING and tick.record(job).saves_asked_for:
            yield from _refund_stall(tick, job)


def legs_of(tick: Tick, changes: Sequence[Change]) -> list[Leg]:
    return [Leg(c.job_id, tick.jobs[c.job_id].run, tick.jobs[c.job_id].place, c.place, c.reason) for c in changes]


def by_shared_gpu(legs: Sequence[Leg]) -> list[tuple[Leg, ...]]:
    groups: list[tuple[set[GpuId], tuple[Leg, ...]]] = []
    for leg in legs:
        gpus = gpus_of([leg])
        joined = [group for group in groups if group[0] & gpus]
        groups = [group for group in groups if not group[0] & gpus]
        members = [member for _, theirs in joined for member in theirs]
        groups.append((gpus.union(*(theirs for theirs, _ in joined)), (*members, leg)))
    return [members for _, members in groups]


def _destination(leg: Leg) -> str:
    return f"to move to {leg.target}: {leg.reason}" if leg.target else f"to wait in the queue: {leg.reason}"


def _running(tick: Tick, move: Move) -> list[tuple[SlurmJob, Leg]]:
    """The move's jobs that are still running on their old slices."""
    pairs = ((tick.jobs[leg.job_id], leg) for leg in move.legs if leg.source and leg.job_id in tick.jobs)
    return [(job, leg) for job, leg in pairs if job.run == leg.run and job.state in (State.RUNNING, State.PAUSED)]


def _next_step(tick: Tick, move: Move) -> Results:
    if move.going_s is not None:
        yield MoveProgress(move.id, _after_go(tick, move, move.going_s))
    elif obstacle := _obstacle(tick, move):
        yield from _call_off(tick, move, obstacle)
        yield MoveProgress(move.id, None)
    elif not all(_has_saved(tick, job, move) for job, _ in _running(tick, move)):
        yield MoveProgress(move.id, move)
    else:
        for job, leg in _running(tick, move):
            yield instructions.give(job, move.id, Verb.GO, _destination(leg))
        yield MoveProgress(move.id, _after_go(tick, replace(move, going_s=tick.now_s), tick.now_s))


def _has_saved(tick: Tick, job: SlurmJob, move: Move) -> bool:
    report = tick.report(job)
    return bool(report and (report.phase, report.move) == (Phase.SAVED, move.id))


def _has_given_up(tick: Tick, job: SlurmJob, move: Move) -> bool:
    report = tick.report(job)
    if not report:
        return False
    carried_on = report.phase is Phase.RUNNING and report.move >= move.id
    has_stopped = report.phase in (Phase.ENDED, Phase.OUT_OF_MEMORY, Phase.PREEMPTED, Phase.OUT_OF_TIME)
    return carried_on or has_stopped or bool(report.pinned_because)


def _obstacle(tick: Tick, move: Move) -> str:
    """Why a move cannot continue while its jobs are saving, or an empty string if it can."""
    running = {job.id for job, _ in _running(tick, move)}
    for leg in move.legs:
        job = tick.jobs.get(leg.job_id)
        if not job or (leg.source and job.id not in running):
            return f"job {leg.job_id} has ended or been requeued"
        if leg.source:
            if why := _why_it_cannot_leave(tick, job, move):
                return why
        elif not job.waiting or admission.stopped_by(tick, job) or refused_edits.why_set_aside(tick, job):
            return f"job {job.id} is no longer waiting for a slice"
        if leg.target and not tick.is_in_service(leg.target.gpu_id):
            return f"GPU {leg.target.gpu} of {leg.target.node} is out of service"
        if leg.target and not timing.finishes_in_time(tick, job, leg.target):
            return f"on its new slice, job {job.id} could not finish before its deadline or a reservation"
    return ""


def _why_it_cannot_leave(tick: Tick, job: SlurmJob, move: Move) -> str:
    if job.state is State.PAUSED:
        return f"job {job.id} was suspended"
    if _has_given_up(tick, job, move):
        return f"job {job.id} cannot save now"
    if tick.now_s > move.began_s + tick.config.save_timeout_s and not _has_saved(tick, job, move):
        return f"job {job.id} did not save within {tick.config.save_timeout_s:g} s"
    return ""


def _call_off(tick: Tick, move: Move, why: str) -> Results:
    late = tick.now_s > move.began_s + tick.config.save_timeout_s
    for job, _ in _running(tick, move):
        yield instructions.give(job, move.id, Verb.STAY, why)
        yield Event(job, f"The move was called off, and the job keeps its slice: {why}")
        if not _has_saved(tick, job, move) and (late or _has_given_up(tick, job, move)):
            failed_saves = tick.record(job).failed_saves
            rest_s = doubling_pause_s(tick.config.retry_s, failed_saves, _MAX_DOUBLINGS)
            yield amend(job, failed_saves=failed_saves + 1, backoff_until_s=tick.now_s + rest_s)


def _refund_stall(tick: Tick, job: SlurmJob) -> Results:
    """Gives back the time that a called-off move has cost, even while the job's slow save is still going on."""
    report, record = tick.report(job), tick.record(job)
    if not (report and report.stalled_s and report.phase is Phase.RUNNING):
        return
    # The report is untrusted, so the refund is capped for each save that the daemon asked for.
    owed_s = min(report.stalled_s, record.saves_asked_for * LONGEST_RESTART_S) - record.refunded_s
    if owed_s >= _MIN_REFUND_S or math.ceil((record.refunded_s + owed_s) / 60) > math.ceil(record.refunded_s / 60):
        yield from _refund(tick, job, owed_s)


def _refund(tick: Tick, job: SlurmJob, lost_s: float) -> Results:
    refunded_s, cap_s = tick.record(job).refunded_s, budget.max_time_s(job, tick.input.cluster.max_time_s)
    if job.place and (closes_s := timing.closes_s(tick, job, job.place.node)) < math.inf:
        cap_s = min(cap_s or 2**31, max(60, 60 * int((closes_s - tick.now_s + job.used_s) // 60)))
    allowed = budget.extended(job, lost_s, cap_s, refunded_s)
    if allowed and job.ticket.budget and job.limit_s:
        yield amend(job, refunded_s=refunded_s + lost_s)
        limit_s = job.limit_s + allowed.limit_s - job.ticket.budget.limit_s
        ticket = replace(job.ticket, budget=allowed)
        why = "to refund the time lost to a move that was called off"
        yield Update(job, "extend", why, ticket=ticket, limit_s=limit_s, in_comment=job.ticket_in_comment)


def _after_go(tick: Tick, move: Move, going_s: float) -> Move | None:
    """After "go", the move only reserves places for its jobs, until Slurm shows their admissions.

    Dropping it is safe, because its jobs then wait like any others.
    """
    running = _running(tick, move)
    late = tick.now_s > going_s + tick.config.save_timeout_s
    if late or any(_has_given_up(tick, job, move) for job, _ in running):
        return None
    leaving = {job.id for job, _ in running}
    legs = []
    for leg in move.legs:
        job = tick.jobs.get(leg.job_id)
        if job and (job.id in leaving or job.state is State.COMPLETING or _awaits_its_place(tick, job, leg, going_s)):
            legs.append(leg)
    return replace(move, legs=tuple(legs)) if legs else None


def _awaits_its_place(tick: Tick, job: SlurmJob, leg: Leg, going_s: float) -> bool:
    planned_run = leg.run + 1 if leg.source else leg.run
    if not (leg.target and job.waiting) or job.run > planned_run or admission.stopped_by(tick, job):
        return False
    return not _is_refused(tick, job, going_s) and timing.finishes_in_time(tick, job, leg.target)


def _is_refused(tick: Tick, job: SlurmJob, going_s: float) -> bool:
    """Whether the job was admitted in this move but is back at the gate. The next plan then places it."""
    admitted_s = tick.record(job).admitted_s
    return admitted_s is not None and admitted_s >= going_s
