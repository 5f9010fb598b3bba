"""Checks for a site that only watches its jobs."""

import time

from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, skipped, warning
from slurm_miso.slurm.gres_syntax import counts_of
from slurm_miso.spool.watched import WatchedRuns

_SILENT_S = 600


def watchers(context: CheckContext) -> Findings:
    """each node that has GPUs is being watched"""
    store = WatchedRuns(context.spool)
    if not store.may_read_all():
        yield skipped("only root or the spool's owner can see which nodes are watched")
        return
    with_gpus = [node for node, gres in context.gres_of.items() if counts_of(gres, "gpu")]
    if not with_gpus:
        yield warning("no node has Gres=gpu, so there is no job to watch", "Give Slurm the nodes' GPUs.")
    silent = [node for node in with_gpus if not _is_watched(store, node)]
    if silent:
        yield warning(
            f"nothing is watching the jobs of {','.join(silent)}",
            "Run this on each: slurm-miso install --role node && systemctl enable --now slurm-miso-watch",
        )


def _is_watched(store: WatchedRuns, node: str) -> bool:
    latest = store.read_latest(node)
    return latest is not None and latest.written_s > time.time() - _SILENT_S
