"""Mishaps at each step of a move, on real Slurm, with jobs that record each step of their work."""

import errno
import os
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from slurm_miso.model.messages import Phase
from slurm_miso.sandbox.control import restart_slurm
from slurm_miso.spool.files import BadMessage
from slurm_miso.spool.layout import Spool
from tests.faults.chaos import HandCranked, frozen, spool_gone, spool_of, wrapper_of
from tests.helpers import OVER, ROOT, WHOLE, assert_each_step_ran_once, stepper, text_of, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.faults]
STEPS = "saving", "saved", "parked", "requeued", "admitted"
DIES_AFTER_ONE_ACTION = """
import os, sys
from slurm_miso.__main__ import main
from slurm_miso.daemon.loop import Daemon
act = Daemon._apply
def act_and_die(self, action):
    act(self, action)
    print(action, flush=True)
    os.kill(os.getpid(), 9)
Daemon._apply, sys.argv[1:] = act_and_die, ["daemon"]
main()
"""


class Move:
    """Jobs a and b are made to change size together, and the move is halted at one of its steps."""

    def __init__(self, cluster, step, script_of_a="{}"):
        self.cluster, self.daemon = cluster, HandCranked(cluster)
        self.a = cluster.submit(script_of_a.format(f"slurm-miso run -- {stepper('a')}"), gres="mig:1")
        self.b = cluster.train("b", gres="mig:1")
        self.daemon.until(
            lambda: all(self._says(job, Phase.RUNNING) and self._report(job).can_save for job in self.jobs)
        )
        if step == "saving":
            (cluster.directory / "a.evaluate").touch()
            wait_for((cluster.directory / "a.evaluating").exists)
        for job in self.jobs:
            cluster.run("slurm-miso", "resize", job, "2g")
        self.daemon.until_it_does(f"job {self.a}: save")
        wait_for(lambda: self._says(self.a, Phase.SAVING if step == "saving" else Phase.SAVED))
        wait_for(lambda: self._says(self.b, Phase.SAVED))
        if step in STEPS[2:]:
            self.daemon.until_it_does(f"job {self.a}: go")
            wait_for(lambda: all(self._says(job, Phase.PARKED) for job in self.jobs))
        if step in STEPS[3:]:
            self.daemon.until_it_does(f"job {self.a}: requeue")
            wait_for(lambda: cluster.field(self.a, "State") == "PENDING")
        if step == "admitted":
            self.daemon.until_it_does(f"job {self.a}: admit")

    @property
    def jobs(self):
        return self.a, self.b

    def _report(self, job):
        return spool_of(self.cluster).read_report(os.getuid(), job)

    def _says(self, job, phase):
        return (report := self._report(job)) and report.phase is phase

    def ends_well(self, outcomes=("COMPLETED",), repeats=False):
        cluster = self.cluster
        (cluster.directory / "a.evaluate").unlink(missing_ok=True)
        self.daemon.until(lambda: cluster.profile("b") == "2g.10gb")
        self.daemon.until(lambda: cluster.field(self.a, "State") in OVER or cluster.profile("a") == "2g.10gb")
        cluster.release("a", "b")
        self.daemon.until(lambda: {cluster.field(job, "State") for job in self.jobs} <= OVER)
        assert cluster.field(self.a, "State") in outcomes and cluster.field(self.b, "State") == "COMPLETED"
        for name in "b" if repeats else "ab":
            assert_each_step_ran_once(cluster.directory, name)
        cluster.assert_clean()


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(daemon=False, settings={"save_timeout_s": 60})


@pytest.mark.parametrize("step", STEPS)
def test_p1_the_job_is_cancelled(cluster, step):
    move = Move(cluster, step)
    cluster.run("scancel", move.a)
    move.ends_well(["CANCELLED"])


@pytest.mark.parametrize("step", STEPS)
def test_p1_the_job_is_held_and_later_released(cluster, step):
    move = Move(cluster, step)
    cluster.run("scontrol", "hold", move.a)
    (cluster.directory / "a.evaluate").unlink(missing_ok=True)
    move.daemon.until(lambda: cluster.profile("b") == "2g.10gb")
    cluster.run("scontrol", "release", move.a)
    move.ends_well()


@pytest.mark.parametrize("step", STEPS[:3])
def test_p1_the_job_is_suspended_and_later_resumed(cluster, step):
    move = Move(cluster, step)
    cluster.run("scontrol", "suspend", move.a)
    move.daemon.until(lambda: cluster.field(move.a, "State") == "SUSPENDED")
    move.daemon.tick()
    cluster.run("scontrol", "resume", move.a)
    move.ends_well()


