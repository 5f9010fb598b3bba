"""The release, with a pool and routing, is upgraded while MIG jobs, routed jobs and ordinary jobs wait and run."""

import pytest

from tests.vm.cluster import CONFIG, RELEASE, OrdinaryJobs, on_each
from tests.vm.machine import wait_for

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
UNTIL_DONE = "until [ -e /tmp/done ]; do sleep 1; done"
HAS_ONE_GPU = "test $(gpus-that-open | wc -c) = 2"


def test_an_upgrade_loses_no_job_and_takes_root_from_the_daemon(site):
    site.install_package(site.ours, RELEASE)
    site.install_pool("--spool-owner slurm", settings='route_partitions = ["main"]\nmax_leases = 3')
    on_each(site.gpu_nodes, lambda node: node.run("systemctl enable --now slurm-miso-watch"))
    assert site.daemon_user() == "root"

    ordinary = OrdinaryJobs(site, nodes=["cpu1"])
    ordinary.start("gpu1", 1), ordinary.start("gpu2", 1)
    mover = site.train("mover")
    source = mover.wait_for_progress()
    other = next(node for node in site.gpu_nodes if node is not source)
    pinned = site.submit(UNTIL_DONE, f"--gres=mig:3 -w {other.name}")
    routed = site.submit(UNTIL_DONE, f"--gres=gpu:1 -w {other.name}")
    assert site.running_on(pinned) is site.running_on(routed) is other
    after = f"--dependency=afterok:{pinned}"
    waiting = [site.submit(HAS_ONE_GPU, f"--gres={gres} {after}") for gres in ("mig:1", "gpu:1")]
    held = [site.submit(HAS_ONE_GPU, f"--gres={gres} --hold") for gres in ("mig:1", "gpu:1")]
    assert all("mig" in site.field(job, "tres-per-node") for job in (routed, *waiting, *held))

    site.install_package([site.head])
    site.head.run("slurm-miso install && systemctl daemon-reload && systemctl restart slurm-miso")
    assert site.daemon_user() == "slurm"
    # The new controller starts and moves jobs on nodes of the release.
    other.run("touch /tmp/done")
    assert {site.ended(job) for job in (pinned, routed, *waiting)} == {"COMPLETED"}
    site.head.run(f"slurm-miso drain --move {source.name}")
    assert mover.wait_for_run(1) is other

    site.install_package(site.gpu_nodes)
    restart = f"sed -i '1i pool_ampere = true' {CONFIG} && "  # as the changelog asks of a site that pools A100s
    restart += "slurm-miso install && systemctl daemon-reload && systemctl restart slurmd slurm-miso-watch"
    on_each(site.gpu_nodes, lambda node: node.run(restart))
    site.wait_for_slurm()
    assert "Slurm's files are up to date" in site.head.run("slurm-miso install --edit-slurm")
    site.head.run(f"slurm-miso undrain {source.name} && slurm-miso drain --move {other.name}")
    assert mover.wait_for_run(2) is source
    site.head.run(f"slurm-miso undrain {other.name} && scontrol release {','.join(held)}")
    assert {site.ended(job) for job in held} == {"COMPLETED"}
    mover.finish()
    wait_for(lambda: site.doctor(site.head) == set())
    site.assert_no_node_is_out_of_service()
    print(ordinary.assert_unharmed(), "ordinary jobs")
