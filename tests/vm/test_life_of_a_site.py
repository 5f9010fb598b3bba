"""From installing to uninstalling, by the steps of docs/install.md, while ordinary jobs run."""

import json
import shlex
import time
from contextlib import contextmanager

import pytest

from tests.vm.cluster import CONFIG, SLURM_FILES, OrdinaryJobs, on_each
from tests.vm.machine import wait_for

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
MANAGED_MINOR = "2"  # of GPU 0: as on real nodes, the two numbers differ
OUTAGE_S = 60
PRINT_A_REPORT = """echo '{"version": 1, "message": 7}'"""


@pytest.fixture(scope="module")
def ordinary(booted_site):
    jobs = OrdinaryJobs(booted_site)
    jobs.start("cpu1", 0), jobs.start("gpu1", 0)
    booted_site.head.run(f"({SLURM_FILES}) > files-before")
    jobs.on_a_gpu = jobs.start("gpu2", 1)
    return jobs


@pytest.fixture(autouse=True)
def no_ordinary_job_is_harmed(site, ordinary):
    yield
    print(ordinary.assert_unharmed(), "ordinary jobs so far")


def hand_over(site, node):
    """Steps 4 to 7."""
    site.drain_until_free_of(node.name, "gpu")
    said = site.head.run("slurm-miso install --edit-slurm")
    site.restart_slurm()
    site.head.run("slurm-miso install --edit-slurm")
    node.run("slurm-miso node enable-mig && systemctl enable slurm-miso-mig")
    return said


def test_installing_waits_for_each_nodes_gpu_jobs(site, ordinary):
    site.install_package(site.ours)
    options = "--spool /shared/slurm-miso --spool-owner slurm --gpus 'gpu[1-2]:0'"
    site.head.run(f"/opt/slurm-miso/bin/slurm-miso install --role controller {options}")
    for node in site.gpu_nodes:
        site.head.copy_to(node, CONFIG)
    on_each(site.gpu_nodes, lambda node: node.run("/opt/slurm-miso/bin/slurm-miso install --role node"))

    said = hand_over(site, site.gpu1)
    assert "gpu2" in said and ordinary.on_a_gpu in said
    assert site.gpu2.attempt("slurm-miso node enable-mig").status == 1  # Slurm still hands that GPU out
    earlier, ordinary.on_a_gpu = ordinary.on_a_gpu, ordinary.start("gpu1", 1)
    ordinary.end(earlier)
    hand_over(site, site.gpu2)

    site.head.run("systemctl enable --now slurm-miso")
    wait_for(lambda: site.head.attempt("test -e /shared/slurm-miso/board.json").status == 0)
    assert site.doctor(site.head) == site.doctor(site.gpu1) == set()
    site.assert_no_node_is_out_of_service()
    assert site.cpu1.attempt("ls /etc/slurm-miso /usr/local/bin/slurm-miso 2>/dev/null").output == ""


def test_the_acceptance_test_passes_and_leaves_mig_on(site):
    (gpu,) = json.loads(site.gpu2.run("slurm-miso doctor --hardware --gpu 0 --json 2>/dev/null"))["gpus"]
    assert all(it["holds"] for it in gpu["observations"]) and gpu["began_in_mig_mode"]


def test_each_job_opens_only_its_own_gpus(site):
    def opened(options, user="alice"):
        return site.head.run(
            f"srun --quiet -w gpu2 {options} sh -c 'echo $(gpus-that-open)/$CUDA_VISIBLE_DEVICES'", user=user
        )

    assert opened("") == "/"
    assert opened("--gres=gpu:2") == "01/0,1"
    assert opened("--gres=mig:1").startswith(f"{MANAGED_MINOR}/MIG-")
    assert opened("--gres=mig:3g.40gb").startswith(f"{MANAGED_MINOR}/MIG-")
    script = 'test "$SLURM_MISO_PROFILE" && gpus-that-open > opened && srun gpus-that-open >> opened'
    job = site.submit(script, "--gres=mig:20gb --comment=mine")
    assert site.ended(job) == "COMPLETED"
    assert site.cpu1.run("cat /srv/home/alice/opened").split() == [MANAGED_MINOR] * 2


