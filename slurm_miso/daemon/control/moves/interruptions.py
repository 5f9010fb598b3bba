"""Logs each requeue that slurm-miso did not ask for. slurmctld keeps no cause, so it is inferred from what is seen."""

from slurm_miso.daemon.control.results import Event, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.messages import Phase

REQUEUED = "Slurm requeued the job"


def explain(tick: Tick) -> Results:
    for job_id, known in tick.ledger.jobs.items():
        job = tick.jobs[job_id]
        if known.run is None or known.explained_run == known.run:
            continue
        if job.run == known.run:
            if (report := tick.report(job)) and report.phase is Phase.PREEMPTED:
                yield Event(job, "Preempted: the job used its grace time to stop")
                yield amend(job, explained_run=known.run)
            elif report and report.phase is Phase.OUT_OF_TIME:  # the wrapper's notice tells the rest
                yield amend(job, explained_run=known.run)
            continue
        if not known.was_requeued_by_us(known.run):
            yield Event(job, f"{REQUEUED}: {_cause(tick, job)}")
        yield amend(job, explained_run=known.run)


def _cause(tick: Tick, job: SlurmJob) -> str:
    assignment = job.ticket.assignment
    node = tick.input.cluster.nodes.get(assignment.place.node) if assignment else None
    if node and ("down" in node.state.lower().split("+") or "not_responding" in node.state.lower()):
        return f"its node, {node.name}, failed"
    if job.preempt_mode == "requeue":
        return "most likely it was preempted, though `scontrol requeue` looks the same"
    if job.ticket.own:
        return "most likely it failed on its slice, though `scontrol requeue` looks the same"
    return "someone ran `scontrol requeue`, or its node restarted"
