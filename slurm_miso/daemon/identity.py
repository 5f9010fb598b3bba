"""The daemon runs as SlurmUser, whom `install` makes the owner of the state directory."""

import os
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.slurm.leases import lease_user
from slurm_miso.slurm.submitter import Submitter


def leave_root(config: Config) -> Submitter | None:
    """Gives root up for good. If leases belong to another user, it first starts the process that submits them."""
    state_dir = Path(config.state_dir)
    if os.geteuid() != 0 or not state_dir.is_dir():
        return None
    uid = state_dir.stat().st_uid
    if uid == 0:
        return None  # SlurmUser is root
    has_other_lease_user = config.lease_user and lease_user(config).pw_uid != uid
    submitter = Submitter(lease_user(config)) if has_other_lease_user else None
    os.setgroups([])
    os.setgid(Path(config.spool).stat().st_gid)
    os.setuid(uid)
    return submitter


def check_can_submit_leases(config: Config) -> None:
    """For a daemon that has no submitter."""
    if config.pool and os.geteuid() not in (0, lease_user(config).pw_uid):
        raise MisoError(
            f"leases belong to {lease_user(config).pw_name}, so root must start the daemon. "
            "Run `slurm-miso install`, then `systemctl daemon-reload`."
        )