def test_another_user_on_the_same_gpu_cannot_open_a_slice(site):
    readable = "find /dev/nvidia-caps -type f -readable | sort | xargs"
    options = "-w gpu1 --gres=mig:1g.5gb"
    first = site.submit(f"{readable} > /tmp/alice; until [ -e /tmp/done ]; do sleep 1; done", options)
    wait_for(lambda: site.gpu1.attempt("test -s /tmp/alice").status == 0)
    bobs = set(site.head.run(f"srun --quiet {options} sh -c '{readable}'", user="bob").split())
    alices = set(site.gpu1.run("cat /tmp/alice; touch /tmp/done").split())
    assert len(alices) == len(bobs) == 2 and alices.isdisjoint(bobs)
    assert site.ended(first) == "COMPLETED"


def read_reports(site, paths):
    """On the controller, as the daemon does."""
    program = f"from slurm_miso.spool.files import *; print(*(read_message(it, int, max_bytes=99) for it in {paths}))"
    return site.head.run(f"/opt/slurm-miso/bin/python -c {shlex.quote(program)}", user="alice").split()


def test_reading_a_report_takes_no_delegation(site):
    """One that is granted as the report is replaced can leave the daemon unable to read any later report.

    One file would prove nothing. The server keeps recent recalls in a small Bloom filter, so it refuses a delegation
    on some other files too, and on more of them after the next test.
    """
    ours, cats = ([f"{reader}-{number}" for number in range(30)] for reader in ("by-us", "by-cat"))
    site.cpu1.run(f"cd /srv/home/alice; {PRINT_A_REPORT} | tee {shlex.join(ours + cats)}")
    site.head.run(f"cat {shlex.join(cats)}", user="alice")
    assert read_reports(site, ours) == ["7"] * len(ours)
    delegations = site.cpu1.run("grep -h 'type: deleg' /proc/fs/nfsd/clients/*/states")
    assert "by-cat" in delegations
    assert "by-us" not in delegations


def test_a_report_can_be_read_however_often_it_is_replaced(site):
    """The writer takes a delegation on each new file, as a wrapper of the first release does."""
    write = f"until [ -e /tmp/read ]; do {PRINT_A_REPORT} > draft; mv draft report; sleep 0.2; done"
    site.gpu1.run(f"setsid sh -c {shlex.quote(write)} >/dev/null 2>&1 &", user="alice")
    wait_for(lambda: site.cpu1.attempt("test -e /srv/home/alice/report").status == 0)
    seen = [read_reports(site, ["report"]) for _ in range(25)]
    site.gpu1.run("touch /tmp/read")
    assert seen == [["7"]] * 25


@pytest.fixture(scope="module")
def training(booted_site):
    booted_site.head.run("slurm-miso drain gpu2")
    return booted_site.train("mover", script="({}; touch mover.after); touch mover.after")


def test_a_job_moves_to_the_other_node(site, training):
    assert training.wait_for_progress() is site.gpu1
    site.head.run("slurm-miso undrain gpu2 && slurm-miso drain --move gpu1")
    assert training.wait_for_run(1) is site.gpu2
    assert not site.cpu1.run("find /srv/home/alice -name mover.after")
    site.head.run("slurm-miso undrain gpu1")


@contextmanager
def in_the_middle_of_a_move(site, training, source):
    """The job has saved for a move off `source`, and the daemon has not yet answered."""
    source.run("touch mover.evaluate; until [ -e mover.evaluating ]; do sleep 1; done", user="alice")
    site.head.run(f"slurm-miso drain --move {source.name}")
    wait_for(lambda: training.state() == "SAVING")
    site.head.run("systemctl kill --kill-whom=main --signal=STOP slurm-miso")
    source.run("rm mover.evaluate mover.evaluating", user="alice")
    wait_for(lambda: training.state() == "SAVED")
    yield lambda: site.head.run("systemctl kill --kill-whom=main --signal=CONT slurm-miso")


