"""MIG operations through pynvml. A wrong ctypes argument causes a segfault, so only this package uses it.

Instance handles are never kept between calls: a handle becomes invalid when its instance is destroyed, and may later
refer to a different instance.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_uint
from enum import StrEnum
from typing import Any

import pynvml as nvml
from msgspec import Struct

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Profile

_BASE_PROFILES = range(7)  # higher NVML profile numbers are variants with media engines or double memory
_MAX_PROFILES = 64
MODE_HOLDERS = "DCGM, dcgm-exporter, nvsm, the nvidia_drm module, nvidia-persistenced or a display server"


class DriverError(MisoError):
    pass


class InUse(DriverError):
    """Some client of the driver still holds the slice."""


class Reset(StrEnum):
    """What a change of MIG mode takes."""

    NOT_NEEDED = "not needed"  # Hopper and later
    NEEDED = "needed"  # Ampere
    IMPOSSIBLE = "impossible"  # Ampere in a virtual machine, where the change waits for a reboot


class Instance(Struct, frozen=True):
    """A GPU instance, with or without the compute instance that makes it a usable slice."""

    id: int
    profile: str
    start: int
    slots: int


class Device(Struct, frozen=True):
    """What a job needs in order to use a slice."""

    uuid: str
    gpu_minor: int
    instance_id: int
    compute_id: int


class WholeGpu(Struct, frozen=True):
    """What the driver says of a GPU whether or not MIG is on."""

    index: int
    uuid: str
    minor: int
    name: str


@contextmanager
def driver_call(what: str) -> Iterator[None]:
    try:
        yield
    except nvml.NVMLError as error:
        kind = InUse if error.value == nvml.NVML_ERROR_IN_USE else DriverError
        raise kind(f"cannot {what}: {error}") from error


@contextmanager
def session() -> Iterator[None]:
    """Initialize NVML. Keep sessions short: an open one can prevent another client from destroying a slice."""
    os.environ.pop("NVML_MPS_DEVICE_ENUMERATION", None)  # this variable disables NVML's MIG functions
    with driver_call("reach the NVIDIA driver"):
        nvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


class MigGpu:
    """A GPU in MIG mode. Use it within one `session`."""

    def __init__(self, index: int) -> None:
        self.index = index
        with driver_call(f"open GPU {index}"):
            self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
            self.uuid: str = nvml.nvmlDeviceGetUUID(self._handle)
            self.minor: int = nvml.nvmlDeviceGetMinorNumber(self._handle)
            self._require_mig()
            self._profiles = _supported(lambda enum: nvml.nvmlDeviceGetGpuInstanceProfileInfo(self._handle, enum))
            base = (self._describe(info) for enum, info in self._profiles.items() if enum in _BASE_PROFILES)
            by_size = sorted(base, key=lambda profile: profile.compute)
            is_hopper = nvml.nvmlDeviceGetArchitecture(self._handle) == nvml.NVML_DEVICE_ARCH_HOPPER
            self.model = GpuModel(nvml.nvmlDeviceGetName(self._handle), tuple(by_size), allows_mps_caps=not is_hopper)
        if not by_size:
            raise DriverError(f"GPU {index} offers no MIG profile")

    def _require_mig(self) -> None:
        try:
            current, pending = nvml.nvmlDeviceGetMigMode(self._handle)
        except nvml.NVMLError_NotSupported as error:
            raise DriverError(f"GPU {self.index} does not support MIG. Remove it from [gpus].") from error
        if current:
            return
        if pending:
            raise _reset_blocked(self.index)
        raise DriverError(
            f"GPU {self.index} has MIG off. With no job on it, run `slurm-miso node enable-mig`, or: "
            f"nvidia-smi -i {self.index} -mig 1 (if that reports 'in use', the likely cause is {MODE_HOLDERS})."
        )

    def _describe(self, info: Any) -> Profile:
        count = c_uint()
        nvml.nvmlDeviceGetGpuInstancePossiblePlacements(self._handle, info.id, None, byref(count))
        placements = (nvml.c_nvmlGpuInstancePlacement_t * count.value)()
        nvml.nvmlDeviceGetGpuInstancePossiblePlacements(self._handle, info.id, placements, byref(count))
        return Profile(
            name=_name(info),
            compute=info.sliceCount,
            memory_mib=info.memorySizeMB,
            sms=info.multiprocessorCount,
            slots=max((placement.size for placement in placements), default=0),
            starts=tuple(sorted(placement.start for placement in placements)),
            max_count=info.instanceCount,
        )

    def instances(self) -> list[Instance]:
        """All GPU instances, including those with profiles that slurm-miso never creates."""
        found = []
        with driver_call(f"list the slices of GPU {self.index}"):
            for info in self._profiles.values():
                handles, count = (nvml.c_nvmlGpuInstance_t * info.instanceCount)(), c_uint()
                nvml.nvmlDeviceGetGpuInstances(self._handle, info.id, handles, byref(count))
                for handle in handles[: count.value]:
                    instance = nvml.nvmlGpuInstanceGetInfo(handle)
                    found.append(Instance(instance.id, _name(info), instance.placement.start, instance.placement.size))
        return sorted(found, key=lambda instance: instance.start)

    def create_instance(self, profile: Profile, start: int) -> Instance:
        info = next(info for info in self._profiles.values() if _name(info) == profile.name)
        placement = nvml.c_nvmlGpuInstancePlacement_t(start, profile.slots)
        what = f"create {profile.name} at slot {start} of GPU {self.index}"
        with driver_call(what):
            nvml.nvmlDeviceCreateGpuInstanceWithPlacement(self._handle, info.id, byref(placement))
        for instance in self.instances():
            if (instance.profile, instance.start) == (profile.name, start):
                return instance
        raise DriverError(f"cannot {what}: the driver claimed success, but does not list it")

    def create_compute_instance(self, instance: Instance) -> Device:
        """Create a single compute instance that covers the whole GPU instance, which makes the slice usable."""
        with driver_call(f"create the compute instance of {instance.profile} on GPU {self.index}"):
            handle = nvml.nvmlDeviceGetGpuInstanceById(self._handle, instance.id)
            largest = max(_compute_profiles(handle), key=lambda info: (info.sliceCount, info.multiprocessorCount))
            nvml.nvmlGpuInstanceCreateComputeInstance(handle, largest.id)
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(self._handle)):
                with suppress(nvml.NVMLError_NotFound):  # the indexes have gaps
                    device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(self._handle, index)
                    if nvml.nvmlDeviceGetGpuInstanceId(device) == instance.id:
                        compute_id = nvml.nvmlDeviceGetComputeInstanceId(device)
                        return Device(nvml.nvmlDeviceGetUUID(device), self.minor, instance.id, compute_id)
        raise DriverError(f"the new {instance.profile} on GPU {self.index} did not appear as a MIG device")

    def destroy(self, instance: Instance) -> None:
        what = f"destroy {instance.profile} at slot {instance.start} of GPU {self.index}"
        with driver_call(what), suppress(nvml.NVMLError_NotFound):
            handle = nvml.nvmlDeviceGetGpuInstanceById(self._handle, instance.id)
            for info in _compute_profiles(handle):
                computes, count = (nvml.c_nvmlComputeInstance_t * info.instanceCount)(), c_uint()
                nvml.nvmlGpuInstanceGetComputeInstances(handle, info.id, computes, byref(count))
                for position in range(count.value):
                    nvml.nvmlComputeInstanceDestroy(computes[position])
            nvml.nvmlGpuInstanceDestroy(handle)
        if instance in self.instances():
            raise DriverError(f"cannot {what}: the driver claimed success, but still lists it")


def turn_mig_on(index: int) -> bool:
    """Needs a `session`. Returns False if MIG was already on. The driver may accept the change but leave it pending."""
    with driver_call(f"turn MIG on for GPU {index}"):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        if nvml.nvmlDeviceGetMigMode(handle)[0]:
            return False
        if pids := [str(process.pid) for process in nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)]:
            raise DriverError(f"GPU {index} is in use by process {', '.join(pids)}. Try again when it is idle.")
        try:
            nvml.nvmlDeviceSetMigMode(handle, nvml.NVML_DEVICE_MIG_ENABLE)
        except nvml.NVMLError_InUse as error:
            raise _reset_blocked(index) from error
    return True


def turn_mig_off(index: int) -> bool:
    """Needs a `session`. Returns False if MIG was already off, with no change pending."""
    with driver_call(f"turn MIG off for GPU {index}"):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        if not any(nvml.nvmlDeviceGetMigMode(handle)):
            return False
        nvml.nvmlDeviceSetMigMode(handle, nvml.NVML_DEVICE_MIG_DISABLE)
    return True


def mig_mode(index: int) -> tuple[bool, bool]:
    """Whether MIG is on now, and whether it will be after the GPU's next reset. Needs a `session`."""
    with driver_call(f"open GPU {index}"), suppress(nvml.NVMLError_NotSupported):
        current, pending = nvml.nvmlDeviceGetMigMode(nvml.nvmlDeviceGetHandleByIndex(index))
        return bool(current), bool(pending)
    return False, False


