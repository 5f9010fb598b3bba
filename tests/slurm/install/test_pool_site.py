"""docs/install.md with a pool: Slurm keeps every GPU, from installing to uninstalling."""

import json
import os
import re

import pytest

from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.install.gpus.inventory import Card
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.install.gres.plan import GresPlanner
from slurm_miso.nvidia.driver import Reset
from tests.helpers import wait_for
from tests.slurm.install.test_dedicated_gpus import Site
from tests.slurm.test_lease_hooks import borrow
from tests.unit.install.test_install import run

NODES = """GresTypes=gpu
TaskPlugin=task/cgroup
NodeName=a[1-2] Gres=gpu:h100:2
NodeName=ampere Gres=gpu:nvidia_a100-sxm4-40gb:2
NodeName=detected Gres=gpu:4
NodeName=old Gres=gpu:tesla_v100:2
NodeName=cpu
"""
GPUS = """NodeName=a[1-2] Name=gpu Type=h100 File=/dev/nvidia[0-1]
NodeName=ampere Name=gpu File=/dev/nvidia[0-1]
NodeName=detected AutoDetect=full
NodeName=old Name=gpu Type=tesla_v100 File=/dev/nvidia[0-1]
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_CONF", raising=False)
    (tmp_path / "etc/slurm").mkdir(parents=True)
    (tmp_path / "etc/slurm/slurm.conf").write_text(NODES)
    (tmp_path / "etc/slurm/gres.conf").write_text(GPUS)
    (tmp_path / "etc/slurm/cgroup.conf").write_text("ConstrainDevices=yes\n")
    return tmp_path


@pytest.mark.parametrize(
    ("options", "pool", "dedicated"),
    [
        ([], {"a1,a2": [0, 1], "detected": [0, 1, 2, 3]}, {}),
        (["--gpus=a1:1"], {}, {"a1": [1]}),
        (["--pool=a[1-2]", "--gpus=a1:1"], {"a1": [0], "a2": [0, 1]}, {"a1": [1]}),
        (["--pool=later:0,1"], {"later": [0, 1]}, {}),
    ],
)
def test_which_gpus_a_first_installation_pools(root, options, pool, dedicated):
    for _ in range(2):
        said = run(root, "install", "--role=login", *options)
    config = load_config(root / "etc/slurm-miso/slurm-miso.toml")
    assert (config.pool, config.gpus) == (pool, dedicated) and "own files are up to date" in said
    assert "List the GPUs under [pool]" in run(root, "install", "--pool=old", status=1)


@pytest.mark.parametrize(("nodes", "message"), [("cpu", "list no GPU of that node"), ("a[2-1]", "runs backwards")])
def test_a_node_that_cannot_be_pooled_is_named(root, nodes, message):
    assert message in run(root, "install", f"--pool={nodes}", status=1)


def planned(root, node, minors, pooled, *, mig=False, reset=Reset.NOT_NEEDED, **keys):
    """The node's gpu and mig counts once the files are edited."""
    cards = tuple(Card(at, it, "", mig, 1, f"/dev/nvidia{it}", (f"/t{at}",), reset) for at, it in enumerate(minors))
    config = Config("", **{"may_turn_off_autodetect": True} | keys)
    planner = GresPlanner(root / "etc/slurm/slurm.conf", root / "hooks", lambda _: cards, config)
    layout, _ = planner.for_managed(node, list(range(len(minors))), pooled)
    for path, text in planner.plan({node: layout}, None, unchecked=True).texts.items():
        path.write_text(text)
    files = GresFiles.read(root / "etc/slurm/slurm.conf")
    assert files.layout(node) == layout and files.autodetect(node) == "off"
    return sum(files.gpus(node).values()), len(files.gpu_files(node))


@pytest.mark.parametrize(("node", "count"), [("a1", 2), ("detected", 4)])
def test_a_gpu_moves_between_the_pool_and_the_dedicated_ones(root, node, count):
    every = range(count)
    assert planned(root, node, every, every) == (count, count)
    assert planned(root, node, every, every[:-1]) == (count - 1, count - 1)
    with pytest.raises(MisoError, match="cannot join the pool while it is in MIG mode"):
        planned(root, node, every, every, mig=True)
    assert planned(root, node, every, every) == (count, count)


