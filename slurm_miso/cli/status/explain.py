"""`slurm-miso explain`: why a job is waiting or has its size, when it may start, and how it ended."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.cli.status.facts import JobStatus, gather
from slurm_miso.cli.status.render import clock, describe_lease
from slurm_miso.cli.status.whole_gpu import WholeGpu
from slurm_miso.config import Config
from slurm_miso.daemon.control.moves.interruptions import REQUEUED
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.daemon_status import Event, EventLog, LeaseStatus
from slurm_miso.model.endings import ENDED, Ending
from slurm_miso.spool.layout import Spool

_TASKS_NAMED = 5
_SAME_EVENT_S = 60
_NO_ESTIMATE_YET = (
    "Estimated start: not published. Under PrivateData=jobs, only a job's owner gets one, "
    "and only once a job of theirs has run on a GPU node."
)


@dataclass(frozen=True)
class Explanation:
    job_id: str
    asked: str | None
    now: JobStatus | None  # None once the job has left the queue
    events: tuple[Event, ...]
    warnings: list[str]
    ending: str | None = None  # how the job ended, if it has and that is known
    lease: LeaseStatus | None = None  # the lease that the job runs under or waits for; or the job itself, if it is one
    whole_gpu: WholeGpu | None = None  # for a job that asked for one GPU, and has no slice
    is_published: bool = True  # whether the reader gets the daemon's view of this job


def check_job_id(job_id: str) -> str:
    if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", job_id):
        raise MisoError(f"{job_id!r} is not a job id. Give one such as 1234, or 1234_5 for a task of an array.")
    return job_id


def explain(
    config: Config,
    jobs: Sequence[SlurmJob],
    job_id: str,
    runs: Sequence[Ending] = (),
    why_whole: Callable[[], WholeGpu | None] = lambda: None,
) -> Explanation:
    """`runs` has the job's finished runs that Slurm knows of, oldest first."""
    check_job_id(job_id)
    spool = Spool(Path(config.spool))
    job = next(iter(spool.restore_tickets([job for job in jobs if job.id == job_id])), None)
    event_log, status = spool.read_event_log(job_id), gather(config, [job] if job else [])
    if job:
        logged = event_log.events if event_log and event_log.since == job.ticket.since else ()
        events = _with_runs(logged, [run for run in runs if run.end_s >= job.ticket.since], has_ended=False)
        now = status.jobs[0]
        lease, is_published = _lease_of(now, status.leases), spool.may_read_all() or job_id in spool.views.read_jobs()
        return Explanation(job_id, _request(job), now, events, status.warnings, lease=lease, is_published=is_published)
    for lease in status.leases:
        if lease.lease_id == job_id:
            return Explanation(job_id, None, None, (), status.warnings, lease=lease)
    if not any(job.array == job_id for job in jobs) and (whole := why_whole()):
        return _with_whole_gpu(job_id, whole, event_log, runs)
    if not (event_log or any(run.asks_for_mig for run in runs)):
        raise _not_found(job_id, jobs)
    return _of_ended_job(job_id, event_log, runs, status.warnings)


def _request(job: SlurmJob) -> str:
    if job.ticket.routed:
        return f"--gres=gpu:{job.ticket.routed}:1".replace("gpu:gpu:", "gpu:")
    return f"--gres=mig:{job.ticket.request}".removesuffix(":any")


def _lease_of(job: JobStatus, leases: Sequence[LeaseStatus]) -> LeaseStatus | None:
    for lease in leases:
        if lease.for_job == job.job_id or (job.node and (lease.node, lease.gpu) == (job.node, job.gpu)):
            return lease
    return None


def _not_found(job_id: str, jobs: Sequence[SlurmJob]) -> MisoError:
    tasks = [job.id for job in jobs if job.array == job_id]
    if not tasks:
        return MisoError(f"no MIG job {job_id} is queued or has run recently. Name an array task as 1234_5.")
    more = ", ..." if len(tasks) > _TASKS_NAMED else ""
    return MisoError(f"job {job_id} is an array. Name one task: {', '.join(tasks[:_TASKS_NAMED])}{more}")


def _with_whole_gpu(job_id: str, whole: WholeGpu, event_log: EventLog | None, runs: Sequence[Ending]) -> Explanation:
    events = tuple(it for it in event_log.events if not it.text.startswith(ENDED)) if event_log else ()
    ending = str(runs[-1]) if runs and runs[-1].is_final and whole.state not in ("PENDING", "RUNNING") else None
    return Explanation(job_id, "--gres=gpu:1", None, events, [], ending, whole_gpu=whole)


