"""One pool on real Slurm: GPUs go to slices, to whole-GPU jobs and back, and no kind of job is hurt by the other."""

import pytest

from tests.helpers import assert_each_step_ran_once, wait_for
from tests.pool_helpers import MODES, OUT_OF_MIG_MODE, assert_all_is_slurms_again, leases, make_progress

pytestmark = pytest.mark.slurm


def nodes_of(cluster, jobs):
    found = {it["job_id"]: it for it in cluster.status()["jobs"]}
    return {found[job]["node"] for job in jobs} if all(found[job]["state"] == "RUNNING" for job in jobs) else set()


@pytest.mark.core
def test_small_jobs_make_way_for_a_whole_node_and_spread_again(start_cluster):
    cluster, names = start_cluster(pool=True, nodes=2, gpus=2), "abcd"
    jobs = [cluster.train(name, "--time=60", gres="mig:2") for name in names]
    wait_for(lambda: len(leases(cluster, "running")) == 4 and nodes_of(cluster, jobs) == {"n1", "n2"})
    make_progress(cluster, *names)
    shown = cluster.run("slurm-miso", "status").stdout
    assert (
        shown.count("borrowed until") == 4 and "borrowed until" in cluster.run("slurm-miso", "explain", jobs[0]).stdout
    )

    whole = cluster.submit(f"{MODES}; touch whole.began; until [ -e whole.stop ]; do sleep 0.1; done", gres="gpu:2")
    wait_for(lambda: cluster.has_begun("whole"))
    assert cluster.log(whole).split() == [*OUT_OF_MIG_MODE.split()] * 2
    wait_for(lambda: len(nodes_of(cluster, jobs)) == 1)
    make_progress(cluster, *names)

    cluster.release("whole")
    wait_for(lambda: nodes_of(cluster, jobs) == {"n1", "n2"})
    cluster.release(*names)
    for name, job in zip(names, jobs, strict=True):
        assert cluster.ended(job) == "COMPLETED"
        assert_each_step_ran_once(cluster.directory, name)
    assert_all_is_slurms_again(cluster)


def test_neither_kind_of_job_starves_the_other(start_cluster):
    """Each stream always has a job waiting, and the other kind's job starts once those ahead of it have run."""
    cluster = start_cluster(pool=True)
    for stream, single in (("mig:3", "gpu:1"), ("gpu:1", "mig:3")):
        note = f"echo $SLURM_JOB_ID >> {single[:3]}.order; sleep 1"
        cluster.occupy(stream, gres="gpu:1")
        wait_for(lambda name=stream: cluster.has_begun(name))
        before = [cluster.submit(note, "--time=1", gres=stream) for _ in range(3)]
        job = cluster.submit(note, "--time=1", gres=single)
        after = [cluster.submit(note, "--time=1", gres=stream) for _ in range(20)]
        wait_for(lambda: cluster.status()["leases"])
        cluster.release(stream)
        assert cluster.ended(job) == "COMPLETED"
        order = (cluster.directory / f"{single[:3]}.order").read_text().split()
        assert set(order[: order.index(job)]) >= set(before)
        assert set(order[: order.index(job)]).isdisjoint(after)
        cluster.run("scancel", *after, check=False)
        wait_for(lambda: not cluster.run("squeue", "-h").stdout)


def test_test_only_says_that_a_job_cannot_have_a_whole_node(start_cluster):
    cluster = start_cluster(pool=True)

    def is_warned(option):
        return "whole node" in cluster.run("sbatch", "--test-only", "--gres=mig", option, "--wrap=true").stderr

    wait_for(lambda: is_warned("--exclusive"))
    assert is_warned("--mem=0") and not is_warned("--mem=100")


def test_a_lease_user_who_does_not_exist_is_refused_at_reload(start_cluster):
    cluster = start_cluster(pool=True)
    config = cluster.layout.config_path
    good = config.read_text()
    config.write_text(f'lease_user = "nobody-here"\n{good}')
    assert "lease_user is 'nobody-here'" in cluster.run("slurm-miso", "reload", check=False).stderr
    config.write_text(good)  # for the nodes, which read the same file; the daemon has kept its settings
    assert cluster.ended(cluster.submit("true", gres="mig:1")) == "COMPLETED"
