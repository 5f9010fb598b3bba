"""Checks that the watchers are alive."""

import time

from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, skipped, warning
from slurm_miso.model.watched import SILENT_S
from slurm_miso.slurm.gres_syntax import counts_of
from slurm_miso.spool.watched import WatchedRuns


def watchers(context: CheckContext) -> Findings:
    """no watcher is silent, and no node that needs one lacks it"""
    store = WatchedRuns(context.spool)
    if not store.may_read_all():
        yield skipped("only root or the spool's owner can see which nodes are watched")
        return
    needed = set(context.nodes if context.config.routes else ())
    if context.only_watches:
        needed = {node for node, gres in context.gres_of.items() if counts_of(gres, "gpu")}
        if not needed:
            yield warning("no node has Gres=gpu, so there is no job to watch", "Give Slurm the nodes' GPUs.")
    if silent := [node for node in context.gres_of if _is_silent(store, node, is_needed=node in needed)]:
        effect = ", so no gpu:1 job gets a slice there" if context.config.routes else ""
        yield warning(
            f"nothing is watching the jobs of {','.join(silent)}{effect}",
            "Run this on each: slurm-miso install --role node && systemctl enable --now slurm-miso-watch",
        )


def _is_silent(store: WatchedRuns, node: str, *, is_needed: bool) -> bool:
    latest = store.read_latest(node)
    return latest.written_s < time.time() - SILENT_S if latest else is_needed
