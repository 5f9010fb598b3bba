"""The hooks' way in, which loads no more than they need: `python -m slurm_miso.node prolog|epilog|sync`."""

import gc
import os
import sys
from pathlib import Path

gc.disable()  # it would only slow the imports of so short a process

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.ticket import read_ticket
from slurm_miso.node import hooks
from slurm_miso.node.last_good import config_in_force


def _prolog(config: Config, node: str, listing: str) -> None:
    """`listing` is the job's line from the shell hook's one call to squeue."""
    slurm_id, job_id, restarts, comment = listing.split("|", 3)
    ticket = read_ticket(comment)
    if not ticket:
        raise MisoError("its AdminComment holds no ticket that this release can read")
    run = hooks.Run(job_id, slurm_id, int(restarts), int(os.environ["SLURM_JOB_UID"]), ticket)
    hooks.prolog(config, node, run)


def _sync(config: Config, node: str) -> None:
    from slurm_miso.slurm.commands import SlurmCommands

    hooks.sync(config, node, lambda: SlurmCommands().runs_on(node))


def main(hook: str, *arguments: str) -> None:
    node = os.environ["SLURMD_NODENAME"]
    try:
        config = config_in_force(Path(os.environ["SLURM_MISO_CONF"]), Path(os.environ["SLURM_MISO_NODE_DIR"]))
        if hook == "prolog":
            _prolog(config, node, *arguments)
        elif hook == "epilog":
            hooks.epilog(config, node, os.environ["SLURM_JOB_ID"])
        else:
            _sync(config, node)
    except (MisoError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # an orderly shutdown of Python would add a sixth to a hook's time
