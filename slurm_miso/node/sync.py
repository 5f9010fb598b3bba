"""`node sync`, with the questions to Slurm that the prolog and the epilog have no need to import."""

from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.model.messages import NodeReport
from slurm_miso.node import hooks, plugin
from slurm_miso.slurm.commands import SlurmCommands


def sync_node(config: Config, config_path: Path, node: str) -> NodeReport:
    slurm = SlurmCommands()
    hook_state = plugin.hook_state(config_path.absolute().with_name("hooks"), slurm.settings)
    return hooks.sync(config, node, lambda: slurm.runs_on(node), hook_state)
