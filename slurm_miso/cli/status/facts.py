"""The state of GPUs and jobs, from Slurm and the spool as they are now."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.model.cluster import SlurmJob, State, job_number
from slurm_miso.model.controls import Controls
from slurm_miso.model.daemon_status import DaemonStatus, LeaseStatus
from slurm_miso.model.geometry import GpuId, gpu_key
from slurm_miso.model.messages import GpuReport, Phase, Report, SliceState
from slurm_miso.model.views import HIDDEN_NODE
from slurm_miso.spool.files import BadMessage
from slurm_miso.spool.layout import Spool

_STALE_S = 30
_REBUILT = "its ticket in AdminComment was lost, so its request was rebuilt from its gres/mig count"
_MOVING = {
    Phase.SAVING: "SAVING",
    Phase.SAVED: "SAVED",
    Phase.PARKED: "PARKED",
    Phase.PREEMPTED: "PARKED",
    Phase.OUT_OF_TIME: "PARKED",
}


@dataclass(frozen=True)
class SliceStatus:
    profile: str
    start: int
    slots: int
    job_id: str | None
    state: str
    note: str
    sharers: tuple[str, ...]


@dataclass(frozen=True)
class GpuStatus:
    node: str
    index: int
    model: str | None
    slots: int
    slices: list[SliceStatus]
    problem: str
    drained: bool = False  # by `slurm-miso drain`
    resting: bool = False  # it has failed to make a slice, and gets no job for now
    pooled: bool = False  # it is Slurm's, except while it has a lease
    lease: LeaseStatus | None = None
    slurm_notes: tuple[str, ...] = ()  # what Slurm has drained or reserved on its node


@dataclass(frozen=True)
class JobStatus:
    job_id: str
    uid: int
    state: str
    profile: str | None
    node: str | None
    gpu: int | None
    restarts: int
    batches: int | None  # None for another user's job, whose reports are private
    total: int | None
    batches_per_s: float | None
    reason: str
    start_estimate_s: float | None = None


@dataclass(frozen=True)
class Status:
    gpus: list[GpuStatus]
    jobs: list[JobStatus]
    warnings: list[str]
    paused: bool = False
    leases: list[LeaseStatus] = field(default_factory=list)


def gather(config: Config, jobs: Sequence[SlurmJob], node_notes: Mapping[str, tuple[str, ...]] | None = None) -> Status:
    spool = Spool(Path(config.spool))
    with spool.as_service():
        daemon_status, controls = spool.read_daemon_status(), spool.read_controls()
        reported = spool.read_gpus(config.managed)
        ordered = sorted(spool.restore_tickets(jobs), key=lambda job: job_number(job.id))
        tenants = {(place.gpu_id, place.start): job.id for job in ordered if (place := job.place)}
        leases, pooled = list(daemon_status.leases if daemon_status else ()), config.pooled
        lease_on = {(it.node, it.gpu): it for it in leases}
        resting = {gpu_key(gpu_id) for gpu_id, it in reported.items() if it.fault}
        resting.update(daemon_status.resting if daemon_status else ())
        gpus = [
            replace(
                _gpu(*gpu_id, reported.get(gpu_id), tenants),
                drained=gpu_key(gpu_id) in controls.drained,
                resting=gpu_key(gpu_id) in resting,
                pooled=gpu_id in pooled,
                lease=lease_on.get(gpu_id),
                slurm_notes=(node_notes or {}).get(gpu_id[0], ()),
            )
            for gpu_id in config.managed
        ]
        warnings = [
            *_warnings(config, daemon_status),
            *(daemon_status.notices if daemon_status else ()),
            *_operator_warnings(controls),
        ]
        return Status(gpus, [_job(job, spool, daemon_status) for job in ordered], warnings, controls.paused, leases)


def _operator_warnings(controls: Controls) -> Iterator[str]:
    if controls.paused:
        yield "an operator has paused moves: new jobs start on free slices, but no running job is resized"
    for key, drain in controls.drained.items():
        yield f"an operator has drained {key.replace('/', ':')}{f': {drain.reason}' if drain.reason else ''}"


def _warnings(config: Config, daemon_status: DaemonStatus | None) -> list[str]:
    silent_s = time.time() - daemon_status.written_s if daemon_status else None
    if silent_s is not None and silent_s < _STALE_S + config.tick_s:
        return []
    since = "has never run" if silent_s is None else f"has been silent for {silent_s:.0f} s by this machine's clock"
    return [f"the daemon {since}: running jobs continue, but new jobs will not start"]


def _gpu(node: str, index: int, report: GpuReport | None, tenants: Mapping[tuple[GpuId, int], str]) -> GpuStatus:
    """`tenants` names, by a slice's GPU and start, the user's own jobs in a report that names none."""
    if not report or not report.model:
        return GpuStatus(node, index, None, 0, [], report.problem if report else "the node has not reported this GPU")
    slices = []
    for it in report.slices:
        job_id = it.job_id or (tenants.get(((node, index), it.start)) if it.state is SliceState.READY else None)
        slices.append(SliceStatus(it.profile, it.start, it.slots, job_id, it.state, it.note, it.sharers))
    problem = report.problem if report.problem == HIDDEN_NODE else ""
    return GpuStatus(node, index, report.model.name, report.model.whole.slots, slices, problem)


def _job(job: SlurmJob, spool: Spool, daemon_status: DaemonStatus | None) -> JobStatus:
    may_read = os.getuid() in (0, job.uid)
    report = _report(job, spool) if may_read else None
    current = report if report and report.run == job.run and job.state is State.RUNNING else None
    state = _state(job)
    no_batches = 0 if may_read else None
    return JobStatus(
        job_id=job.id,
        uid=job.uid,
        state=_MOVING.get(current.phase, state) if current else state,
        profile=_profile(job, spool),
        node=job.place.node if job.place else None,
        gpu=job.place.gpu if job.place else None,
        restarts=job.run,
        batches=report.batches if report else no_batches,
        total=report.total if report else None,
        batches_per_s=current.rate if current else None,
        reason=_reason(job, daemon_status),
        start_estimate_s=daemon_status.start_estimates_s.get(job.id) if daemon_status and job.waiting else None,
    )


def _profile(job: SlurmJob, spool: Spool) -> str | None:
    """Slurm's operators and coordinators may see a job that we publish nothing of. They get the size that it shows."""
    if job.place:
        return job.place.profile
    is_hidden = job.state in (State.RUNNING, State.PAUSED) and not (job.ticket_in_comment or spool.may_read_all())
    return f"{job.compute}g" if is_hidden else None


def _report(job: SlurmJob, spool: Spool) -> Report | None:
    if job.state is State.PENDING and not job.run:
        return None
    try:
        report = spool.read_report(job.uid, job.id)
    except BadMessage:
        return None
    # An older job with the same id may have left it.
    return report if report and report.since in (0, job.ticket.since) else None


def _waits(job: SlurmJob) -> bool:
    """A job that is held because slurm.conf has lost the gate has no licence to show that it waits."""
    return job.waiting or (job.state is State.PENDING and job.ticket.held)


def _state(job: SlurmJob) -> str:
    if _waits(job):
        return "GATED"
    return "STARTING" if job.state is State.PENDING else job.state.upper()


def _reason(job: SlurmJob, daemon_status: DaemonStatus | None) -> str:
    reason = daemon_status.reasons.get(job.id, "") if daemon_status else ""
    if _waits(job) and not reason:  # Slurm shows the ticket's note to those who may see the job
        reason = job.ticket.note if daemon_status and job.ticket.note else "waiting for the daemon"
    if job.ticket.rebuilt:
        return f"{reason}; {_REBUILT}" if reason else _REBUILT
    return reason