@pytest.mark.parametrize("detector", ["nvml", "full", "nvidia"])
def test_detected_gpus_are_written_out_in_the_order_of_the_bus(root, detector):
    (root / "etc/slurm/gres.conf").write_text(GPUS.replace("full", detector))
    for _ in range(2):
        planned(root, "detected", [2, 3, 0, 1], range(4))
        assert GresFiles.read(root / "etc/slurm/slurm.conf").gpu_minors("detected") == [2, 3, 0, 1]


def test_p9_a_pool_is_refused_where_slurm_would_point_jobs_at_the_wrong_card(root):
    with pytest.raises(MisoError, match="does not offer /dev/nvidia2"):
        planned(root, "a1", [0, 1, 2], [0, 1, 2])
    (root / "etc/slurm/cgroup.conf").unlink()
    for pooled in ([0, 1], [0]):
        with pytest.raises(MisoError, match="could open a GPU that is in MIG mode"):
            planned(root, "a1", [0, 1], pooled)
    with pytest.raises(MisoError, match=r"order of nvidia-smi.*File=/dev/nvidia\[1,0\]"):
        planned(root, "a1", [1, 0], [0, 1], require_constrain_devices=False)
    assert planned(root, "a2", [0, 1], []) == (0, 0)  # no whole GPU is left
    (root / "etc/slurm/cgroup.conf").write_text("ConstrainDevices=yes\n")
    assert planned(root, "a1", [1, 0], [0, 1]) == (2, 2)


def test_a_card_that_needs_a_reset_is_pooled_only_on_request_and_never_in_a_virtual_machine(root):
    with pytest.raises(MisoError, match="pool_ampere = true"):
        planned(root, "a1", [0, 1], [0, 1], reset=Reset.NEEDED)
    with pytest.raises(MisoError, match="in a virtual machine"):
        planned(root, "a1", [0, 1], [0, 1], reset=Reset.IMPOSSIBLE, pool_ampere=True)
    assert planned(root, "a1", [0, 1], [0, 1], reset=Reset.NEEDED, pool_ampere=True) == (2, 2)
    assert planned(root, "a2", [0, 1], [], reset=Reset.IMPOSSIBLE) == (0, 0)


def test_slurms_accounting_of_gpu_use_is_given_up_only_on_request(root):
    with pytest.raises(MisoError, match=r"AutoDetect=full .*gres/gpumem.*may_turn_off_autodetect = true"):
        planned(root, "detected", range(4), range(4), may_turn_off_autodetect=False)
    planned(root, "detected", range(4), range(4))
    assert planned(root, "detected", range(4), range(4), may_turn_off_autodetect=False) == (4, 4)


class PoolSite(Site):
    def __init__(self, cluster):
        self.cluster, self.conf = cluster, cluster.layout.slurm_conf
        self.environment = [f"--hook-env={name}={value}" for name, value in cluster.emulator.environment().items()]

    def files(self):
        return self.conf.read_text(), self.conf.with_name("gres.conf").read_text()

    def complaints(self):
        checks = json.loads(self.cluster.run("slurm-miso", "doctor", "--json", "--no-job", check=False).stdout)[
            "checks"
        ]
        return {it["check"]: it["finding"] for it in checks if it["status"] in ("failed", "warning")}


@pytest.mark.slurm
def test_in_and_out_while_a_whole_gpu_job_runs(start_cluster):
    cluster = start_cluster(plain=True, pool=True, gpus=2, models=("A30",))
    site = PoolSite(cluster)
    before, whole = site.files(), site.running("whole", "gpu:1")
    said = site.install()
    assert "have an association" in said and "enable-mig" not in said
    site.restart()
    assert "Resumed n1" in site.install()
    is_drained, gres = site.node()
    assert not is_drained and re.fullmatch("gpu:2,mig:g0:[45],mig:g1:[45]", gres)  # Slurm 22.05 gets a spare
    assert site.complaints().keys() == {"daemon"}
    assert "is in the pool" in site.miso("node", "enable-mig", "--gpu=1", status=1)
    assert "to a job during the test" in site.miso("doctor", "--hardware", "--gpu=1", status=1)

    cluster.emulator.set_mig_mode("n1", 1, current=True, pending=True)
    site.miso("node", "sync")
    assert "in MIG mode without a lease" in site.complaints()["pool"]
    site.miso("node", "disable-mig", "--gpu=1")

    lease = borrow(cluster, 1)
    assert f"borrowed by lease {lease}" in site.miso("node", "disable-mig", "--gpu=1", status=1)
    cluster.emulator.block_reset("n1", 1)
    assert "GPU 1 of n1 cannot be given back yet" in site.miso("uninstall")
    assert re.search(f"lease {lease} keeps it: .*needs a reset", site.complaints()["pool"])
    cluster.emulator.heal("n1")
    assert "Slurm must be restarted before n1" in site.miso("uninstall", "--wait")
    assert (cluster.ended(lease), cluster.emulator.mig_mode("n1", 1)) == ("COMPLETED", (False, False))
    site.restart()
    assert "is uninstalled" in site.miso("uninstall")
    assert (site.node(), site.files()) == ((False, "gpu:2"), before)
    site.finish("whole", whole)


