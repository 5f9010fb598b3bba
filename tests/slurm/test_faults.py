"""Faults of GPUs and nodes, on real Slurm. F1 to F12 are faults that users of neighbouring tools have met."""

import os
import subprocess

import psutil
import pytest

from slurm_miso.sandbox.layout import program
from tests.helpers import WHOLE, assert_each_step_ran_once, stepper, wait_for

pytestmark = pytest.mark.slurm
CREATE = "nvmlDeviceCreateGpuInstanceWithPlacement"


def slices(cluster):
    return [(it["profile"], it["state"]) for it in cluster.status()["gpus"][0]["slices"]]


@pytest.mark.parametrize(
    ("function", "status"),
    [(CREATE, 23), (CREATE, 0), ("nvmlGpuInstanceCreateComputeInstance", 999)],
    ids=["refused", "a false success", "half made"],
)
def test_p3_a_failed_slice_sends_the_job_back_and_drains_no_node(cluster, function, status):
    cluster.emulator.fail("n1", function, status, times=1)
    job = cluster.submit("echo ran on $SLURM_MISO_PROFILE")
    assert cluster.ended(job) == "COMPLETED"
    assert [line for line in cluster.log(job).splitlines() if "ran on" in line] == ["ran on 3g.20gb"]
    assert "could not be made" in cluster.run("slurm-miso", "explain", job).stdout
    cluster.assert_clean()


def test_p3_a_job_that_cannot_be_requeued_fails_with_the_cause(cluster):
    cluster.emulator.fail("n1", CREATE, 23)
    job = cluster.submit("echo ran", "--no-requeue")
    assert cluster.ended(job) == "FAILED"
    assert "Insufficient resources" in cluster.log(job)
    assert "ran\n" not in cluster.log(job)
    cluster.emulator.heal("n1")
    cluster.run("slurm-miso", "node", "sync")  # or the GPU would get no other job
    cluster.emulator.fail("n1", CREATE, 23)
    interactive = cluster.run("srun", "--gres=mig", "echo", "ran", check=False)
    assert (
        interactive.returncode and "Insufficient resources" in interactive.stdout and "ran\n" not in interactive.stdout
    )
    cluster.assert_clean()


def test_p3_a_job_that_slips_past_an_open_gate_does_not_start(start_cluster):
    cluster = start_cluster(daemon=False)
    cluster.run("scontrol", "delete", "ReservationName=slurm-miso")
    job = cluster.submit("echo ran on $SLURM_MISO_PROFILE")
    wait_for(lambda: cluster.field(job, "RestartCnt") == "1")
    assert "ran on" not in cluster.log(job)
    wait_for(lambda: cluster.run("slurm-miso", "daemon", "--once") and "ran on 3g.20gb" in cluster.log(job))


def test_p4_a_foreign_slice_is_left_alone_and_counts_as_taken(cluster):
    cluster.on_driver("gpu.create_compute_instance(gpu.create_instance(gpu.model.profile('4g.20gb'), 0))")
    cluster.run("slurm-miso", "node", "sync", "--node=n1")
    job = cluster.train("a", stepping=["--steps", 5])
    assert (cluster.ended(job), cluster.profile("a")) == ("COMPLETED", "3g.20gb")
    cluster.run("slurm-miso", "node", "sync", "--node=n1")
    assert slices(cluster) == [("4g.20gb", "foreign")]