@pytest.mark.parametrize(
    ("commands", "outcome"),
    [
        pytest.param(["scontrol suspend {}"], "COMPLETED", id="suspended"),
        pytest.param(["scontrol requeue {}"], "COMPLETED", id="requeued"),
        pytest.param(["scancel {}"], "CANCELLED", id="cancelled"),
        pytest.param(["scontrol update JobId={} EndTime=now"], "TIMEOUT", id="timed out"),
    ],
)
def test_p1_slurm_acts_on_a_job_whose_outer_script_is_stopped(cluster, commands, outcome):
    move = Move(cluster, "parked", "({}; echo inner >> after); echo outer >> after")
    wait_for(lambda: wrapper_of(cluster, move.a).parent().parent().status() == psutil.STATUS_STOPPED)
    for command in commands:
        cluster.run(*command.format(move.a).split())
    if "suspend" in commands[0]:  # the wrapper requeues it, and Slurm holds a job that an operator had suspended
        wait_for(lambda: cluster.field(move.a, "State") == "PENDING")
        cluster.run("scontrol", "release", move.a)
    if outcome != "COMPLETED":
        cluster.ended(move.a)
    move.ends_well([outcome])
    assert text_of(cluster.directory / "after") == "inner\nouter\n" * (outcome == "COMPLETED")


def test_p1_a_parked_step_ends_if_its_batch_script_is_signalled_first(cluster):
    """A requeue signals the two in either order. A wrapper whose step had ended sooner would get no signal."""
    move = Move(cluster, "parked", 'srun bash -c "{}; echo inner >> after"; echo outer >> after')
    wrapper = wrapper_of(cluster, move.a)
    cluster.run("scancel", "--batch", "--signal=TERM", move.a)
    move.ends_well()
    assert not wrapper.is_running() and text_of(cluster.directory / "after") == "inner\nouter\n"


@pytest.mark.parametrize("step", STEPS[:3])
def test_p1_its_owner_requeues_it(cluster, step):
    move = Move(cluster, step)
    cluster.run("scontrol", "requeue", move.a)
    move.ends_well(repeats=step == "saving")  # what it had not saved, its owner threw away


@pytest.mark.parametrize("step", STEPS[:3])
def test_p1_its_wrapper_is_killed(cluster, step):
    move = Move(cluster, step)
    wrapper = wrapper_of(cluster, move.a)
    for process in (wrapper, *wrapper.children()):
        process.kill()
    wait_for(lambda: cluster.field(move.a, "State") in OVER)
    move.ends_well(["FAILED"])


@pytest.mark.parametrize("step", STEPS[:3])
def test_p1_it_times_out(cluster, step):
    move = Move(cluster, step)
    cluster.run("scontrol", "update", f"JobId={move.a}", "EndTime=now+1")
    wait_for(lambda: cluster.field(move.a, "State") in OVER)
    move.ends_well(["TIMEOUT"])


@pytest.mark.parametrize(("mishap", "outcome"), [("stop", "COMPLETED"), ("die", "FAILED")])
def test_p1_it_finishes_or_dies_instead_of_saving(cluster, mishap, outcome):
    move = Move(cluster, "saving")
    (cluster.directory / f"a.{mishap}").touch()
    move.ends_well([outcome])


def test_p1_its_save_fails_and_it_trains_on(cluster):
    move = Move(cluster, "saving")
    (cluster.directory / "a.full").touch()
    (cluster.directory / "a.evaluate").unlink()
    move.daemon.until(lambda: "pinned" in cluster.job(move.a)["reason"])
    cluster.release("a")
    move.ends_well()
    assert cluster.field(move.a, "RestartCnt") == "0"


