"""Runs Slurm's commands."""

import os
import pwd
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from slurm_miso.errors import MisoError

TIMEOUT_S = 30
UNKNOWN_JOB = "Invalid job id"
Submit = Callable[[Mapping[str, str], Sequence[str]], str]


@contextmanager
def unless_forgotten() -> Iterator[None]:
    """Leaves the block quietly if Slurm does not know the job, which it forgets after MinJobAge."""
    try:
        yield
    except MisoError as error:
        if UNKNOWN_JOB not in str(error):
            raise


class Shell:
    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        # Variables such as SQUEUE_USERS would hide jobs from us.
        filters = ("SQUEUE_", "SINFO_", "SACCT_")
        kept = {name: value for name, value in environment.items() if not name.startswith(filters)}
        self.environment = kept | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
        self.submitter: Submit | None = None  # of the leases, if they belong to another user

    def run(self, *command: str, cwd: str | None = None, timeout_s: float = TIMEOUT_S) -> str:
        return self._run(command, timeout_s, env=self.environment, cwd=cwd)

    def show(self, what: str) -> list[dict[str, str]]:
        """The records of `scontrol show WHAT`. A value ends at its first space."""
        lines = self.run("scontrol", "--all", "--oneliner", "show", what).splitlines()
        # Reversed so that the first match wins: free text in a later field, such as Reason, may contain KEY=VALUE.
        return [dict(reversed(re.findall(r"(\w+)=(\S*)", line))) for line in lines if "=" in line]

    def submit(self, environment: Mapping[str, str], arguments: Sequence[str], **identity: Any) -> str:
        return self._run(["sbatch", *arguments], TIMEOUT_S, env=environment, cwd="/", **identity)

    def submit_as(self, user: pwd.struct_passwd, environment: Mapping[str, str], *arguments: str) -> str:
        if user.pw_uid == os.geteuid():
            return self.submit(environment, arguments)
        if self.submitter:
            return self.submitter(environment, arguments)
        if os.geteuid():
            raise MisoError(f"only root can run sbatch as {user.pw_name}")
        return self.submit(environment, arguments, user=user.pw_uid, group=user.pw_gid, extra_groups=[])

    def _run(self, command: Sequence[str], timeout_s: float, **options: Any) -> str:
        try:
            done = subprocess.run(command, capture_output=True, errors="replace", timeout=timeout_s, **options)
        except FileNotFoundError as error:
            raise MisoError(f"{command[0]} is not on the PATH. Run this where Slurm's commands work.") from error
        except subprocess.TimeoutExpired as error:
            raise MisoError(f"{command[0]} gave no answer in {timeout_s:g} s") from error
        if done.returncode:
            raise MisoError(f"{command[0]} failed: {' '.join((done.stderr or done.stdout).split())}")
        return str(done.stdout)
