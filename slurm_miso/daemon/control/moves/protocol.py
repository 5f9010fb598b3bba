"""The move protocol: save, go, requeue, admit. docs/architecture.md has the table of its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace

from slurm_miso.daemon.control.gate import admission, refused_edits
from slurm_miso.daemon.control.learning.measurements import LONGEST_RESTART_S
from slurm_miso.daemon.control.planning import budget, requirements
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.slurm_rules import timing
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuId
from slurm_miso.model.ledger import Leg, Move
from slurm_miso.model.messages import Phase, Verb
from slurm_miso.model.plan import Change

_MAX_BACKOFF = 6  # how many times the pause after a failed save may double
_MIN_REFUND_S = 10.0  # each refund costs a Slurm update, so smaller ones wait until the limit has to rise


def begin(tick: Tick, changes: Sequence[Change], capacity: Capacity) -> None:
    for group in by_shared_gpu(legs_of(tick, changes)):
        move = Move(tick.new_move_id(), tick.now_s, group)
        for job, leg in _running(tick, move):
            # The wrapper's timeout is longer than the daemon's, so that it is the daemon that cancels a move.
            tick.order(job, move.id, Verb.SAVE, _destination(leg), 2 * tick.config.save_timeout_s)
            tick.amend(job, saves_ordered=tick.record(job).saves_ordered + 1)
            tick.log_event(job, f"Asked to save, {_destination(leg)}")
        if unfinished := _advanced(tick, move, capacity):
            tick.moves.append(unfinished)


def advance(tick: Tick, capacity: Capacity) -> None:
    tick.moves = [unfinished for move in tick.moves if (unfinished := _advanced(tick, move, capacity))]
    for job in tick.jobs.values():
        if job.state is State.RUNNING and tick.record(job).saves_ordered:
            _refund_stall(tick, job)


def legs_of(tick: Tick, changes: Sequence[Change]) -> list[Leg]:
    return [Leg(c.job_id, tick.jobs[c.job_id].run, tick.jobs[c.job_id].place, c.place, c.reason) for c in changes]


def gpus_of(legs: Sequence[Leg]) -> set[GpuId]:
    return {place.gpu_id for leg in legs for place in (leg.source, leg.target) if place}


def by_shared_gpu(legs: Sequence[Leg]) -> list[tuple[Leg, ...]]:
    groups: list[tuple[set[GpuId], tuple[Leg, ...]]] = []
    for leg in legs:
        gpus = gpus_of([leg])
        joined = [group for group in groups if group[0] & gpus]
        groups = [group for group in groups if not group[0] & gpus]
        groups.append((gpus.union(*(g for g, _ in joined)), (*(old for _, olds in joined for old in olds), leg)))
    return [members for _, members in groups]


def _destination(leg: Leg) -> str:
    return f"to move to {leg.target}: {leg.reason}" if leg.target else f"to wait in the queue: {leg.reason}"


def _running(tick: Tick, move: Move) -> list[tuple[SlurmJob, Leg]]:
    """The move's jobs that are still running on their old slices."""
    pairs = ((tick.jobs[leg.job_id], leg) for leg in move.legs if leg.source and leg.job_id in tick.jobs)
    return [(job, leg) for job, leg in pairs if job.run == leg.run and job.state in (State.RUNNING, State.PAUSED)]


def _advanced(tick: Tick, move: Move, capacity: Capacity) -> Move | None:
    """Takes the move's next step. Returns None once the move has ended."""
    if move.going_s is not None:
        return _after_go(tick, move, move.going_s, capacity)
    if obstacle := _obstacle(tick, move):
        _call_off(tick, move, obstacle)
        return None
    if not all(_has_saved(tick, job, move) for job, _ in _running(tick, move)):
        return move
    for job, leg in _running(tick, move):
        tick.order(job, move.id, Verb.GO, _destination(leg))
    return _after_go(tick, replace(move, going_s=tick.now_s), tick.now_s, capacity)


def _has_saved(tick: Tick, job: SlurmJob, move: Move) -> bool:
    report = tick.report(job)
    return bool(report and (report.phase, report.move) == (Phase.SAVED, move.id))


def _has_given_up(tick: Tick, job: SlurmJob, move: Move) -> bool:
    report = tick.report(job)
    if not report:
        return False
    carried_on = report.phase is Phase.RUNNING and report.move >= move.id
    has_stopped = report.phase in (Phase.ENDED, Phase.OUT_OF_MEMORY, Phase.PREEMPTED)
    return carried_on or has_stopped or bool(report.pinned_because)


