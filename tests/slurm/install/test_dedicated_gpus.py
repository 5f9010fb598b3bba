"""docs/install.md on a node whose GPUs have device files, and which also runs whole-GPU jobs."""

import json
import os
import re
import stat
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

from slurm_miso.model.actions import Update
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.library import SlurmLibrary
from tests.helpers import assert_each_step_ran_once, steps_of, typed_gres, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(os.geteuid() != 0, reason="only root can make device files")]
GPUS = 4  # the emulator numbers them backwards, so the last GPU is nvidia0


class Site:
    def __init__(self, cluster, managed, offered="[0-3]"):
        self.cluster, self.conf = cluster, cluster.layout.slurm_conf
        self.gres_conf, self.dev = self.conf.with_name("gres.conf"), cluster.emulator.directory / "n1/root/dev"
        self.environment = [f"--hook-env={name}={value}" for name, value in cluster.emulator.environment().items()]
        self.manage(managed)
        self.gres_conf.write_text(f"NodeName=n1 Name=gpu Type=a100 File={self.dev}/nvidia{offered}\n")
        count = 1 + int(offered[3]) - int(offered[1])
        text = re.sub(r"(?m)^NodeName=n1 .*", rf"\g<0> Gres=gpu:a100:{count}", self.conf.read_text())
        self.conf.write_text(text + "GresTypes=gpu\n")

    def make_devices(self):
        """Real ones, for which `install` makes real tokens."""
        for minor in range(GPUS):
            (self.dev / f"nvidia{minor}").unlink()
            os.mknod(self.dev / f"nvidia{minor}", stat.S_IFCHR | 0o666, os.makedev(61, minor))

    def manage(self, indexes):
        path = self.cluster.layout.config_path
        path.write_text(re.sub(r'(?m)^"n.*', f'"n1" = {indexes}', path.read_text()))

    def miso(self, *arguments, status=0):
        done = self.cluster.run("slurm-miso", *arguments, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, status=0):
        return self.miso("install", "--edit-slurm", *self.environment, status=status)

    def restart(self):
        self.miso("sandbox", "restart")

    def node(self):
        state, gres = self.cluster.run("sinfo", "-hN", "-o", "%T %G").stdout.split()
        return "drain" in state or "inval" in state, re.sub(r"\(.*?\)", "", gres)

    def failures(self):
        checks = json.loads(self.cluster.run("slurm-miso", "doctor", "--json", check=False).stdout)["checks"]
        return [it["finding"] for it in checks if it["check"].startswith("gres") and it["status"] != "ok"]

    def running(self, name, gres):
        job = self.cluster.occupy(name, gres=gres)
        wait_for(lambda: self.cluster.has_begun(name))
        return job

    def finish(self, name, job):
        self.cluster.release(name)
        assert (self.cluster.ended(job), self.cluster.field(job, "RestartCnt")) == ("COMPLETED", "0")
        wait_for(lambda: job not in self.cluster.run("squeue", "-ho", "%i").stdout.split())

    def held(self, job):
        shown = self.cluster.run("scontrol", "-d", "show", "job", job).stdout
        return re.findall(r"mig:g\d:[1-7]", "".join(re.findall(r"CPU_IDs.* GRES=(\S+)", shown)))

    @contextmanager
    def daemon(self):
        self.miso("daemon", "--once")  # shuts the gate
        with (self.cluster.layout.logs / "daemon.out").open("a") as log:
            daemon = self.cluster.spawn("slurm-miso", "daemon", stderr=log)
        try:
            yield
        finally:
            daemon.kill()
            daemon.wait()


def test_in_and_out_beside_whole_gpu_jobs(start_cluster):
    cluster = start_cluster(plain=True, gpus=GPUS)
    site = Site(cluster, [0])
    site.make_devices()
    for index in range(GPUS):
        cluster.emulator.set_mig_mode("n1", index, current=False, pending=False)
    before = site.conf.read_text(), site.gres_conf.read_text()
    site.restart()
    cpu, whole = site.running("cpu", None), site.running("whole", "gpu:1")

    assert "manage the node's last GPUs instead: [3]" in site.install()
    site.manage([2, 3])
    assert f"would kill job {whole}. Wait, or drain" in site.install()
    assert "Slurm may still give GPU 2" in site.miso("node", "enable-mig", status=1)
    site.restart()
    assert site.node() == (False, "gpu:a100:4")
    site.finish("whole", whole)

    site.install()
    assert "Resumed" not in site.install() and site.node() == (True, "gpu:a100:4")
    assert "Slurm may still give GPU 2" in site.miso("node", "enable-mig", status=1)
    site.restart()
    assert "Resumed n1" in site.install() and site.node() == (False, f"gpu:a100:2,{typed_gres(2, 3)}")
    assert f"Type=g3 MultipleFiles={site.dev}/nvidia0," in site.gres_conf.read_text()
    site.miso("node", "enable-mig")
    assert site.failures() == []
    assert stat.S_ISCHR(site.conf.with_name("tokens").joinpath("slice24").lstat().st_mode)

    with site.daemon():
        site.miso("drain", "n1:3")
        moving = cluster.train("moving")
        wait_for(lambda: steps_of(cluster.directory, "moving"))
        assert site.held(moving) == ["mig:g2:7"]
        site.miso("undrain", "n1:3")
        site.miso("drain", "n1:2")
        cluster.run("scontrol", "requeue", moving)
        wait_for(lambda: cluster.field(moving, "RestartCnt") == "1" and site.held(moving))
        assert site.held(moving) == ["mig:g3:7"]
        wait_for(lambda: cluster.status()["gpus"][1]["slices"])
        assert "still has slices" in site.miso("node", "disable-mig", "--gpu=3", status=1)
        cluster.run("scancel", moving)
        for size in ("mig", "mig:10gb", "mig:3g.20gb"):
            step = "echo $SLURM_MISO_PROFILE; sinfo -h -O GresUsed:99"
            assert re.search(
                r"g\.\d+gb\n.*mig:g3:[1-7]", cluster.run("srun", f"--gres={size}", "sh", "-c", step).stdout
            )

    whole = site.running("whole2", "gpu:1")
    assert "Run `slurm-miso node disable-mig`" in site.miso("uninstall", "--wait")
    site.miso("node", "disable-mig")
    assert f"would kill job {whole}" in site.miso("uninstall")
    site.restart()
    assert site.node() == (False, f"gpu:a100:2,{typed_gres(2, 3)}")
    site.finish("whole2", whole)
    assert "Slurm must be restarted before n1" in site.miso("uninstall")
    site.restart()
    assert "is uninstalled" in site.miso("uninstall")
    assert site.node() == (False, "gpu:a100:4") and (site.conf.read_text(), site.gres_conf.read_text()) == before
    assert not site.conf.with_name("tokens").exists()
    site.finish("cpu", cpu)


