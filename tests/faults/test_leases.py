"""P9 and P10 on real Slurm, when a lease ends early, a mode change fails, or the daemon dies."""

import re
import sys

import pytest

from slurm_miso.model.actions import RenewLease, SubmitLease
from slurm_miso.model.pool_listing import LeaseScope
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.listings import parse_duration
from tests.faults.chaos import HandCranked
from tests.faults.test_moves import DIES_AFTER_ONE_ACTION
from tests.helpers import OVER, assert_each_step_ran_once, steps_of, wait_for
from tests.pool_helpers import MODES, OUT_OF_MIG_MODE, assert_all_is_slurms_again, leases, make_progress

pytestmark = [pytest.mark.slurm, pytest.mark.faults]
PREEMPTION = "PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE", "PartitionName=top Nodes=ALL PriorityTier=9"


@pytest.mark.parametrize("how", ["cancelled", "preempted", "timed out"])
def test_a_lease_that_ends_under_a_job_costs_it_no_step(start_cluster, how):
    cluster = start_cluster(pool=True, daemon=False, slurm_lines=PREEMPTION)
    daemon, job = HandCranked(cluster), cluster.train("a", "--time=60")
    daemon.until(lambda: cluster.job(job)["batches"])
    (lease,) = leases(cluster)
    whole = cluster.submit(MODES, *["--partition=top"] * (how == "preempted"), gres="gpu:1")
    if how == "cancelled":
        cluster.run("scancel", lease)
    elif how == "timed out":
        cluster.run("scontrol", "update", f"JobId={lease}", "EndTime=now")
    wait_for(lambda: cluster.field(lease, "State") == "COMPLETING")
    make_progress(cluster, "a")
    assert cluster.field(whole, "State") == "PENDING"

    daemon.until(lambda: cluster.field(job, "RestartCnt") != "0")
    done = len(steps_of(cluster.directory, "a"))
    daemon.until(lambda: len(steps_of(cluster.directory, "a")) > done + 3)
    cluster.release("a")
    daemon.until(lambda: {cluster.field(it, "State") for it in (job, whole)} <= OVER and not leases(cluster))
    assert cluster.ended(job) == cluster.ended(whole) == "COMPLETED" and cluster.log(whole).strip() == OUT_OF_MIG_MODE
    assert_each_step_ran_once(cluster.directory, "a")
    assert "lease" in cluster.run("slurm-miso", "explain", job).stdout


def test_a_whole_gpu_job_preempts_a_job_that_cannot_save_as_it_would_without_us(start_cluster):
    cluster = start_cluster(pool=True, slurm_lines=PREEMPTION)
    job = cluster.occupy("a")
    wait_for(lambda: cluster.has_begun("a"))
    whole = cluster.submit(MODES, "--partition=top", gres="gpu:1")
    assert cluster.ended(whole) == "COMPLETED" and cluster.log(whole).strip() == OUT_OF_MIG_MODE
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED" and cluster.field(job, "RestartCnt") == "1"
    said = cluster.run("slurm-miso", "explain", job).stdout
    assert said.count("Preempted") == 1 and "has ended: it completed" in said


@pytest.mark.parametrize("fault", ["refuse_mode_change", "fake_mode_change", "block_reset"])
def test_a_gpu_that_will_not_change_mode_is_reported_and_another_is_borrowed(start_cluster, fault):
    cluster = start_cluster(pool=True, gpus=2, settings={"retry_s": 600})
    getattr(cluster.emulator, fault)("n1", 0)
    job = cluster.occupy("a")
    wait_for(lambda: cluster.has_begun("a"))
    assert (cluster.job(job)["gpu"], cluster.job(job)["restarts"]) == (1, 0)
    assert any("GPU 0 of n1 cannot be borrowed" in text for text in cluster.status()["warnings"])
    cluster.release("a")
    assert_all_is_slurms_again(cluster)


def test_a_gpu_whose_mode_cannot_be_put_back_is_kept_from_whole_gpu_jobs(start_cluster):
    cluster = start_cluster(pool=True)
    cluster.occupy("a")
    wait_for(lambda: cluster.has_begun("a"))
    cluster.emulator.fake_mode_change("n1", 0)
    whole = cluster.submit(MODES, gres="gpu:1")
    cluster.release("a")
    wait_for(lambda: any("cannot be given back" in text for text in cluster.status()["warnings"]))
    assert cluster.field(whole, "State") == "PENDING"
    cluster.emulator.heal("n1")
    assert cluster.ended(whole) == "COMPLETED" and cluster.log(whole).strip() == OUT_OF_MIG_MODE