def names() -> list[str]:
    """The product name of each of the node's GPUs, by index. Needs a `session`."""
    with driver_call("list the GPUs"):
        return [nvml.nvmlDeviceGetName(nvml.nvmlDeviceGetHandleByIndex(it)) for it in range(nvml.nvmlDeviceGetCount())]


def gpu_count() -> int:
    """Needs a `session`."""
    with driver_call("list the GPUs"):
        return int(nvml.nvmlDeviceGetCount())


def whole_gpu(index: int) -> WholeGpu:
    """Needs a `session`."""
    with driver_call(f"open GPU {index}"):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
        return WholeGpu(index, uuid, nvml.nvmlDeviceGetMinorNumber(handle), name)


def index_of(uuid: str) -> int | None:
    """None if the node has no such GPU. Needs a `session`."""
    with driver_call(f"find {uuid}"), suppress(nvml.NVMLError_NotFound):
        return int(nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByUUID(uuid)))
    return None


def supports_mig(index: int) -> bool:
    """Needs a `session`."""
    with driver_call(f"open GPU {index}"), suppress(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetMigMode(nvml.nvmlDeviceGetHandleByIndex(index))
        return True
    return False


def reset_of(index: int) -> Reset:
    """Needs a `session`."""
    with driver_call(f"open GPU {index}"):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        if nvml.nvmlDeviceGetArchitecture(handle) != nvml.NVML_DEVICE_ARCH_AMPERE or not supports_mig(index):
            return Reset.NOT_NEEDED
        guests = nvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH, nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
        with suppress(nvml.NVMLError_NotSupported):
            if nvml.nvmlDeviceGetVirtualizationMode(handle) in guests:
                return Reset.IMPOSSIBLE
    return Reset.NEEDED


def why_pending(index: int, *, on: bool) -> str:
    """Why the driver has not applied a change of mode. Needs a `session`."""
    change, reset = f"to turn MIG {'on' if on else 'off'}", reset_of(index)
    if reset is Reset.IMPOSSIBLE:
        return f"GPU {index} needs a reset {change}, which in a virtual machine takes a reboot."
    need = "a reset" if reset is Reset.NEEDED else "to be idle"
    return f"GPU {index} needs {need} {change}, but is in use, probably by {MODE_HOLDERS}."


def _reset_blocked(index: int) -> DriverError:
    return DriverError(
        f"{why_pending(index, on=True)} Reboot, or stop any such client and run `slurm-miso node enable-mig`."
    )


def request_mig_mode(index: int, *, on: bool) -> None:
    """Needs a `session`. The driver may accept the request and not apply it, so read the mode back in a new session."""
    with driver_call(f"turn MIG {'on' if on else 'off'} for GPU {index}"):
        nvml.nvmlDeviceSetMigMode(nvml.nvmlDeviceGetHandleByIndex(index), int(on))


def process_ids(index: int) -> list[int]:
    """The processes that compute on the GPU. Needs a `session`."""
    with driver_call(f"list the processes on GPU {index}"):
        return [it.pid for it in nvml.nvmlDeviceGetComputeRunningProcesses_v3(nvml.nvmlDeviceGetHandleByIndex(index))]


def minor_of(index: int) -> int:
    """The N in the GPU's /dev/nvidiaN. Needs a `session`, and works whether or not MIG is on."""
    with driver_call(f"open GPU {index}"):
        return int(nvml.nvmlDeviceGetMinorNumber(nvml.nvmlDeviceGetHandleByIndex(index)))


def is_persistent(index: int) -> bool:
    """Whether the driver keeps the GPU initialized while no process has it open. Needs a `session`."""
    with driver_call(f"read the persistence mode of GPU {index}"):
        return bool(nvml.nvmlDeviceGetPersistenceMode(nvml.nvmlDeviceGetHandleByIndex(index)))


def total_mib(uuid: str) -> int:
    """The memory of a slice or a GPU, looked up by the UUID that a job would use. Needs a `session`."""
    with driver_call("read a device's memory by its UUID"):
        return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(uuid)).total) >> 20


