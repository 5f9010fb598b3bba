"""With a real slurmdbd."""

import getpass
import json
import re
import time
from pathlib import Path

import pytest

from slurm_miso.slurm import accounting
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.layout import Spool
from tests.helpers import WHOLE, assert_each_step_ran_once, stepper, steps_of, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.accounting]
USER = getpass.getuser()
WITH_GPUS = "AccountingStorageTRES=gres/gpu,gres/mig"


def manage(cluster, *commands):
    for command in commands:
        cluster.run("sacctmgr", "--immediate", *command.split())


def records(cluster, job):
    """(state, seconds, gres/mig, billing) for each."""
    listed = cluster.run("sacct", "-nPXD", "-j", job, "-o", "State,ElapsedRaw,AllocTRES").stdout
    rows = [(*row[:2], dict(re.findall(r"([\w/]+)=(\w+)", row[2]))) for row in (it.split("|") for it in listed.split())]
    return [(state, int(s), int(tres["gres/mig"]), int(tres["billing"])) for state, s, tres in rows if tres]


@pytest.mark.parametrize("prolog_ms", [0, 2000])
def test_each_run_is_recorded_and_billed_at_its_own_size(start_cluster, prolog_ms):
    cluster = start_cluster(accounting=True)
    cluster.emulator.fail("n1", "nvmlDeviceCreateGpuInstanceWithPlacement", None, delay_ms=prolog_ms)
    manage(cluster, "add account lab", f"add user {USER} account=lab")
    began_s = time.time()
    job = cluster.submit(f"slurm-miso run -- srun {stepper('a')}", "--account=lab")
    cluster.await_profile("a", WHOLE.__eq__)
    neighbour = cluster.occupy("b", "--account=main")
    small = int(cluster.await_profile("a", WHOLE.__ne__)[0])
    wait_for(lambda: len(runs := records(cluster, job)) > 1 and runs[-1][1] >= 6)
    cluster.release("a", "b")
    assert (cluster.ended(job), cluster.ended(neighbour)) == ("COMPLETED", "COMPLETED")
    assert_each_step_ran_once(cluster.directory, "a")
    wait_for(lambda: records(cluster, job)[-1][0] == records(cluster, neighbour)[-1][0] == "COMPLETED")

    runs = records(cluster, job)
    assert [(count, billing) for state, _, count, billing in runs if state != "RESIZING"] == [(7, 7), (small, small)]
    assert sum(seconds for _, seconds, _, _ in runs) <= time.time() - began_s + 1
    slice_s = sum(seconds * count for _, seconds, count, _ in runs)
    usage = {row["account"]: row for row in json.loads(cluster.run("slurm-miso", "usage", "--json").stdout)}
    assert usage["lab"] == {"user": USER, "account": "lab", "jobs": 1, "slice_hours": round(slice_s / 3600, 6)}
    (total,) = json.loads(cluster.run("slurm-miso", "usage", "--by=user", "--json").stdout)
    assert total["jobs"] == 2 and total["slice_hours"] > usage["lab"]["slice_hours"]
    assert re.search(rf"{USER} +lab +1 ", cluster.run("slurm-miso", "usage").stdout)
    assert "No job" in cluster.run("slurm-miso", "usage", "--until=2020-01-01").stdout

    # Fair-share sees slice-time. Until the correction, a run is charged at the first run's size.
    charged = int(cluster.run("sshare", "-nP", "-A", "lab", "-U", "-o", "RawUsage").stdout)
    slack = 7 * (sum(seconds for state, seconds, _, _ in runs if state == "RESIZING") + 1)  # and a second's rounding
    assert abs(charged - slice_s) <= slack
    assert not list(cluster.layout.directory.glob("*resize*")) and "not done" not in cluster.daemon_log()


