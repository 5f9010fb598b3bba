"""The lock from filelock and the hooks' own behave alike, and exclude the plain flock of earlier releases."""

import fcntl

import pytest

from slurm_miso.errors import LockBusy
from slurm_miso.node import lock as hooks_lock
from slurm_miso.spool import lock as spool_lock

pytestmark = pytest.mark.parametrize("locked", [spool_lock.locked, hooks_lock.locked], ids=["filelock", "hooks"])


def test_it_excludes_a_plain_flock_in_both_directions(locked, tmp_path):
    path = tmp_path / "lock"
    with locked(path, wait_s=0), path.open() as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert path.stat().st_mode & 0o777 == 0o600  # and it is still there, for a waiter that has it open
    with path.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(LockBusy), locked(path, wait_s=0.03):
            pass


def test_it_is_not_reentrant(locked, tmp_path):
    """`doctor` takes a lock twice, to learn whether the file system enforces it."""
    with locked(tmp_path / "lock", wait_s=0), pytest.raises(LockBusy), locked(tmp_path / "lock", wait_s=0):
        pass


def test_it_follows_no_link(locked, tmp_path):
    (tmp_path / "lock").symlink_to(tmp_path / "target")
    with pytest.raises(OSError, match="symbolic links"), locked(tmp_path / "lock", wait_s=0):
        pass
    assert not (tmp_path / "target").exists()
