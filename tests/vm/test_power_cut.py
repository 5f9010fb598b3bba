"""A list of work on whole GPUs outlasts its time limit and a power cut. The site has only the package."""

import re

import pytest

from tests.helpers import OVER, ROOT
from tests.vm.machine import wait_for

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
PROGRAMS = ROOT / "tests/programs/long"
ITEMS, LIMIT_MIN = 200, 2
WRAPPER = "/opt/slurm-miso/bin/slurm-miso run --continue 9 --"


def read(site, name):
    """On the NFS server, past any client's cache."""
    return site.cpu1.run(f"cat /srv/home/alice/{name} 2>/dev/null || true")


def wait_without_slurms_delay(site, job, condition):
    """Slurm holds a requeued job back for two minutes."""
    hurried = set()

    def holds():
        if site.field(job, "State") == "PENDING" and (run := site.field(job, "RestartCnt")) not in hurried:
            hurried.add(run)
            site.head.attempt(f"scontrol update JobId={job} StartTime=now+5")
        return condition()

    wait_for(holds, every_s=2)


@pytest.fixture(scope="module")
def job(booted_site):
    site = booted_site
    site.install_package(site.gpu_nodes)
    for name in ("work_list.py", "pace.py"):
        site.head.write(name, (PROGRAMS / name).read_bytes(), user="alice")
    script = f"export STEP_S={3 * 60 * LIMIT_MIN / ITEMS}; {WRAPPER} python3 work_list.py; echo $? >> after"
    job = site.submit(script, f"--gres=gpu:1 --time={LIMIT_MIN} -o work.out")
    site.submit("cat after >> dependant", f"--dependency=afterok:{job} -o /dev/null")
    return job


def test_the_job_goes_on_after_its_time_limit_although_its_nodes_clock_is_wrong(site, job):
    wait_without_slurms_delay(site, job, lambda: "resumed at batch" in read(site, "work.out"))
    assert "requeued for period 2" in read(site, "work.out") and not read(site, "after")


def test_it_resumes_after_a_power_cut(site, job):
    node, run, rows = site.running_on(job), int(site.field(job, "RestartCnt")), len(read(site, "done.csv").split())
    wait_for(lambda: len(read(site, "done.csv").split()) > rows + 8)
    node.cut_the_power()
    site.head.run(f"scontrol update NodeName={node.name} State=DOWN Reason=power")  # as SlurmdTimeout would

    def runs_again():
        return site.field(job, "State") == "RUNNING" and int(site.field(job, "RestartCnt")) > run

    wait_without_slurms_delay(site, job, runs_again)
    node.wait_until_booted()
    site.head.attempt(f"scontrol update NodeName={node.name} State=RESUME")  # it may have returned by itself


def test_it_ends_with_each_item_done_once_and_its_dependant_starts_once(site, job):
    def stage():
        return site.field(job, "State"), site.field(job, "RestartCnt")

    while (before := stage())[0] not in OVER:  # one wait may not last for several periods
        wait_without_slurms_delay(site, job, lambda before=before: stage() != before)
    assert site.field(job, "State") == "COMPLETED" and int(site.field(job, "RestartCnt")) > 3
    plain = site.gpu1.run("mkdir plain; cd plain; /opt/slurm-miso/bin/python ../work_list.py", user="alice")
    assert re.findall("RESULT.*", read(site, "work.out")) == plain.splitlines()
    assert read(site, "done.csv") == read(site, "plain/done.csv")
    site.cpu1.run("cd /srv/home/alice; diff -r answers plain/answers")
    wait_for(lambda: not site.head.run("squeue -h"))
    assert read(site, "dependant") == "0"