@pytest.mark.parametrize(
    "limit",
    [
        pytest.param("modify account main set GrpTRES=gres/mig=5", id="an account's total"),
        pytest.param("modify qos normal set MaxTRESPerUser=gres/mig=5", id="a QOS's total for each user"),
    ],
)
def test_a_total_holds_as_jobs_grow_and_shrink(start_cluster, limit):
    cluster = start_cluster(accounting=True)
    manage(cluster, limit)
    job = cluster.train("a", "--account=main", gres="mig:1")
    assert cluster.await_profile("a", bool) == "4g.20gb"  # alone, and without the limit it would have all 7
    assert "allows gres/mig=" in cluster.run("slurm-miso", "resize", job, "7g", check=False).stderr
    neighbour = cluster.occupy("b", "--account=main", gres="mig:3")
    wait_for(lambda: cluster.has_begun("b"))
    assert cluster.await_profile("a", "4g.20gb".__ne__) == "2g.10gb"
    cluster.release("b")
    cluster.await_profile("a", "4g.20gb".__eq__)
    cluster.release("a")
    assert (cluster.ended(job), cluster.ended(neighbour)) == ("COMPLETED", "COMPLETED")
    assert_each_step_ran_once(cluster.directory, "a")
    assert "withdraw" not in cluster.daemon_log()


def test_a_limit_on_gpus_counts_slices_and_whole_gpus_together(start_cluster):
    cluster = start_cluster(accounting=True, pool=True, gpus=3, dedicated=2, slurm_lines=(WITH_GPUS,))
    manage(cluster, "modify qos normal set MaxTRESPerUser=gres/gpu=1")
    cluster.occupy("whole", gres="gpu:1")
    wait_for(lambda: cluster.has_begun("whole"))
    cluster.occupy("a", gres="mig:4")
    last = [cluster.occupy(name, gres="mig:3") for name in "bc"][-1]
    wait_for(lambda: "jobs with whole GPUs have reached it" in cluster.job(last).get("reason", ""))
    assert "admit" not in cluster.daemon_log()
    cluster.release("whole")
    wait_for(lambda: sum(map(cluster.has_begun, "abc")) == 2)
    (waiting,) = (it for it in cluster.status()["jobs"] if it["state"] == "GATED")
    wait_for(lambda: "limit on gres/gpu of QOS normal" in cluster.job(waiting["job_id"])["reason"])
    assert cluster.daemon_log().count(": admit") == 2
    cluster.release(*"abc")
    assert cluster.ended(waiting["job_id"]) == "COMPLETED"


def test_limits_on_one_job_bound_its_size_and_its_stretched_time(start_cluster):
    cluster = start_cluster(accounting=True, gpus=2)
    manage(cluster, "add qos small MaxTRESPerJob=gres/mig=2", "add qos short MaxWall=60")
    manage(cluster, f"modify user {USER} set qos+=small,short")
    capped, too_large = cluster.train("a", "--qos=small"), cluster.occupy("b", "--qos=small", gres="mig:20gb")
    timed = cluster.occupy("c", "--qos=short", "--time=45", gres="mig")
    assert cluster.await_profile("a", bool) == "2g.10gb"  # below the site's default of half a GPU
    wait_for(lambda: "needs gres/mig=3, and its QOS or association allows 2" in cluster.job(too_large)["reason"])
    wait_for(lambda: cluster.has_begun("c"))
    # On half a GPU, 45 minutes would stretch past the QOS's hour.
    assert (cluster.job(timed)["profile"], cluster.field(timed, "TimeLimit")) == (WHOLE, "45:00")

    manage(cluster, "modify qos small set MaxTRESPerJob=gres/mig=1")
    cluster.await_profile("a", "1g.5gb".__eq__)
    manage(cluster, "modify qos small set MaxTRESPerJob=gres/mig=-1")
    wait_for(lambda: cluster.has_begun("b"))
    cluster.release("a", "b", "c")
    assert cluster.ended(capped) == "COMPLETED" and steps_of(cluster.directory, "a")
    assert "withdraw" not in cluster.daemon_log()


def test_a_job_that_slurm_stopped_at_a_new_limit_is_admitted_within_it(start_cluster):
    """Slurm enforces the limit on our own edits, and 24.11 then keeps the reason even at the gate."""
    cluster = start_cluster(accounting=True, daemon=False)
    manage(cluster, "modify qos normal set GrpTRES=gres/mig=4")
    job = cluster.occupy("a")
    cluster.run("scontrol", "update", f"JobId={job}", "Licenses=", "Gres=mig:7")
    wait_for(lambda: cluster.field(job, "Reason") == "QOSGrpGRES")
    wait_for(lambda: cluster.run("slurm-miso", "daemon", "--once") and cluster.has_begun("a"))
    assert cluster.field(job, "tres-per-node").endswith("mig:g0:3")


