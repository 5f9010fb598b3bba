"""The first release, installed by its own guide, is upgraded while MIG jobs and ordinary jobs wait and run."""

import pytest

from tests.vm.cluster import CONFIG, RELEASE, OrdinaryJobs, on_each
from tests.vm.machine import wait_for

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
WHOLE_SLICE = "--gres=mig:7 --oversubscribe"  # on Slurm 26.05, the first release takes any other job for --exclusive
OPENED_BY_A_CPU_JOB = "srun --quiet -w gpu1 gpus-that-open"


def test_the_first_release_leaves_its_gpu_open_to_every_job(site):
    site.install_package(site.machines, RELEASE)  # its Prolog had to exist on CPU nodes too
    install = "/opt/slurm-miso/bin/slurm-miso install"
    site.head.run(f"{install} --role controller --spool /shared/slurm-miso --spool-owner slurm --gpus 'gpu[1-2]:0'")
    for node in site.machines[1:]:
        site.head.copy_to(node, CONFIG)
    on_each(site.machines[1:], lambda node: node.run(f"{install} --role {'login' if node is site.cpu1 else 'node'}"))
    site.head.run("cd /etc/slurm; sed -i s/gpu:3/gpu:2/ slurm.conf; sed -i s/0-2/0-1/ gres.conf")
    on_each(site.gpu_nodes, lambda node: node.run("slurm-miso node enable-mig && systemctl enable slurm-miso-mig"))
    site.head.run("slurm-miso install --edit-slurm")
    site.restart_slurm()
    site.head.run("systemctl enable --now slurm-miso")
    assert site.head.run(OPENED_BY_A_CPU_JOB, user="bob") == "2"


def test_an_upgrade_loses_no_step_and_closes_the_gpu(site):
    ordinary = OrdinaryJobs(site, checks_devices=False)
    ordinary.start("cpu1", 0), ordinary.start("gpu1", 1), ordinary.start("gpu2", 1)
    mover = site.train("mover", WHOLE_SLICE)
    source = mover.wait_for_progress()
    other = next(node for node in site.gpu_nodes if node is not source)
    pinned = site.submit("until [ -e /tmp/done ]; do sleep 1; done", WHOLE_SLICE)
    assert site.running_on(pinned) is other
    queued = site.submit("gpus-that-open > opened", f"{WHOLE_SLICE} --dependency=afterok:{pinned}")
    gated = site.submit("case $CUDA_VISIBLE_DEVICES in MIG-*) ;; *) false ;; esac", f"{WHOLE_SLICE} -w {other.name}")

    site.install_package([site.head])
    site.head.run("slurm-miso install && systemctl daemon-reload && systemctl restart slurm-miso")
    assert any("gres" in finding for finding in site.doctor(site.head, "--no-job"))
    # The new controller moves a job between two nodes of the old release.
    site.head.run(f"scontrol hold {queued}")
    other.run("touch /tmp/done")
    assert [site.ended(pinned), site.ended(gated)] == ["COMPLETED"] * 2
    site.head.run(f"slurm-miso drain --move {source.name}")
    assert mover.wait_for_run(1) is other

    site.install_package(site.machines[1:])
    on_each(site.machines[1:], lambda node: node.run("slurm-miso install"))
    for free, busy in ((source, other), (other, source)):
        site.drain_until_free_of(free.name, "mig")
        site.head.run("slurm-miso install --edit-slurm")
        site.restart_slurm()
        on_each(site.gpu_nodes, lambda node: node.run("slurm-miso node sync"))
        files = site.head.run("cat /etc/slurm/*.conf")
        site.head.run("slurm-miso install --edit-slurm")
        if site.head.run("cat /etc/slurm/*.conf") != files:
            site.restart_slurm()
        site.head.run(f"slurm-miso undrain {free.name}")
        if free is source:
            site.head.run(f"slurm-miso drain --move {busy.name}")
            assert mover.wait_for_run(2) is source

    site.head.run(f"scontrol release {queued}")
    assert site.ended(queued) == "COMPLETED" and site.cpu1.run("cat /srv/home/alice/opened") == "2"
    mover.finish()
    assert site.head.run(OPENED_BY_A_CPU_JOB, user="bob") == ""
    assert "Prolog" not in site.head.run("grep -v '^#' /etc/slurm/slurm.conf")
    wait_for(lambda: site.doctor(site.head) == set())
    site.assert_no_node_is_out_of_service()
    print(ordinary.assert_unharmed(), "ordinary jobs")
