"""`slurm-miso explain`: why a job is waiting or has its size, and its events so far."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.daemon_status import Event
from slurm_miso.spool.layout import Spool
from slurm_miso.status.facts import JobStatus, gather

_TASKS_NAMED = 5


@dataclass(frozen=True)
class Explanation:
    job_id: str
    asked: str | None
    now: JobStatus | None  # None once the job has left the queue
    events: tuple[Event, ...]
    warnings: list[str]


def explain(config: Config, jobs: Sequence[SlurmJob], job_id: str) -> Explanation:
    if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", job_id):
        raise MisoError(f"{job_id!r} is not a job id. Give one such as 1234, or 1234_5 for a task of an array.")
    spool = Spool(Path(config.spool))
    job = next(iter(spool.restore_tickets([job for job in jobs if job.id == job_id])), None)
    event_log = spool.read_event_log(job_id)
    if not job and not event_log:
        if tasks := [job.id for job in jobs if job.array == job_id]:
            more = ", ..." * (len(tasks) > _TASKS_NAMED)
            raise MisoError(f"job {job_id} is an array. Name one task: {', '.join(tasks[:_TASKS_NAMED])}{more}")
        raise MisoError(f"no MIG job {job_id} is queued or has run recently. Name an array task as 1234_5.")
    status = gather(config, [job] if job else [])
    events = event_log.events if event_log and (not job or event_log.since == job.ticket.since) else ()
    asked = f"--gres=mig:{job.ticket.request}".removesuffix(":any") if job else None
    return Explanation(job_id, asked, status.jobs[0] if job else None, events, status.warnings)


def as_lines(found: Explanation) -> list[str]:
    now, lines = found.now, [f"Job {found.job_id} has left the queue. See its log or sacct for how it ended."]
    if now:
        where = f" on {now.profile} of {now.node} GPU {now.gpu}" if now.profile else ""
        where += " (waiting for slurm-miso to give it a slice)" * (now.state == "GATED")
        lines = [f"Job {now.job_id} ({found.asked}) is {now.state}{where}. Restarts so far: {now.restarts}."]
        lines += [f"Why {'it has this size' if now.profile else 'it waits'}: {now.reason}."] if now.reason else []
        if now.batches:
            speed = f", at {now.batches_per_s:.4g} per second" if now.batches_per_s else ""
            lines.append(f"The job has done {now.batches}{f' of {now.total}' if now.total else ''} batches{speed}.")
    lines += [f"  {time.strftime('%b %d %H:%M:%S', time.localtime(it.at_s))}  {it.text}" for it in found.events]
    return lines + [f"warning: {text}" for text in found.warnings]