def test_a_limit_that_is_not_planned_for_only_delays_a_job(start_cluster):
    cluster = start_cluster(accounting=True)
    manage(cluster, "modify qos normal set GrpTRES=cpu=1")
    cluster.occupy("plain", gres=None)
    wait_for(lambda: cluster.has_begun("plain"))
    cluster.occupy("a")
    wait_for(lambda: "withdraw its admission" in cluster.daemon_log())
    cluster.release("plain")
    wait_for(lambda: cluster.has_begun("a"))


def test_the_limits_stay_in_force_while_slurmdbd_is_away(start_cluster, monkeypatch, caplog):
    monkeypatch.setattr(accounting, "_KEPT_S", 0)
    cluster = start_cluster(accounting=True, daemon=False)
    manage(cluster, "modify qos normal set GrpTRES=gres/mig=4")
    cluster.occupy("a")
    slurm = SlurmCommands(cluster.environment)
    assert slurm.cluster().quotas == {"QOS normal": 4}
    manage(cluster, "shutdown")
    wait_for(lambda: slurm.cluster() and "as they were last read" in caplog.text)
    assert slurm.cluster().quotas == {"QOS normal": 4}


def test_age_is_not_lost_at_a_requeue(start_cluster):
    ageing = "PriorityWeightAge=600000", "PriorityMaxAge=10", "PriorityWeightFairshare=0"  # 1,000 a second
    cluster = start_cluster(accounting=True, slurm_lines=ageing)
    job = cluster.occupy("a", gres="mig:7")
    wait_for(lambda: cluster.has_begun("a"))
    slurm = SlurmCommands(cluster.environment)
    wait_for(lambda: (it := slurm.cluster().jobs[0]).gated and it.used_s >= 4)
    cluster.run("scontrol", "requeue", job)
    restore = Spool(Path(cluster.layout.config().spool)).restore_tickets
    requeued = wait_for(lambda: (it := slurm.cluster(restore).jobs[0]).submitted_s > it.ticket.since and it)
    lost_s = requeued.submitted_s - requeued.ticket.since
    assert lost_s >= 4 and requeued.priority >= 1000 * lost_s > int(cluster.field(job, "PriorityLong"))


def test_doctor_checks_the_accounting(start_cluster):
    cluster = start_cluster(accounting=True)

    def findings():
        checks = json.loads(cluster.run("slurm-miso", "doctor", "--json", check=False).stdout)["checks"]
        return " ".join(f"{it['status']}: {it['finding']}" for it in checks if it["check"] == "accounting")

    assert findings().startswith("ok")
    conf = cluster.layout.slurm_conf
    conf.write_text(re.sub(r"AccountingStorageTRES=\S*|TRESBillingWeights=\S*", "", conf.read_text()))
    cluster.run("slurm-miso", "sandbox", "restart")
    assert re.search("failed: AccountingStorageTRES does not .* warning: no partition's TRESBillingWeights", findings())
    assert "Add gres/mig" in cluster.run("slurm-miso", "usage", check=False).stderr
    cluster.run("sacctmgr", "--immediate", "shutdown")
    wait_for(lambda: "the limits cannot be read" in findings())


def test_the_record_of_a_short_job_has_only_the_sites_admin_comment(start_cluster):
    cluster = start_cluster(accounting=True)
    bare, tagged = cluster.submit("true"), cluster.submit("true", "--hold", "--no-requeue")
    wait_for(lambda: "JobHeldUser" in cluster.field(tagged, "admin_comment"))
    cluster.run("scontrol", "update", f"JobId={tagged}", f"AdminComment=tag {cluster.field(tagged, 'admin_comment')}")
    cluster.run("scontrol", "release", tagged)

    def recorded():
        return cluster.run("sacct", "-nPX", "-j", f"{bare},{tagged}", "-o", "State,AdminComment").stdout.splitlines()

    wait_for(lambda: [row.partition("|")[0] for row in recorded()] == ["COMPLETED"] * 2)
    assert recorded() == ["COMPLETED|", "COMPLETED|tag"]
