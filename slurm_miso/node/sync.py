"""`node sync`, with the questions to Slurm that the prolog and the epilog have no need to import."""

import os
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.model.messages import HookState, NodeReport
from slurm_miso.node import hooks, plugin, refusals
from slurm_miso.node.leases import overdue_leases
from slurm_miso.slurm.commands import SlurmCommands


def sync_node(
    config: Config, config_path: Path, node: str, slurmd_wait_s: float = 0, slurm_conf: str = ""
) -> NodeReport:
    slurm, directory = SlurmCommands(), config_path.absolute().with_name("hooks")
    overdue_leases.restore(config, node, slurm.shell)  # first, because it needs no spool
    refusals.update(config, node, os.environ.get("SLURM_CONF") or slurm_conf)
    has_plugin = plugin.is_loaded(directory, slurmd_wait_s)
    while True:
        state = HookState.PLUGIN if has_plugin else HookState.MISSING
        report = hooks.sync(config, node, lambda: slurm.runs_on(node), state)
        # slurmd may have been restarted meanwhile, and systemd starts no second sync while this one runs.
        had_plugin, has_plugin = has_plugin, plugin.is_loaded(directory, slurmd_wait_s)
        if has_plugin == had_plugin:
            return report
