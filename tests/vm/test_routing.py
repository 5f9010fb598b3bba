"""A site that first only watches and then routes, by the steps of docs/quickstart-admin.md. Nobody changes a job."""

import json

import pytest

from tests.vm.cluster import CONFIG, SLURM_FILES, OrdinaryJobs, on_each
from tests.vm.machine import wait_for
from tests.vm.sweep import Sweep

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
METRICS = "python3 -c \"import urllib.request as r; print(r.urlopen('http://127.0.0.1:9878').read().decode())\""
WATCHED, ROUTED, LAST = range(1, 6), range(6, 12), range(12, 14)
HARMED = 7


@pytest.fixture(scope="module")
def ordinary(booted_site):
    return OrdinaryJobs(booted_site, nodes=["cpu1"])


@pytest.fixture(scope="module")
def sweep(booted_site):
    return Sweep(booted_site, LAST[-1], needs_a_whole_gpu=HARMED)


def test_watching_changes_nothing_and_shows_each_user_their_own_jobs(site, ordinary, sweep):
    before = site.head.run(SLURM_FILES)
    ordinary.start("gpu1", 3)
    site.install_package(site.ours)
    configure = f"mkdir -p /etc/slurm-miso; echo 'spool = \"/shared/slurm-miso\"' > {CONFIG}"
    install = "/opt/slurm-miso/bin/slurm-miso install --role"
    site.head.run(f"{configure}; {install} controller")
    watch = f"{configure}; {install} node; systemctl daemon-reload; systemctl enable --now slurm-miso-watch"
    on_each(site.gpu_nodes, lambda node: node.run(watch))
    wait_for(lambda: site.doctor(site.head) == set())
    assert site.doctor(site.gpu2) == set() and site.head.run(SLURM_FILES) == before

    assert sweep.run(WATCHED) == {task: ["whole/1"] for task in WATCHED}

    def watched_by(user):
        return json.loads(site.head.run("slurm-miso watched --json", user=user))

    wait_for(lambda: [row["jobs"] for row in watched_by("alice")["rows"]] == [len(WATCHED)])
    assert "sweep" not in str(watched_by("bob"))
    assert "slurm_miso_watch_runs_total" in site.gpu2.run(METRICS)


def test_routing_starts_waiting_tasks_on_slices_and_runs_a_harmed_one_again(site, ordinary, sweep):
    site.head.run(f"""printf '[pool]\\n"gpu[1-2]" = [0, 1, 2]\\n' >> {CONFIG}""")
    site.install_pool(settings='route_partitions = ["main"]')
    on_each(site.gpu_nodes, lambda node: node.run("systemctl restart slurm-miso-watch"))
    assert site.daemon_user() == "slurm"
    wait_for(lambda: site.doctor(site.head) == set())

    last_gpu = [ordinary.start("gpu2", gpus) for gpus in (2, 1)][-1]
    sweep.release(ROUTED)
    wait_for(lambda: site.head.run("squeue -h -n slurm-miso-lease -t pending -o %r") in ("Resources", "Priority"))
    assert "mig" not in site.head.run(f"squeue -h -j {sweep.job} -O tres-per-node:")
    ordinary.end(last_gpu)
    harmed = f"{sweep.job}_{HARMED}"
    wait_for(lambda: site.head.run(f"squeue -hr -j {harmed} -O RestartCnt:,tres-per-node:") == "1gres/gpu:1")
    # The node's clock is slow, so it could not spare the job Slurm's two minutes of delay.
    site.head.attempt(f"scontrol update JobId={harmed} StartTime=now+2")

    runs = sweep.run(ROUTED)
    assert runs.pop(HARMED) == ["slice/1", "whole/1"]
    assert list(runs.values()).count(["slice/1"]) >= 3 and all(it in (["slice/1"], ["whole/1"]) for it in runs.values())


def test_with_the_daemon_stopped_the_site_is_plain_slurm(site, ordinary, sweep):
    site.head.run("systemctl stop slurm-miso")
    assert sweep.run(LAST) == {task: ["whole/1"] for task in LAST}
    site.assert_no_node_is_out_of_service()
    print(ordinary.assert_unharmed(), "ordinary jobs")
