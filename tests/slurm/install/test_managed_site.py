"""A site whose Slurm files are under configuration management."""

import json
import subprocess

import pytest

from tests.helpers import wait_for
from tests.slurm.install.test_pool_site import PoolSite

pytestmark = pytest.mark.slurm
OUT_OF_DATE = 3


def install(site, *options, status=0):
    return json.loads(site.miso("install", "--json", *options, *site.environment, status=status))


def patch(diff):
    subprocess.run(["patch", "--silent", "--directory=/", "--strip=1"], input=diff, text=True, check=True)


def test_with_fragments_the_sites_own_files_are_never_written(start_cluster):
    cluster = start_cluster(plain=True, pool=True, gpus=2)
    site = PoolSite(cluster)
    before, whole = site.files(), site.running("whole", "gpu:1")
    assert install(site, "--fragments", "--check", status=OUT_OF_DATE)["changed"]
    assert not site.conf.with_name("slurm-miso.conf").exists()

    report = install(site, "--fragments")
    assert site.files() == before
    assert "your own files" in report["next"][0] and "--edit-slurm" not in " ".join(report["next"])
    assert "Licenses=mig_slice:1" in site.conf.with_name("slurm-miso.conf").read_text()
    assert "Name=mig Type=g1" in site.conf.with_name("gres-miso.conf").read_text()
    assert install(site, "--edit-slurm")["site_edits"] == report["site_edits"] and site.files() == before
    for edit in report["site_edits"]:
        patch(edit["diff"])
    assert "Include slurm-miso.conf" in site.files()[0] and "Name=mig" not in site.files()[1]
    assert install(site, "--check", status=OUT_OF_DATE)["restart_slurm"]
    site.restart()
    install(site, "--fragments")
    assert install(site, "--check")["up_to_date"] and not site.node()[0]
    with site.daemon():
        site.finish("slice", site.running("slice", "mig:2"))

    edited, waiting = site.files(), cluster.submit("true")
    report = json.loads(site.miso("uninstall", "--wait", "--json"))
    assert report["waits_for"] == "administrator" and site.files() == edited
    for diff in (message for message in report["messages"] if message.startswith("--- ")):
        patch(f"{diff}\n")
    assert json.loads(site.miso("uninstall", "--json"))["waits_for"] == "restart_slurm"
    site.restart()
    assert json.loads(site.miso("uninstall", "--json"))["waits_for"] == "nothing"
    assert (site.node(), site.files()) == ((False, "gpu:2"), before)
    assert cluster.field(waiting, "Reason") == "JobHeldAdmin"
    assert not [*site.conf.parent.glob("*-miso.conf"), *site.conf.parent.glob("*.lua")]
    site.finish("whole", whole)


@pytest.mark.parametrize("overwritten", [["slurm.conf"], ["gres.conf"], ["slurm.conf", "gres.conf"]])
def test_overwritten_files_are_repaired_under_running_jobs(start_cluster, overwritten):
    cluster = start_cluster(plain=True, pool=True, gpus=2)
    site = PoolSite(cluster)
    own = {name: site.conf.with_name(name).read_text() for name in overwritten}
    site.install()
    site.restart()
    site.install()
    installed = site.files()
    with site.daemon():
        jobs = {"whole": site.running("whole", "gpu:1"), "slice": site.running("slice", "mig:2")}
        for name, text in own.items():
            site.conf.with_name(name).write_text(text)
        is_dangerous = "slurm.conf" in overwritten
        report = install(site, "--check", status=1 if is_dangerous else OUT_OF_DATE)
        assert bool(report["dangers"]) == is_dangerous and not report["obstacles"]
        assert not install(site, "--edit-slurm")["dangers"]
        assert site.files() == installed and not site.node()[0]
        site.restart()
        for name, job in jobs.items():
            site.finish(name, job)


def test_uninstall_has_a_way_out_when_gres_conf_was_overwritten(start_cluster):
    site = PoolSite(start_cluster(plain=True, pool=True))
    before, gres_conf = site.files(), site.conf.with_name("gres.conf")
    own = gres_conf.read_text()
    site.install()
    gres_conf.write_text(own)
    assert "First run `slurm-miso install --edit-slurm`" in site.miso("uninstall", status=1)
    site.miso("uninstall", "--offline")
    assert site.files() == before


@pytest.mark.accounting
def test_slurm_starts_after_an_uninstall_that_leaves_a_billing_weight(start_cluster):
    cluster = start_cluster(pool=True, accounting=True)
    site = PoolSite(cluster)
    assert "GRES/mig" in site.conf.read_text()
    assert "gres/mig stays in AccountingStorageTRES" in site.miso("uninstall", "--wait")
    site.restart()
    wait_for(lambda: "is uninstalled" in site.miso("uninstall"))
    site.finish("whole", site.running("whole", "gpu:1"))
