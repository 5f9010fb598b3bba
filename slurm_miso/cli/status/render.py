"""Renders `status` for a terminal: a bar of slices for each GPU, and a row for each job."""

import pwd
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from slurm_miso.cli.status.facts import GpuStatus, JobStatus, SliceStatus, Status
from slurm_miso.model.daemon_status import LeaseStatus
from slurm_miso.model.views import HIDDEN_NODE

_BAR_COLUMNS = 48
_WAITING_SHOWN, _LEASES_SHOWN = 30, 5
_COLOURS = ("cyan", "green", "yellow", "magenta", "bright_blue", "bright_cyan")


def render(status: Status) -> RenderableType:
    has_states = any(map(_state, status.gpus))
    gpus = Table("GPU", "Model", "Slices (job size)", box=None, pad_edge=False)
    if has_states:
        gpus.add_column("State")
    gpus.columns[0].no_wrap = gpus.columns[1].no_wrap = True
    gpus.columns[2].min_width = _BAR_COLUMNS
    for gpu in status.gpus:
        cells = [Text(f"{gpu.node}:{gpu.index}"), Text(gpu.model or "?"), Text(gpu.problem) or _bar(gpu)]
        if has_states:
            cells.append(Text(_state(gpu)))
        gpus.add_row(*cells)
    notes = [f"{gpu.node}:{gpu.index}: {it.note}" for gpu in status.gpus for it in gpu.slices if it.note]
    warnings = [Text(f"warning: {text}", "red") for text in (*notes, *status.warnings)]
    return Group(gpus, *map(Text, _below_gpus(status)), Text(), *_jobs(status.jobs), *warnings)


def clock(at_s: float, layout: str = "%b %d %H:%M") -> str:
    return time.strftime(layout, time.localtime(at_s))


def describe_lease(lease: LeaseStatus) -> str:
    if lease.state == "unusable":  # the reason says why the lease is there, and not what is wrong with the GPU
        return f"on a GPU that takes no new job for now ({lease.reason})"
    when = ""
    if lease.state == "waiting" and lease.start_s:
        when = f", and Slurm expects to start it at {clock(lease.start_s)}"
    elif lease.state == "borrowed" and lease.until_s:
        when = f" until {clock(lease.until_s)}"
    return f"{lease.state}{when}, because {lease.reason}"


def _state(gpu: GpuStatus) -> str:
    parts = []
    if gpu.lease:
        parts.append(f"lease {gpu.lease.lease_id} {describe_lease(gpu.lease)}")
    elif gpu.pooled and gpu.problem != HIDDEN_NODE:
        parts.append("Slurm's")
    if gpu.drained:
        parts.append("drained")
    if gpu.resting:
        parts.append("resting after a failure")
    return "; ".join(parts)


def _below_gpus(status: Status) -> Iterator[str]:
    nodes_by_note = defaultdict(list)
    for node, notes in {gpu.node: gpu.slurm_notes for gpu in status.gpus}.items():
        for note in notes:
            nodes_by_note[note].append(node)
    yield from (f"{','.join(nodes)}: {note}" for note, nodes in nodes_by_note.items())
    coming = [it for it in status.leases if it.gpu is None and it.state != "returning"]
    yield from (f"Lease {it.lease_id} is {describe_lease(it)}." for it in coming[:_LEASES_SHOWN])
    if len(coming) > _LEASES_SHOWN:
        yield f"and {len(coming) - _LEASES_SHOWN} more waiting leases"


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
    if gpu.pooled and not gpu.lease and not gpu.slices:
        return Text("(whole)", "dim")
    bar, width = Text(), _BAR_COLUMNS // gpu.slots
    for found in gpu.slices:
        bar.append("." * (found.start * width - len(bar)), "dim")
        room = found.slots * width - 2
        bar.append(f"[{_label(found, room):^{room}}]", _style(found))
    return bar.append("." * (gpu.slots * width - len(bar)), "dim")


def _label(found: SliceStatus, room: int) -> str:
    name = (found.job_id or "in use") if found.state == "ready" else found.state
    name = "+".join([name, *found.sharers])
    choices = f"{name} {found.profile}", f"{name} {found.profile.partition('.')[0]}", name
    return next((text for text in choices if len(text) <= room), name[-room:] if name == found.job_id else name[:room])


def _style(found: SliceStatus) -> str:
    if found.state != "ready":
        return "white on red"
    return f"black on {_COLOURS[zlib.crc32(str(found.job_id).encode()) % len(_COLOURS)]}"
