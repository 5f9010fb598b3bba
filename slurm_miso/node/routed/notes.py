"""The files that a node keeps while a routed job has its slice, so that it needs neither the spool nor the daemon.

JOB.ticket   the job's id and ticket, with its own request
JOB.start    how its script began, from the hook `routed_start`; it is the owner's
JOB.peak     the most GPU memory that the watcher has seen it use, in MiB
"""

import os
from pathlib import Path

from slurm_miso.model.ticket import Ticket, read_ticket, write_ticket
from slurm_miso.spool.files import replace_file


def begin(node_dir: Path, slurm_id: str, job_id: str, uid: int, ticket: Ticket) -> None:
    replace_file(node_dir / f"{slurm_id}.ticket", f"{job_id} {write_ticket(ticket)}".encode(), mode=0o600)
    start = node_dir / f"{slurm_id}.start"
    replace_file(start, b"", mode=0o600)
    os.chown(start, uid, -1)


def read(node_dir: Path, slurm_id: str) -> tuple[str, Ticket] | None:
    try:
        job_id, _, text = (node_dir / f"{slurm_id}.ticket").read_text().partition(" ")
    except FileNotFoundError:
        return None
    ticket = read_ticket(text)
    return (job_id, ticket) if ticket else None


def peak_mib(node_dir: Path, slurm_id: str) -> int | None:
    try:
        return int((node_dir / f"{slurm_id}.peak").read_text())
    except (OSError, ValueError):
        return None


def remove(node_dir: Path, slurm_id: str) -> None:
    for suffix in ("ticket", "start", "peak"):
        (node_dir / f"{slurm_id}.{suffix}").unlink(missing_ok=True)