@pytest.fixture
def installed(start_cluster):
    def install(**shape):
        site = Site(start_cluster(plain=True, gpus=GPUS, **shape), [3])
        site.make_devices()
        for step in (site.restart, site.install, site.restart, site.install):
            step()
        return site

    return install


def test_a_job_survives_the_daemons_death_between_the_two_edits_of_its_gres(installed, monkeypatch):
    site = installed()
    cluster, slurm = site.cluster, SlurmCommands(site.cluster.environment)
    job = cluster.occupy("a")
    cluster.run("scontrol", "update", f"JobId={job}", "AdminComment=")  # as it is after a first run
    monkeypatch.setattr(slurm, "_edit", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        slurm.update(Update(slurm.jobs()[0], "admit", "a test", compute=3, mig_type="g3"))
    with site.daemon():
        wait_for(lambda: cluster.has_begun("a"))
        assert site.held(job)


@pytest.mark.accounting
def test_limits_and_usage_count_slices_of_any_type(installed):
    site = installed(accounting=True)
    cluster = site.cluster
    cluster.run("sacctmgr", "--immediate", "modify", "qos", "normal", "set", "GrpTRES=gres/mig=5")
    with site.daemon():
        job = cluster.train("a", gres="mig:1")
        assert cluster.await_profile("a", bool) == "4g.20gb" and site.held(job) == ["mig:g3:4"]
        wait_for(lambda: len(steps_of(cluster.directory, "a")) > 60)
        cluster.release("a")
        assert cluster.ended(job) == "COMPLETED"
    wait_for(lambda: "gres/mig=4" in cluster.run("sacct", "-nPX", "-j", job, "-o", "AllocTRES").stdout)
    wait_for(lambda: [row for row in json.loads(site.miso("usage", "--json")) if row["slice_hours"] > 0])


def test_a_gpu_that_slurm_never_offered_is_added_under_jobs(start_cluster):
    cluster = start_cluster(plain=True, gpus=GPUS)
    site = Site(cluster, [3], offered="[1-2]")
    before = site.conf.read_text(), site.gres_conf.read_text()
    site.restart()
    whole = site.running("whole", "gpu:1")
    site.install()
    site.miso("daemon", "--once")
    assert site.node() == (True, "gpu:a100:2")
    site.restart()
    with site.daemon():  # it resumes the node, now that Slurm has been restarted
        assert site.node() == (False, "gpu:a100:2,mig:g3:7")
        first = site.running("first", "mig:7")
        queued = cluster.train("queued", gres="mig:7")
        site.manage([2, 3])
        assert "would kill job" in site.install()
        site.manage([3])
        site.finish("first", first)
        wait_for(lambda: steps_of(cluster.directory, "queued"))
        cluster.release("queued")
        assert cluster.ended(queued) == "COMPLETED"
        assert_each_step_ran_once(cluster.directory, "queued")

    edited = site.conf.read_text()
    site.conf.write_text(edited.replace("Gres=gpu:a100:2,mig", "Gres=gpu:a100:1,mig"))
    assert re.search(f"Do not restart .* would kill job {whole}", site.miso("install", status=1))
    site.conf.write_text(edited)

    cluster.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=new fans")
    site.miso("uninstall", "--wait")
    site.restart()
    assert "is uninstalled" in site.miso("uninstall")
    assert site.node() == (True, "gpu:a100:2") and (site.conf.read_text(), site.gres_conf.read_text()) == before
    site.finish("whole", whole)


@pytest.mark.pyslurm
@pytest.mark.skipif(not find_spec("pyslurm"), reason="see `make test-pyslurm`")
def test_pyslurm_reads_a_jobs_mig_type(installed):
    site = installed()
    with site.daemon():
        site.running("a", "mig:3")
    (job,) = SlurmLibrary(site.cluster.environment).jobs()
    assert (job.mig_type, job.compute, job.other_gres) == ("g3", 3, ())
