"""Preempts MIG jobs for another, where Slurm cannot be left to do it.

Slurm chooses its victims by their `mig` counts. It does not know where their slices lie, so unless one of the two jobs
has most of the GPU, it could free the wrong slots. The daemon then applies the site's PreemptMode and GraceTime itself.
"""

from collections.abc import Sequence

from slurm_miso.daemon.control.moves import protocol
from slurm_miso.daemon.control.planning import requirements
from slurm_miso.daemon.control.results import Event, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import Preempt
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.ledger import gpus_of
from slurm_miso.model.messages import Phase
from slurm_miso.model.plan import Change


def carry_out(tick: Tick, job: SlurmJob, victims: Sequence[SlurmJob]) -> Results:
    """Victims that can save do so and return to the queue. The others are stopped once their grace time is over."""
    if not tick.input.may_requeue:
        return
    why = f"the site's rules let job {job.id} preempt it"
    busy = gpus_of(tick.legs)
    saving = [victim for victim in victims if _can_save(tick, victim)]
    for victim in (victim for victim in victims if victim not in saving):
        yield from _stop(tick, victim, why)
    if not any(victim.place and victim.place.gpu_id in busy for victim in saving):
        yield from protocol.begin(tick, [Change(victim.id, None, why) for victim in saving])


def _can_save(tick: Tick, job: SlurmJob) -> bool:
    """A job that has just failed to save is not asked again, or it could put its preemption off for ever."""
    report, is_in_backoff = tick.report(job), tick.now_s < tick.record(job).backoff_until_s
    is_ready = report and report.can_save and report.phase is Phase.RUNNING and not is_in_backoff
    return bool(is_ready) and not requirements.pinned_because(tick, job) and tick.record(job).preempted_s is None


def _stop(tick: Tick, job: SlurmJob, why: str) -> Results:
    grace_s, since_s = tick.input.cluster.precedence.grace_s(job), tick.record(job).preempted_s
    if since_s is None or tick.now_s > since_s + grace_s + tick.config.retry_s:  # an earlier preemptor went away
        since_s = tick.now_s
        yield amend(job, preempted_s=since_s)
        yield Event(job, f"Preempted: {why}")
        if grace_s and not tick.report(job):  # a wrapper would take the signal for `scancel`
            yield Preempt(job, why, only_warns=True)
    if tick.now_s >= since_s + grace_s:
        yield Preempt(job, why)
