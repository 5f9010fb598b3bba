"""A private MPS control daemon for one slice, controlled through the commands that NVIDIA documents."""

import os
import pwd
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from slurm_miso.errors import MisoError

_ANSWER_S = 10.0
_EXIT_S = 3.0


@dataclass(frozen=True)
class Mps:
    """The daemon runs as the slice's user, and so does every command that is sent to it."""

    program: str
    directory: Path
    uid: int

    def start(self, device_uuid: str) -> None:
        self.stop()
        self.directory.parent.mkdir(exist_ok=True)
        self.directory.parent.chmod(0o755)
        self.directory.mkdir(mode=0o700)
        os.chown(self.directory, self.uid, -1)
        variables = {"CUDA_VISIBLE_DEVICES": device_uuid, "CUDA_MPS_LOG_DIRECTORY": str(self.directory)}
        self._run(["-d"], variables, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    def clients(self) -> dict[int, int]:
        """Maps the process id of each client to that of its server."""
        return {
            client: server
            for server in self._ask("get_server_list")
            for client in self._ask(f"get_client_list {server}")
        }

    def disconnect(self, server: int, client: int) -> None:
        """Call this before killing a client: killing one that has work in flight can hang the other clients."""
        self._ask(f"terminate_client {server} {client}")

    def stop(self) -> None:
        """The server outlives its clients, and while it runs the slice cannot be destroyed."""
        if not self.directory.exists():
            return
        with suppress(MisoError):
            self._ask("quit")
        deadline = time.monotonic() + _EXIT_S
        while (left := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _processes(self) -> list[psutil.Process]:
        """Only the daemon and its servers have the log directory in their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_users = process.uids().real == self.uid
                if is_users and process.environ().get("CUDA_MPS_LOG_DIRECTORY") == str(self.directory):
                    found.append(process)
        return found

    def _ask(self, command: str) -> list[int]:
        answer = self._run([], {}, input=f"{command}\n", stdout=subprocess.PIPE, errors="replace")
        return [int(word) for word in answer.split() if word.isdecimal()]

    def _run(self, arguments: list[str], variables: dict[str, str], **streams: Any) -> str:
        environment = {"PATH": os.environ.get("PATH", os.defpath), "CUDA_MPS_PIPE_DIRECTORY": str(self.directory)}
        try:
            done = subprocess.run(
                [self.program, *arguments],
                env=environment | variables,
                cwd="/",
                stderr=subprocess.DEVNULL,
                timeout=_ANSWER_S,
                check=True,
                start_new_session=True,  # otherwise slurmd would kill the daemon when the prolog ends
                **self._identity(),
                **streams,
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise MisoError(f"MPS failed: {error}") from error
        return done.stdout or ""

    def _identity(self) -> dict[str, Any]:
        if os.geteuid() == self.uid:
            return {}
        try:
            return {"user": self.uid, "group": pwd.getpwuid(self.uid).pw_gid, "extra_groups": []}
        except KeyError as error:
            raise MisoError(f"MPS failed: this node has no user {self.uid}") from error
