"""`node sync`, with the questions to Slurm that the prolog and the epilog have no need to import."""

from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.model.messages import NodeReport
from slurm_miso.node import hooks, overdue_leases, plugin
from slurm_miso.slurm.commands import SlurmCommands


def sync_node(config: Config, config_path: Path, node: str) -> NodeReport:
    slurm, directory = SlurmCommands(), config_path.absolute().with_name("hooks")
    hook_state = plugin.hook_state(directory, slurm.settings)
    reads_ticket_copies = _finds_jobs_by_gres(directory / "prolog")
    overdue_leases.restore(config, node, slurm.shell)  # first, because it needs no spool
    return hooks.sync(config, node, lambda: slurm.runs_on(node), hook_state, reads_ticket_copies)


def _finds_jobs_by_gres(prolog: Path) -> bool:
    """The first release's script skips a job with no ticket in AdminComment, and stays until `install` is run again."""
    try:
        return b"tres-per-node" in prolog.read_bytes()
    except OSError:
        return False
