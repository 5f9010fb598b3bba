"""Follows each job that has been given a slice in place of its GPU, and undoes that edit unless the job starts soon."""

from dataclasses import replace

from slurm_miso.daemon.control.gate import closing, head_start, refused_edits
from slurm_miso.daemon.control.gate.admission import own_nice, stopped_by
from slurm_miso.daemon.control.results import Event, Results, amend_ledger
from slurm_miso.daemon.control.routing import kinds, pauses
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import GiveBack, Requeue, Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import Place

_PATIENCE_S = 20.0  # a whole GPU may become free meanwhile
_BEFORE_THE_LIMIT_S = 15


def follow(tick: Tick) -> Results:
    for job in tick.jobs.values():
        if job.ticket.own and job.state is State.PENDING:
            yield from _follow_pending(tick, job, job.ticket.own.replaced_s)
        elif job.ticket.own and job.state is State.RUNNING:
            yield from _restore_nice(tick, job)
    yield from _forestall_timeouts(tick)


def _follow_pending(tick: Tick, job: SlurmJob, replaced_s: int) -> Results:
    place = job.ticket.place_in(job.run)
    if not place:
        yield from _give_back(job, "it has been requeued")
    elif why := _why_not_now(tick, job, place):
        yield from _give_back(job, why)
    elif tick.now_s > replaced_s + min(_PATIENCE_S, tick.config.start_timeout_s):
        yield from _give_back(job, f"Slurm did not start it on {place.node} ({job.reason})")
        yield from pauses.after_late_start(tick, place.node)
    elif head_start.past_gpu_queue(tick, job, place) and not refused_edits.why_set_aside(tick, job):
        why, ticket = "a job that waits for a GPU has come before it", replace(job.ticket, own_nice=own_nice(job))
        yield Update(job, "advance", why, ticket=ticket, nice=head_start.nice_for(tick, job, place))


def _why_not_now(tick: Tick, job: SlurmJob, place: Place) -> str:
    if not tick.config.routes:
        return "routing has been turned off"
    if tick.input.cluster.drift.stops_jobs:
        return "slurm.conf has lost slurm-miso's lines"
    if job.id in tick.input.one_gpu.opted_out:
        return "its owner has asked for a whole GPU"
    if reason := stopped_by(tick, job):
        return f"Slurm is keeping it pending ({reason})"
    return closing.why_place_is_lost(tick, place)


def _give_back(job: SlurmJob, why: str) -> Results:
    yield GiveBack(job, why)
    yield Event(job, f"The job has its own request back, since {why}")


def _forestall_timeouts(tick: Tick) -> Results:
    """The node would run such a job again too, but by then Slurm has failed the dependants of its array."""
    running = (job for job in tick.jobs.values() if job.ticket.own and job.state is State.RUNNING)
    late = [job for job in running if job.limit_s and job.used_s > job.limit_s - _BEFORE_THE_LIMIT_S]
    for job in late:
        yield Requeue(job, "it is about to reach its time limit on a slice")
        yield Event(job, "The job was about to reach its time limit on a slice, and is run again on a whole GPU")
    if late:
        yield amend_ledger(history=kinds.with_failures(tick.ledger.history, late))


def _restore_nice(tick: Tick, job: SlurmJob) -> Results:
    nice = job.ticket.own_nice
    if nice is not None and not refused_edits.why_set_aside(tick, job):
        ticket = replace(job.ticket, own_nice=None)
        yield Update(job, "restore its nice value", "it has started", ticket=ticket, nice=nice, in_comment=False)
