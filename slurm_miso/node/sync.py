"""`node sync`, with the questions to Slurm that the prolog and the epilog have no need to import."""

import os
from contextlib import suppress
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.messages import HookState, NodeReport
from slurm_miso.node import hooks, lost_jobs, plugin, refusals
from slurm_miso.node.leases import overdue_leases
from slurm_miso.node.records import RecordFile
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.shell import Shell


def sync_node(
    config: Config, config_path: Path, node: str, slurmd_wait_s: float = 0, slurm_conf: str = ""
) -> NodeReport:
    slurm, directory = SlurmCommands(), config_path.absolute().with_name("hooks")
    overdue_leases.restore(config, node, slurm.shell)  # first, because it needs no spool
    refusals.update(config, node, os.environ.get("SLURM_CONF") or slurm_conf)
    has_plugin = plugin.is_loaded(directory, slurmd_wait_s)
    _note_lost_jobs(config, node, slurm.shell, has_plugin=has_plugin)
    while True:
        state = HookState.PLUGIN if has_plugin else HookState.MISSING
        report = hooks.sync(config, node, lambda: slurm.runs_on(node), state)
        # slurmd may have been restarted meanwhile, and systemd starts no second sync while this one runs.
        had_plugin, has_plugin = has_plugin, plugin.is_loaded(directory, slurmd_wait_s)
        if has_plugin == had_plugin:
            return report


def _note_lost_jobs(config: Config, node: str, shell: Shell, *, has_plugin: bool) -> None:
    """A job is reported when two syncs in a row have missed it. Finding the plugin shows that we can see slurmd."""
    missed: set[tuple[str, int]] = set()
    if has_plugin:
        with suppress(MisoError):  # the controller is away
            missed = lost_jobs.without_script(shell, node, config.start_timeout_s)
    with RecordFile(config.node_dir_of(node)).editing() as contents:
        before = {(job_id, run) for job_id, run, _ in contents.without_script}
        contents.without_script = [(*run, run in before) for run in sorted(missed)]
