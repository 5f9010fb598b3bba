"""Beside a site's own uses of Slurm: AdminComment, job_submit rules, power saving, and slower requeues."""

import json
import re
import shutil

import pytest

from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import program
from tests.helpers import WHOLE, assert_each_step_ran_once, text_of, wait_for

pytestmark = pytest.mark.slurm
PROFILE = "echo ran on $SLURM_MISO_PROFILE"


def script(path, text):
    path.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{text}\n")
    path.chmod(0o755)
    return path


def scontrol(cluster):
    return f"SLURM_CONF={cluster.layout.slurm_conf} {shutil.which('scontrol')}"


def reconfigure(cluster, *lines):
    with cluster.layout.slurm_conf.open("a") as conf:
        print(*lines, sep="\n", file=conf)
    control.restart_slurm(cluster.layout)


def findings(cluster):
    return cluster.run("slurm-miso", "doctor", check=False).stdout


def test_a_job_is_resized_although_each_start_overwrites_its_admin_comment(cluster):
    cost = '[{"vm":"big-gpu"}]'
    hook = script(cluster.directory / "cost", f"{scontrol(cluster)} update job=$SLURM_JOB_ID admincomment='{cost}'")
    reconfigure(cluster, f"PrologSlurmctld={hook}", f"AuthInfo=socket={cluster.layout.munge_socket},cred_expire=1200")
    job = cluster.train("a", "--time=10")
    cluster.await_profile("a", WHOLE.__eq__)
    cluster.run("slurm-miso", "node", "sync")
    assert (cluster.job(job)["profile"], cluster.status()["gpus"][0]["slices"][0]["job_id"]) == (WHOLE, job)
    cluster.shrink_and_grow("a")
    cluster.release("a")
    assert (cluster.ended(job), cluster.field(job, "admin_comment")) == ("COMPLETED", cost)
    assert_each_step_ran_once(cluster.directory, "a")


def test_a_lost_ticket_is_restored_from_its_copy_or_else_rebuilt(start_cluster):
    cluster = start_cluster(daemon=False, nodes=2)
    copied = cluster.submit(PROFILE, "--hold", gres="mig:2g.10gb")
    cluster.run("slurm-miso", "daemon", "--once")
    unseen = cluster.submit(PROFILE, "--hold", "--nodelist=n2", gres="mig:20gb")
    for job in copied, unseen:
        cluster.run("scontrol", "update", f"JobId={job}", "AdminComment=helpdesk 4711")
    told = [cluster.run("slurm-miso", "explain", job).stdout for job in (copied, unseen)]
    assert "mig:2g.10gb" in told[0] and ["was lost" in it for it in told] == [False, True]
    cluster.run("scontrol", "release", f"{copied},{unseen}")
    wait_for(
        lambda: cluster.run("slurm-miso", "daemon", "--once") and "ran" in cluster.log(copied) and cluster.log(unseen)
    )
    assert (cluster.ended(copied), cluster.ended(unseen)) == ("COMPLETED", "COMPLETED")
    assert ("2g.10gb" in cluster.log(copied), "3g.20gb" in cluster.log(unseen)) == (True, True)
    assert cluster.field(unseen, "NodeList") == "n2"
    assert {cluster.field(job, "admin_comment") for job in (copied, unseen)} == {"helpdesk 4711"}


@pytest.mark.parametrize("option", ["--requeue", "--no-requeue"])
def test_a_job_runs_although_its_node_cannot_read_the_copy_of_its_ticket(cluster, option):
    tickets = cluster.layout.directory / cluster.layout.config().spool / "tickets"
    reconfigure(cluster, f"PrologSlurmctld={script(cluster.directory / 'hide', f'rm {tickets}/*')}")
    job = cluster.submit(PROFILE, option)
    assert (cluster.ended(job), cluster.log(job).count("ran on 3g.20gb")) == ("COMPLETED", 1)


