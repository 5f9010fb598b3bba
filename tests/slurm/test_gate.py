"""Requests, and Slurm's own rules, on real Slurm."""

import os

import pytest

from tests.helpers import WRAPPERS, stepper, text_of, wait_for

pytestmark = pytest.mark.slurm
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run jobs as several users")
SHOW = 'echo "$SLURM_MISO_PROFILE $CUDA_VISIBLE_DEVICES"'


def test_every_form_of_request_gets_its_size(start_cluster):
    cluster = start_cluster(gpus=4)
    sizes = {
        **dict.fromkeys(["mig", "mig:20gb", "mig:20GB", "mig:20G", "MIG:3", "mig:3G.20GB", "mig:3g.20gb:1"], "3g.20gb"),
        "mig:1": "1g.5gb",
        "mig:6gb": "2g.10gb",
        "mig:4g.20gb": "4g.20gb",
        "mig:5": "7g.40gb",
        "mig:40gb": "7g.40gb",
    }
    jobs = {gres: cluster.submit(SHOW, gres=gres) for gres in sizes}
    for gres, job in jobs.items():
        assert cluster.ended(job) == "COMPLETED"
        profile, device = cluster.log(job).split()
        assert (gres, profile, device[:4]) == (gres, sizes[gres], "MIG-")
    cluster.assert_clean()


def test_interactive_jobs_get_a_slice(cluster):
    assert cluster.run("srun", "--gres=mig:10GB", "sh", "-c", SHOW).stdout.startswith("2g.10gb MIG-")
    assert cluster.run("srun", "--gres=mig:1g.5gb", "sh", "-c", SHOW).stdout.startswith("1g.5gb MIG-")
    assert cluster.run("salloc", "--gres=mig:20gb", "srun", "sh", "-c", SHOW).stdout.startswith("3g.20gb MIG-")
    leader, terminal = os.openpty()
    shell = cluster.spawn(
        "srun", "--gres=mig", "--pty", "bash", "--norc", stdin=terminal, stdout=terminal, stderr=terminal
    )
    os.write(leader, f"{SHOW} > seen; slurm-miso run -- {stepper('a')}; exit\n".encode())
    cluster.await_profile("a", "3g.20gb".__eq__)
    wait_for(lambda: any("interactive" in job["reason"] for job in cluster.status()["jobs"]))
    cluster.release("a")
    assert shell.wait() == 0
    assert text_of(cluster.directory / "seen").startswith("3g.20gb MIG-")
    cluster.assert_clean()


def test_what_can_never_run_is_refused_with_the_choices(start_cluster):
    cluster = start_cluster(nodes=2, slurm_lines=("GresTypes=mig,gpu",))
    refusals = {
        **dict.fromkeys(
            ["mig:8", "mig:43gb", "mig:2g.20gb", "mig:0", "mig:big", "mig:%s%d"], "mig:1g.5gb, mig:2g.10gb"
        ),
        **dict.fromkeys(["mig,gpu:1", "mig --gpus=1"], "not both"),
        **dict.fromkeys(["mig --nodes=2", "mig --nodelist=n[1-2]"], "one node"),
        "mig:2,mig:3": "name mig once",
        **dict.fromkeys(["mig : --ntasks=1", "none : --gres=mig"], "heterogeneous"),
    }
    for request, message in refusals.items():
        refused = cluster.run("sbatch", *f"--gres={request}".split(), "--wrap", "true", check=False)
        assert refused.returncode and message in refused.stderr, (request, refused.stderr)
    assert cluster.run("squeue", "-h", "-t", "all").stdout == ""


def test_a_job_with_no_mig_passes_untouched_even_with_no_daemon(start_cluster):
    cluster = start_cluster(daemon=False)
    gated, plain = cluster.submit("true"), cluster.submit("env", gres=None)
    assert cluster.ended(plain) == "COMPLETED"
    assert not any(word in cluster.log(plain) for word in ("SLURM_MISO_PROFILE", "SLURM_MISO_GATED", "CUDA_VISIBLE"))
    assert {cluster.field(plain, name) for name in ("admin_comment", "Licenses")} == {"(null)"}
    assert cluster.field(gated, "State") == "PENDING"
    assert "daemon has never run" in cluster.run("slurm-miso", "status").stdout


