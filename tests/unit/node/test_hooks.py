"""The node's side, through unmodified pynvml and the emulated driver. Each step is a process, as under Slurm."""

import json
import os
import re
import subprocess
import sys

import pytest

from slurm_miso import catalogue
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import HookState
from slurm_miso.model.ticket import Assignment, Ticket, write_ticket
from slurm_miso.node.records import NodeRecords, RecordFile
from slurm_miso.sandbox.emulator import Emulator
from slurm_miso.spool.layout import Spool
from tests.helpers import ROOT

MODELS = list(catalogue.listings())


class Node:
    def __init__(self, directory):
        self.directory, self.emulator, self.spool = directory, Emulator(directory / "gpus"), Spool(directory)
        self.emulator.create({"n": [*MODELS, "A30"]})
        self.spool.create()
        keys = {"spool": directory, "node_dir": directory / "node", "driver_root": self.emulator.driver_root}
        lines = [f"{key} = {json.dumps(str(value))}" for key, value in keys.items()]
        (directory / "conf").write_text(
            "\n".join([*lines, "destroy_timeout_s = 0.1", "[gpus]", f"n = {list(range(len(MODELS)))}"])
        )
        own = {"SLURM_MISO_CONF": str(directory / "conf"), "SLURMD_NODENAME": "n", "SLURM_JOB_UID": str(os.getuid())}
        self.environment = self.emulator.environment() | own | {"PATH": "/nowhere"}

    def python(self, *arguments, job="0", **variables):
        environment = self.environment | {"SLURM_JOB_ID": job, **variables}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    def hook(self, *arguments, job="0", **variables):
        """What it complained of."""
        return self.python("-m", "slurm_miso.node", *arguments, job=job, **variables).stderr

    def prolog(self, job, profile, start, gpu=0, run=0, assigned_run=0, gres=""):
        ticket = Ticket("any", 1, assignment=Assignment(assigned_run, Place("n", gpu, profile, start)))
        return self.hook("prolog", f"{job}|{job}|{run}|{write_ticket(ticket)}", "", gres, job=job)

    def slices(self, gpu=0):
        return [(it.job_id, it.profile, it.start, it.state) for it in self.spool.read_node("n").gpus[gpu].slices]

    def driver(self, code):
        return self.python("-c", f"from slurm_miso.nvidia.driver import *\nwith session():\n gpu = MigGpu(0)\n {code}")


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_every_model_is_read_from_the_driver_and_cut(node):
    assert not node.hook("sync")
    for gpu, name in zip(node.spool.read_node("n").gpus, MODELS, strict=True):
        assert gpu.model.profiles == catalogue.gpu_model(name).profiles
        profile = gpu.model.profiles[1]
        assert not node.prolog(str(gpu.index), profile.name, profile.starts[-1], gpu.index, gres=f"mig:g{gpu.index}:2")
        assert node.slices(gpu.index) == [(str(gpu.index), profile.name, profile.starts[-1], "ready")]


def test_a_plugin_that_is_gone_is_reported_even_while_the_controller_is_away(node):
    (node.directory / "node").mkdir()
    RecordFile(node.directory / "node").write(NodeRecords(hooks=HookState.PLUGIN))
    assert not node.hook("sync")
    assert node.spool.read_node("n").hooks == "missing"


def test_a_new_node_has_no_hooks_until_slurmd_has_the_plugin(node):
    assert not node.hook("sync")
    assert node.spool.read_node("n").hooks == "missing"


def test_hooks_that_run_twice_change_nothing_and_spare_the_neighbour(node):
    for _ in range(2):
        assert not node.prolog("1", "3g.20gb", 4) + node.prolog("2", "2g.10gb", 0)
    assert not node.hook("epilog", job="1")
    assert not node.prolog("3", "3g.20gb", 4)  # the same place, and the same instance id
    assert not node.hook("epilog", job="1")
    assert node.slices() == [("2", "2g.10gb", 0, "ready"), ("3", "3g.20gb", 4, "ready")]


def test_a_foreign_slice_of_the_very_same_shape_is_not_taken_for_ours(node):
    node.driver("gpu.create_instance(gpu.model.profile('3g.20gb'), 4)")
    assert "is in the way" in node.prolog("1", "3g.20gb", 4)
    assert not node.hook("epilog", job="1")
    assert node.slices() == [(None, "3g.20gb", 4, "foreign")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpu": len(MODELS)}, "does not list GPU"),
        ({"run": 1}, "had not admitted it"),
        ({"gres": "gres/mig:g1:3"}, "before the daemon had admitted it to this GPU"),
        ({"gres": "gres:nvme:1,gres:mig:g10:3", "gpu": 1}, "before the daemon had admitted it to this GPU"),
        ({"start": 2}, "Invalid Argument"),
        ({"profile": "5g.25gb"}, "has no profile"),
    ],
)
def test_a_bad_assignment_cuts_nothing(node, arguments, message):
    assert message in node.prolog("1", **{"profile": "3g.20gb", "start": 0, **arguments})
    assert node.slices() == [] and message in node.spool.read_node("n").failures[0].reason


