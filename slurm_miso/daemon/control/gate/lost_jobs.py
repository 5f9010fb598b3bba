"""Requeues the jobs that Slurm shows as running, and whose script their node does not have. See node/lost_jobs.py."""

from collections.abc import Iterator

from slurm_miso.daemon.control.results import Event, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import CancelLease, Preempt, Requeue
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.pool_listing import LeaseStage


def recover(tick: Tick) -> Results:
    for job, node in _lost(tick):
        why = f"Slurm shows the job as running, but {node} has no process of it"
        yield Requeue(job, why) if job.requeue else Preempt(job, why)
        if tick.record(job).failed_run != job.run:
            yield Event(job, f"{'Requeued' if job.requeue else 'Cancelled, since it cannot be requeued'}: {why}")
            yield amend(job, failed_run=job.run, failed_starts=tick.record(job).failed_starts + 1)
    for report in tick.input.nodes.values():
        for lease_id, _ in report.lost:
            lease = tick.pool.leases.get(lease_id)
            if lease and lease.stage is LeaseStage.RUNNING and tick.pool.is_returned(lease):
                yield CancelLease(lease.id, "it has no script that could give its GPU back")


def problems(tick: Tick) -> Iterator[Problem]:
    for job, node in _lost(tick):
        text = f"job {job.id} is running in Slurm, but {node} has no process of it"
        yield Problem(text, f"The daemon requeues it. If this stays, run: scontrol requeue {job.id}")


def _lost(tick: Tick) -> Iterator[tuple[SlurmJob, str]]:
    for report in tick.input.nodes.values():
        for job_id, run in report.lost:
            job = tick.jobs.get(job_id)
            # A node's report may be old, and Slurm reuses ids, so the job must be one that was sent there.
            if job and job.place and (job.state, job.run, job.place.node) == (State.RUNNING, run, report.node):
                yield job, report.node
