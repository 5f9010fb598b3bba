"""Submits a small MIG job, and follows it through the gate, the hooks and back."""

import os
import time
from contextlib import suppress

from slurm_miso.errors import MisoError
from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, skipped, warning
from slurm_miso.model import hostlist

_WAIT_S, _POLL_S = 60, 0.25
_SCRIPT = 'case $CUDA_VISIBLE_DEVICES in MIG-*) test -n "$SLURM_MISO_PROFILE" ;; *) false ;; esac'
_ACTIVE = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED")
_SEE_THE_LOG = "On the node: journalctl -t slurm-miso"


def end_to_end(context: CheckContext) -> Findings:
    """a test job was admitted, ran on its slice, and the slice was removed"""
    if not _has_a_free_slot(context):
        yield skipped("no managed GPU has a free slot, and a test job could cause another job to be resized")
        return
    try:
        job_id = _submit(context)
    except MisoError as error:
        yield warning(
            f"Slurm did not accept a test job: {error}",
            "Run this as a user who may submit jobs. Set SBATCH_ACCOUNT, SBATCH_QOS or SBATCH_PARTITION if need be.",
        )
        return
    try:
        yield from _follow(context, job_id)
    finally:
        with suppress(MisoError):
            context.slurm.shell.run("scancel", "--quiet", job_id)


def _has_a_free_slot(context: CheckContext) -> bool:
    for gpu in context.reported.values():
        taken = sum(it.mask for it in gpu.slices)
        smallest = gpu.model.profiles[0] if gpu.model else None
        if smallest and any(not smallest.mask(start) & taken for start in smallest.starts):
            return True
    return False


def _submit(context: CheckContext) -> str:
    partitions = [
        it["PartitionName"]
        for it in context.show("partitions")
        if it.get("State") == "UP" and set(context.nodes) & set(hostlist.expand(it["Nodes"].replace("(null)", "")))
    ]
    where = [f"--partition={','.join(partitions)}"] if partitions and "SBATCH_PARTITION" not in os.environ else []
    options = "--parsable", "--job-name=slurm-miso-doctor", "--gres=mig:1", "--time=1", "--output=/dev/null"
    submitted = context.slurm.shell.run("sbatch", *options, *where, f"--wrap={_SCRIPT}", cwd="/")
    return submitted.strip().partition(";")[0]


def _follow(context: CheckContext, job_id: str) -> Findings:
    deadline, fields = time.monotonic() + _WAIT_S, "--Format=State:|,RestartCnt:|,NodeList:|,Reason:"
    while True:
        listed = context.slurm.shell.run("squeue", "--noheader", "--all", "--states=all", f"--jobs={job_id}", fields)
        state, restarts, node, reason = listed.strip().split("|", 3)
        is_over = state not in _ACTIVE and not _holds_a_slice(context, job_id)
        if is_over or restarts != "0" or time.monotonic() > deadline:
            break
        time.sleep(_POLL_S)
    if restarts != "0" or state not in (*_ACTIVE, "COMPLETED"):
        cause = _failure_on_a_node(context, job_id) or f"it is {state}, and no node reports a cause"
        yield failed(f"test job {job_id} got no usable slice: {cause}", _SEE_THE_LOG)
    elif state == "PENDING":
        status = context.spool.read_daemon_status()
        why = (status and status.reasons.get(job_id)) or "the daemon has not seen it"
        yield warning(
            f"test job {job_id} did not start in {_WAIT_S} s: {why} (Slurm's reason: {reason})",
            "If the cluster is busy, run this again later.",
        )
    elif not is_over:
        yield failed(f"test job {job_id} is {state}, and its slice on {node} has not been removed", _SEE_THE_LOG)


def _holds_a_slice(context: CheckContext, job_id: str) -> bool:
    gpus = context.spool.read_gpus(context.config.managed).values()
    return any(it.job_id == job_id for gpu in gpus for it in gpu.slices)


def _failure_on_a_node(context: CheckContext, job_id: str) -> str:
    reports = filter(None, map(context.spool.read_node, context.nodes))
    return next((f"{it.node}: {why.reason}" for it in reports for why in it.failures if why.job_id == job_id), "")
