"""`make test-gpu`. Each part is recorded before it is judged, so that a failure can be studied afterwards."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import msgspec
import pytest

from slurm_miso.nvidia import driver, meters
from slurm_miso.nvidia.cuda_probe import cuda_process
from tests.gpu import checks, measure
from tests.gpu.recording import EMULATOR, HARDWARE, Recording
from tests.helpers import ROOT

pytestmark = pytest.mark.gpu
IN_USE_MIB = 1024
WHY_MISSING = {"kernels": "this GPU gives no readings of GPM", "failures": "no library here can use the GPU"}


@pytest.fixture(scope="module")
def gpu():
    """The first one that CUDA offers. One part fills its memory, so it must be idle."""
    try:
        driver.version()
    except driver.DriverError as error:
        pytest.skip(f"this machine has no GPU: {error}")
    with cuda_process(os.environ.get("CUDA_VISIBLE_DEVICES", "0"), os.geteuid()) as process:
        found = process.identify()
    if found.error:
        pytest.exit(f"CUDA finds no GPU: {found.error}. Nothing was tested.", 1)
    with driver.session():
        gpus = [driver.whole_gpu(index) for index in range(driver.gpu_count()) if not driver.mig_mode(index)[0]]
        gpu = next((it for it in gpus if it.uuid == f"GPU-{found.uuid}"), None)
        if not gpu or meters.read(gpu.index, gpu.uuid).used_mib > IN_USE_MIB:
            pytest.exit("The GPU is in use or in MIG mode. Name an idle, whole one in CUDA_VISIBLE_DEVICES.", 1)
    return gpu


@pytest.fixture(scope="module")
def path(gpu):
    name = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower()).strip("-")
    path = Path(os.environ.get("OUT") or ROOT / "build", f"{name}.json")
    yield path
    print(f"\nThe recording is {path}. Copy it into tests/gpu/recordings/, and `make test` replays it.")


@pytest.fixture(scope="module")
def recording(gpu):
    versions = {name: version(name) for name in ("slurm-miso", "nvidia-ml-py", "torch")}
    versions |= {"driver": driver.version(), "python": platform.python_version()}
    return Recording(EMULATOR if measure.is_emulated() else HARDWARE, versions)


@pytest.mark.parametrize("part", checks.PARTS)
def test_on_the_gpu(gpu, recording, path, part, tmp_path):
    measured = getattr(measure, part)(gpu, tmp_path)
    setattr(recording, part, measured)
    recording.write(path)
    if measured is None:
        assert part != "kernels" or not (recording.card and recording.card.has_gpm), "GPM is offered, but fails"
        pytest.skip(WHY_MISSING[part])
    print(msgspec.json.encode(measured).decode()[:800])
    checks.PARTS[part](recording)
