"""A wrapped job saves in Slurm's grace time, with or without a slice."""

import re

import pytest

from tests.helpers import WRAPPERS, assert_each_step_ran_once, stepper, steps_of, text_of, wait_for

pytestmark = pytest.mark.slurm
PARTITIONS = (
    "PreemptType=preempt/partition_prio",
    "PreemptMode=REQUEUE",
    "PartitionName=owner Nodes=ALL PriorityTier=100 PreemptMode=OFF",
    "PartitionName=scavenger Nodes=ALL PriorityTier=1 GraceTime=10",
)
LINES = {"bare": "slurm-miso run -- {}", "outside": "srun slurm-miso run -- {}", "inside": "slurm-miso run -- srun {}"}


def start_all(cluster, gres, cpus):
    """One job for each way of using srun. Returns their ids by name, once they all train."""
    jobs = {}
    for name, line in LINES.items():
        program = stepper(name, "--flat")
        script = f"slurm-miso once -- sh -c 'echo x >> {name}.before'\n{line.format(program)}\necho $? >> {name}.after"
        jobs[name] = cluster.submit(script, "--partition=scavenger", f"--cpus-per-task={cpus}", gres=gres)
    wait_for(lambda: all(len(steps_of(cluster.directory, name)) > 5 for name in jobs))
    return jobs


@pytest.mark.parametrize("gres", [None, "mig:7"])
def test_a_preempted_job_saves_is_requeued_and_resumes(start_cluster, gres):
    cluster = start_cluster(gpus=3, slurm_lines=PARTITIONS)
    jobs = start_all(cluster, gres, cpus=20)
    owner = cluster.submit("true", "--partition=owner", "--cpus-per-task=64", gres=None)
    wait_for(lambda: all("because Slurm is preempting" in cluster.log(job) for job in jobs.values()))
    cluster.release(*jobs)
    assert cluster.ended(owner, 150) == "COMPLETED"
    for job in jobs.values() if not gres else ():
        # Slurm would wait for two minutes, but it fails a job that restarts in the second in which it was killed.
        wait_for(lambda job=job: cluster.field(job, "State") == "PENDING")
        cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    for name, job in jobs.items():
        assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "1")
        assert_each_step_ran_once(cluster.directory, name)
        assert text_of(cluster.directory / f"{name}.before") + text_of(cluster.directory / f"{name}.after") == "x\n0\n"
        assert "resumed at batch" in cluster.log(job)
        assert not gres or "because Slurm is preempting" in cluster.run("slurm-miso", "explain", job).stdout


def test_scancel_ends_a_job_that_could_be_preempted_without_a_save(start_cluster):
    cluster = start_cluster(slurm_lines=(*PARTITIONS, "KillWait=600"))  # so that only SIGTERM can end them in time
    jobs = start_all(cluster, None, cpus=1)
    cluster.run("scancel", *jobs.values())
    assert [cluster.ended(job) for job in jobs.values()] == ["CANCELLED"] * 3
    assert not list(cluster.directory.glob("checkpoints/*/done"))


def test_a_job_that_cannot_be_preempted_and_has_no_slice_starts_no_step_to_watch_for_it(start_cluster):
    cluster = start_cluster(slurm_lines=PARTITIONS)
    job = cluster.submit("slurm-miso run -- env", "--partition=owner", gres=None)
    assert cluster.ended(job) == "COMPLETED"
    assert "SLURM_MISO_SOCKET" in cluster.log(job) and "SLURM_MISO_GRACE" not in cluster.log(job)


@pytest.mark.frameworks
def test_a_loaders_workers_outlive_the_signal_that_begins_the_grace_time(start_cluster):
    pytest.importorskip("torch")
    cluster = start_cluster(slurm_lines=PARTITIONS)
    (cluster.directory / "train.py").write_text("""
import time, torch
from slurm_miso import job
job.begin(0)
for batch in torch.utils.data.DataLoader(range(10**6), num_workers=2):
    open("began", "w")
    time.sleep(0.01)
    if job.save_requested():
        open("asked", "a").write("x")
        if len(open("asked").read()) > 50:  # far more batches than the workers had loaded ahead
            job.save_and_exit()
""")
    job = cluster.submit("srun slurm-miso run -- python train.py", "--partition=scavenger", "-c40", gres=None)
    wait_for((cluster.directory / "began").exists)
    cluster.submit("true", "--partition=owner", "-c40", gres=None)
    wait_for(lambda: "Slurm is preempting" in cluster.log(job))
    assert "saved now, because Slurm is preempting" in cluster.log(job)


@pytest.mark.frameworks
@pytest.mark.parametrize("script", ["lightning_train.py", "trainer_train.py"])
def test_an_unmodified_program_under_srun_saves_when_preempted(start_cluster, script):
    pytest.importorskip("torch")
    cluster = start_cluster(slurm_lines=PARTITIONS)
    cluster.environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    line = f"srun slurm-miso run -- python {WRAPPERS / script} --epochs=1000"
    job = cluster.submit(line, "--partition=scavenger", "-c40", gres="mig:7")
    wait_for(lambda: cluster.job(job)["batches"], 200)
    cluster.submit("true", "--partition=owner", "-c40", gres=None)
    wait_for(lambda: "Slurm is preempting" in cluster.log(job))
    (batch,) = re.findall(r"saved at batch (\d+), because Slurm is preempting", cluster.log(job))
    wait_for(lambda: f"resumed at batch {batch} " in cluster.log(job), 200)
