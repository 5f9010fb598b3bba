"""A site that keeps all its GPUs: slices spread over two nodes, make room for a whole-node job, and spread again."""

import json

import pytest

from tests.vm.cluster import SLURM_FILES, on_each
from tests.vm.image import EMULATED_GPUS, GPUS
from tests.vm.machine import wait_for

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
MODES = f"cut -d' ' -f2,3 {EMULATED_GPUS}/default/gpu[0-9] | grep -x '[01] [01]' | xargs"  # current and pending
ALL_OFF = "0 0 0 0 0 0"
GPU_COUNT = sum(map(len, GPUS.values()))


def nodes_of_gpus_with_slices(site):
    return [gpu["node"] for gpu in json.loads(site.head.run("slurm-miso status --json"))["gpus"] if gpu["slices"]]


def test_installing_takes_no_gpu_away_and_waits_for_no_job(site):
    site.head.run(f"({SLURM_FILES}) > files-before")
    whole = site.submit("until [ -e /tmp/installed ]; do sleep 1; done", "-w gpu1 --gres=gpu:3 --no-requeue", "bob")
    site.running_on(whole)
    site.install_package(site.ours)
    site.install_pool()

    assert all(gres.startswith("gpu:3") for gres in site.head.run("sinfo -hN -n gpu[1-2] -o %G").split())
    site.gpu1.run("touch /tmp/installed")
    assert site.ended(whole) == "COMPLETED"
    assert site.daemon_user() == "slurm"
    assert site.doctor(site.head) == set()


def reported_hooks(site, node):
    return json.loads(site.cpu1.run(f"cat /srv/shared/slurm-miso/nodes/{node.name}.json"))["message"]["hooks"]


def test_a_sync_that_overlaps_a_restart_of_slurmd_finds_the_plugin(site):
    """systemd starts no second sync while one is running, and this one has already reported the plugin as missing."""
    site.gpu1.run("systemctl stop slurmd; systemctl start --no-block slurm-miso-sync")
    wait_for(lambda: reported_hooks(site, site.gpu1) == "missing")
    site.gpu1.run("systemctl start slurmd")
    site.wait_for_slurm()
    assert reported_hooks(site, site.gpu1) == "plugin"


def test_a_sync_waits_for_a_slurmd_that_starts_slowly(site):
    """Slurm 22.05's unit counts slurmd as started before it has probed its GPUs and loaded any plugin."""
    drop_in = "/etc/systemd/system/slurmd.service.d/slow.conf"
    site.gpu1.write(drop_in, b"[Service]\nType=simple\nExecStart=\nExecStart=sh -c 'sleep 5; exec slurmd -D'\n")
    site.gpu1.run("systemctl daemon-reload; systemctl restart slurmd")
    site.wait_for_slurm()
    reported = reported_hooks(site, site.gpu1)
    site.gpu1.run(f"rm {drop_in}; systemctl daemon-reload; systemctl restart slurmd")
    site.wait_for_slurm()
    assert reported == "plugin"


@pytest.fixture(scope="module")
def trainings(booted_site):
    return [booted_site.train(f"small{number}", "--gres=mig:1", is_flat=False) for number in range(GPU_COUNT)]


def test_resizable_jobs_fill_both_nodes(site, trainings):
    wait_for(lambda: len(nodes_of_gpus_with_slices(site)) == GPU_COUNT)
    for training in trainings:
        training.wait_for_progress()


def test_a_whole_node_job_gets_gpus_that_are_out_of_mig_mode_and_its_own(site, trainings):
    script = f"echo $(gpus-that-open)/$({MODES}) > /tmp/whole; until [ -e /tmp/whole.stop ]; do sleep 1; done"
    whole = site.submit(script, "--gres=gpu:3 --time=60 --no-requeue", "bob")
    node = site.running_on(whole)
    assert wait_for(lambda: node.attempt("cat /tmp/whole 2>/dev/null").output) == f"012/{ALL_OFF}"
    assert site.head.run(f"srun --quiet -w {node.name} gpus-that-open", user="alice") == ""
    assert node.name not in nodes_of_gpus_with_slices(site)
    assert all(training.wait_for_progress() is not node for training in trainings)
    node.run("touch /tmp/whole.stop")
    assert site.ended(whole) == "COMPLETED"


def test_the_small_jobs_spread_again_and_have_lost_no_step(site, trainings):
    wait_for(lambda: set(nodes_of_gpus_with_slices(site)) == set(GPUS))
    for training in trainings:
        training.wait_for_progress()
        training.finish()
    wait_for(lambda: not site.head.run("squeue -h"))
    assert [node.run(MODES) for node in site.gpu_nodes] == [ALL_OFF] * 2
    site.assert_no_node_is_out_of_service()


def test_an_a100_that_was_borrowed_at_a_power_cut_boots_out_of_mig_mode(site):
    job = site.submit("sleep 3600", "-w gpu1 --gres=mig:1 --no-requeue")
    site.running_on(job)
    wait_for(lambda: site.gpu1.run(MODES) != ALL_OFF)
    site.gpu1.cut_the_power()
    site.gpu1.wait_until_booted()
    assert site.gpu1.run(MODES) == ALL_OFF
    site.head.run(f"scancel --quiet {job}")  # Slurm does not yet miss a job that started so shortly before
    site.ended(job)
    assert site.head.run(f'srun --quiet -w gpu1 --gres=gpu:3 sh -c "{MODES}"', user="bob") == ALL_OFF


def test_uninstalling_leaves_every_gpu_and_file_as_it_was(site):
    site.head.run("slurm-miso pause && slurm-miso uninstall --wait")
    site.restart_slurm()
    site.head.run("slurm-miso uninstall")
    on_each(site.gpu_nodes, lambda node: node.run("slurm-miso uninstall"))
    assert site.head.run(SLURM_FILES) == site.head.run("cat files-before")
    assert [node.run(MODES) for node in site.gpu_nodes] == [ALL_OFF] * 2
    site.assert_no_node_is_out_of_service()
