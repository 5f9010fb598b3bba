"""What is read of a GPU or a slice, on the emulated driver. Each reading is made in a process of its own."""

import json
import os
import stat
import subprocess
import sys

import pytest

from slurm_miso.nvidia import device_access
from slurm_miso.sandbox.emulator import Emulator

NOT_SUPPORTED, NO_PERMISSION, FUNCTION_NOT_FOUND = 3, 4, 13
PRELUDE = """
import contextlib, os, pathlib, time, msgspec
from slurm_miso.config import Config
from slurm_miso.node.watch.devices import Device, Devices
from slurm_miso.nvidia import driver, meters
def use(uuid, text): pathlib.Path(os.environ["EMULATED_NVML"], "n1/used", uuid).write_text(text)
def say(value): print(msgspec.json.encode(value).decode())
def cut(index, start):
    gpu = driver.MigGpu(index)
    return gpu.create_compute_instance(gpu.create_instance(gpu.model.profiles[0], start)).uuid
"""
H100, A100 = 0, 1


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    emulator = Emulator(tmp_path_factory.mktemp("gpus"))
    emulator.create({"n1": ["H100-80GB", "A100-40GB"]})
    return emulator


@pytest.fixture
def emulator(built):
    yield built
    built.heal("n1")
    built.reboot("n1")
    (built.directory / "n1/gpu0.numa").unlink(missing_ok=True)


def run(emulator, code, *, mig=False):
    for index in (H100, A100):
        emulator.set_mig_mode("n1", index, current=mig, pending=mig)
    command = sys.executable, "-c", PRELUDE + code
    return json.loads(subprocess.check_output(command, env=os.environ | emulator.environment()))


def reading(emulator, index, usage):
    code = f"uuid = driver.whole_gpu({index}).uuid; use(uuid, {usage!r}); say(meters.read({index}, uuid))"
    return run(emulator, f"with driver.session(): {code}")


def test_only_a_card_with_gpm_gives_its_activity(emulator):
    plain = {"used_mib": 3000, "use": 0.4, "engine": ""}
    activity = {"multiprocessors": 0.4, "pipes": [0, 0, 0.4, 0, 0.1]}
    assert reading(emulator, H100, "3000 40") == plain | {"activity": activity}
    assert reading(emulator, A100, "3000 40") == plain | {"activity": None}


@pytest.mark.parametrize("function", ["nvmlGpmQueryDeviceSupport", "nvmlGpmSampleGet", "nvmlGpmMetricsGet"])
def test_a_failure_of_gpm_costs_only_the_activity(emulator, function):
    emulator.fail("n1", function, NO_PERMISSION)
    assert reading(emulator, H100, "3000 40") == {"used_mib": 3000, "use": 0.4, "engine": "", "activity": None}


@pytest.mark.parametrize(
    ("engine", "jpeg_status", "found"),
    [
        ("encoder", None, "the video encoder"),
        ("decoder", None, "the video decoder"),
        ("ofa", FUNCTION_NOT_FOUND, "the optical flow engine"),
        pytest.param("", NOT_SUPPORTED, "", id="a card with no such engine"),
        pytest.param("", FUNCTION_NOT_FOUND, None, id="a driver that cannot say"),
    ],
)
def test_engines(emulator, engine, jpeg_status, found):
    emulator.fail("n1", "nvmlDeviceGetJpgUtilization", jpeg_status)
    assert reading(emulator, A100, f"3000 40 {engine}")["engine"] == found


def test_pages_that_linux_has_kept_are_not_the_jobs(emulator):
    emulator.make_numa_node("n1", H100, kept_mib=50000)
    (emulator.directory / "n1/held/0.pid").write_text("4242")
    assert reading(emulator, H100, "3000 40")["used_mib"] == 3000
    assert run(emulator, "say(driver.used_mib('0'))") == 3000
    emulator.fail("n1", "nvmlDeviceGetComputeRunningProcesses_v3", NO_PERMISSION)
    assert reading(emulator, H100, "3000 40")["used_mib"] == 53000


TURNS = """
with driver.session():
    uuids = [(0, cut(0, 0)), (0, cut(0, 1)), (1, cut(1, 0))]
for number, (_, uuid) in enumerate(uuids, 1): use(uuid, f"{number} {10 * number}")
wanted = [Device(index, uuid, "", 0, True) for index, uuid in uuids]
spent = []
devices, turns = Devices(Config("/", node_dir="/none"), "n1", contextlib.nullcontext, spent.append), []
for _ in range(2):
    with devices.turn():
        found = devices.read(wanted).values()
    turns.append([[it.used_mib, it.activity and it.activity.multiprocessors] for it in found])
say([turns, devices.is_resting])
"""


def test_a_slow_driver_is_read_one_gpu_at_a_time_and_never_searched_by_uuid(emulator):
    emulator.fail("n1", "nvmlDeviceGetHandleByUUID", NO_PERMISSION)
    emulator.fail("n1", "nvmlDeviceGetMaxMigDeviceCount", None, delay_ms=150)
    assert run(emulator, TURNS, mig=True) == [[[[1, 0.1], [2, 0.2]], [[3, None]]], True]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a device file")
@pytest.mark.parametrize("may_modify", [0, 1])
def test_the_monitors_device_file_is_made_as_the_driver_describes_it(tmp_path, may_modify):
    described = tmp_path / "proc/driver/nvidia/capabilities/mig/monitor"
    described.parent.mkdir(parents=True)
    described.write_text(f"DeviceFileMinor: 2\nDeviceFileMode: 292\nDeviceFileModify: {may_modify}\n")
    (tmp_path / "proc/devices").write_text("Character devices:\n508 nvidia-caps\n")
    (tmp_path / "dev").mkdir()
    device_access.offer_monitor(tmp_path)
    made = [(it.name, it.stat().st_mode, it.stat().st_rdev) for it in tmp_path.glob("dev/nvidia-caps/*")]
    assert made == ([("nvidia-cap2", stat.S_IFCHR | 0o444, os.makedev(508, 2))] if may_modify else [])
