"""Renders `status` for a terminal: a bar of slices for each GPU, and a row for each job."""

import pwd
import zlib
from functools import cache

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from slurm_miso.status.facts import GpuStatus, JobStatus, SliceStatus, Status

_BAR_COLUMNS = 48
_WAITING_SHOWN = 30
_COLOURS = ("cyan", "green", "yellow", "magenta", "bright_blue", "bright_cyan")


def render(status: Status) -> RenderableType:
    gpus = Table("GPU", "Model", "Slices (job size)", box=None, pad_edge=False)
    gpus.columns[0].no_wrap = gpus.columns[1].no_wrap = True
    gpus.columns[2].min_width = _BAR_COLUMNS
    for gpu in status.gpus:
        gpus.add_row(Text(f"{gpu.node}:{gpu.index}"), Text(gpu.model or "?"), Text(gpu.problem) or _bar(gpu))
    notes = [f"{gpu.node}:{gpu.index}: {it.note}" for gpu in status.gpus for it in gpu.slices if it.note]
    warnings = [Text(f"warning: {text}", "red") for text in (*notes, *status.warnings)]
    return Group(gpus, Text(), *_jobs(status.jobs), *warnings)


def _jobs(jobs: list[JobStatus]) -> list[RenderableType]:
    if not jobs:
        return [Text("No MIG jobs.")]
    table = Table("Job", "User", "State", "Slice", "Restarts", "Batches", "Why", box=None, pad_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    waiting = [job for job in jobs if job.state == "GATED"]
    for job in [*(job for job in jobs if job.state != "GATED"), *waiting[:_WAITING_SHOWN]]:
        cells = job.job_id, _user(job.uid), job.state, job.profile or "-", str(job.restarts), batches(job), job.reason
        table.add_row(*map(Text, cells))
    hidden = len(waiting) - _WAITING_SHOWN
    return [table, Text(f"and {hidden} more waiting jobs; --json lists them all")] if hidden > 0 else [table]


def batches(job: JobStatus) -> str:
    return "-" if not job.batches else f"{job.batches}/{job.total}" if job.total else str(job.batches)


@cache
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _bar(gpu: GpuStatus) -> Text:
    bar, width = Text(), _BAR_COLUMNS // gpu.slots
    for found in gpu.slices:
        bar.append("." * (found.start * width - len(bar)), "dim")
        room = found.slots * width - 2
        bar.append(f"[{_label(found, room):^{room}}]", _style(found))
    return bar.append("." * (gpu.slots * width - len(bar)), "dim")


def _label(found: SliceStatus, room: int) -> str:
    name = found.job_id if found.state == "ready" and found.job_id else found.state
    name = "+".join([name, *found.sharers])
    choices = f"{name} {found.profile}", f"{name} {found.profile.partition('.')[0]}", name
    return next((text for text in choices if len(text) <= room), name[-room:] if name == found.job_id else name[:room])


def _style(found: SliceStatus) -> str:
    if found.state != "ready":
        return "white on red"
    return f"black on {_COLOURS[zlib.crc32(str(found.job_id).encode()) % len(_COLOURS)]}"
