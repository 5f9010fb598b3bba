"""P16 on real Slurm: what Slurm hides from a user, so do we."""

import os
import pwd
import re

import pytest

from tests.helpers import WHOLE, stepper, wait_for
from tests.slurm.test_operating import free_address, metrics_page

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(os.geteuid(), reason="only root has users")]
OWNER, STRANGER, NEWCOMER = 1, 2, 3
EVERYTHING = "PrivateData=accounts,jobs,nodes,partitions,reservations,usage,users"


def said_to(cluster, user, *arguments):
    done = cluster.run("slurm-miso", *arguments, user=user, check=False)
    return done.stdout + done.stderr


def readable_by(cluster, user):
    """The names and the contents of all that the user can reach in our directories."""
    folders = [cluster.layout.directory / name for name in ("spool", "state", "node")]
    commands = ["find", *folders], ["grep", "-rsah", "", *folders]
    return "".join(cluster.run(*it, user=user, check=False, errors="replace").stdout for it in commands)


@pytest.mark.parametrize("private", ["PrivateData=jobs", EVERYTHING])
def test_a_user_learns_all_of_their_own_jobs_and_nothing_of_others(start_cluster, private):
    address = free_address()
    cluster = start_cluster(
        pool=True, slurm_lines=(private, "FirstJobId=7654321"), settings={"metrics_address": address}
    )
    secret = cluster.submit(f"slurm-miso run -- {stepper('a')}", "--job-name=secret", user=OWNER)
    cluster.await_profile("a", WHOLE.__eq__)
    own = cluster.submit("touch b.began; sleep 600", gres="mig:3", user=STRANGER)
    wait_for(lambda: cluster.has_begun("b"))
    cluster.await_profile("a", WHOLE.__ne__)  # so its wrapper has had its instructions
    cluster.run("slurm-miso", "pin", secret)
    waiting = cluster.submit("true", gres="mig:7", user=NEWCOMER)

    wait_for(lambda: "Resumed on" in said_to(cluster, OWNER, "explain", secret))
    wait_for(lambda: cluster.job(own, user=STRANGER)["profile"] == "3g.20gb")
    wait_for(lambda: cluster.job(waiting, user=NEWCOMER)["reason"] == cluster.job(waiting)["reason"])
    assert "Estimated start: not published" in said_to(cluster, NEWCOMER, "explain", waiting)
    assert "None of your jobs" in said_to(cluster, STRANGER, "watched")
    commands = ["status"], ["status", "--json"], ["explain", own], ["history"], ["watched"]
    seen = "".join(cluster.run("slurm-miso", *it, user=STRANGER).stdout for it in commands)
    seen += readable_by(cluster, STRANGER) + metrics_page(address) + cluster.log(own)
    assert not re.findall(f".{{0,60}}(?:secret|{secret}|{waiting}).{{0,60}}", seen)
    assert "no MIG job" in said_to(cluster, STRANGER, "explain", secret)
    slices = [it["job_id"] for it in cluster.status(user=STRANGER)["gpus"][0]["slices"]]
    if private == EVERYTHING:
        assert slices == [] and 'node="' not in metrics_page(address)
    else:
        assert set(slices) == {own, None}


def test_without_private_data_others_see_a_jobs_slice_but_nothing_from_its_script(cluster):
    job = cluster.submit(f"rm -f acme-merger; slurm-miso run -- {stepper('a')}", user=OWNER)
    wait_for(lambda: "will not be resized" in said_to(cluster, OWNER, "explain", job))
    wait_for(lambda: "pinned" in cluster.job(job, user=STRANGER)["reason"])
    why = cluster.job(job, user=OWNER)["reason"].partition("pinned, since ")[2]
    seen = readable_by(cluster, STRANGER) + said_to(cluster, STRANGER, "explain", job)
    assert why and why not in seen and "acme" not in seen
    assert cluster.job(job, user=STRANGER)["profile"] == cluster.job(job)["profile"]


@pytest.mark.accounting
def test_operators_and_coordinators_see_the_jobs_that_slurm_shows_them(start_cluster):
    cluster = start_cluster(accounting=True, slurm_lines=("PrivateData=jobs",))
    owner, stranger, coordinator, operator = (pwd.getpwuid(uid).pw_name for uid in (1, 2, 3, 4))
    for command in (
        f"add user {owner},{stranger},{coordinator},{operator} account=main",
        f"add coordinator account=main names={coordinator}",
        f"modify user {operator} set adminlevel=operator",
    ):
        cluster.run("sacctmgr", "--immediate", *command.split())
    job = cluster.submit("touch a.began; sleep 600", gres="mig:3", user=OWNER)
    wait_for(lambda: cluster.has_begun("a"))
    assert [cluster.job(job, user=uid).get("profile") for uid in (2, 3, 4)] == [None, "3g", "3g"]
    assert f"Job {job} (--gres=mig:3) is RUNNING on 3g." in said_to(cluster, 4, "explain", job)
