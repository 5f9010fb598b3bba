"""What MIG mode takes from a card, and what must be back before a whole-GPU job gets it. All needs a `session`."""

from contextlib import suppress
from ctypes import byref
from typing import Any

import pynvml as nvml
from msgspec import Struct

from slurm_miso.nvidia.driver import driver_call

LINKS_WAIT_S = 120  # NVLinks that are still down after this long are reported as a fault


class WholeCard(Struct, frozen=True):
    links: int = 0  # the NVLinks that are up
    is_in_fabric: bool = False  # Fabric Manager has registered it
    has_accounting: bool = False  # the driver's accounting mode


def read(index: int) -> WholeCard:
    with driver_call(f"open GPU {index}"):
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
    links = sum(_is_link_up(gpu, link) for link in range(nvml.NVML_NVLINK_MAX_LINKS))
    return WholeCard(links, _is_in_fabric(gpu), _has_accounting(gpu))


def restore_accounting(index: int, before: WholeCard) -> None:
    """MIG mode turns accounting mode off, and the driver does not turn it on again."""
    if before.has_accounting:
        with driver_call(f"turn the accounting mode of GPU {index} back on"):
            nvml.nvmlDeviceSetAccountingMode(nvml.nvmlDeviceGetHandleByIndex(index), nvml.NVML_FEATURE_ENABLED)


def missing_connections(index: int, before: WholeCard) -> str:
    """What a job with several GPUs would lack, or an empty string. Fabric Manager brings both back by itself."""
    now = read(index)
    if now.links < before.links:
        return f"only {now.links} of the {before.links} NVLinks of GPU {index} are up again"
    if before.is_in_fabric and not now.is_in_fabric:
        return f"GPU {index} has not rejoined the NVLink fabric"
    return ""


def _is_link_up(gpu: Any, link: int) -> bool:
    with suppress(nvml.NVMLError):  # the card has no such link
        return bool(nvml.nvmlDeviceGetNvLinkState(gpu, link))
    return False


def _is_in_fabric(gpu: Any) -> bool:
    fabric = nvml.c_nvmlGpuFabricInfo_t()
    with suppress(nvml.NVMLError):
        nvml.nvmlDeviceGetGpuFabricInfo(gpu, byref(fabric))
    return bool(fabric.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status == nvml.NVML_SUCCESS)


def _has_accounting(gpu: Any) -> bool:
    with suppress(nvml.NVMLError):
        return bool(nvml.nvmlDeviceGetAccountingMode(gpu))
    return False
