"""A lease on its node: the hooks against the emulated driver, and the lease's own script."""

import os
import signal
import subprocess

import pytest

from slurm_miso import assets, catalogue
from slurm_miso.model.lease import LEASE_COMMENT, LeaseState
from slurm_miso.node.records import boot_id
from tests.helpers import text_of, wait_for
from tests.unit.node.test_hooks import MODELS, Node

OFF, ON = (False, False), (True, True)
LAST = len(MODELS)  # the emulator numbers the device files backwards, so GPU 0 is /dev/nvidiaLAST


class PoolNode(Node):
    """Every GPU is Slurm's, and all but the last are in the pool."""

    def __init__(self, directory):
        super().__init__(directory)
        conf = directory / "conf"
        conf.write_text(conf.read_text().replace("[gpus]", "pool_ampere = true\n[pool]"))
        (directory / "cgroup.conf").write_text("ConstrainDevices=yes\n")
        (directory / "gres.conf").write_text(f"Name=gpu File=/dev/nvidia[0-{LAST}]\n")
        (directory / "slurm.conf").write_text(f"TaskPlugin=task/cgroup\nNodeName=n Gres=gpu:{LAST + 1}\n")
        self.environment["SLURM_CONF"] = str(directory / "slurm.conf")
        for index in range(LAST + 1):
            self.emulator.set_mig_mode("n", index, current=False, pending=False)

    def borrow(self, job="9", gpu=0, **variables):
        given = {"SLURM_JOB_COMMENT": LEASE_COMMENT, "SLURM_JOB_GPUS": str(LAST - gpu)}
        return self.hook("borrow", job=job, **given | variables)

    def give_back(self, job="9"):
        assert not self.hook("return", job=job)
        return not (self.directory / f"node/{job}.lease").exists()

    def report(self, gpu=0):
        return self.spool.read_node("n").gpus[gpu]

    def mode(self, gpu=0):
        return self.emulator.mig_mode("n", gpu)


@pytest.fixture
def node(tmp_path):
    return PoolNode(tmp_path)


def test_a_gpu_without_a_lease_is_reported_with_its_model_and_is_not_cut(node):
    assert "no longer borrowed" in node.prolog("1", "3g.20gb", 4)
    report = node.spool.read_node("n")
    assert [it.model.profiles for it in report.gpus] == [catalogue.gpu_model(name).profiles for name in MODELS]
    assert not any(it.problem or it.fault or it.lease for it in report.gpus)
    assert [(it.job_id, it.gpu) for it in report.failures] == [("1", None)]


def test_p10_a_gpu_is_cut_only_while_its_lease_is_ready_and_is_kept_until_its_jobs_end(node):
    for _ in range(2):
        assert not node.borrow()
    assert (node.mode(), node.mode(LAST), node.report().lease.state) == (ON, OFF, LeaseState.READY)
    assert not node.prolog("1", "3g.20gb", 4)
    assert not node.give_back()
    assert (node.mode(), node.report().lease.state) == (ON, LeaseState.RETURNING)
    assert "no longer borrowed" in node.prolog("2", "2g.10gb", 0)
    assert not node.hook("epilog", job="1")
    assert node.give_back() and node.give_back()
    assert (node.mode(), node.report().lease, node.report().problem) == (OFF, None, "")


@pytest.mark.parametrize("forged", [{"SLURM_JOB_UID": "54321"}, {"SLURM_JOB_COMMENT": f"{LEASE_COMMENT}s"}])
def test_a_job_is_a_lease_only_with_the_comment_and_the_user(node, forged):
    assert not node.borrow(**forged)
    assert node.mode() == OFF and not list(node.directory.glob("node/*.lease"))


FAULTS = {"refuse_mode_change": "cannot turn MIG", "fake_mode_change": "claimed", "block_reset": "needs a reset"}


@pytest.mark.parametrize(("fault", "cause"), FAULTS.items())
def test_p9_a_change_of_mode_that_fails_is_reported_in_either_direction(node, fault, cause):
    getattr(node.emulator, fault)("n", 0)
    assert cause in node.borrow("8")
    assert (node.mode(), node.report().lease.state) == (OFF, LeaseState.UNUSABLE) and cause in node.report().lease.note
    assert node.give_back("8")

    node.emulator.heal("n")
    assert not node.borrow()
    getattr(node.emulator, fault)("n", 0)
    assert not node.give_back()
    assert node.report().lease.state is LeaseState.STUCK and cause in node.report().lease.note
    node.emulator.heal("n")
    assert node.give_back() and node.mode() == OFF