@pytest.mark.slurm
@pytest.mark.accounting
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can submit as another user")
def test_doctor_says_what_the_lease_user_lacks(start_cluster):
    cluster = start_cluster(pool=True, gpus=2, accounting=True, daemon=False, settings={"lease_user": "nobody"})
    site = PoolSite(cluster)
    assert re.search("not accept a lease of nobody.*account", site.complaints()["lease-jobs"])
    cluster.run("sacctmgr", "--immediate", "add", "user", "nobody", "account=main", "MaxJobs=1")
    wait_for(lambda: "MaxJobs of the association of nobody allows only 1 of the 2" in site.complaints()["lease-jobs"])


@pytest.mark.slurm
@pytest.mark.accounting
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can submit as another user")
def test_leases_leave_an_account_that_researchers_share_and_keep_their_limits(start_cluster):
    cluster = start_cluster(pool=True, accounting=True, settings={"lease_user": "nobody"})
    cluster.run("sacctmgr", "--immediate", "add", "account", "physics")
    cluster.run("sacctmgr", "--immediate", "add", "user", "nobody,daemon", "account=physics", "MaxJobs=5")
    assert "the account physics pays for leases" in PoolSite(cluster).complaints()["lease-jobs"]
    cluster.occupy("a")
    wait_for(lambda: cluster.has_begun("a"))
    assert cluster.run("squeue", "-h", "-t", "all", "-u", "nobody", "-o", "%a").stdout.split() == ["slurm-miso"]
    shown = cluster.run("sacctmgr", "-nP", "show", "associations", "account=slurm-miso", "format=User,Share,MaxJobs")
    assert shown.stdout.split() == ["|0|", "nobody|1|5"]
    assert "lease-jobs" not in PoolSite(cluster).complaints()


@pytest.mark.slurm
def test_doctor_tries_a_job_on_a_pool_and_tests_its_hardware_on_a_drained_node(start_cluster):
    cluster = start_cluster(pool=True, models=("A30",))
    site = PoolSite(cluster)
    assert re.search(r"ok +test-job", site.miso("doctor"))
    wait_for(lambda: not cluster.run("squeue", "--noheader").stdout)
    assert "only with --gpu 0, on a drained node" in site.miso("doctor", "--hardware", status=1)
    cluster.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    assert re.search(r"ok +4g.24gb at slot 0", site.miso("doctor", "--hardware", "--gpu=0"))
    assert cluster.emulator.mig_mode("n1", 0) == (False, False)


@pytest.mark.slurm
def test_the_daemon_borrows_no_gpu_that_its_node_refuses(start_cluster):
    cluster = start_cluster(pool=True, settings={"pool_ampere": False})
    site, job = PoolSite(cluster), cluster.submit("true")
    wait_for(lambda: "pool_ampere = true" in cluster.daemon_log() and cluster.job(job))
    assert "pool_ampere = true" in site.complaints()["pool"]
    assert cluster.run("squeue", "--noheader", "--states=all", "--format=%i").stdout.split() == [job]
    config = cluster.layout.config_path
    config.write_text(config.read_text().replace("pool_ampere = false", "pool_ampere = true"))
    site.miso("node", "sync")
    assert cluster.ended(job) == "COMPLETED"


@pytest.mark.slurm
def test_a_profiles_name_is_not_refused_while_the_cards_profiles_are_only_estimated(start_cluster):
    cluster = start_cluster(pool=True)

    def is_accepted(profile):
        return not cluster.run("sbatch", "--test-only", f"--gres=mig:{profile}", "--wrap=true", check=False).returncode

    assert wait_for(lambda: not is_accepted("1g.6gb"))
    card = cluster.emulator.directory / "n1/gpu0"
    card.write_text(card.read_text().replace("A100-40GB", "Unheard-Of"))
    cluster.run("slurm-miso", "node", "sync")
    assert wait_for(lambda: is_accepted("1g.6gb")) and not is_accepted("7g.80gb")
