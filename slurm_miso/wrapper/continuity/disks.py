"""Whether a job's next run, on whichever node, will find what this run leaves in a folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "panfs", "wekafs", "dvs", "afs", "pvfs2"),
    *("ocfs2", "gfs2", "virtiofs", "9p", "fuse.glusterfs", "fuse.ceph", "fuse.ceph-fuse", "fuse.daos", "fuse.juicefs"),
    *("fuse.quobyte", "fuse.mfs", "fuse.sshfs"),
}
_SCRATCH_VARIABLES = ("TMPDIR", "SLURM_TMPDIR", "LOCAL_SCRATCH", "LOCALSCRATCH", "JOBSCRATCH")


def _device_of(path: Path) -> int | None:
    """Of the path, or of its nearest folder that exists."""
    for folder in (path, *path.parents):
        try:
            return folder.stat().st_dev
        except OSError:
            continue
    return None


def _file_system_of(path: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = Path(os.path.realpath(path))
    return next((mounts[folder] for folder in (real, *real.parents) if folder in mounts), "")


class Disks:
    def __init__(self, spool: Path, work_dir: Path, environment: Mapping[str, str]) -> None:
        self._spool, self._work_dir = spool, work_dir
        scratch = (Path(environment[name]) for name in _SCRATCH_VARIABLES if environment.get(name))
        # A site removes a scratch folder that is named after the job, also from a shared disk.
        job_id = environment.get("SLURM_JOB_ID")
        of_job = (it for it in scratch if job_id in re.findall(r"\d+", str(it)))
        self._scratch = [it for it in of_job if not work_dir.is_relative_to(it)]
        self._verdicts: dict[int | None, bool] = {}

    def is_shared(self, path: str) -> bool:
        if any(Path(path).is_relative_to(folder) for folder in self._scratch):
            return False
        device = _device_of(Path(path))
        if device not in self._verdicts:
            self._verdicts[device] = self._is_shared_device(device, Path(path))
        return self._verdicts[device]

    def _is_shared_device(self, device: int | None, path: Path) -> bool:
        """Every node has the spool's disk. If that is no network's, the cluster is one machine."""
        if device == _device_of(self._spool) or _file_system_of(path) in _NETWORK_FILE_SYSTEMS:
            return True
        is_one_machine = _file_system_of(self._spool) not in _NETWORK_FILE_SYSTEMS
        return is_one_machine and (device == _device_of(self._work_dir) or _file_system_of(path) != "tmpfs")
