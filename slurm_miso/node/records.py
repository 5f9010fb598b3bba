"""A node's own record of the slices that we made. It is written before the hardware is touched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct, field

from slurm_miso.model.messages import SliceFailure
from slurm_miso.node.lock import locked
from slurm_miso.nvidia.driver import Device, Instance
from slurm_miso.spool.files import read_message, write_message

_LOCK_WAIT_S = 60.0  # a driver under load has taken 10 s for one call


class Record(Struct):
    job_id: str
    run: int
    slurm_id: str  # SLURM_JOB_ID, which is all that an epilog is told
    boot_id: str
    gpu: int
    gpu_uuid: str
    profile: str
    start: int
    instance_id: int | None = None  # None until the driver has answered
    device: Device | None = None
    ended: bool = False  # its job is over, so it is to be destroyed
    note: str = ""
    shared_by: int | None = None  # the user whose jobs share it under MPS, each with a record

    def is_the_slice_of(self, other: "Record") -> bool:
        return (self.gpu, self.profile, self.start) == (other.gpu, other.profile, other.start)

    def describes(self, instance: Instance) -> bool:
        """Ids and UUIDs are reused, so neither is enough alone."""
        alike = (self.profile, self.start) == (instance.profile, instance.start)
        return alike and self.instance_id in (None, instance.id)


class Contents(Struct):
    sequence: int = 0
    slices: list[Record] = field(default_factory=list)
    failures: list[SliceFailure] = field(default_factory=list)


class Records:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / "slices.json"

    def read(self) -> Contents:
        return read_message(self._path, Contents, max_bytes=1 << 20, owner=os.geteuid()) or Contents()

    def write(self, contents: Contents) -> None:
        write_message(self._path, contents)

    @contextmanager
    def editing(self) -> Iterator[Contents]:
        """Holds the node's lock, which also keeps driver calls one at a time."""
        self._directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        with locked(self._directory / "lock", wait_s=_LOCK_WAIT_S):
            contents = self.read()
            try:
                yield contents
            finally:
                self.write(contents)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
