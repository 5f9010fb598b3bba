"""Holds the waiting MIG jobs while slurm.conf lacks the gate, and releases them once it has been repaired.

As Slurm reads such a file, it drops the licence and the GRES from every job, and starts those jobs on any node.
"""

from collections.abc import Iterator, Set
from dataclasses import replace

from slurm_miso.daemon.control.results import Event, Reasons, Results
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import ActionPhase, Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.daemon_status import Problem

_WHY = "slurm.conf has lost slurm-miso's lines, so the job is held until an administrator has restored them"
_REPAIR = "On the controller, run `slurm-miso install --edit-slurm`, and follow the steps that it prints."


def newly_held(tick: Tick) -> list[SlurmJob]:
    """The jobs to hold now, as they will be then. A hold that somebody else has placed stays theirs."""
    if not tick.input.cluster.drift.stops_jobs:
        return []
    pending = (job for job in tick.jobs.values() if job.state is State.PENDING and not job.ticket.own)
    return [
        replace(job, ticket=replace(job.ticket, held=True, note=_WHY), stopped_by="JobHeldAdmin")
        for job in pending
        if not job.stopped_by.startswith(("JobHeld", "JobHold", "SPECIAL_EXIT", "REQUEUE_HOLD"))
        and "held" not in job.stopped_by
    ]


def hold(jobs: list[SlurmJob]) -> Results:
    for job in jobs:
        yield Update(job, "hold", _WHY, ticket=job.ticket, held=True, phase=ActionPhase.GATE)
        if not job.array:
            yield Event(job, f"Held: {_WHY}")


def release(tick: Tick, edited: Set[str]) -> Results:
    """A job is released only when it is behind the gate again. `edited` has the jobs that this tick edits already."""
    cluster = tick.input.cluster
    for job in (job for job in tick.jobs.values() if job.ticket.held and job.state is State.PENDING):
        if cluster.drift.stops_jobs:
            yield Reasons({job.id: _WHY})
        elif job.gated and cluster.gate_until_s and job.id not in edited:
            ticket = replace(job.ticket, held=False, note="")
            yield Update(job, "release", "slurm.conf has been repaired", ticket=ticket, held=False)


def problems(tick: Tick) -> Iterator[Problem]:
    drift, nodes = tick.input.cluster.drift, tick.input.cluster.nodes
    if drift.stops_jobs:
        what = "Slurm runs without" if drift.lacks_gate else "slurm.conf has lost"
        text = f"{what} the licence mig_slice or the GRES mig, so waiting MIG jobs are held"
        yield Problem(text, f"{_REPAIR} The daemon then releases them.", is_fatal=True)
        return
    if drift.lacks_submit_plugin:
        yield Problem("Slurm does not run slurm-miso's job_submit.lua, so new MIG jobs pass the gate", _REPAIR, True)
    for name in tick.config.managed.nodes:
        if name in nodes and not nodes[name].has_mig:
            yield Problem(f"Slurm has no GRES mig on {name}, so it gets no MIG job and lends no GPU", _REPAIR)
