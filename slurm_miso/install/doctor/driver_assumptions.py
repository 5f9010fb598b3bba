"""The part of `doctor --hardware` that tests what slurm-miso assumes of the driver, apart from the placements."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import Place
from slurm_miso.node.slices import Slices
from slurm_miso.nvidia import driver, whole_card
from slurm_miso.nvidia.cuda_probe import ALLOCATION_MIB, CudaProcess, CudaResult, cuda_process
from slurm_miso.nvidia.whole_card import LINKS_WAIT_S

TEST_JOB = "doctor"  # recorded like a real job, so that `node sync` cleans up after an interrupted test
MEMORY_TOLERANCE = 0.05
_NOBODY, _ANOTHER_USER = 65534, 65533
_CONTEXT_MIB = 600  # what the wrapper adds to an allocator's peak


@dataclass(frozen=True)
class Observation:
    assumption: str
    holds: bool | None  # None if it could not be tested
    detail: str = ""


def slice_owner() -> int:
    return os.geteuid() or _NOBODY


def destroy_test_slices(slices: Slices) -> list[str]:
    """Returns the driver's errors."""
    slices.destroy_slices_of(TEST_JOB)
    return [record.note for record in slices.contents.slices if record.job_id == TEST_JOB]


def _error_of(action: Callable[[], object]) -> MisoError | None:
    try:
        action()
    except MisoError as error:
        return error
    return None


def observe_a_busy_slice(slices: Slices, node: str, index: int, config: Config) -> Iterator[Observation]:
    """Creates the smallest slice, runs CUDA on it, and destroys it."""
    gpu = slices.gpus[index]
    profile = gpu.model.profiles[0]
    try:
        device = slices.create(TEST_JOB, 0, TEST_JOB, slice_owner(), Place(node, index, profile.name, 0))
        error = _error_of(lambda: gpu.create_instance(profile, 0))
        yield Observation("the driver refuses a slice that overlaps another", bool(error), str(error or ""))
        with cuda_process(device.uuid, slice_owner()) as process:
            result = process.compute()
            works = result.devices == 1 if result.has_library else None
            yield Observation("the slice's owner can use CUDA, and sees one device", works, result.error)
            if works:
                yield from _memory_figures(result, device.uuid, profile.memory_mib)
                yield _another_user(device.uuid, config.fence)
                yield from _a_whole_gpu_beside(relies_on_it=not config.require_constrain_devices)
                yield from _changes_beside(process, gpu)
    finally:
        errors = destroy_test_slices(slices)
    yield Observation("a slice can be destroyed once its process has ended", not errors, " ".join(errors))


def _memory_figures(result: CudaResult, uuid: str, profile_mib: int) -> Iterator[Observation]:
    is_close = abs(result.total_mib / profile_mib - 1) <= MEMORY_TOLERANCE
    yield Observation("CUDA sees the profile's memory", is_close, f"{result.total_mib} of {profile_mib} MiB")
    used_mib = driver.used_mib(uuid)
    yield Observation(
        f"NVML counts the slice's allocations, and at most {_CONTEXT_MIB} MiB more",
        0 <= (used_mib or 0) - ALLOCATION_MIB <= _CONTEXT_MIB,
        f"{used_mib} MiB in use, with {ALLOCATION_MIB} MiB allocated",
    )


def _another_user(uuid: str, is_fenced: bool) -> Observation:
    assumption = "another user cannot use the slice"
    if os.geteuid() or not is_fenced:
        return Observation(assumption, None, "this test needs root, and fence = true")
    with cuda_process(uuid, _ANOTHER_USER) as process:
        error = process.compute().error
    return Observation(assumption, error.startswith("cu"), error)  # a refusal names the CUDA call


def _a_whole_gpu_beside(*, relies_on_it: bool) -> Iterator[Observation]:
    """Under ConstrainDevices a job cannot open the cut GPU at all, so a failure counts only at a site without it."""
    whole = [index for index in range(driver.gpu_count()) if not driver.mig_mode(index)[0]]
    if not whole:
        return
    gpu = driver.whole_gpu(whole[-1])
    with cuda_process(str(gpu.index), os.geteuid() or _ANOTHER_USER) as process:
        found = process.identify()
    assumption = "without ConstrainDevices, a job finds its whole GPU beside a cut one"
    if f"GPU-{found.uuid}" == gpu.uuid:
        yield Observation(assumption, True)
    else:
        yield Observation(assumption, False if relies_on_it else None, found.error or "it found another device")


def _changes_beside(process: CudaProcess, gpu: driver.MigGpu) -> Iterator[Observation]:
    (busy,), profile = gpu.instances(), gpu.model.profiles[0]

    def create_and_destroy_a_neighbour() -> None:
        neighbour = gpu.create_instance(profile, profile.starts[-1])
        try:
            gpu.create_compute_instance(neighbour)
        finally:
            gpu.destroy(neighbour)

    problem = str(_error_of(create_and_destroy_a_neighbour) or process.compute().error)
    yield Observation("a slice can be created and destroyed beside a busy one", not problem, problem)
    error = _error_of(lambda: gpu.destroy(busy))
    problem = process.compute().error
    is_refused = isinstance(error, driver.InUse) and not problem
    yield Observation("the driver refuses to destroy a busy slice", is_refused, problem or str(error or "it did not"))


def observe_persistence(index: int) -> Observation:
    with driver.session():
        is_on = driver.is_persistent(index)
    return Observation("persistence mode is on", is_on, "" if is_on else "systemctl enable --now nvidia-persistenced")


def observe_connections(index: int, before: whole_card.WholeCard) -> Observation:
    """After MIG mode has been turned off again."""
    began_s = time.monotonic()
    with driver.session():
        while (missing := whole_card.missing_connections(index, before)) and time.monotonic() < began_s + LINKS_WAIT_S:
            time.sleep(0.5)
    return Observation("the NVLinks come back", not missing, missing or f"in {time.monotonic() - began_s:.0f} s")


def observe_mode_change(index: int, *, on: bool) -> Iterator[Observation]:
    """The caller holds the node's lock, and has no session open: a client of the driver can block the change."""
    word = "on" if on else "off"
    with driver.session():
        before = driver.minor_of(index), driver.is_persistent(index)
        error = _error_of(lambda: driver.request_mig_mode(index, on=on))
    with driver.session():
        current, pending = driver.mig_mode(index)
        if current != pending:  # or the next reset would make the change, long after this test
            with suppress(MisoError):
                driver.request_mig_mode(index, on=current)
        after = driver.minor_of(index), driver.is_persistent(index)
    problem = error or ("the change waits for a reset" if pending == on else "the driver claimed success")
    yield Observation(f"MIG mode can be turned {word}", current == on, "" if current == on else str(problem))
    if current == on:
        detail = "" if before == after else f"they were {before}, and are {after}"
        yield Observation(f"turning MIG {word} keeps the minor number and persistence mode", before == after, detail)
