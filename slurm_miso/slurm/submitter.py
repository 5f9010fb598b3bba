"""A child process of the daemon that runs `sbatch` as the leases' user, which the daemon cannot do without root.

It reads a line of JSON for each submission, answers with one, and ends when the daemon does.
"""

import json
import pwd
import subprocess
import sys
from collections.abc import Mapping, Sequence

from slurm_miso.errors import MisoError
from slurm_miso.slurm.shell import Shell


class Submitter:
    def __init__(self, user: pwd.struct_passwd) -> None:
        """Only root can start one."""
        self._user = user
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=[],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def __call__(self, environment: Mapping[str, str], arguments: Sequence[str]) -> str:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps([environment, arguments]).encode() + b"\n")
            has_succeeded, said = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            # The daemon cannot start another, but systemd restarts the daemon.
            sys.exit(f"slurm-miso: the process that submits leases as {self._user.pw_name} has ended.")
        if not has_succeeded:
            raise MisoError(said)
        return str(said)


def _serve() -> None:
    for line in sys.stdin:
        environment, arguments = json.loads(line)
        try:
            answer = True, Shell().submit(environment, arguments)
        except MisoError as error:
            answer = False, str(error)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
