"""Ends the leases for `uninstall`, while the hooks that restore their GPUs are still installed."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.lease import LEASE_COMMENT, LEASE_NAME, RETURN_SIGNAL, LeaseState
from slurm_miso.node.leases import borrowed_gpus
from slurm_miso.node.records import RecordFile
from slurm_miso.slurm.leases import lease_uids
from slurm_miso.slurm.shell import Shell
from slurm_miso.spool.layout import Spool

_POLL_S, _PATIENCE_S = 0.5, 30


def list_leases(config: Config, shell: Shell) -> list[str]:
    own = []
    with suppress(MisoError):  # a lost spool or user must not prevent an uninstall
        own.append(f"--user={','.join(map(str, lease_uids(config)))}")
    listing = shell.run("squeue", "--noheader", "--all", *own, "--format=%A %j %k")
    rows = (line.partition(" ") for line in listing.splitlines())
    return [job_id for job_id, _, text in rows if text.startswith(f"{LEASE_NAME} {LEASE_COMMENT}")]


def withdraw_waiting_leases(config: Config, shell: Shell) -> None:
    if ids := list_leases(config, shell):
        with suppress(MisoError):  # one has just started
            shell.run("scancel", "--quiet", "--state=PENDING", *ids)


def end_leases(config: Config, shell: Shell, say: Callable[[str], None], *, wait: bool) -> bool:
    """Returns whether every GPU is Slurm's again. No lease is cancelled, since its epilog would block its node."""
    deadline = time.monotonic() + _PATIENCE_S
    told: set[str] = set()
    while ids := list_leases(config, shell):
        withdraw_waiting_leases(config, shell)
        for job_id in ids:
            with suppress(MisoError):  # its script has not started yet, or has already exited
                shell.run("scancel", "--quiet", "--batch", f"--signal={RETURN_SIGNAL}", job_id)
        for cause in sorted(set(_causes(config)) - told):
            say(cause)
            told.add(cause)
        if not wait and (told or time.monotonic() > deadline):
            say(f"Lease {', '.join(ids)} has not ended yet. Run this again when it has, or add --wait.")
            return False
        time.sleep(_POLL_S)
    return True


def _causes(config: Config) -> list[str]:
    with suppress(MisoError):  # an unreadable spool must not prevent an uninstall
        gpus = Spool(Path(config.spool)).read_gpus(config.pooled).items()
        stuck = ((*gpu_id, gpu.lease.note) for gpu_id, gpu in gpus if gpu.lease and gpu.lease.state is LeaseState.STUCK)
        return [f"GPU {index} of {node} cannot be given back yet: {note}" for node, index, note in stuck]
    return []


def restore_borrowed_gpus(config: Config, node: str) -> None:
    """On a node, for a lease that ended without its epilog. Nothing would restore its GPU once the hooks are gone."""
    for lease in RecordFile(config.node_dir_of(node)).read().leases.values():
        if obstacle := borrowed_gpus.give_back(config, node, lease.job_id):
            raise MisoError(f"the GPU of lease {lease.job_id} is not yet as it was: {obstacle}")