@contextmanager
def mounted_over_the_spool(cluster, *options):
    """A full or read-only file system, in place of the folder of the jobs' reports and instructions."""
    folder = spool_of(cluster).root / "jobs"
    if subprocess.run(["mount", "-t", "tmpfs", *options, "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def at_once(act):
    act()
    yield


def spoil_the_ledger(cluster):
    with closing(sqlite3.connect(cluster.layout.directory / "state/ledger.sqlite")) as database:
        database.execute("DROP TABLE jobs")


OUTAGES = {
    "slurmctld hangs": lambda cluster: frozen(cluster, "slurmctld.pid"),
    "slurmd hangs": lambda cluster: frozen(cluster, "slurmd-n1.pid"),
    "Slurm restarts": lambda cluster: at_once(lambda: restart_slurm(cluster.layout)),
    "Slurm is reconfigured": lambda cluster: at_once(lambda: cluster.run("scontrol", "reconfigure")),
    "the gate is deleted": lambda cluster: at_once(
        lambda: cluster.run("scontrol", "delete", "ReservationName=slurm-miso")
    ),
    "the ledger is spoilt": lambda cluster: at_once(lambda: spoil_the_ledger(cluster)),
    "the spool is gone": spool_gone,
    "the spool is full": lambda cluster: mounted_over_the_spool(cluster, "-o", "nr_inodes=1"),
    "the spool is read-only": lambda cluster: mounted_over_the_spool(cluster, "-o", "ro"),
}


def test_an_io_error_on_a_nodes_report_does_not_call_a_move_off(cluster, monkeypatch):
    def stale(_, node):
        raise BadMessage(f"cannot read the report of {node}") from OSError(errno.ESTALE, "Stale file handle")

    move = Move(cluster, "saved")
    with monkeypatch.context() as patch:
        patch.setattr(Spool, "read_node", stale)
        assert any(f"job {move.a}: go" in action for action in move.daemon.tick())
    move.ends_well()


@pytest.mark.parametrize("step", ["saved", "parked", "requeued"])
@pytest.mark.parametrize("outage", OUTAGES)
def test_p1_p3_an_outage_loses_nothing(cluster, outage, step):
    move = Move(cluster, step)
    with OUTAGES[outage](cluster):
        move.daemon.tick()
    move.ends_well()


@pytest.mark.parametrize("ledger", ["kept", "deleted", "corrupt"])
def test_p1_the_daemon_is_killed_after_each_action_of_a_three_job_move(cluster, ledger):
    daemon, path = HandCranked(cluster), cluster.layout.directory / "state/ledger.sqlite"
    jobs = [cluster.train(name, gres="mig:1") for name in "abc"]
    daemon.until(lambda: all(cluster.job(job)["batches"] for job in jobs))
    for job in jobs:
        cluster.run("slurm-miso", "resize", job, "1g")
    lives = []
    with ExitStack() as stack:

        def has_moved():
            if not lives or lives[-1].poll() is not None:
                if len(lives) in (2, 7) and ledger != "kept":
                    path.unlink() if ledger == "deleted" else path.write_bytes(b"not a database" * 99)
                lives.append(cluster.spawn("python", "-c", DIES_AFTER_ONE_ACTION))
                stack.callback(lives[-1].wait)
                stack.callback(lives[-1].kill)
            return all(cluster.profile(name) == "1g.5gb" for name in "abc")

        wait_for(has_moved, 200)
    assert len(lives) >= 12
    cluster.release(*"abc")
    for name, job in zip("abc", jobs, strict=True):
        assert cluster.ended(job) == "COMPLETED"
        assert_each_step_ran_once(cluster.directory, name)
    cluster.assert_clean()


def test_a_second_controllers_daemon_is_refused(start_cluster):
    cluster = start_cluster()
    other = cluster.directory / "backup.toml"
    other.write_text(cluster.layout.config_path.read_text().replace('/state"', '/backup"'))
    assert "already running" in cluster.run("slurm-miso", "daemon", "--once", "--config", other, check=False).stderr


def test_p4_a_gpu_is_lost_during_a_move(start_cluster):
    cluster = start_cluster(gpus=2)
    cluster.run("slurm-miso", "drain", "n1:1")
    job = cluster.train("a")
    cluster.await_profile("a", WHOLE.__eq__)
    cluster.emulator.lose("n1", 0)
    cluster.run("slurm-miso", "resize", job, "3g")
    wait_for(lambda: cluster.status()["gpus"][0]["problem"])
    cluster.run("slurm-miso", "undrain", "n1:1")
    cluster.await_profile("a", "3g.20gb".__eq__)
    assert cluster.job(job)["gpu"] == 1
    cluster.emulator.heal("n1")
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(cluster.directory, "a")
    cluster.assert_clean()


@pytest.mark.parametrize("offset_s", [250_000, -250_000])
def test_a_job_whose_clock_differs_is_resized_like_any_other(start_cluster, offset_s):
    cluster = start_cluster()
    cluster.run("gcc", "-shared", "-fPIC", f"-DOFFSET_S={offset_s}", "-o", "clock.so", ROOT / "tests/faults/clock.c")
    job = cluster.submit(
        f"export LD_PRELOAD=$PWD/clock.so; slurm-miso once -- date +%s >clock; slurm-miso run -- {stepper('a')}"
    )
    cluster.shrink_and_grow("a")
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert int((cluster.directory / "clock").read_text()) - time.time() == pytest.approx(offset_s, abs=300)
    assert_each_step_ran_once(cluster.directory, "a")