def _obstacle(tick: Tick, move: Move) -> str:
    """Why a move cannot continue while its jobs are saving, or an empty string if it can."""
    running = {job.id for job, _ in _running(tick, move)}
    late = tick.now_s > move.began_s + tick.config.save_timeout_s
    for leg in move.legs:
        job = tick.jobs.get(leg.job_id)
        if not job or (leg.source and job.id not in running):
            return f"job {leg.job_id} has ended or been requeued"
        if not leg.source:
            if not job.waiting or admission.stopped_by(tick, job) or refused_edits.why_set_aside(tick, job):
                return f"job {job.id} is no longer waiting for a slice"
        elif job.state is State.PAUSED:
            return f"job {job.id} was suspended"
        elif _has_given_up(tick, job, move):
            return f"job {job.id} cannot save now"
        elif late and not _has_saved(tick, job, move):
            return f"job {job.id} did not save within {tick.config.save_timeout_s:g} s"
        if leg.target and not tick.is_in_service(leg.target.gpu_id):
            return f"GPU {leg.target.gpu} of {leg.target.node} is out of service"
        if leg.target and not timing.finishes_in_time(tick, job, leg.target):
            return f"on its new slice, job {job.id} could not finish before its deadline or a reservation"
    return ""


def _call_off(tick: Tick, move: Move, why: str) -> None:
    late = tick.now_s > move.began_s + tick.config.save_timeout_s
    for job, _ in _running(tick, move):
        tick.order(job, move.id, Verb.STAY, why)
        tick.log_event(job, f"The move was called off, and the job keeps its slice: {why}")
        if _has_saved(tick, job, move):
            if (report := tick.report(job)) and report.stalled_s is None:  # an older wrapper, so we estimate the loss
                _refund(tick, job, tick.now_s - move.began_s + requirements.restart_s(tick, job))
        elif late or _has_given_up(tick, job, move):
            failed_saves = tick.record(job).failed_saves
            rest_s = tick.config.retry_s * 2 ** min(failed_saves, _MAX_BACKOFF)
            tick.amend(job, failed_saves=failed_saves + 1, backoff_until_s=tick.now_s + rest_s)


def _refund_stall(tick: Tick, job: SlurmJob) -> None:
    """Gives back the time that a called-off move has cost, even while the job's slow save is still going on."""
    report, record = tick.report(job), tick.record(job)
    if not (report and report.stalled_s and report.phase is Phase.RUNNING):
        return
    # The report is untrusted, so the refund is capped for each save that the daemon ordered.
    owed_s = min(report.stalled_s, record.saves_ordered * LONGEST_RESTART_S) - record.refunded_s
    if owed_s >= _MIN_REFUND_S or math.ceil((record.refunded_s + owed_s) / 60) > math.ceil(record.refunded_s / 60):
        _refund(tick, job, owed_s)


def _refund(tick: Tick, job: SlurmJob, lost_s: float) -> None:
    refunded_s, cap_s = tick.record(job).refunded_s, budget.max_time_s(job, tick.input.cluster.max_time_s)
    if job.place and (closes_s := timing.closes_s(tick, job, job.place.node)) < math.inf:
        cap_s = min(cap_s or 2**31, max(60, 60 * int((closes_s - tick.now_s + job.used_s) // 60)))
    allowed = budget.extended(job, lost_s, cap_s, refunded_s)
    if allowed and job.ticket.budget and job.limit_s:
        tick.amend(job, refunded_s=refunded_s + lost_s)
        limit_s = job.limit_s + allowed.limit_s - job.ticket.budget.limit_s
        ticket = replace(job.ticket, budget=allowed)
        tick.actions.append(
            Update(
                job,
                "extend",
                "to refund the time lost to a move that was called off",
                ticket=ticket,
                limit_s=limit_s,
                in_comment=job.ticket_in_comment,
            )
        )


def _after_go(tick: Tick, move: Move, going_s: float, capacity: Capacity) -> Move | None:
    """After "go", the move only reserves places for its jobs.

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
        if not job:
            continue
        if job.id in leaving or job.state is State.COMPLETING:
            legs.append(leg)
        elif (
            leg.target and job.waiting and job.run <= leg.run + bool(leg.source) and not admission.stopped_by(tick, job)
        ):
            if _is_refused(tick, job, going_s) or not timing.finishes_in_time(tick, job, leg.target):
                continue
            if admission.may_start(tick, job, leg.target.node) and capacity.claim(job, leg.target):
                admission.admit(tick, job, leg.target, leg.reason)
            legs.append(leg)  # until Slurm shows the admission
    return replace(move, legs=tuple(legs)) if legs else None


def _is_refused(tick: Tick, job: SlurmJob, going_s: float) -> bool:
    """Whether the job was admitted in this move but is back at the gate. The next plan then places it."""
    admitted_s = tick.record(job).admitted_s
    return admitted_s is not None and admitted_s >= going_s