def _of_ended_job(job_id: str, log: EventLog | None, runs: Sequence[Ending], warnings: list[str]) -> Explanation:
    logged, since_s = (log.events, log.since) if log else ((), 0)
    events = _with_runs(logged, [run for run in runs if run.end_s >= since_s], has_ended=True)
    last = events[-1].text if events else ""
    ending = last.removeprefix(f"{ENDED}: ") if last.startswith(ENDED) else None
    return Explanation(job_id, None, None, events, warnings, ending)


def _with_runs(logged: Sequence[Event], runs: Sequence[Ending], *, has_ended: bool) -> tuple[Event, ...]:
    """Slurm's own record of a run's end replaces the daemon's guess, and stands in for what the daemon has missed."""
    last = runs[-1] if has_ended and runs and runs[-1].is_final else None
    events = list(logged)
    for run in (run for run in runs if run is not last and run.state in ("PREEMPTED", "NODE_FAIL")):
        guesses = [it for it in events if it.text.startswith(REQUEUED) and abs(it.at_s - run.end_s) < _SAME_EVENT_S]
        if guess := min((it for it in guesses if it in logged), key=lambda it: abs(it.at_s - run.end_s), default=None):
            events.remove(guess)
        events.append(Event(guess.at_s if guess else run.end_s, f"{REQUEUED}: {run}"))
    events.sort(key=lambda it: it.at_s)
    if last:
        return (*(it for it in events if not it.text.startswith(ENDED)), Event(last.end_s, f"{ENDED}: {last}"))
    return tuple(sorted(events, key=lambda it: has_ended and it.text.startswith(ENDED)))


def as_lines(found: Explanation) -> list[str]:
    if found.now:
        lines = _of_queued_job(found, found.now)
    elif found.whole_gpu:
        lines = _of_whole_gpu_job(found, found.whole_gpu)
    elif found.lease:
        lines = [f"Job {found.job_id} is a lease, which borrows a GPU for slices: {describe_lease(found.lease)}."]
    elif found.ending:
        lines = [f"Job {found.job_id} has ended: {found.ending}."]
    else:
        lines = [f"Job {found.job_id} has left the queue, and Slurm no longer says how it ended. See its log."]
    lines += [f"  {clock(it.at_s, '%b %d %H:%M:%S')}  {it.text}" for it in found.events]
    return lines + [f"warning: {text}" for text in found.warnings]


def _of_whole_gpu_job(found: Explanation, whole: WholeGpu) -> list[str]:
    standing = f"has ended: {found.ending}" if found.ending else f"is {whole.state}" if whole.state else "has ended"
    verb = {"PENDING": "waits for", "RUNNING": "has"}.get(whole.state, "had")
    return [f"Job {found.job_id} ({found.asked}) {standing}.", f"It {verb} a whole GPU, since {whole.why}"]


def _of_queued_job(found: Explanation, now: JobStatus) -> list[str]:
    where = f" on {now.profile}" if now.profile else ""
    if now.node:
        where += f" of {now.node} GPU {now.gpu}"
    if now.state == "GATED":
        where += " (waiting for slurm-miso to give it a slice)"
    lines = [f"Job {now.job_id} ({found.asked}) is {now.state}{where}. Restarts so far: {now.restarts}."]
    if now.reason:
        lines.append(f"Why {'it has this size' if now.profile else 'it waits'}: {now.reason}.")
    if now.start_estimate_s:
        lines.append(f"Estimated start: {clock(now.start_estimate_s)}, if the jobs ahead use their whole time limits.")
    elif now.state == "GATED" and not found.is_published:
        lines.append(_NO_ESTIMATE_YET)
    elif now.state == "GATED":
        lines.append("Estimated start: none. Slurm holds the job back, or the jobs ahead give no time to go by.")
    if found.lease:
        lines.append(f"Its GPU comes from lease {found.lease.lease_id}: {describe_lease(found.lease)}.")
    if now.batches:
        speed = f", at {now.batches_per_s:.4g} per second" if now.batches_per_s else ""
        lines.append(f"The job has done {now.batches}{f' of {now.total}' if now.total else ''} batches{speed}.")
    return lines
