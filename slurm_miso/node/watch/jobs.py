"""Finds the node's jobs, and asks Slurm once about each. No hook is needed, so nothing is added to a job's start."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.slurm import listings
from slurm_miso.slurm.shell import Shell

_TRES = ("tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket")
_FIELDS = ("JobID", "JobArrayID", "UserID", "RestartCnt", "NumNodes", *_TRES)  # none holds an owner's free text
_GRES = re.compile(r"(?:^|,)(?:gres[:/])?(gpu|mig)(?:[:=,]|$)")
_HELD = re.compile(r"(?m)^ +Nodes=\S+ CPU_IDs=\S+ Mem=\d+ GRES=(.*)$")
_GPU_POSITIONS = re.compile(r"(?:^|,)gpu\b[^(\s]*\(IDX:([\d,-]+)\)")
_NAME_CHARACTERS = 128
_TIMEOUT_S = 10


@dataclass(frozen=True)
class LocalJob:
    raw_id: str
    job_id: str
    uid: int
    run: int
    name: str
    gpu_position: str  # among the node's `gpu` GRES; empty for a job with a slice of ours


def slurmd_directory(shell: Shell, node: str) -> Path:
    named = listings.parse_settings(shell.run("scontrol", "show", "config")).get("SlurmdSpoolDir")
    if not named:
        raise MisoError("`scontrol show config` has no SlurmdSpoolDir. Is Slurm's release a tested one?")
    return Path(named.strip().replace("%n", node).replace("%h", os.uname().nodename.partition(".")[0]))


def running_ids(directory: Path, node: str) -> set[str]:
    """Each job step has a socket NODE_JOB.STEP in slurmd's directory."""
    prefix = f"{node}_"
    names = (path.name for path in directory.iterdir())
    sockets = (name.removeprefix(prefix).partition(".") for name in names if name.startswith(prefix))
    return {job for job, is_step, _ in sockets if is_step and job.isdecimal()}


def describe(shell: Shell, raw_id: str) -> LocalJob | None:
    """None unless the job has exactly one GPU, or a slice."""
    options = "--noheader", "--all", "--states=all", f"--jobs={raw_id}", f"--Format={listings.format_of(_FIELDS)}"
    rows = listings.rows_of(shell.run("squeue", *options, timeout_s=_TIMEOUT_S), _FIELDS)
    row = next((row for row in rows if row["JobID"] == raw_id), None)  # an array's own id lists all its tasks
    asked = {name for field in _TRES for name in _GRES.findall(row[field])} if row else set()
    if not row or not asked or row["NumNodes"] != "1":
        return None
    name_in_slurm = raw_id if "+" in row["JobArrayID"] else row["JobArrayID"]
    shown = shell.run("scontrol", "--details", "show", "job", name_in_slurm, timeout_s=_TIMEOUT_S)
    position = "" if "mig" in asked else gpu_position(shown)
    if not ("mig" in asked or position):
        return None
    name = shown.partition("\n")[0].partition("JobName=")[2][:_NAME_CHARACTERS]
    return LocalJob(raw_id, row["JobArrayID"], int(row["UserID"]), int(row["RestartCnt"]), name, position)


def gpu_position(shown: str) -> str:
    """From `scontrol --details show job`. A second line of allocations can only come from the owner's own text."""
    held = _HELD.findall(shown)
    positions = _GPU_POSITIONS.findall(held[0]) if len(held) == 1 else []
    return str(positions[0]) if len(positions) == 1 and positions[0].isdecimal() else ""
