"""Reads what a GPU or a slice is doing. Everything here must begin and end within one `driver.session`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml as nvml
from msgspec import Struct

from slurm_miso.nvidia import driver
from slurm_miso.nvidia.driver import driver_call

GPM_WINDOW_S = 0.11  # nvml.h asks for more than 100 ms between two samples
_PIPES = (
    nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    nvml.NVML_GPM_METRIC_FP64_UTIL,
    nvml.NVML_GPM_METRIC_FP32_UTIL,
    nvml.NVML_GPM_METRIC_FP16_UTIL,
    nvml.NVML_GPM_METRIC_INTEGER_UTIL,
)
_ENGINES: dict[str, Callable[[Any], object]] = {
    "graphics": nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
    "the video encoder": lambda gpu: nvml.nvmlDeviceGetEncoderUtilization(gpu)[0],
    "the video decoder": lambda gpu: nvml.nvmlDeviceGetDecoderUtilization(gpu)[0],
    "the JPEG decoder": lambda gpu: nvml.nvmlDeviceGetJpgUtilization(gpu)[0],
    "the optical flow engine": lambda gpu: nvml.nvmlDeviceGetOfaUtilization(gpu)[0],
}


class Activity(Struct, frozen=True):
    """Fractions of what the device's own multiprocessors could have done, between two samples of GPM."""

    multiprocessors: float
    pipes: tuple[float, ...]  # tensor, FP64, FP32, FP16 and integer


class Reading(Struct, frozen=True):
    used_mib: int
    use: float | None  # the fraction of the driver's last sample period in which a kernel ran; None under MIG
    engine: str | None = None  # one in use that a slice may lack, or "" for none; None if the driver does not say
    activity: Activity | None = None


class Meter:
    """One reading of one device. GPM counts from `begin`, so other devices can share the wait before `finish`."""

    def __init__(self, gpu: Any, device: Any, instance_id: int | None) -> None:
        self._gpu, self._device, self._instance_id = gpu, device, instance_id
        self.uuid: str = nvml.nvmlDeviceGetUUID(device)
        self.ready_s = 0.0  # by the monotonic clock
        self._samples: list[Any] = []

    def product_name(self) -> str:
        with driver_call(f"open {self.uuid}"):
            return str(nvml.nvmlDeviceGetName(self._gpu))

    def total_mib(self) -> int:
        with driver_call(f"read the memory of {self.uuid}"):
            return int(nvml.nvmlDeviceGetMemoryInfo(self._device).total) >> 20

    def begin(self) -> None:
        with suppress(nvml.NVMLError):  # as while a profiler has the counters; the other figures are still good
            if nvml.nvmlGpmQueryDeviceSupport(self._gpu).isSupportedDevice:
                self._take_sample()
                self.ready_s = time.monotonic() + GPM_WINDOW_S

    def finish(self) -> Reading:
        time.sleep(max(0.0, self.ready_s - time.monotonic()))
        activity = self._activity() if self.ready_s else None
        with driver_call(f"read the use of {self.uuid}"):
            if self._instance_id is not None:
                return Reading(self._used_mib(), None, None, activity)
            return Reading(self._used_mib(), self._use(), self._engine(), activity)

    def close(self) -> None:
        while self._samples:
            with suppress(nvml.NVMLError):
                nvml.nvmlGpmSampleFree(self._samples.pop())

    def _take_sample(self) -> None:
        self._samples.append(nvml.nvmlGpmSampleAlloc())
        if self._instance_id is None:
            nvml.nvmlGpmSampleGet(self._gpu, self._samples[-1])
        else:
            nvml.nvmlGpmMigSampleGet(self._gpu, self._instance_id, self._samples[-1])

    def _activity(self) -> Activity | None:
        wanted = (nvml.NVML_GPM_METRIC_SM_UTIL, *_PIPES)
        asked = nvml.c_nvmlGpmMetricsGet_t(version=nvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(wanted))
        for position, metric_id in enumerate(wanted):
            asked.metrics[position].metricId = metric_id
        try:
            self._take_sample()
            asked.sample1, asked.sample2 = self._samples
            nvml.nvmlGpmMetricsGet(asked)
        except nvml.NVMLError:
            return None
        multiprocessors, *pipes = map(_fraction, asked.metrics[: len(wanted)])
        if multiprocessors is None or all(pipe is None for pipe in pipes):
            return None
        return Activity(multiprocessors, tuple(pipe or 0.0 for pipe in pipes))

    def _used_mib(self) -> int:
        """Leaves out what the driver keeps for itself."""
        if driver.is_numa_node(self._gpu) and (of_processes := driver.processes_mib(self._device)) is not None:
            return of_processes
        try:
            return int(nvml.nvmlDeviceGetMemoryInfo(self._device, nvml.nvmlMemory_v2).used) >> 20
        except (nvml.NVMLError_FunctionNotFound, nvml.NVMLError_NotSupported):
            return int(nvml.nvmlDeviceGetMemoryInfo(self._device).used) >> 20

    def _use(self) -> float | None:
        with suppress(nvml.NVMLError_NotSupported):
            return float(nvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu / 100)
        return None

    def _engine(self) -> str | None:
        has_read_all = True
        for name, is_in_use in _ENGINES.items():
            try:
                if is_in_use(self._gpu):
                    return name
            except nvml.NVMLError_NotSupported:  # the card has no such engine
                continue
            except nvml.NVMLError:
                has_read_all = False
        return "" if has_read_all else None


@contextmanager
def meters_of(index: int) -> Iterator[dict[str, Meter]]:
    """By UUID: the GPU, or in MIG mode its slices. They are found by index, as a search by UUID can take seconds."""
    with driver_call(f"open GPU {index}"):
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        meters = list(_slices_of(gpu)) if driver.mig_mode(index)[0] else [Meter(gpu, gpu, None)]
    try:
        yield {meter.uuid: meter for meter in meters}
    finally:
        for meter in meters:
            meter.close()


def has_gpm(index: int) -> bool:
    with suppress(nvml.NVMLError):
        return bool(nvml.nvmlGpmQueryDeviceSupport(nvml.nvmlDeviceGetHandleByIndex(index)).isSupportedDevice)
    return False


def read(index: int, uuid: str) -> Reading:
    with meters_of(index) as meters:
        if uuid not in meters:
            raise driver.DriverError(f"GPU {index} has no device {uuid}")
        meters[uuid].begin()
        return meters[uuid].finish()


def _slices_of(gpu: Any) -> Iterator[Meter]:
    for position in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with suppress(nvml.NVMLError_NotFound):  # the indexes have gaps
            device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, position)
            yield Meter(gpu, device, nvml.nvmlDeviceGetGpuInstanceId(device))


def _fraction(metric: Any) -> float | None:
    """Each metric has a status of its own, and the driver can report success with a NaN."""
    if metric.nvmlReturn != nvml.NVML_SUCCESS or not math.isfinite(metric.value):
        return None
    return min(1.0, max(0.0, float(metric.value) / 100))
