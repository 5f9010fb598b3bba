"""Leases that are submitted by hand to real Slurm, with no daemon."""

import re
import time
from contextlib import suppress

import psutil
import pytest

from slurm_miso import assets
from slurm_miso.model.actions import Update
from slurm_miso.model.geometry import Place
from slurm_miso.model.lease import LEASE_COMMENT, LEASE_NAME, RETURN_SIGNAL, LeaseState
from slurm_miso.model.ticket import Assignment, Ticket
from slurm_miso.node.leases.overdue_leases import DRAIN_REASON
from slurm_miso.sandbox.layout import program
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.gres_conf import GresConf
from slurm_miso.spool.layout import Spool
from tests.helpers import typed_gres, wait_for

pytestmark = pytest.mark.slurm


def lease_state(cluster, gpu):
    lease = Spool(cluster.layout.directory / "spool").read_node("n1").gpus[gpu].lease
    return lease and lease.state


def borrow(cluster, gpu, gres="gpu:1"):
    options = (
        f"--job-name={LEASE_NAME}",
        f"--comment={LEASE_COMMENT} 0a1b",
        f"--gres={gres}",
        "--no-requeue",
        "--time=10",
    )
    script = assets.HOOKS / "lease", cluster.layout.config().node_dir, 600.0
    job = cluster.run("sbatch", "--parsable", *options, *script).stdout.strip()
    wait_for(lambda: lease_state(cluster, gpu) is LeaseState.READY)
    return job


def recall(cluster, job, condition):
    wait_for(lambda: cluster.run("scancel", "--batch", f"--signal={RETURN_SIGNAL}", job, check=False) and condition())


def admit(cluster, name, gpu):
    job_id, slurm = cluster.occupy(name), SlurmCommands(cluster.environment)
    (job,) = (it for it in slurm.jobs() if it.id == job_id)
    ticket = Ticket("3", job.ticket.since, assignment=Assignment(0, Place("n1", gpu, "3g.20gb", 4)))
    slurm.update(Update(job, "admit", "a test", ticket=ticket, gated=False, compute=3, mig_type=f"g{gpu}"))
    wait_for(lambda: cluster.has_begun(name))
    return job_id


def test_p9_a_whole_gpu_job_gets_a_card_only_once_it_is_restored(start_cluster):
    cluster = start_cluster(pool=True, gpus=3, dedicated=1, daemon=False)
    assert cluster.run("sinfo", "-ho", "%G").stdout.strip() == f"gpu:2,{typed_gres(0, 1, 2)}"
    modes = f"head -qc 6 {cluster.emulator.directory}/n1/gpu[01]"
    first, second = borrow(cluster, 0), borrow(cluster, 1)
    small = admit(cluster, "small", 0)

    cluster.emulator.block_reset("n1", 1)
    recall(cluster, second, lambda: lease_state(cluster, 1) is LeaseState.STUCK)
    assert cluster.ended(cluster.submit("true", gres=None)) == "COMPLETED"  # only that GPU is kept, not the node
    assert cluster.field(second, "State") == "RUNNING"
    cluster.emulator.heal("n1")
    assert cluster.ended(second) == "COMPLETED"

    whole = cluster.submit(modes, gres="gpu:2")
    cluster.run("scancel", first)
    wait_for(lambda: lease_state(cluster, 0) is LeaseState.RETURNING)
    time.sleep(2)  # Slurm hands a card on within a second of the epilog's end
    assert [cluster.field(job, "State") for job in (first, small, whole)] == ["COMPLETING", "RUNNING", "PENDING"]
    cluster.release("small")
    assert (cluster.ended(small), cluster.ended(whole)) == ("COMPLETED", "COMPLETED")
    assert cluster.log(whole) == "0 0 0 1 0 0 "

    # If the epilog is killed, `node sync` keeps jobs off the node until it has restored the GPU.
    third = borrow(cluster, 0)
    cluster.emulator.fake_mode_change("n1", 0)
    cluster.run("scancel", third)
    wait_for(lambda: lease_state(cluster, 0) is LeaseState.STUCK)
    hook = str(cluster.layout.directory / "hooks/return_gpu")
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if hook in process.cmdline():
                process.kill()
    assert cluster.ended(third) == "CANCELLED"
    cluster.run("slurm-miso", "node", "sync")
    assert cluster.run("sinfo", "-ho", "%T %E").stdout.strip() == f"drained {DRAIN_REASON}"
    cluster.emulator.heal("n1")
    cluster.run("slurm-miso", "node", "sync")
    assert cluster.run("sinfo", "-ho", "%T").stdout.startswith("idle")
    assert (cluster.emulator.mig_mode("n1", 0), lease_state(cluster, 0)) == ((False, False), None)


def test_p9_an_epilog_that_has_waited_long_enough_leaves_the_gpu_to_a_drain(start_cluster):
    cluster = start_cluster(pool=True, daemon=False, slurm_lines=("PrologFlags=Serial",))
    with (cluster.layout.directory / "hooks/settings.sh").open("a") as settings:
        settings.write("lease_overdue_s=0\n")
    lease, small = borrow(cluster, 0), admit(cluster, "small", 0)
    whole = cluster.submit(f"head -c 5 {cluster.emulator.directory}/n1/gpu0", gres="gpu:1")
    cluster.run("scancel", lease)
    assert cluster.ended(lease) == "CANCELLED"
    cluster.run("slurm-miso", "node", "sync")
    assert cluster.run("sinfo", "-ho", "%T %E").stdout.strip() == f"draining {DRAIN_REASON}"
    cluster.release("small")
    assert cluster.ended(small) == "COMPLETED"
    assert (cluster.ended(whole), cluster.log(whole)) == ("COMPLETED", "0 0 0")
    checks = cluster.run("slurm-miso", "doctor", "--no-job", check=False).stdout
    assert re.search("warning +lease-epilog +with PrologFlags=Serial", checks)


def test_the_borrowed_card_is_the_one_that_slurm_gave_however_gres_conf_is_ordered(start_cluster):
    cluster = start_cluster(pool=True, gpus=4, daemon=False)
    conf, files = cluster.layout.slurm_conf, cluster.emulator.directory / "n1/root/dev/nvidia"
    gres_conf = conf.with_name("gres.conf")
    lines = [
        f"Name=gpu Type={kind} File={files}{minors}\n" for kind, minors in (("a", "0"), ("b", "[3,1]"), ("a", "2"))
    ]
    gres_conf.write_text("".join(lines) + re.sub(".*Name=gpu .*\n", "", gres_conf.read_text()))
    conf.write_text(conf.read_text().replace("Gres=gpu:4", "Gres=gpu:b:2,gpu:a:2"))
    cluster.run("slurm-miso", "sandbox", "restart")
    listed = cluster.run(program("slurmd"), "-G", "-N", "n1").stderr
    order = [int(it) for named in re.findall(r"Name=gpu .*dev/nvidia(\S+)", listed) for it in re.findall(r"\d", named)]
    assert order == GresConf.read(conf).gpu_minors("n1") == [3, 1, 0, 2]
    job = borrow(cluster, 0, "gpu:a:1")
    assert "IDX:2" in cluster.run("scontrol", "--details", "show", "job", job).stdout
