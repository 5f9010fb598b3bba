"""The rules for slices smaller than a GPU, which the oracle has no whole-GPU job to compare with."""

import pytest

from tests.helpers import WHOLE, assert_each_step_ran_once, wait_for

pytestmark = pytest.mark.slurm
PARTITIONS = (
    *("PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE"),
    "PartitionName=owner Nodes=ALL PriorityTier=100 PreemptMode=OFF",
    "PartitionName=scavenger Nodes=ALL PriorityTier=1 GraceTime=2",
)


def test_small_slices_are_preempted_and_sized_by_the_sites_rules(start_cluster):
    cluster = start_cluster(slurm_lines=PARTITIONS)
    the_job_in_the_way_is_preempted(cluster)
    a_job_takes_the_size_that_fits_before_a_maintenance(cluster)


def the_job_in_the_way_is_preempted(cluster):
    script = "srun bash -c 'trap \"touch warned\" TERM; touch pinned.began; while :; do sleep 0.1; done'"
    pinned = cluster.submit(script, "-pscavenger", gres="mig:3")
    wait_for(lambda: cluster.has_begun("pinned"))
    wrapped = cluster.train("wrapped", "-pscavenger", gres="mig:3")
    wait_for(lambda: cluster.job(wrapped).get("batches"))
    owners = [cluster.occupy(name, "-powner") for name in "ab"]
    wait_for(lambda: cluster.has_begun("a") and cluster.has_begun("b"))
    assert [cluster.field(job, "State") for job in (pinned, wrapped)] == ["PENDING"] * 2
    assert (cluster.directory / "warned").exists()
    cluster.run("scancel", pinned)
    cluster.release("a", "b", "wrapped")
    assert {cluster.ended(job) for job in (*owners, wrapped)} == {"COMPLETED"}
    assert_each_step_ran_once(cluster.directory, "wrapped")


def a_job_takes_the_size_that_fits_before_a_maintenance(cluster):
    terms = "StartTime=now+70minutes", "Duration=240", "Nodes=ALL", "Users=root", "Flags=maint"
    cluster.run("scontrol", "create", "reservation", "ReservationName=repairs", *terms)
    long, show = cluster.submit("true", "-t1-0"), "echo $SLURM_MISO_PROFILE"
    options = ["-t60"], ["-t10"], ["-t10", "--deadline=now+15minutes"], ["-t1-0", "--time-min=30"]
    jobs = [cluster.submit(show, *it) for it in options]
    assert {cluster.ended(job) for job in jobs} == {"COMPLETED"}
    assert [cluster.log(job).strip() for job in jobs] == [WHOLE, "3g.20gb", WHOLE, WHOLE]
    assert "the reservation repairs" in cluster.job(long)["reason"]
    assert f"job {long}: admit" not in cluster.daemon_log()