def test_a_slice_that_cannot_be_destroyed_keeps_the_gpu(node):
    assert not node.borrow() + node.prolog("1", "3g.20gb", 4)
    node.emulator.hold("n", 0, 4)
    assert "is stuck" in node.hook("epilog", job="1")
    assert not node.give_back() and node.report().lease.state is LeaseState.STUCK
    node.emulator.heal("n")
    assert node.give_back() and node.mode() == OFF


@pytest.mark.parametrize(
    ("gpus", "index", "cause"), [("0", LAST, "not listed under [pool]"), ("1,2", LAST - 2, "2 GPUs")]
)
def test_a_gpu_that_may_not_be_borrowed_is_reported_and_left_alone(node, gpus, index, cause):
    assert cause in node.borrow(SLURM_JOB_GPUS=gpus)
    assert (node.mode(index), node.report(index).lease.state) == (OFF, LeaseState.UNUSABLE)
    assert node.give_back() and len(node.spool.read_node("n").gpus) == LAST


def test_a_gpu_that_was_in_mig_mode_is_a_problem_and_stays_so(node):
    node.emulator.set_mig_mode("n", 0, current=True, pending=True)
    assert "no longer borrowed" in node.prolog("1", "3g.20gb", 4)
    assert not node.borrow() and node.give_back()
    assert node.mode() == ON and "in MIG mode without a lease" in node.report().problem


def test_the_mode_is_restored_after_a_reboot_without_asking_slurm(node):
    assert not node.borrow() + node.prolog("1", "3g.20gb", 4)
    assert not node.hook("boot") and node.mode() == ON
    records = node.directory / "node/slices.json"
    records.write_text(records.read_text().replace(boot_id(), "an earlier boot"))
    node.emulator.reboot("n")
    assert not node.hook("boot")
    assert (node.mode(), node.report().lease) == (OFF, None)


def test_the_mode_is_restored_after_a_prolog_that_was_killed_as_it_changed_it(node):
    die = "import os, slurm_miso.nvidia.driver as d, slurm_miso.node.__main__ as m\n"
    die += "d.MigGpu = lambda *_: os._exit(9)\nm.main('borrow')"
    assert node.python("-c", die, job="9", SLURM_JOB_COMMENT=LEASE_COMMENT, SLURM_JOB_GPUS=str(LAST)).returncode == 9
    assert node.mode() == ON and "no longer borrowed" in node.prolog("1", "3g.20gb", 4)
    assert node.give_back() and node.mode() == OFF


@pytest.mark.parametrize(("idle_s", "is_recalled"), [("0.5", False), ("600.0", True)])
def test_p10_the_script_ends_by_itself_or_when_recalled_but_not_before_its_jobs(tmp_path, idle_s, is_recalled):
    marker = tmp_path / "n-n/9.lease"
    marker.parent.mkdir()
    os.mkfifo(marker)  # each write is then one look of the script's
    (tmp_path / "squeue").write_text("#!/bin/sh\nprintf '10 slurm-miso-lease\\n11 backup\\n'")
    (tmp_path / "scancel").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/cancelled')
    for name in ("squeue", "scancel"):
        (tmp_path / name).chmod(0o755)
    environment = {"SLURM_JOB_ID": "9", "SLURMD_NODENAME": "n", "PATH": str(tmp_path)}
    script = subprocess.Popen([assets.HOOKS / "lease", tmp_path / "%n-%n", idle_s], env=environment)

    def has_ended_after(text):
        try:
            with os.fdopen(os.open(marker, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
                looks.append(pipe.write(text))
        except OSError:  # it is asleep
            pass
        return script.poll() is not None

    looks = []
    try:
        wait_for(lambda: has_ended_after("1 1\n") or looks)
        if is_recalled:
            script.send_signal(signal.SIGUSR1)
        wait_for(lambda: has_ended_after("1 1\n") or len(looks) > 3)
        assert script.poll() is None
        wait_for(lambda: has_ended_after("0 1\n"))
        assert script.returncode == 0
        assert text_of(tmp_path / "cancelled") == ("" if is_recalled else "--quiet --state=PENDING 10\n")
    finally:
        script.kill()
