"""From a bare Slurm to watching, a pool with routing, a second node and out again, each by one run of the role."""

import pytest

from tests.vm.cluster import SLURM_FILES, OrdinaryJobs, on_each
from tests.vm.machine import wait_for
from tests.vm.playbook import Playbook, build_deb
from tests.vm.sweep import Sweep

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
WATCHED, ROUTED = range(1, 6), range(6, 10)
UNTIL_DONE = "until [ -e /tmp/done ]; do sleep 1; done"
DATABASE = """
systemctl start mariadb
mariadb -e "CREATE USER slurm@localhost IDENTIFIED BY 'test'; GRANT ALL ON slurm_acct_db.* TO slurm@localhost"
printf '%s\\n' DbdHost=head SlurmUser=slurm StorageType=accounting_storage/mysql StorageUser=slurm StoragePass=test \\
    PidFile=/run/slurmdbd/slurmdbd.pid | install -m 600 -o slurm /dev/stdin /etc/slurm/slurmdbd.conf
systemctl start slurmdbd
"""
ACCOUNTING = """
cat >> /etc/slurm/slurm.conf <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=head
AccountingStorageEnforce=associations,limits
AccountingStorageTRES=gres/gpu
PriorityType=priority/multifactor
PriorityWeightFairshare=1000
END
sed -i '/^PartitionName/s|$| TRESBillingWeights=CPU=1,GRES/gpu=70|' /etc/slurm/slurm.conf
"""


@pytest.fixture(scope="module")
def playbook(booted_site):
    """The site has slurmdbd and bills GPUs. No machine has a compiler or pip."""
    site = booted_site
    package = build_deb(site.directory, release=1)
    on_each(site.machines, lambda it: it.run(f"rm -r /usr/bin/gcc /opt/slurm-miso; {ACCOUNTING}"))
    site.head.run(DATABASE)
    wait_for(lambda: site.head.attempt("sacctmgr -i add cluster site").status == 0)
    site.head.run("sacctmgr -i add account physics; sacctmgr -i add user alice,bob account=physics")
    site.head.run("systemctl stop slurmctld; rm /var/lib/slurm/slurmctld/clustername")  # slurmdbd gives it a new id
    site.restart_slurm()
    return Playbook(site.directory, package)


@pytest.fixture(scope="module")
def ordinary(booted_site, playbook):
    jobs = OrdinaryJobs(booted_site, nodes=["cpu1"])
    jobs.start("cpu1", 0)
    jobs.on_gpu1 = [jobs.start("gpu1", gpus) for gpus in (2, 1)]
    jobs.start("gpu2", 1)
    return jobs


@pytest.fixture(scope="module")
def sweep(booted_site, playbook):
    return Sweep(booted_site, ROUTED[-1])


@pytest.fixture(autouse=True)
def slurm_restarts_and_no_ordinary_job_is_harmed(site, ordinary):
    yield
    site.head.run("systemctl stop slurmctld")
    on_each(site.machines[1:], lambda it: it.run("systemctl restart slurmd"))
    site.head.run("systemctl start slurmctld")
    site.wait_for_slurm()
    site.assert_no_node_is_out_of_service()
    print(ordinary.assert_unharmed(), "ordinary jobs so far")


def test_watching_changes_nothing_in_slurm(site, playbook, sweep):
    before = site.head.run(f"({SLURM_FILES}) | tee files-before; cp /etc/slurm/slurm.conf own-slurm.conf")
    assert playbook.run() > 0
    assert site.head.run(SLURM_FILES) == before
    assert sweep.run(WATCHED) == {task: ["whole/1"] for task in WATCHED}
    assert site.cpu1.attempt("dpkg -s slurm-miso").status == 1


def test_a_pool_with_routing_starts_waiting_tasks_on_slices(site, playbook, ordinary, sweep):
    playbook.config.update(pool={"gpu2": [0, 1, 2]}, route_partitions=["main"])
    assert playbook.run() > 0
    assert site.daemon_user() == "slurm"
    weigh = "sed -i 's|GRES/gpu=70|&,GRES/mig=10|' /etc/slurm/slurm.conf"
    on_each(site.machines, lambda it: it.run(weigh))
    site.head.run("scontrol reconfigure")
    wait_for(lambda: site.doctor(site.head, "--no-job") == set())
    assert playbook.run() == 0

    last_gpu = [ordinary.start("gpu2", 1) for _ in range(2)][-1]
    sweep.release(ROUTED)
    wait_for(lambda: site.head.run("squeue -h -n slurm-miso-lease -t pending -o %r") in ("Resources", "Priority"))
    assert site.head.run("squeue -h -n slurm-miso-lease -o '%u %a'") == "slurm-miso slurm-miso"
    ordinary.end(last_gpu)
    assert list(sweep.run(ROUTED).values()).count(["slice/1"]) >= 2


def test_a_second_node_joins_beside_its_gpu_jobs(site, playbook, ordinary):
    playbook.config.update(pool={"gpu[1-2]": [0, 1, 2]}, pool_ampere=True)
    assert playbook.run() > 0
    ordinary.end(ordinary.on_gpu1[-1])
    profile = site.head.run("srun --quiet -w gpu1 --gres=mig:2g.10gb printenv SLURM_MISO_PROFILE", user="alice")
    assert profile == "2g.10gb"


def test_an_upgrade_repairs_an_overwritten_slurm_conf_under_a_mig_job(site, playbook):
    running = site.submit(UNTIL_DONE, "--gres=mig:7 -w gpu1")
    waiting = site.submit("test $SLURM_MISO_PROFILE", f"--gres=mig:1 --dependency=afterok:{running}")
    site.running_on(running)
    own = site.head.run("cat own-slurm.conf").encode() + b"\n"
    on_each(site.machines, lambda it: it.write("/etc/slurm/slurm.conf", own))
    playbook.variables["slurm_miso_package"] = str(build_deb(site.directory, release=2))
    assert playbook.run() > 0
    assert all("-2." in it.run("dpkg-query -W slurm-miso") for it in site.ours)
    site.gpu1.run("touch /tmp/done")
    assert (site.ended(running), site.field(running, "RestartCnt")) == ("COMPLETED", "0")
    assert site.ended(waiting) == "COMPLETED"
    on_each(site.machines, lambda it: it.run("sed -i 's|GRES/gpu=70|&,GRES/mig=10|' /etc/slurm/slurm.conf"))


def test_removing_leaves_only_the_billing_weight_and_its_tres(site, playbook):
    playbook.variables["slurm_miso_state"] = "absent"
    assert playbook.run() > 0
    assert playbook.run() == 0
    before = set(site.head.run("cat files-before").splitlines())
    left = [line for line in site.head.run(SLURM_FILES).splitlines() if line not in before and line[0] != "#"]
    assert sorted(line.partition("=")[0] for line in left) == ["AccountingStorageTRES", "PartitionName"]
    assert len({it.run("cat /etc/slurm/slurm.conf; ls /etc/slurm/*.lua || true") for it in site.machines}) == 1
    for machine in site.ours:
        files = (
            "systemctl list-units --plain --no-legend; find /etc/systemd /usr/local/bin /usr/bin /usr/lib -maxdepth 2"
        )
        assert "slurm-miso" not in machine.run(files)
    assert site.head.run("sacct -nPX -A physics -S now-1day --name=slurm-miso-lease -a") == ""