def test_a_failing_gpu_gets_no_job_until_a_trial_slice_succeeds(start_cluster):
    cluster = start_cluster(settings={"retry_s": 0.5})
    cluster.emulator.fail("n1", "nvmlGpuInstanceCreateComputeInstance", 999)
    first = cluster.submit(PROFILE, gres="mig:7")
    wait_for(lambda: "trial slice" in " ".join(cluster.status()["warnings"]))
    second = cluster.submit(PROFILE, "--no-requeue", gres="mig:7")
    assert "GPU 0 of n1 cannot make slices" in findings(cluster)
    cluster.run("slurm-miso", "node", "sync")
    wait_for(lambda: "out of service" in cluster.job(second)["reason"])
    cluster.emulator.heal("n1")
    cluster.run("slurm-miso", "node", "sync")
    assert (cluster.ended(first), cluster.ended(second)) == ("COMPLETED", "COMPLETED")
    assert cluster.field(first, "RestartCnt") == "1"
    cluster.assert_clean()


def test_a_job_whose_edits_are_refused_is_explained_and_holds_no_slice(start_cluster):
    cluster = start_cluster(settings={"retry_s": 600})
    plugin = cluster.layout.slurm_conf.with_name("job_submit.lua")
    rule = 'function slurm_job_modify(_, job) return job.name == "vetted" and slurm.ESLURM_INVALID_ACCOUNT or 0 end\n'
    plugin.write_text(rule + plugin.read_text())
    control.restart_slurm(cluster.layout)  # Slurm misses an edit made in the second in which it read the file
    refused, other = cluster.submit("true", "--job-name=vetted", gres="mig:7"), cluster.submit("true", gres="mig:7")
    assert cluster.ended(other) == "COMPLETED"
    for text in cluster.run("slurm-miso", "explain", refused).stdout, cluster.job(refused)["reason"], findings(cluster):
        assert "Invalid account" in text and "job_submit" in text


def test_an_admission_wakes_a_sleeping_node_and_outlasts_its_boot(start_cluster):
    cluster = start_cluster(settings={"start_timeout_s": 2})
    here = cluster.directory
    pid_file = re.findall(r"SlurmdPidFile=(\S+)", cluster.layout.slurm_conf.read_text())[0].replace("%n", "$1")
    suspend = script(here / "suspend", f"kill $(cat {pid_file})")
    slurmd = f"{program('slurmd')} -D -b -N $1 </dev/null >{here}/slurm-d.out 2>&1"
    boot = f"SLURM_CONF={cluster.layout.slurm_conf} setsid -f {slurmd}"
    resume = script(
        here / "resume", f"echo $1 > {here}/resume.log; until [ -e {here}/booted ]; do sleep 0.1; done; {boot}"
    )
    timers = "SuspendTime=3600", "SuspendTimeout=1", "ResumeTimeout=300"
    reconfigure(cluster, f"ResumeProgram={resume}", f"SuspendProgram={suspend}", *timers)
    cluster.run("scontrol", "update", "NodeName=n1", "State=POWER_DOWN")
    wait_for(lambda: "powered_down" in cluster.run("sinfo", "-hN", "-O", "StateComplete:80").stdout.lower())
    report = cluster.layout.directory / cluster.layout.config().spool / "nodes/n1.json"
    last_report = report.read_text()
    report.unlink()
    wait_for(lambda: "State=POWER_UP" in findings(cluster))
    report.write_text(last_report)

    job = cluster.submit(PROFILE)
    wait_for(lambda: text_of(here / "resume.log") == "n1\n")
    wait_for(lambda: re.fullmatch(r"0:(0[4-9]|[1-5]\d)|[1-9]:\d\d", cluster.field(job, "TimeUsed")))
    assert cluster.field(job, "State") == "CONFIGURING"
    (here / "booted").touch()
    assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "0")
    assert "ran on 3g.20gb" in cluster.log(job) and "withdraw" not in cluster.daemon_log()
    assert json.loads(report.read_text())["message"]["sequence"] > json.loads(last_report)["message"]["sequence"]
