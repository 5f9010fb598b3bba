"""Handles jobs whose program has stopped: answers wrappers that are not part of a move, and requeues parked jobs."""

from itertools import count

from slurm_miso.daemon.control.moves import instructions
from slurm_miso.daemon.control.planning import requirements
from slurm_miso.daemon.control.results import Event, Results, amend, amend_ledger
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import Requeue
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.messages import WAITING, Phase, Report, Verb

_MIN_USEFUL_RUN_S = 120  # Slurm sends --signal=USR1@60 up to a minute early
_SIGNALLED = "the job saved on an external signal"


def answer(tick: Tick) -> Results:
    moving = {leg.job_id for leg in tick.legs}
    move_ids = count(tick.next_move_id)
    for job in tick.jobs.values():
        report = tick.report(job) if job.state is State.RUNNING else None
        if not report:
            continue
        instruction = tick.record(job).instruction
        instruction = instruction if instruction and instruction.run == job.run else None
        if report.phase is Phase.PARKED and job.gated and job.batch and job.requeue:
            yield Requeue(job, f"the job has parked ({instruction.reason})" if instruction else "the job has parked")
        elif report.phase in WAITING and job.id not in moving:
            is_answered = instruction and instruction.verb is not Verb.SAVE and instruction.move > report.answered
            if not is_answered:
                yield from _answer_one(tick, job, report, next(move_ids))


def _answer_one(tick: Tick, job: SlurmJob, report: Report, move_id: int) -> Results:
    if report.phase is Phase.OUT_OF_MEMORY:
        verb, why = _after_out_of_memory(tick, job)
    else:
        verb, why = _after_save(tick, job, report)
        if verb is Verb.GO:
            yield amend(job, interrupted_run=job.run)
    yield amend_ledger(last_move=move_id)
    yield instructions.give(job, move_id, verb, why)
    yield Event(job, f"{why[0].upper()}{why[1:]}")


def _after_save(tick: Tick, job: SlurmJob, report: Report) -> tuple[Verb, str]:
    if report.move:
        return Verb.STAY, "the daemon has no record of the move, so the job keeps its slice"
    left_s, speed = requirements.time_left_s(tick, job), job.ticket.budget.relative_speed if job.ticket.budget else 1.0
    if left_s is not None and left_s / speed <= _MIN_USEFUL_RUN_S:
        return Verb.STOP, f"{_SIGNALLED}, and its time is nearly up"
    if pinned := requirements.pinned_because(tick, job) or requirements.why_out_of_restarts(tick, job):
        return Verb.STAY, f"{_SIGNALLED}, and keeps its slice since {pinned}"
    if left_s is not None and tick.record(job).interrupted_run == job.run - 1 and job.used_s < _MIN_USEFUL_RUN_S:
        # A long --signal warning comes again at the start of every run.
        return Verb.STAY, f"{_SIGNALLED}, and keeps its slice since the previous signal has just requeued it"
    return Verb.GO, f"{_SIGNALLED}, and will be requeued with its remaining time"


def _after_out_of_memory(tick: Tick, job: SlurmJob) -> tuple[Verb, str]:
    ran_out = f"the job ran out of GPU memory on {job.place.profile if job.place else 'its slice'}"
    if job.place and job.place.shared:
        died = "the job died of a GPU error while it shared a slice under MPS"
        if pinned := requirements.why_not_requeueable(tick, job):
            return Verb.STOP, f"{died}, and is not restarted since {pinned}"
        return Verb.GO, f"{died}, and will restart from its checkpoint on a slice of its own"
    if pinned := requirements.why_not_requeueable(tick, job):
        advice = "Ask for more memory, as in --gres=mig:40gb"
        if job.ticket.below_request:
            advice = "That slice was slurm-miso's choice: submit the job again, and it gets a larger one"
        return Verb.STOP, f"{ran_out}, and is not restarted since {pinned}. {advice}"
    floor, nodes = requirements.floor(tick, job, routed_sizes={}), requirements.Eligibility(tick).nodes(job)
    models = (model for node, models in tick.models_on.items() if nodes is None or node in nodes for model in models)
    if not tick.record(job).knowledge.failed_mib or not any(floor.smallest(model) for model in models):
        return Verb.STOP, f"{ran_out}, and no slice has more. Use a smaller batch or model"
    return Verb.GO, f"{ran_out}, and will restart on a larger slice"
