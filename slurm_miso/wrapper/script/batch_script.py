"""Finds the batch script of the job that we run in."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from slurm_miso.job import _slurm_step
from slurm_miso.script.host import decoded
from slurm_miso.slurm.shell import Shell

_TIMEOUT_S = 10


@dataclass(frozen=True)
class BatchScript:
    text: str
    arguments: list[str] | None  # None if they are unknown


def batch_script_of(slurm_id: str) -> BatchScript:
    """Prefers the node's copy, which costs the controller nothing. Raises MisoError if there is no script to be had."""
    ending = f"/job{slurm_id.zfill(5)}/slurm_script"
    for process in _own_processes():
        with suppress(psutil.Error, OSError):
            words = process.cmdline()
            for index, word in enumerate(words[:4]):  # after the interpreter and its options
                if word.endswith(ending) and process.environ().get("SLURM_JOB_ID") == slurm_id:
                    return BatchScript(decoded(Path(word).read_bytes()), words[index + 1 :])
    path = filter(None, (os.environ.get("PATH", os.defpath), os.environ.get("SLURM_MISO_SLURM_BIN")))
    shell = Shell({**os.environ, "PATH": os.pathsep.join(path)})
    return BatchScript(shell.run("scontrol", "write", "batch_script", slurm_id, "-", timeout_s=_TIMEOUT_S), None)


def _own_processes() -> Iterator[psutil.Process]:
    """The script is one of our ancestors, unless it has used `exec` or `srun`."""
    with suppress(psutil.Error):
        yield from psutil.Process().parents()
    if not _slurm_step.is_in_step(os.environ):
        return
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == os.getuid() and _is_of_our_cluster(process):
                yield process


def _is_of_our_cluster(process: psutil.Process) -> bool:
    return process.environ().get("SLURM_CONF") == os.environ.get("SLURM_CONF")
