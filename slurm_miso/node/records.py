"""A node's record of its slices and leases. It is written before each change to the hardware."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct, field

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.messages import HookState, SliceFailure
from slurm_miso.nvidia.driver import Device, Instance
from slurm_miso.nvidia.whole_card import WholeCard
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.spool.lock import locked

_LOCK_WAIT_S = 60.0  # a driver under load can take 10 s for a single call


class SliceRecord(Struct):
    job_id: str
    run: int
    slurm_id: str  # SLURM_JOB_ID, the only id that Slurm gives the epilog
    boot_id: str
    gpu: int
    gpu_uuid: str
    profile: str
    start: int
    instance_id: int | None = None  # None until the driver has created the instance
    device: Device | None = None
    ended: bool = False  # the job has ended, so the slice should be destroyed
    note: str = ""  # why the last attempt to destroy the slice failed
    shared_by: int | None = None  # under MPS, the user whose jobs share the slice; each job has its own record

    def is_same_slice(self, other: "SliceRecord") -> bool:
        return (self.gpu, self.profile, self.start) == (other.gpu, other.profile, other.start)

    def describes(self, instance: Instance) -> bool:
        """The driver reuses instance ids and UUIDs, so the profile and the start slot must match as well."""
        same_place = (self.profile, self.start) == (instance.profile, instance.start)
        return same_place and self.instance_id in (None, instance.id)


class Fault(Struct, frozen=True):
    """A GPU's failure to make a slice. It stands until a trial slice succeeds."""

    profile: str
    start: int
    reason: str


class LeaseRecord(Struct):
    """It stays, also through a reboot, until the GPU is as it was."""

    job_id: str
    boot_id: str
    gpu_uuid: str
    state: LeaseState
    note: str = ""
    was_in_mig_mode: bool | None = None  # None if the GPU has not been touched
    slices_cut: int = 0
    is_overdue: bool = False  # its job has ended, so only a drain keeps other jobs off the GPU
    whole_card: WholeCard = field(default_factory=WholeCard)  # as it was before the lease
    mode_restored_s: float | None = None  # by the monotonic clock, while its NVLinks are awaited


class NodeRecords(Struct):
    sequence: int = 0
    faults: dict[int, Fault] = field(default_factory=dict)  # by GPU
    slices: list[SliceRecord] = field(default_factory=list)
    failures: list[SliceFailure] = field(default_factory=list)
    hooks: HookState = HookState.MISSING  # as the last `node sync` found them
    leases: dict[int, LeaseRecord] = field(default_factory=dict)  # by GPU
    pool_models: dict[str, GpuModel] = field(default_factory=dict)  # by UUID, as the driver gave them in MIG mode
    refusals: dict[int, str] = field(default_factory=dict)  # by GPU: why it must not be cut
    has_drained: bool = False  # for an overdue lease
    # Of the runs that had no script at the last `node sync`: whether they had none at the one before either.
    without_script: list[tuple[str, int, bool]] = field(default_factory=list)


class RecordFile:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / "slices.json"

    def read(self) -> NodeRecords:
        return read_message(self._path, NodeRecords, max_bytes=1 << 20, owner=os.geteuid()) or NodeRecords()

    def write(self, contents: NodeRecords, *, durably: bool = False) -> None:
        write_message(self._path, contents, mode=0o600)
        if not durably:
            return
        for path in (self._path, self._directory):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def editing(self) -> Iterator[NodeRecords]:
        """Hold the node's lock, and save the records afterwards. The lock also serializes calls to the driver."""
        self._directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        self._directory.chmod(0o711)  # a job reads its own files by name, and must not list those of others
        with locked(self._directory / "lock", wait_s=_LOCK_WAIT_S):
            contents = self.read()
            try:
                yield contents
            finally:
                self.write(contents)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
