"""Gives the spool and the state directory to SlurmUser, as whom the daemon runs."""

import os
import pwd
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.slurm.conf_files import ConfFile
from slurm_miso.spool.layout import USERS_FOLDERS


@dataclass(frozen=True)
class Handover:
    directory: Path
    owner: pwd.struct_passwd

    def apply(self) -> None:
        commands = self._commands()
        for command in commands:
            if subprocess.run(command, capture_output=True).returncode:
                raise MisoError(
                    f"{self.directory} must belong to {self.owner.pw_name}, and this machine may not change its owner. "
                    f"Run this where root may, such as on the file server: {'; '.join(map(shlex.join, commands))}"
                )

    def _commands(self) -> list[list[str]]:
        """What jobs and users have written stays theirs. The directory goes last, so that this can be repeated."""
        former, uid, gid = self.directory.stat(), self.owner.pw_uid, self.owner.pw_gid
        entries = sorted(self.directory.iterdir())
        ours = [str(it) for it in entries if it.name not in USERS_FOLDERS]
        shared = [str(it) for it in entries if it.name in USERS_FOLDERS]
        commands = []
        if ours:
            commands.append(["chown", "-R", f"+{uid}:+{gid}", *ours])
        if shared:
            commands.append(["chown", "-R", f"--from=:+{former.st_gid}", f":+{gid}", *shared])
        return [*commands, ["chown", f"+{uid}:+{gid}", *shared, str(self.directory)]]


def slurm_user(slurm_conf: Path) -> pwd.struct_passwd:
    name = ConfFile(slurm_conf).value("SlurmUser") or "root"
    return pwd.getpwuid(int(name)) if name.isdigit() else account(name)


def account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError as error:
        raise MisoError(f"there is no user {name!r}. Create it first, with the same uid on all machines.") from error


def handovers(config: Config, daemon_user: pwd.struct_passwd, spool_owner: str | None) -> list[Handover]:
    """Those of the controller's two directories that are new, or belong to someone else."""
    spool, state_dir = Path(config.spool), Path(config.state_dir)
    chosen = account(spool_owner) if spool_owner else daemon_user
    if daemon_user.pw_uid == 0:  # root can act as any owner
        return [Handover(spool, chosen)] if spool_owner and not spool.exists() else []
    if chosen.pw_uid != daemon_user.pw_uid:
        raise MisoError(
            f"the daemon runs as {daemon_user.pw_name}, Slurm's own account, which must own the spool. "
            f"Leave out --spool-owner. To have {chosen.pw_name} run the leases, set lease_user."
        )
    if os.geteuid() != 0:
        return []
    due = [it for it in (spool, state_dir) if not it.exists() or it.stat().st_uid != daemon_user.pw_uid]
    if spool in due and config.pool and not config.lease_user and (spool / "nodes").exists():
        former = spool.owner()
        raise MisoError(
            f"the spool must pass from {former} to {daemon_user.pw_name}, as whom the daemon runs. Leases would change "
            f'their user with it. Set lease_user = "{former}" on the controller and the GPU nodes, and run this again.'
        )
    return [Handover(directory, daemon_user) for directory in due]
