"""Finds the GPU or the slice that a job has, and reads it while keeping out of the hooks' way."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.node.leases.leased_gpu import gpus_at
from slurm_miso.node.records import RecordFile
from slurm_miso.node.watch.jobs import LocalJob
from slurm_miso.nvidia import driver
from slurm_miso.nvidia.meters import Meter, Reading, meters_of
from slurm_miso.spool.lock import locked

_TURN_S = 0.1  # no further GPU is begun once a turn has spent this long in the driver
_REST_PER_TURN = 10


class NotYet(MisoError):
    """The job's prolog has not made its slice."""


@dataclass(frozen=True)
class Device:
    """A GPU, or a slice of one."""

    gpu_index: int
    uuid: str
    product_name: str
    total_mib: int
    supports_mig: bool


class Devices:
    def __init__(
        self,
        config: Config,
        node: str,
        noting_errors: Callable[[], AbstractContextManager[None]],
        count_driver_s: Callable[[float], None],
    ) -> None:
        self._config, self._node, self._node_dir = config, node, config.node_dir_of(node)
        self._noting_errors, self._count_driver_s = noting_errors, count_driver_s
        self._kept = ExitStack()
        self._is_kept = False
        self._read_s: dict[int, float] = {}
        self._turn_began_s = self._waited_s = self._rested_s = 0.0

    @property
    def is_resting(self) -> bool:
        """Some drivers take seconds to answer. Hooks and jobs get ten times as long as the watcher took."""
        return time.monotonic() < self._rested_s

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One use of the driver. Raises LockBusy while a hook is at work."""
        self._turn_began_s, self._waited_s = time.monotonic(), 0.0
        try:
            with self._session():
                yield
        finally:
            spent_s = max(0.0, time.monotonic() - self._turn_began_s - self._waited_s)
            self._count_driver_s(spent_s)
            self._rested_s = time.monotonic() + _REST_PER_TURN * spent_s

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._turn_began_s + _TURN_S

    @contextmanager
    def _session(self) -> Iterator[None]:
        """An open session can keep a slice from being destroyed, or a GPU from changing its mode.

        So on a node whose GPUs we cut, each is short and holds the hooks' lock. Elsewhere one is kept open, which
        costs less.
        """
        if (self._node_dir / "lock").exists() or self._config.managed.indexes_on(self._node):
            self.release()
            with locked(self._node_dir / "lock", wait_s=0), driver.session():
                yield
            return
        if not self._is_kept:
            self._kept.enter_context(driver.session())
            self._is_kept = True
        yield

    def release(self) -> None:
        self._kept.close()
        self._is_kept = False

    def find(self, job: LocalJob, variables: Mapping[str, str]) -> Device | None:
        """None if what NVML says of the device would not be the job's own. Needs a `turn`."""
        if job.gpu_position:
            (gpu,) = gpus_at(self._config, self._node, job.gpu_position, os.environ)
            if driver.mig_mode(gpu.index)[0]:  # one of the site's static slices, which Slurm's number does not identify
                return None
            index, uuid = gpu.index, gpu.uuid
        elif variables.get("SLURM_MISO_RUN") != str(job.facts.run):
            raise NotYet(job.facts.job_id)
        elif "SLURM_MISO_MPS_CONTROL" in variables:
            return None
        else:
            uuid = variables["NVIDIA_VISIBLE_DEVICES"]
            index = self._gpu_of_slice(uuid)
        with meters_of(index) as meters:
            if not (meter := meters.get(uuid)):
                raise MisoError(f"the driver does not list {uuid}")
            return Device(index, uuid, meter.product_name(), meter.total_mib(), driver.supports_mig(index))

    def _gpu_of_slice(self, uuid: str) -> int:
        for record in RecordFile(self._node_dir).read().slices:
            if record.device and record.device.uuid == uuid:
                return record.gpu
        raise MisoError(f"the node has no record of the slice {uuid}")

    def read(self, devices: Collection[Device]) -> dict[Device, Reading | None]:
        """Reads the GPU that has waited longest, and as many more as the `turn` has time for. None is a failure."""
        readings: dict[Device, Reading | None] = {}
        begun: dict[Device, Meter] = {}
        with ExitStack() as stack:
            for index in sorted({it.gpu_index for it in devices}, key=lambda index: self._read_s.get(index, 0.0)):
                self._read_s[index] = time.monotonic()
                on_this_gpu = [it for it in devices if it.gpu_index == index]
                readings |= dict.fromkeys(on_this_gpu)
                with self._noting_errors():
                    meters = stack.enter_context(meters_of(index))
                    for device in (it for it in on_this_gpu if it.uuid in meters):
                        begun[device] = meters[device.uuid]
                        begun[device].begin()
                if not self.has_time:
                    break
            ready_s = max((meter.ready_s for meter in begun.values()), default=0.0)
            self._waited_s = max(0.0, ready_s - time.monotonic())
            time.sleep(self._waited_s)
            for device, meter in begun.items():
                with self._noting_errors():
                    readings[device] = meter.finish()
        return readings
