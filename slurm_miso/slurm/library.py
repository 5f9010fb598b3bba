"""The Slurm back end that reads, updates and requeues jobs through pyslurm, and runs commands for the rest."""

import json
import os
import select
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import LICENCE, SlurmJob
from slurm_miso.slurm import listings
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.shell import TIMEOUT_S


class Worker:
    """The child process that runs pyslurm. If it dies or hangs, the next call starts a new one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: subprocess.Popen[str] | None = None

    def call(self, name: str, *arguments: object) -> Any:
        if not self._process or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", "-m", "slurm_miso.slurm.pyslurm_worker"]
            pipe, silent = subprocess.PIPE, subprocess.DEVNULL
            self._process = subprocess.Popen(
                command, env=self._environment, stdin=pipe, stdout=pipe, stderr=silent, text=True, process_group=0
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([name, *arguments]), file=self._process.stdin, flush=True)
        answered = select.select([self._process.stdout], [], [], TIMEOUT_S)[0]
        line = self._process.stdout.readline() if answered else ""
        if not line.endswith("\n"):
            self.close()
            stopped = f"pyslurm stopped. To see why, try: {sys.executable} -c 'import pyslurm'"
            raise MisoError(stopped if answered else f"pyslurm gave no answer in {TIMEOUT_S} s")
        answer = json.loads(line)
        if "error" in answer:
            raise MisoError(f"pyslurm failed: {answer['error']}")
        return answer["result"]

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None


class SlurmLibrary(SlurmCommands):
    """pyslurm takes only whole job ids, which cannot name one task of an array, so scontrol changes those."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        super().__init__(environment)
        self._worker = Worker(self.shell.environment)
        weakref.finalize(self, self._worker.close)

    def __str__(self) -> str:
        return "pyslurm"

    def version(self) -> str:
        return str(self._worker.call("version"))

    def _listed_jobs(self) -> list[SlurmJob]:
        return listings.jobs_of(*self._rows_to_plan(with_holders=False))

    def requeue(self, job: SlurmJob) -> None:
        if job.array or job.ticket.own:
            super().requeue(job)
        else:
            self._worker.call("requeue", int(job.id), job.run, LICENCE)

    def _rows_to_plan(self, *, with_holders: bool) -> tuple[list[listings.Row], list[list[str]]]:
        if (listed := self._worker.call("jobs")) is None:
            return super()._rows_to_plan(with_holders=with_holders)
        return listed["rows"], listed["limits"]

    def _edit(self, job: SlurmJob, edits: Mapping[str, str]) -> None:
        is_typed = edits.get("Gres", "").count(":") > 1
        if job.array or job.other_gres or is_typed or edits.get("AdminComment") == "":  # pyslurm drops an empty value
            super()._edit(job, edits)
        else:
            self._worker.call("edit", int(job.id), edits)
