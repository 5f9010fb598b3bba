"""docs/install.md, followed on a plain cluster that has hooks and Lua of its own."""

import json

import pytest

from slurm_miso.install.changes import File, apply_all, changes_to
from tests.helpers import WHOLE, assert_each_step_ran_once, text_of, wait_for

pytestmark = pytest.mark.slurm
SITE_LUA = """function slurm_job_submit(job, partitions, uid)
    if job.name == "forbidden" then return slurm.ERROR end
    job.comment = "seen by the site"
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
return slurm.SUCCESS
"""


def give_it_hooks(cluster):
    here, conf, calls = cluster.layout.directory, cluster.layout.slurm_conf, cluster.directory / "calls"
    lines = "JobSubmitPlugins=lua", f"Prolog={here}/prolog.d/*", f"Epilog={here}/epilog", f"TaskProlog={here}/task"
    files = {
        conf: File(conf.read_text() + "\n".join([*lines, "SchedulerParameters=bf_continue", ""])),
        here / "job_submit.lua": File(SITE_LUA),
        here / "task": File("#!/bin/sh\necho export SITE=yes\n", 0o755),
    }
    for name in ("prolog.d/a", "prolog.d/b", "epilog"):
        files[here / name] = File(f"#!/bin/sh\necho $SLURM_JOB_ID {name} >> {calls}\n", 0o755)
    apply_all(changes_to(files))
    cluster.run("slurm-miso", "sandbox", "restart")
    return {path: file.text for path, file in files.items()}


def assert_the_site_still_works(cluster, gres):
    job = cluster.submit("echo $SITE $SLURM_MISO_PROFILE", gres=gres)
    assert (cluster.ended(job), cluster.field(job, "Comment")) == ("COMPLETED", "seen by the site")
    assert cluster.log(job).split() == ["yes", *["2g.10gb"] * bool(gres)]

    def calls():
        lines = text_of(cluster.directory / "calls").splitlines()
        return [name for number, name in map(str.split, lines) if number == job]

    wait_for(lambda: "epilog" in calls())
    assert calls() == ["prolog.d/b", "prolog.d/a", "epilog"]
    assert cluster.run("sbatch", "-Jforbidden", "--wrap=true", *[f"--gres={gres}"] * bool(gres), check=False).returncode


def test_in_a_resize_and_out_again_beside_an_ordinary_job(start_cluster):
    cluster = start_cluster(plain=True)
    own = give_it_hooks(cluster)
    ordinary = cluster.occupy("ordinary", gres=None)
    wait_for(lambda: cluster.has_begun("ordinary"))
    assert_the_site_still_works(cluster, None)
    cluster.emulator.set_mig_mode("n1", 0, current=False, pending=False)
    assert cluster.run("slurm-miso", "doctor", check=False).returncode == 1

    cluster.run("slurm-miso", "install", *(f"--hook-env={k}={v}" for k, v in cluster.emulator.environment().items()))
    assert {path: path.read_text() for path in own} == own
    cluster.run("slurm-miso", "install", "--edit-slurm")
    cluster.run("slurm-miso", "sandbox", "restart")
    cluster.run("slurm-miso", "node", "enable-mig")
    with (cluster.layout.logs / "daemon.out").open("w") as log:
        daemon = cluster.spawn("slurm-miso", "daemon", stderr=log)
    try:
        wait_for(lambda: cluster.run("slurm-miso", "doctor", check=False).returncode == 0)
        checks = json.loads(cluster.run("slurm-miso", "doctor", "--json").stdout)["checks"]
        assert [it["check"] for it in checks if it["status"] != "ok"] == ["accounting"]
        assert_the_site_still_works(cluster, "mig:2")
        assert_the_site_still_works(cluster, None)

        running = cluster.train("a")
        cluster.await_profile("a", WHOLE.__eq__)
        neighbour = cluster.occupy("b")
        cluster.await_profile("a", WHOLE.__ne__)
        wait_for(lambda: cluster.has_begun("b"))
        waiting = cluster.occupy("c", gres="mig:7")

        assert f"job {waiting} is pending" in cluster.run("slurm-miso", "uninstall", "--dry-run").stdout
        assert daemon.poll() is None and cluster.field(waiting, "Reason") != "JobHeldAdmin"
        said = cluster.run("slurm-miso", "uninstall").stdout
        assert (
            all(f"job {job} keeps running" in said for job in (running, neighbour))
            and f"job {waiting} is pending" in said
        )
        assert daemon.wait(10) == 0
    finally:
        daemon.kill()
    assert "being removed" in cluster.run("sbatch", "--gres=mig", "--wrap=true", check=False).stderr
    cluster.release("a", "b")
    assert "Slurm must be restarted" in cluster.run("slurm-miso", "uninstall", "--wait").stdout
    assert (cluster.ended(running), cluster.ended(neighbour)) == ("COMPLETED", "COMPLETED")
    assert_each_step_ran_once(cluster.directory, "a")
    assert {path: path.read_text() for path in own} == own
    assert cluster.on_driver("print(gpu.instances())") == "[]"

    cluster.run("slurm-miso", "sandbox", "restart")
    assert "is uninstalled" in cluster.run("slurm-miso", "uninstall").stdout
    assert cluster.run("sbatch", "--gres=mig", "--wrap=true", check=False).returncode
    here = cluster.layout.directory
    assert not any((here / name).exists() for name in ("hooks", "installed.json", "gres.conf", "cli_filter.lua"))
    assert "slurm-miso" not in cluster.run("scontrol", "show", "reservation").stdout
    assert_the_site_still_works(cluster, None)
    assert [cluster.field(waiting, name) for name in ("State", "Reason")] == ["PENDING", "JobHeldAdmin"]
    assert [cluster.field(ordinary, name) for name in ("State", "RestartCnt")] == ["RUNNING", "0"]
    cluster.release("ordinary")
    assert (cluster.ended(ordinary), cluster.log(ordinary)) == ("COMPLETED", "")
    assert "drain" not in cluster.run("sinfo", "-ho", "%T").stdout


def test_a_held_job_runs_after_a_new_install(cluster):
    job = cluster.submit("echo $SLURM_MISO_PROFILE", "--begin=now+1hour", gres="mig:2")
    assert f"scontrol release {job}" in cluster.run("slurm-miso", "uninstall").stdout
    cluster.run("slurm-miso", "install", "--edit-slurm")
    cluster.run("slurm-miso", "sandbox", "restart")
    cluster.run("slurm-miso", "daemon", "--once")
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    cluster.run("scontrol", "release", job)
    wait_for(lambda: cluster.run("slurm-miso", "daemon", "--once") and cluster.log(job))
    assert (cluster.ended(job), cluster.log(job)) == ("COMPLETED", "2g.10gb\n")
