"""An exclusive file lock whose wait always has a limit. It is an flock, as in every release."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout, UnixFileLock

from slurm_miso.errors import LockBusy, no_file_locks

__all__ = ["LockBusy", "locked"]


@contextmanager
def locked(path: Path, *, wait_s: float) -> Iterator[None]:
    """The file is private to the user who creates it, so no other user can hold the lock."""
    # filelock's fallback, a marker file, would outlive a crash and keep the lock held.
    lock = UnixFileLock(path, mode=0o600, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait_s, poll_interval=0.01)
    except Timeout as error:
        raise LockBusy(f"another process holds {path}") from error
    except OSError as error:
        if error.filename:
            raise
        raise no_file_locks(path, error) from error
    try:
        yield
    finally:
        lock.release()
