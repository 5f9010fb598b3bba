"""`doctor --hardware`, against drivers that keep our assumptions and drivers that break them."""

import getpass
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.unit.install.replay_hardware import EmulatedNode, differences

FAKED_SUCCESS = 0
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run CUDA as two users")


@pytest.fixture
def node(open_directory):
    return EmulatedNode(open_directory, "A30")


def on_driver(node, expression):
    code = f"from slurm_miso.nvidia.driver import *\nwith session(): print({expression})"
    return subprocess.check_output([sys.executable, "-c", code], env=node.environment, text=True).strip()


def refuted(report):
    return [it["assumption"] for it in report["gpus"][0]["observations"] if it["holds"] is False]


@needs_root
@pytest.mark.parametrize("is_on", [True, False])
def test_every_assumption_is_tested_and_the_gpu_is_put_back(node, is_on):
    node.emulator.set_mig_mode("n1", 0, current=is_on, pending=is_on)
    done, report = node.accept("--gpu=0")
    (gpu,) = report["gpus"]
    assert done.returncode == 0, done.stdout
    assert (len(gpu["trials"]), [it["holds"] for it in gpu["observations"]]) == (7, [True] * 13)
    assert report["calls"]["nvmlDeviceSetMigMode"]["count"] == 2
    assert on_driver(node, "mig_mode(0)") == str((is_on, is_on))
    assert not is_on or on_driver(node, "MigGpu(0).instances()") == "[]"
    assert not any(word in json.dumps(report["gpus"]) for word in (socket.gethostname(), getpass.getuser(), "GPU-"))


def test_the_mode_of_a_gpu_that_was_not_named_is_left_alone(node):
    done, report = node.accept()
    assert done.returncode == 0 and "nvmlDeviceSetMigMode" not in report["calls"]


def test_a_mode_change_that_only_claims_success_is_found(node):
    node.emulator.fail("n1", "nvmlDeviceSetMigMode", FAKED_SUCCESS)
    done, report = node.accept("--gpu=0")
    assert done.returncode == 1 and refuted(report) == ["MIG mode can be turned off"]


def test_a_mode_change_that_waits_for_a_reset_is_taken_back(node):
    node.emulator.set_mig_mode("n1", 0, current=False, pending=False)
    node.emulator.hold("n1", 0, 0)
    done, report = node.accept("--gpu=0")
    assert done.returncode == 1 and refuted(report) == ["MIG mode can be turned on"]
    assert on_driver(node, "mig_mode(0)") == "(False, False)"


def test_the_mode_of_a_gpu_with_a_process_on_it_is_not_changed(node):
    node.emulator.set_mig_mode("n1", 0, current=False, pending=False)
    (node.emulator.directory / "n1/held/0.pid").write_text("4242")
    done, report = node.accept("--gpu=0")
    assert done.returncode == 1 and "in use" in done.stdout and "nvmlDeviceSetMigMode" not in report["calls"]


@needs_root
def test_a_driver_that_lets_another_user_in_is_found(node):
    # This driver keeps its capability devices elsewhere, so the files that we restrict are not the ones that it checks.
    elsewhere = node.directory / "elsewhere"
    (elsewhere / "dev/nvidia-caps").mkdir(parents=True)
    (elsewhere / "proc").symlink_to(node.emulator.directory / "n1/root/proc")
    for minor in range(135):
        (elsewhere / f"dev/nvidia-caps/nvidia-cap{minor}").touch()
    config = node.directory / "toml"
    config.write_text(config.read_text().replace(node.emulator.driver_root, str(elsewhere)))
    assert refuted(node.accept()[1]) == ["another user cannot use the slice"]


def test_a_slow_call_and_a_missing_persistence_mode_are_reported(node):
    node.emulator.turn_persistence_off("n1", 0)
    node.emulator.fail("n1", "nvmlGpuInstanceDestroy", None, times=1, delay_ms=300)
    report = node.accept()[1]
    assert refuted(report) == ["persistence mode is on"]
    assert report["calls"]["nvmlGpuInstanceDestroy"]["longest_s"] >= 0.3


def test_a_replay_names_where_the_emulator_differs_from_a_report(node):
    report = node.accept("--gpu=0")[1]
    assert list(differences(report)) == []
    (gpu,) = report["gpus"]
    gpu["model"]["profiles"][1]["starts"] = [0]
    next(it for it in gpu["observations"] if "destroy a busy" in it["assumption"])["holds"] = False
    assert [line.partition(":")[0] for line in differences(report)] == [
        "starts of 2g.12gb",
        "the driver refuses to destroy a busy slice",
    ]


def test_a_profile_after_an_enum_that_the_driver_rejects_is_seen(node):
    (node.emulator.directory / "n1/unknown-enum-2").touch()
    assert on_driver(node, "MigGpu(0).model.whole.name") == "4g.24gb"


def test_the_rate_of_work_is_compared_with_a_kernels_speed(open_directory):
    node = EmulatedNode(open_directory, "H100-80GB")
    done, report = node.accept()
    assert done.returncode == 0 and report["gpus"][0]["observations"][-1] == {
        "assumption": "GPM's rate of work follows a program's speed",
        "holds": True,
        "detail": "0.121 at 43 blocks/s on 1g.10gb, 1.000 at 352 blocks/s on 7g.80gb, 0.250 at 88 blocks/s on 7g.80gb",
    }
    node.emulator.measure_slices_against_the_whole_gpu("n1", 0)
    assert refuted(node.accept()[1]) == ["GPM's rate of work follows a program's speed"]
    assert on_driver(node, "MigGpu(0).instances()") == "[]"


def test_an_a30_in_a_virtual_machine_is_not_asked_to_change_its_mode(node):
    node.emulator.pass_through("n1", 0)
    done, report = node.accept("--gpu=0")
    assert "takes a reboot" in done.stdout and "nvmlDeviceSetMigMode" not in report["calls"]


def test_a_whole_gpu_gets_its_accounting_mode_back_and_its_links_are_checked(node):
    node.emulator.set_mig_mode("n1", 0, current=False, pending=False)
    node.emulator.turn_accounting_on("n1", 0)
    node.emulator.connect("n1", 0, links=4, is_in_fabric=True)
    done, _ = node.accept("--gpu=0")
    assert "ok      the NVLinks come back" in done.stdout and node.emulator.has_accounting("n1", 0)


def test_a_whole_gpu_that_a_slice_hides_fails_the_test_only_at_a_site_without_device_cgroups(open_directory):
    node = EmulatedNode(open_directory, "A30", others=["A30"])
    node.emulator.set_mig_mode("n1", 1, current=False, pending=False)

    def holds():
        return [it["holds"] for it in node.accept()[1]["gpus"][0]["observations"] if "whole GPU" in it["assumption"]]

    assert holds() == [True]
    node.emulator.hide_whole_gpus_beside_a_slice("n1")
    assert holds() == [None]
    config = node.directory / "toml"
    config.write_text(f"require_constrain_devices = false\n{config.read_text()}")
    assert holds() == [False]