def test_f1_slurmd_restarts_whatever_slices_exist(cluster):
    jobs, started = [], []
    try:
        for count in (0, 1, 7):
            jobs += [cluster.occupy(f"job{n}", gres="mig:1") for n in range(len(jobs), count)]
            wait_for(lambda count=count: all(cluster.has_begun(f"job{n}") for n in range(count)))
            pid_file = cluster.layout.directory / "slurmd-n1.pid"
            old = psutil.Process(int(pid_file.read_text()))
            old.terminate()
            wait_for(lambda old=old: not old.is_running() or old.status() == psutil.STATUS_ZOMBIE)
            started.append(cluster.spawn(program("slurmd"), "-D", "-N", "n1", stderr=subprocess.DEVNULL))
            assert cluster.ended(cluster.submit("true", gres=None)) == "COMPLETED"
            cluster.run("scontrol", "reconfigure")
            assert slices(cluster) == [("1g.5gb", "ready")] * count
    finally:
        cluster.release(*(f"job{n}" for n in range(7)))
        ends = {cluster.ended(job) for job in jobs}
        cluster.assert_clean()
        for slurmd in started:
            slurmd.terminate()
            slurmd.wait()
    assert ends == {"COMPLETED"}


def test_f2_a_held_slice_is_stuck_until_its_holder_lets_go(cluster):
    cluster.emulator.hold("n1", 0, 4)
    assert cluster.ended(cluster.submit("true", gres="mig:3")) == "COMPLETED"
    assert wait_for(lambda: slices(cluster) == [("3g.20gb", "stuck")])
    wait_for(lambda: "DCGM" in cluster.daemon_log())
    assert "slot 4 of GPU 0" in cluster.run("slurm-miso", "status").stdout
    whole, beside = cluster.submit("true", gres="mig:7"), cluster.submit("true", gres="mig:4")
    assert (cluster.ended(beside), cluster.field(whole, "State")) == ("COMPLETED", "PENDING")
    cluster.emulator.heal("n1")
    cluster.run(cluster.layout.directory / "hooks/node_sync", env=cluster.environment | {"SLURMD_NODENAME": "n1"})
    assert cluster.ended(whole) == "COMPLETED"
    cluster.assert_clean()


def test_f3_a_gpu_with_mig_off_is_named_and_the_others_work(start_cluster):
    cluster = start_cluster(gpus=2)
    cluster.emulator.set_mig_mode("n1", 0, current=False, pending=True)
    told = cluster.run("slurm-miso", "node", "sync", "--node=n1").stdout
    assert "GPU 0 needs a reset" in told and "nvidia_drm" in told
    job = cluster.train("a")
    cluster.await_profile("a", bool)
    assert cluster.job(job)["gpu"] == 1
    assert "nvidia_drm" in cluster.status()["gpus"][0]["problem"]


def test_f4_after_a_reboot_the_hardware_wins(cluster):
    old = cluster.occupy("old", gres="mig:7")
    wait_for(lambda: cluster.has_begun("old"))
    cluster.emulator.reboot("n1")
    assert "no slices" in cluster.run("slurm-miso", "node", "sync", "--node=n1").stdout
    cluster.release("old")
    assert cluster.ended(old) == "COMPLETED"
    new = cluster.train("new", stepping=["--steps", 3])
    assert (cluster.ended(new), cluster.profile("new")) == ("COMPLETED", WHOLE)
    cluster.assert_clean()


def test_f6_a_job_that_cannot_reach_the_spool_still_runs(cluster):
    script = f"""test $NVIDIA_VISIBLE_DEVICES = $CUDA_VISIBLE_DEVICES &&
        SLURM_MISO_SPOOL=/gone slurm-miso run -- {stepper("a", "--steps", 3)}"""
    job = cluster.submit(script)
    assert cluster.ended(job) == "COMPLETED"
    assert cluster.log(job).count("cannot use the spool") == 1
    assert_each_step_ran_once(cluster.directory, "a")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run jobs as several users")
