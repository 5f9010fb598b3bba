"""Finds the node's jobs, and asks Slurm what each is. No hook is needed, so nothing is added to a job's start."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.watched import WatchedRun
from slurm_miso.slurm import listings
from slurm_miso.slurm.gpu_options import whole_gpu_options
from slurm_miso.slurm.shell import Shell

_TRES = ("tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket")
# None of these holds an owner's free text.
_FIELDS = (
    *("JobID", "JobArrayID", "UserID", "RestartCnt", "NumNodes", "BatchFlag", "Requeue", "TimeLimit"),
    *("EligibleTime", "Partition", "NumCPUs", "tres-alloc", *_TRES),
)
_NODE_FIELDS = ("PartitionName", "Time", "CPUs", "Memory", "Gres")
_GPU_COUNT = re.compile(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)")
# Open OnDemand names its jobs after the app's path, and JupyterHub's batchspawner "spawner-jupyterhub".
_NOTEBOOK_NAME = re.compile(r"(?:^|/)(?:sys|dev|usr)/dashboard/|jupyter|rstudio", re.IGNORECASE)
_NOTEBOOK_SERVER = re.compile(
    r"(?m)^[^#\n]*\b(?:jupyter[ -](?:lab|notebook|server)|(?:batchspawner|jupyterhub)-singleuser|rserver|code-server"
    r"|code tunnel|marimo edit|vncserver)\b"
)
_GRES = re.compile(r"(?:^|,)(?:gres[:/])?(gpu|mig)(?:[:=,]|$)")
_HELD = re.compile(r"(?m)^ +Nodes=\S+ CPU_IDs=\S+ Mem=\d+ GRES=(.*)$")
_GPU_POSITIONS = re.compile(r"(?:^|,)gpu\b[^(\s]*\(IDX:([\d,-]+)\)")
_NAME_CHARACTERS = 128
_TIMEOUT_S = 10


@dataclass(frozen=True)
class LocalJob:
    facts: WatchedRun  # with nothing measured yet
    gpu_position: str  # among the node's `gpu` GRES; empty for a job with a slice of ours


@dataclass(frozen=True)
class NodeFacts:
    name: str
    cpus: int | None
    ram_mib: int | None
    gpus: int | None
    max_time_s: dict[str, int | None]  # of each of its partitions


def read_node(shell: Shell, node: str) -> NodeFacts:
    options = "--noheader", "--all", "--Node", f"--nodes={node}", f"--Format={listings.format_of(_NODE_FIELDS)}"
    rows = list(listings.rows_of(shell.run("sinfo", *options, timeout_s=_TIMEOUT_S), _NODE_FIELDS))
    if not rows:
        return NodeFacts(node, None, None, None, {})
    return NodeFacts(
        name=node,
        cpus=_number(rows[0]["CPUs"]),
        ram_mib=_number(rows[0]["Memory"]),
        gpus=sum(map(int, _GPU_COUNT.findall(rows[0]["Gres"]))),
        max_time_s={row["PartitionName"]: listings.parse_duration(row["Time"]) for row in rows},
    )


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


def describe(shell: Shell, node: NodeFacts, raw_id: str, began_s: float) -> LocalJob | None:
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
    facts = WatchedRun(
        job_id=row["JobArrayID"],
        raw_id=raw_id,
        run=int(row["RestartCnt"]),
        uid=int(row["UserID"]),
        name=name,
        node=node.name,
        began_s=began_s,
        ended_s=began_s,
        gpu="",
        memory_mib=0,
        peak_mib=0,
        use=None,
        samples=0,
        limit_s=listings.parse_duration(row["TimeLimit"]),
        is_batch=row["BatchFlag"] != "0",
        is_notebook=bool(_NOTEBOOK_NAME.search(name)),
        may_requeue=row["Requeue"] == "1",
        whole_gpu_options=whole_gpu_options(shown),
        submitted_s=_number(row["EligibleTime"]),
        max_time_s=node.max_time_s.get(row["Partition"]),
        cpus=_number(row["NumCPUs"]),
        ram_mib=listings.ram_mib(row["tres-alloc"]),
        node_cpus=node.cpus,
        node_ram_mib=node.ram_mib,
        node_gpus=node.gpus,
    )
    return LocalJob(facts, position)


def with_slice(run: WatchedRun, variables: Mapping[str, str]) -> WatchedRun:
    """`variables` are those that the prolog gave the job."""
    if "SLURM_MISO_ASKED_LIMIT_S" in variables:
        run = replace(run, limit_s=_number(variables["SLURM_MISO_ASKED_LIMIT_S"]))
    return replace(
        run,
        profile=variables.get("SLURM_MISO_PROFILE", ""),
        routed_kind=variables.get("SLURM_MISO_ROUTED", ""),
        sm_share=float(variables.get("SLURM_MISO_SM_SHARE", 1)),
    )


def starts_a_notebook(script: str) -> bool:
    return bool(_NOTEBOOK_SERVER.search(script))


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def gpu_position(shown: str) -> str:
    """From `scontrol --details show job`. A second line of allocations can only come from the owner's own text."""
    held = _HELD.findall(shown)
    positions = _GPU_POSITIONS.findall(held[0]) if len(held) == 1 else []
    return str(positions[0]) if len(positions) == 1 and positions[0].isdecimal() else ""