def test_with_the_daemon_dead_a_lease_ends_after_its_job(start_cluster):
    cluster = start_cluster(pool=True, daemon=False, settings={"lease_idle_s": 6})
    job = cluster.submit("touch a.began; sleep 9")
    HandCranked(cluster).until(lambda: cluster.has_begun("a"))
    (lease,) = leases(cluster)
    assert cluster.ended(job) == "COMPLETED" and cluster.field(lease, "State") == "RUNNING"
    assert cluster.ended(lease) == "COMPLETED"
    assert_all_is_slurms_again(cluster)


def test_few_leases_wait_and_none_starts_once_the_daemon_is_dead(start_cluster):
    cluster = start_cluster(pool=True, daemon=False, settings={"lease_idle_s": 4})
    sweep = cluster.occupy("a", "--array=1-40", "--time=10", gres="mig:7")
    HandCranked(cluster).until(lambda: cluster.has_begun("a") and leases(cluster, "pending"))
    (_,), (waiting,) = leases(cluster, "running"), leases(cluster, "pending")
    cluster.run("scancel", sweep)
    assert cluster.ended(waiting) == "CANCELLED"
    assert_all_is_slurms_again(cluster)


def test_a_lease_keeps_its_empty_gpu_for_as_long_as_the_daemon_renews_it(start_cluster):
    cluster = start_cluster(pool=True, daemon=False, settings={"lease_idle_s": 4})
    slurm, config = SlurmCommands(cluster.environment), cluster.layout.config()
    slurm.change_lease(SubmitLease(LeaseScope(()), "", 1, 600, 600), config)
    (lease,) = wait_for(lambda: leases(cluster, "running"))

    def renewed_for_s():
        slurm.change_lease(RenewLease(lease), config)
        assert cluster.field(lease, "State") == "RUNNING"
        return parse_duration(cluster.field(lease, "TimeUsed"))

    wait_for(lambda: renewed_for_s() > 10, every_s=0.5)
    assert cluster.ended(lease) == "COMPLETED"


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_the_daemon_is_killed_after_each_action_of_borrowing_and_returning(start_cluster, ledger, request):
    cluster, lives = start_cluster(pool=True, gpus=2, daemon=False), []
    request.addfinalizer(lambda: (lives[-1].kill(), lives[-1].wait()))

    def until(condition):
        def live_for_one_action():
            if not lives or lives[-1].poll() is not None:
                if ledger == "lost" and len(lives) % 4 == 3:
                    (cluster.layout.directory / "state/ledger.sqlite").unlink(missing_ok=True)
                lives.append(cluster.spawn("python", "-c", DIES_AFTER_ONE_ACTION))
            return condition()

        wait_for(live_for_one_action, 240)

    job = cluster.train("a", "--time=60")
    until(lambda: cluster.job(job)["batches"])
    whole = cluster.submit(MODES, gres="gpu:2")
    cluster.run("scancel", *leases(cluster, "running"))
    until(lambda: cluster.field(job, "RestartCnt") != "0" and cluster.field(job, "State") == "RUNNING")
    cluster.release("a")
    until(lambda: {cluster.field(it, "State") for it in (job, whole)} <= OVER and not leases(cluster))
    assert cluster.ended(job) == cluster.ended(whole) == "COMPLETED"
    assert cluster.log(whole).split() == OUT_OF_MIG_MODE.split() * 2
    assert_each_step_ran_once(cluster.directory, "a")


def test_an_owners_small_job_preempts_beside_a_scavengers_lease(start_cluster):
    cluster = start_cluster(pool=True, slurm_lines=PREEMPTION)
    scavenger = cluster.occupy("scavenger", gres="mig:1")
    wait_for(lambda: cluster.has_begun("scavenger"))
    assert cluster.ended(cluster.submit("true", "--partition=top", gres="mig:1")) == "COMPLETED"
    cluster.release("scavenger")
    assert cluster.ended(scavenger) == "COMPLETED"


def test_a_job_keeps_its_other_gres_if_the_daemon_dies_between_the_edits_of_its_admission(start_cluster, monkeypatch):
    cluster = start_cluster(pool=True, daemon=False)
    conf = cluster.layout.slurm_conf
    conf.write_text(re.sub(r"(GresTypes=\S*)", r"\1,disk", re.sub(r"( Gres=\S*)", r"\1,disk:1", conf.read_text())))
    with conf.with_name("gres.conf").open("a") as gres:
        gres.write("NodeName=n1 Name=disk Count=1 Flags=CountOnly\n")
    cluster.run("slurm-miso", "sandbox", "restart")
    job = cluster.occupy("a", gres="mig:1,disk:1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        edit = SlurmCommands._edit
        patch.setattr(SlurmCommands, "_edit", lambda *call: sys.exit() if "Gres" in call[2] else edit(*call))
        HandCranked(cluster).until(lambda: False)
    assert "disk" not in cluster.field(job, "tres-per-node")
    HandCranked(cluster).until(lambda: cluster.has_begun("a"))
    assert "disk:1" in cluster.field(job, "tres-per-node")