def test_a_plain_job_does_not_inherit_the_slice_of_the_job_that_submitted_it(cluster):
    parent = cluster.submit(f"sbatch --parsable --wrap '{SHOW}' > child")
    assert cluster.ended(parent) == "COMPLETED"
    child = text_of(cluster.directory / "child").strip()
    assert (cluster.ended(child), cluster.log(child)) == ("COMPLETED", " \n")


def test_holds_dependencies_begin_times_and_array_limits_still_apply(cluster):
    first = cluster.occupy("first", gres="mig:1")
    held, later = cluster.submit("true", "--hold", "--comment=mine"), cluster.submit("true", "--begin=now+1hour")
    after = cluster.submit("true", f"--dependency=afterok:{first}")
    array = cluster.submit("mkdir alone && sleep 0.5 && rmdir alone", "--array=1-3%1", gres="mig:1")
    assert [cluster.ended(f"{array}_{task}") for task in (1, 2, 3)] == ["COMPLETED"] * 3
    for job, reason in ((held, "JobHeld"), (later, "BeginTime"), (after, "Dependency")):
        assert cluster.job(job)["state"] == "GATED"
        assert reason in cluster.field(job, "admin_comment")
        assert f"job {job}: admit" not in cluster.daemon_log()
    assert cluster.field(held, "Comment") == "mine"
    assert "withdraw" not in cluster.daemon_log()
    cluster.release("first")
    cluster.run("scontrol", "release", held)
    assert (cluster.ended(held), cluster.ended(after)) == ("COMPLETED", "COMPLETED")


def test_a_task_starts_although_a_gated_sibling_comes_before_it(cluster):
    cluster.run("slurm-miso", "drain", "n1")
    array = cluster.submit("true", "--array=1-3", gres="mig:7")
    for task, nice in ((1, 1), (2, 5000)):
        cluster.run("scontrol", "update", f"JobId={array}_{task}", f"Nice={nice}")
    cluster.run("slurm-miso", "undrain", "n1")
    assert [cluster.ended(f"{array}_{task}") for task in (1, 2, 3)] == ["COMPLETED"] * 3
    assert "withdraw" not in cluster.daemon_log()


def test_two_nodes_with_two_mixed_gpus_each(start_cluster):
    cluster = start_cluster(nodes=2, gpus=2, models=("A100-40GB", "A30", "H100-80GB", "RTX-PRO-6000"))
    jobs = [cluster.train(name) for name in "abcd"]
    wholes = {"7g.40gb", "4g.24gb", "7g.80gb", "4g.96gb"}
    wait_for(lambda: {cluster.profile(name) for name in "abcd"} == wholes)
    where = 'echo "$SLURMD_NODENAME $SLURM_MISO_PROFILE"'
    big, named = cluster.submit(where, gres="mig:90gb"), cluster.submit(where, "--nodelist=n1", gres="mig:1")
    excluded = cluster.submit(where, "--exclude=n1", gres="mig:1")
    assert {cluster.ended(job) for job in (big, named, excluded)} == {"COMPLETED"}
    assert [cluster.log(job).split()[0] for job in (big, named, excluded)] == ["n2", "n1", "n2"]
    assert "4g.96gb" in cluster.log(big)
    cluster.release(*"abcd")
    assert {cluster.ended(job) for job in jobs} == {"COMPLETED"}
    cluster.assert_clean()


def test_a_job_that_lacks_cpus_is_not_admitted_and_blocks_nobody(cluster):
    cluster.occupy("hog", "--cpus-per-task=60", gres=None)
    wait_for(lambda: cluster.has_begun("hog"))
    greedy, modest = cluster.submit("true", "--cpus-per-task=8"), cluster.submit("true")
    assert cluster.ended(modest) == "COMPLETED"
    wait_for(lambda: "CPUs" in cluster.job(greedy)["reason"])
    assert f"job {greedy}: admit" not in cluster.daemon_log()
    cluster.release("hog")
    assert cluster.ended(greedy) == "COMPLETED"


