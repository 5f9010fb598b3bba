"""Finds the MIG jobs and leases that Slurm shows as running here, and whose batch script slurmd does not have.

slurmctld keeps a launch that it has yet to send only in memory, so a restart loses it. As a node registers, Slurm
misses only the jobs that began well before, and the next registration may be half an hour away.
Whatever cannot be known here counts as a healthy job.
"""

import errno
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from slurm_miso.model.lease import LEASE_NAME
from slurm_miso.node.plugin import pids_named
from slurm_miso.node.watch.jobs import slurmd_directory
from slurm_miso.slurm import listings
from slurm_miso.slurm.shell import Shell

_FIELDS = ("JobID", "JobArrayID", "RestartCnt", "BatchFlag", "TimeUsed", "tres-per-node", "Name")
_STEP_SOCKET = re.compile(r".+_(?P<job>\d+)\.(?P<step>\d+)(\.\d+)?")
_BATCH_STEP = str(0xFFFFFFFB)


def without_script(shell: Shell, node: str, started_for_s: float) -> set[tuple[str, int]]:
    """The id and run number of each."""
    options = "--noheader", "--all", "--array", "--states=running", f"--nodelist={node}"
    rows = listings.rows_of(shell.run("squeue", *options, f"--Format={listings.format_of(_FIELDS)}"), _FIELDS)
    due = [row for row in rows if _is_ours(row) and (listings.parse_duration(row["TimeUsed"]) or 0) > started_for_s]
    titles = _step_titles() if due else ""
    untitled = [row for row in due if f"[{row['JobID']}.batch" not in titles]
    if not untitled or _may_run_a_prolog():
        return set()
    running = _jobs_with_a_batch_socket(slurmd_directory(shell, node))
    lost = (row for row in untitled if running is not None and row["JobID"] not in running)
    return {(row["JobArrayID"], int(row["RestartCnt"])) for row in lost}


def _is_ours(row: listings.Row) -> bool:
    is_batch = row["BatchFlag"] != "0" and row["RestartCnt"].isdecimal()
    return is_batch and (row["Name"] == LEASE_NAME or listings.asks_for_mig(row))


def _step_titles() -> str:
    titles = []
    for pid in pids_named("slurmstepd"):
        with suppress(OSError):  # the step has ended
            titles.append(Path(f"/proc/{pid}/cmdline").read_text(errors="replace"))
    return "\n".join(titles)


def _may_run_a_prolog() -> bool:
    """Prologs are the children of slurmd, and steps are not. With PrologFlags=Serial, any prolog delays any job."""
    for pid in pids_named("slurmd"):
        with suppress(psutil.NoSuchProcess):
            if any(child.status() != psutil.STATUS_ZOMBIE for child in psutil.Process(pid).children()):
                return True
    return False


def _jobs_with_a_batch_socket(directory: Path) -> set[str] | None:
    """None if the directory cannot be read, or if this Slurm names its steps' sockets in another way."""
    try:
        steps = [_STEP_SOCKET.fullmatch(it.name) for it in directory.iterdir() if it.is_socket() and not _is_stale(it)]
    except OSError:
        return None
    return {it["job"] for it in steps if it and it["step"] == _BATCH_STEP} if all(steps) else None


def _is_stale(path: Path) -> bool:
    """Whether a power cut has left the socket. The job of a step that was only killed may still have processes."""
    if path.stat().st_mtime > psutil.boot_time():
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(str(path)) == errno.ECONNREFUSED