def test_a_prolog_that_is_killed_half_way_is_cleaned_up_by_the_epilog(node):
    die = "import os, sys, slurm_miso.nvidia.driver as d, slurm_miso.node.__main__ as m\n"
    die += "d.MigGpu.create_compute_instance = lambda *_: os._exit(9)\nm.main(*sys.argv[1:])"
    ticket = write_ticket(Ticket("any", 1, assignment=Assignment(0, Place("n", 0, "7g.40gb", 0))))
    assert node.python("-c", die, "prolog", f"1|1|0|{ticket}").returncode == 9
    assert "7g.40gb" in node.driver("print(gpu.instances())").stdout
    assert not node.hook("epilog", job="1")
    assert node.driver("print(gpu.instances())").stdout == "[]\n"


CHANGES = [
    "nvmlDeviceCreateGpuInstanceWithPlacement",
    "nvmlGpuInstanceCreateComputeInstance",
    "nvmlComputeInstanceDestroy",
    "nvmlGpuInstanceDestroy",
]
CALLS = sorted(set(re.findall(r"(?m)^int (nvml\w+)\(", (ROOT / "slurm_miso/sandbox/nvml.c").read_text())))


@pytest.mark.faults
@pytest.mark.parametrize(("call", "status"), [*((call, 999) for call in CALLS), *((call, 0) for call in CHANGES)])
def test_p3_p4_a_call_that_fails_or_only_claims_success_leaks_nothing_and_spares_the_neighbour(node, call, status):
    assert not node.prolog("1", "3g.20gb", 4) and not node.prolog("2", "2g.10gb", 0)
    node.emulator.fail("n", call, status)
    complaint = node.prolog("3", "2g.10gb", 2)
    assert bool(complaint) != (node.directory / "node/3.env").exists()
    assert "Traceback" not in complaint + node.hook("epilog", job="2") + node.hook("epilog", job="3")
    node.emulator.heal("n")
    assert not node.hook("sync") and node.slices() == [("1", "3g.20gb", 4, "ready")]


def test_sync_destroys_nothing_when_slurm_cannot_be_asked(node):
    node.prolog("1", "7g.40gb", 0)
    assert not node.hook("sync")
    assert node.slices() == [("1", "7g.40gb", 0, "ready")]


def test_a_lost_gpu_leaves_the_others_usable(node):
    node.emulator.lose("n", 1)
    assert not node.prolog("1", "7g.40gb", 0)
    assert [gpu.index for gpu in node.spool.read_node("n").gpus if gpu.problem] == [1]


def test_the_fence_stops_the_driver_from_reopening_the_device(node):
    node.prolog("1", "7g.40gb", 0)
    root = node.directory / "gpus/n/root"
    assert [it.read_text() for it in root.glob("proc/driver/nvidia/capabilities/**/access")] == [
        "DeviceFileModify: 0\n"
    ] * 2
    assert [it.stat().st_mode & 0o777 for it in root.glob("dev/nvidia-caps/*")] == [0o400] * 2


def test_f5_memory_is_read_by_any_name_and_from_the_slice_itself(node):
    made = node.driver(
        "print(gpu.uuid, gpu.create_compute_instance(gpu.create_instance(gpu.model.profiles[0], 0)).uuid)"
    )
    parent, uuid = made.stdout.split()
    (node.directory / "gpus/n/used" / uuid).write_text("1234")
    assert (
        node.driver(f"print(*map(used_mib, {[uuid, parent, '0,1', 'MIG-gone', '']}))").stdout == "1234 0 0 None None\n"
    )


def test_the_stand_in_refuses_an_overlap(node):
    overlap = node.driver("[gpu.create_instance(gpu.model.profile(name), 0) for name in ('3g.20gb', '1g.5gb')]")
    assert "Insufficient resources" in overlap.stderr


def test_a_spool_that_hangs_does_not_hold_up_the_epilog(node):
    assert not node.prolog("1", "3g.20gb", 4)
    source = """#include <fcntl.h>
        #include <stdio.h>
        #include <string.h>
        #include <unistd.h>
        int rename(const char *old, const char *new) {
            while (strstr(new, "/nodes/")) pause();
            return renameat(AT_FDCWD, old, AT_FDCWD, new);
        }"""
    library = node.directory / "hang.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, text=True, check=True)
    node.environment["LD_PRELOAD"] = str(library)
    assert "it has not answered for 5 s" in node.hook("epilog", job="1")
    del node.environment["LD_PRELOAD"]
    assert node.driver("print(gpu.instances())").stdout == "[]\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_a_slice_is_refused_while_another_users_process_has_its_device_open(node):
    assert not node.prolog("1", "3g.20gb", 4)
    device = next(node.directory.glob("gpus/n/root/dev/nvidia-caps/*"))
    with device.open() as opened, subprocess.Popen(["sleep", "600"], stdin=opened, user=54321) as survivor:
        try:
            assert not node.hook("epilog", job="1")
            assert f"process {survivor.pid} of uid 54321 could use the new slice" in node.prolog("2", "3g.20gb", 4)
            assert node.slices() == []
        finally:
            survivor.kill()
    assert not node.prolog("3", "3g.20gb", 4)