def version() -> str:
    with session(), driver_call("read the driver's version"):
        return str(nvml.nvmlSystemGetDriverVersion())


def used_mib(visible_devices: str) -> int | None:
    """The memory in use on the first device of a `CUDA_VISIBLE_DEVICES` value; None if it cannot be read."""
    name = visible_devices.partition(",")[0].strip()
    try:
        with session():
            by_index = name.isdecimal()
            device = nvml.nvmlDeviceGetHandleByIndex(int(name)) if by_index else nvml.nvmlDeviceGetHandleByUUID(name)
            of_processes = processes_mib(device) if is_numa_node(device) else None
            return int(nvml.nvmlDeviceGetMemoryInfo(device).used) >> 20 if of_processes is None else of_processes
    except (DriverError, nvml.NVMLError):
        return None


def is_numa_node(device: Any) -> bool:
    """Linux manages the memory of such a GPU, as on GH200, and counts pages as used long after their process ends."""
    with suppress(nvml.NVMLError):
        is_slice = nvml.nvmlDeviceIsMigDeviceHandle(device)
        gpu = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device) if is_slice else device
        return bool(nvml.nvmlDeviceGetNumaNodeId(gpu) >= 0)
    return False


def processes_mib(device: Any) -> int | None:
    """The memory that the device's processes hold. None if the driver does not say."""
    try:
        computing = nvml.nvmlDeviceGetComputeRunningProcesses_v3(device)
        drawing = nvml.nvmlDeviceGetGraphicsRunningProcesses_v3(device)
    except nvml.NVMLError:
        return None
    sizes = {process.pid: process.usedGpuMemory for process in (*computing, *drawing)}.values()
    return None if None in sizes else int(sum(sizes)) >> 20


def _name(info: Any) -> str:
    return re.sub(r"^MIG\s+", "", info.name)


def _compute_profiles(instance: Any) -> list[Any]:
    shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    found = _supported(lambda enum: nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, enum, shared))
    return list(found.values())


def _supported(describe: Callable[[int], Any]) -> dict[int, Any]:
    found = {}
    for enum in range(_MAX_PROFILES):
        # A driver rejects an enum that it does not know, but may know a later one.
        with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument):
            found[enum] = describe(enum)
    return found
