"""An exclusive flock whose wait has a limit. Importing filelock would add a third to the time of every hook."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slurm_miso.errors import LockBusy, no_file_locks

_RETRY_S = 0.01


@contextmanager
def locked(path: Path, *, wait_s: float) -> Iterator[None]:
    """The file is private to the user who creates it, so no other user can hold the lock."""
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
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        raise no_file_locks(path, error) from error
    return True