def test_a_reboot_in_the_middle_of_a_move_loses_no_step(site, training, ordinary):
    ordinary.stream_to("cpu1", "gpu1")  # the power cut itself would kill a job on gpu2
    with in_the_middle_of_a_move(site, training, site.gpu2) as wake_the_daemon:
        wait_for(lambda: not site.head.run("squeue -h -n ordinary -w gpu2"))
        site.gpu2.cut_the_power()
        wake_the_daemon()
    site.gpu2.wait_until_booted()
    assert training.wait_for_run(2) is site.gpu1
    site.head.run("slurm-miso undrain gpu2")
    ordinary.stream_to("cpu1", "gpu1", "gpu2")


def test_an_nfs_outage_in_the_middle_of_a_move_loses_no_step(site, training):
    with in_the_middle_of_a_move(site, training, site.gpu1) as wake_the_daemon:
        site.cpu1.run("systemctl stop nfs-server")
        back_at_s = time.monotonic() + OUTAGE_S
        wake_the_daemon()
        for options in ("-w gpu1", "-w gpu2 --gres=gpu:1"):  # our hooks must not wait for the spool on their behalf
            site.head.run(f"cd /tmp; setpriv --reuid=bob --regid=bob --clear-groups srun -J ordinary {options} true")
        time.sleep(max(0, back_at_s - time.monotonic()))
        site.cpu1.run("systemctl start nfs-server")
    assert training.wait_for_run(3) is site.gpu2  # which has turned MIG mode on again as it booted
    site.head.run("slurm-miso undrain gpu1")
    training.finish()
    site.assert_no_node_is_out_of_service()


def test_a_log_is_truncated_at_the_first_start_and_kept_at_a_resize(site):
    """The hooks must truncate alice's log, and find her report in the spool, where root is squashed."""
    site.head.write("logged.out", b"an older job\n", user="alice")
    logged = site.train("logged", "--gres=mig:1 -o logged.out")
    logged.wait_for_progress()
    site.head.run(f"slurm-miso resize {logged.job} 2g")
    logged.wait_for_run(1)
    logged.finish()
    wait_for(lambda: site.cpu1.run("cat /srv/home/alice/logged.out").count("logged from step") >= 2)
    assert "an older job" not in site.cpu1.run("cat /srv/home/alice/logged.out")


def test_doctor_finds_directory_delegations(site):
    """After the moves, because the client keeps the delegations that it gets meanwhile."""
    switch = "echo {} > /sys/module/nfsv4/parameters/directory_delegations"
    site.gpu1.run(switch.format("Y"))
    (finding,) = site.doctor(site.gpu1, "--no-job")
    site.gpu1.run(switch.format("N"))
    assert finding.startswith("warning spool: this machine's NFS client uses directory delegations")


def test_uninstalling_gives_every_gpu_and_file_back(site, ordinary):
    site.head.run("slurm-miso pause && slurm-miso uninstall --wait")
    on_each(site.gpu_nodes, lambda node: node.run("systemctl disable slurm-miso-mig && slurm-miso node disable-mig"))
    for node in ("gpu2", "gpu1"):
        site.drain_until_free_of(node, "gpu")
        site.head.run("slurm-miso uninstall")
        site.restart_slurm()
        site.head.run("slurm-miso uninstall")
        if node == "gpu2":
            earlier, ordinary.on_a_gpu = ordinary.on_a_gpu, ordinary.start("gpu2", 1)
            ordinary.end(earlier)
    on_each(site.gpu_nodes, lambda node: node.run("slurm-miso uninstall"))

    assert site.head.run(SLURM_FILES) == site.head.run("cat files-before")
    site.assert_no_node_is_out_of_service()
    assert site.head.run("srun --quiet -w gpu1 --gres=gpu:3 gpus-that-open", user="alice") == "012"
    for machine in site.ours:
        assert "slurm-miso" not in machine.run(
            "systemctl list-units --plain --no-legend; find /etc/systemd /usr/local/bin"
        )
