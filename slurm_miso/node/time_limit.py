"""Limits the wait for a write to the spool. Slurm starts no job on a node while an epilog runs there."""

import os
import select
import signal
from collections.abc import Callable

from slurm_miso.errors import MisoError


def write_within(limit_s: float, write: Callable[[], object], spool: str) -> None:
    """Writes in a child process, because only SIGKILL interrupts a wait for an NFS server that has gone away."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            # The child may outlive the hook, so it keeps neither the node's lock nor the hook's output open.
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            write()
        except Exception as error:
            os.write(1, (getattr(error, "strerror", None) or str(error)).encode(errors="replace"))
        finally:
            os._exit(0)
    os.close(writer)
    try:
        if not select.select([reader], [], [], limit_s)[0]:
            os.kill(child, signal.SIGKILL)
            raise MisoError(f"cannot write to the spool {spool}: it has not answered for {limit_s:g} s.")
        cause = os.read(reader, 4096).decode(errors="replace")
    finally:
        os.close(reader)
    os.waitpid(child, 0)
    if cause:
        raise MisoError(f"cannot write to the spool {spool}: {cause.rstrip('.')}.")
