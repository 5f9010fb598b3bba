"""The one file lock, which the hooks, the wrapper and the daemon share."""

import fcntl

import pytest

from slurm_miso.errors import LockBusy
from slurm_miso.spool.lock import locked


def test_it_excludes_a_plain_flock_in_both_directions(tmp_path):
    path = tmp_path / "lock"
    with locked(path, wait_s=0), path.open() as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert path.stat().st_mode & 0o777 == 0o600  # and it is still there, for a waiter that has it open
    with path.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(LockBusy), locked(path, wait_s=0.03):
            pass


def test_it_is_not_reentrant(tmp_path):
    """`doctor` takes a lock twice, to learn whether the file system enforces it."""
    with locked(tmp_path / "lock", wait_s=0), pytest.raises(LockBusy), locked(tmp_path / "lock", wait_s=0):
        pass


def test_it_follows_no_link(tmp_path):
    (tmp_path / "lock").symlink_to(tmp_path / "target")
    with pytest.raises(OSError, match="symbolic links"), locked(tmp_path / "lock", wait_s=0):
        pass
    assert not (tmp_path / "target").exists()