def test_the_gate_is_shut_again_and_a_job_keeps_its_own_licences(start_cluster):
    cluster = start_cluster(slurm_lines=("Licenses=mig_slice:1,matlab:2",))
    job = cluster.occupy("a", "--licenses=matlab:2")
    wait_for(lambda: cluster.has_begun("a") and cluster.field(job, "Licenses") == "matlab:2,mig_slice")
    cluster.run("scontrol", "delete", "ReservationName=slurm-miso")
    wait_for(lambda: "mig_slice" in cluster.run("scontrol", "show", "reservation").stdout)

    (cluster.directory / "a.began").unlink()
    cluster.run("scontrol", "requeue", job)  # not ours: it lands at the gate, and gets a new slice
    wait_for(lambda: cluster.has_begun("a"))
    assert cluster.job(job).items() >= {"restarts": 1, "profile": "3g.20gb"}.items()


def test_only_one_daemon_runs(cluster):
    second = cluster.run("slurm-miso", "daemon", "--once", check=False)
    assert second.returncode == 1
    assert "already running" in second.stderr


@pytest.mark.parametrize(("policy", "profiles"), [("whole", {"7g.40gb"}), ("static", {"3g.20gb", "2g.10gb"})])
def test_the_fixed_policies_run_live(start_cluster, policy, profiles):
    cluster = start_cluster(settings={"policy": policy})
    jobs = [cluster.train(name, gres="mig:5gb") for name in "ab"]
    wait_for(lambda: {cluster.profile("a"), cluster.profile("b")} - {None} == profiles)
    cluster.release("a", "b")
    assert [(cluster.ended(job), cluster.field(job, "RestartCnt")) for job in jobs] == [("COMPLETED", "0")] * 2


@needs_root
def test_an_owner_cannot_edit_a_way_past_the_gate(start_cluster):
    cluster = start_cluster(daemon=False)
    job, plain = cluster.submit("true", user=1), cluster.submit("true", "--hold", gres=None, user=1)
    for target, edit in ((job, "Licenses="), (job, "Gres=mig:7"), (job, "ReqNodeList=n1"), (plain, "Gres=mig:1")):
        assert cluster.run("scontrol", "update", f"JobId={target}", edit, user=1, check=False).returncode
    cluster.run("scontrol", "update", f"JobId={job}", "JobName=renamed", user=1)
    assert (cluster.field(job, "Licenses"), cluster.field(job, "Name")) == ("mig_slice", "renamed")


def test_the_example_scripts_run(start_cluster):
    cluster = start_cluster(gpus=4)
    (cluster.directory / "train.py").symlink_to(WRAPPERS / "train.py")

    def submit(name, *arguments):
        return cluster.run("sbatch", "--parsable", WRAPPERS / f"{name}.sbatch", *arguments).stdout.strip()

    jobs = [submit("train", "--steps=20"), submit("stages", "--steps=20"), submit("python", "train.py", "--steps=20")]
    sweep = submit("sweep")
    jobs += [f"{sweep}_{task}" for task in range(1, 7)]
    assert {cluster.ended(job) for job in jobs} == {"COMPLETED"}
    assert all("finished" in cluster.log(job) for job in jobs)


def test_slurms_warning_before_the_time_limit_leaves_a_checkpoint(cluster):
    (cluster.directory / "train.py").symlink_to(WRAPPERS / "train.py")
    job = cluster.run("sbatch", "--parsable", WRAPPERS / "deadline.sbatch", "--steps=100000").stdout.strip()
    assert cluster.ended(job, limit_s=150) == "FAILED"
    assert "its time is nearly up" in cluster.log(job)
    assert list(cluster.directory.glob(f"checkpoints/{job}-*/weights.npz"))