def test_f12_two_users_report_whatever_their_umask_and_see_only_their_own(cluster):
    if cluster.run("python", "-c", "import slurm_miso", user=1, check=False).returncode:
        pytest.skip("other users cannot read this checkout or its Python")
    jobs = {
        user: cluster.submit(
            f"umask {umask}; SLURM_MISO_CHECKPOINTS=of{user} slurm-miso run -- {stepper(str(user))}", user=user
        )
        for user, umask in ((1, "077"), (2, "022"))
    }
    wait_for(lambda: all(cluster.job(job)["batches"] for job in jobs.values()) and len(slices(cluster)) == 2)
    wait_for(lambda: all(cluster.job(job)["state"] == "RUNNING" for job in jobs.values()))
    assert cluster.job(jobs[1], user=1)["batches"] and cluster.job(jobs[2], user=1)["batches"] is None
    wait_for(lambda: "Started on" in cluster.run("slurm-miso", "explain", jobs[1], user=1).stdout)
    theirs = cluster.layout.directory / f"spool/jobs/2.{jobs[2]}"
    for attempt in (
        ["cat", theirs / "report.json"],
        ["touch", theirs / "report.lock"],
        ["mkdir", theirs.parent / "2.99"],
    ):
        assert cluster.run(*attempt, user=1, check=False).returncode

    devices = list((cluster.layout.directory / "gpus/n1/root/dev/nvidia-caps").iterdir())
    assert (
        sorted((it.stat().st_uid, it.stat().st_mode & 0o777) for it in devices) == [(1, 0o400)] * 2 + [(2, 0o400)] * 2
    )
    cluster.release("1", "2")
    assert {cluster.ended(job) for job in jobs.values()} == {"COMPLETED"}
    cluster.assert_clean()
    assert {it.stat().st_uid for it in devices} == {0}


def test_p1_a_run_whose_prolog_slurmd_skips_still_gets_its_slice(cluster):
    """Steps keep slurmd's credential cache busy, which is when releases up to 23.02 skip a requeued job's prolog."""
    cluster.submit("until [ -e busy.stop ]; do srun true; done", gres=None)
    job = cluster.train("a")
    cluster.shrink_and_grow("a")
    cluster.release("a", "busy")
    assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "2")
    assert_each_step_ran_once(cluster.directory, "a")
    cluster.assert_clean()


def lose_a_launch(cluster, job):
    """Slurm requeues such a job by itself, and counts that in its BatchFlag."""
    psutil.Process(int((cluster.layout.directory / "slurmd-n1.pid").read_text())).kill()
    wait_for(lambda: cluster.run("slurm-miso", "daemon", "--once") and cluster.field(job, "State") != "PENDING")
    cluster.run("slurm-miso", "sandbox", "restart")
    wait_for(lambda: cluster.run("scontrol", "reconfigure") and cluster.field(job, "BatchFlag") == "2")


@pytest.mark.parametrize("fault", ["the driver fails", "no prolog runs"])
def test_p3_a_job_whose_launch_was_once_lost_still_goes_back_to_the_gate(start_cluster, fault):
    cluster = start_cluster(daemon=False, slurm_lines=["BatchStartTimeout=1"])
    job = cluster.submit("echo ran")
    lose_a_launch(cluster, job)
    if fault == "the driver fails":
        cluster.emulator.fail("n1", CREATE, 23)
    else:
        (cluster.layout.directory / "hooks/prolog").write_text("#!/bin/sh\n")

    def is_over_or_back():
        cluster.run("slurm-miso", "daemon", "--once")
        return cluster.field(job, "State") == "FAILED" or cluster.field(job, "RestartCnt") not in ("0", "1")

    wait_for(is_over_or_back)
    assert cluster.field(job, "State") != "FAILED" and "ran\n" not in cluster.log(job)


def test_p3_a_job_with_no_prolog_at_all_goes_back_to_the_gate(cluster):
    prolog = cluster.layout.directory / "hooks/prolog"
    real = prolog.read_text()
    prolog.write_text("#!/bin/sh\n")
    job = cluster.submit("echo ran on $SLURM_MISO_PROFILE")
    wait_for(lambda: cluster.field(job, "RestartCnt") != "0")
    prolog.with_name("mended").write_text(real)
    prolog.with_name("mended").chmod(0o755)
    prolog.with_name("mended").replace(prolog)
    assert cluster.ended(job) == "COMPLETED"
    assert [line for line in cluster.log(job).splitlines() if "ran on" in line] == ["ran on 3g.20gb"]
