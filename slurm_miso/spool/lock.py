"""A file lock whose every wait has a limit. The filelock package takes longer to import than a hook may run."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slurm_miso.errors import MisoError

_RETRY_S = 0.01


class LockBusy(MisoError):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path, *, wait_s: float) -> Iterator[None]:
    """The file is private to its first user, so nobody else can hold it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        deadline = time.monotonic() + wait_s
        while not _try_lock(descriptor, path):
            if time.monotonic() >= deadline:
                raise LockBusy(f"another process holds {path}")
            time.sleep(_RETRY_S)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise MisoError(
            f"the file system of {path.parent} gives no file locks ({error.strerror}). "
            "Mount it with flock support, or use another directory."
        ) from error
    return True
