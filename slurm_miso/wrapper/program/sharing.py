"""How the wrapper uses MPS when its job shares a slice."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from slurm_miso.errors import MisoError
from slurm_miso.nvidia.mps import Mps


def is_shared() -> bool:
    return "SLURM_MISO_MPS_CONTROL" in os.environ


def _mps() -> Mps:
    return Mps(os.environ["SLURM_MISO_MPS_CONTROL"], Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "")), os.geteuid())


def own_clients() -> dict[int, int]:
    """Maps each of the program's processes that is an MPS client to its server."""
    with suppress(MisoError):
        return {client: server for client, server in _mps().clients().items() if _is_of_the_program(client)}
    return {}


def _is_of_the_program(pid: int) -> bool:
    with suppress(psutil.Error):
        variables = psutil.Process(pid).environ()
        return "SLURM_MISO_SOCKET" in variables and variables.get("SLURM_MISO_JOB") == os.environ["SLURM_MISO_JOB"]
    return False


def disconnect() -> None:
    """Call this before a fatal signal, because a client that is killed can take the other clients down with it."""
    for client, server in own_clients().items():
        with suppress(MisoError):
            _mps().disconnect(server, client)
