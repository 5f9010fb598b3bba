"""The operator's commands, monitoring and kept slices, on real Slurm."""

import json
import os
import re
import socket
import time
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from slurm_miso.node.watch.metrics import WatchMetrics
from tests.helpers import ROOT, WHOLE, assert_each_step_ran_once, text_of, wait_for

pytestmark = pytest.mark.slurm


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


def metrics_page(address):
    return build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read().decode()


def metric(address, name, **labels):
    samples = (it for family in text_string_to_metric_families(metrics_page(address)) for it in family.samples)
    return sum(it.value for it in samples if it.name == f"slurm_miso_{name}" and labels.items() <= it.labels.items())


def waits_because(cluster, job, words):
    wait_for(lambda: words in cluster.job(job)["reason"])


def test_pause_pin_and_resize(cluster):
    job = cluster.train("a", gres="mig:2")
    cluster.await_profile("a", WHOLE.__eq__)
    cluster.run("slurm-miso", "pause")
    waiting = cluster.occupy("b")
    waits_because(cluster, waiting, "cannot be moved now")
    assert cluster.status()["paused"]
    cluster.run("slurm-miso", "pin", job)
    cluster.run("slurm-miso", "resume")
    waits_because(cluster, job, "an operator has pinned the job")
    assert cluster.job(job)["restarts"] == 0 and not cluster.has_begun("b")
    cluster.run("slurm-miso", "unpin", job)
    wait_for(lambda: cluster.has_begun("b"))
    assert "cannot save" in cluster.run("slurm-miso", "resize", waiting, "4g", check=False).stderr
    assert "never given less" in cluster.run("slurm-miso", "resize", job, "1g", check=False).stderr
    cluster.run("slurm-miso", "resize", job, "2g")
    cluster.release("b")
    cluster.await_profile("a", "2g.10gb".__eq__)
    cluster.run("slurm-miso", "unpin", job)
    cluster.await_profile("a", WHOLE.__eq__)
    assert_each_step_ran_once(cluster.directory, "a")


def test_resize_and_calibrate_refuse_a_size_that_the_policy_never_cuts(start_cluster):
    cluster = start_cluster(settings={"policy": "whole"})
    job = cluster.train("a", gres="mig:1")
    cluster.await_profile("a", WHOLE.__eq__)
    assert "whole cuts only 7g" in cluster.run("slurm-miso", "resize", job, "3g", check=False).stderr
    assert "whole cuts only some" in cluster.run("slurm-miso", "calibrate", "true", check=False).stderr


def test_calibrate_goes_by_the_daemons_policy_and_not_the_files(start_cluster):
    cluster = start_cluster(daemon=False)
    cluster.run("slurm-miso", "daemon", "--once", "--policy=whole")
    assert "whole cuts only some" in cluster.run("slurm-miso", "calibrate", "true", check=False).stderr


def test_drain_lets_jobs_finish_or_moves_them(start_cluster):
    cluster = start_cluster(gpus=2)
    cluster.run("slurm-miso", "drain", "n1", "--reason", "firmware")
    job = cluster.train("a")
    waits_because(cluster, job, "drained")
    assert "firmware" in cluster.run("slurm-miso", "status").stdout
    cluster.run("slurm-miso", "undrain", "n1:1")
    wait_for(lambda: cluster.profile("a"))
    assert cluster.job(job)["gpu"] == 1
    cluster.run("slurm-miso", "undrain", "n1:0")
    cluster.run("slurm-miso", "pause")
    assert "moves are paused" in cluster.run("slurm-miso", "drain", "n1:1", "--move").stdout
    cluster.run("slurm-miso", "resume")
    wait_for(lambda: (now := cluster.job(job))["gpu"] == 0 and now["state"] == "RUNNING")
    assert_each_step_ran_once(cluster.directory, "a")
    assert "Did you mean 'n1'" in cluster.run("slurm-miso", "drain", "n11", check=False).stderr
    commands = "pause", "undrain n1", f"pin {job}", f"resize {job} 3g", "reload", "node enable-mig", "doctor --hardware"
    for command in commands * (not os.geteuid()):
        refused = cluster.run("slurm-miso", *command.split(), user=65534, check=False)
        assert refused.returncode == 1 and "for an operator" in refused.stderr


def test_a_bad_configuration_leaves_the_last_good_one_in_force(cluster):
    path = cluster.layout.config_path
    good = path.read_text()
    path.write_text(f'policy = "whole"\n{good}')
    cluster.run("slurm-miso", "reload")
    path.write_text(f'polcy = "static"\n{good}')
    assert "Did you mean 'policy'" in cluster.run("slurm-miso", "reload", check=False).stderr
    job = cluster.submit("echo $SLURM_MISO_PROFILE", gres="mig:1")
    assert cluster.ended(job) == "COMPLETED" and cluster.log(job) == f"{WHOLE}\n"
    path.write_text(good.replace('/state"', '/other"'))
    assert "needs a restart" in cluster.run("slurm-miso", "reload", check=False).stderr
    cluster.assert_clean()


def test_metrics_and_site_commands_follow_a_resize(start_cluster, open_directory):
    address = free_address()
    note = ["/bin/sh", "-c", f"echo $0 $SLURM_MISO_PROFILE $SLURM_MISO_SLICE_UUID >>{open_directory}/told; exit 1"]
    settings = {"metrics_address": address, "after_create": [*note, "made"], "before_destroy": [*note, "going"]}
    cluster = start_cluster(settings=settings)

    def value(name, **labels):
        return metric(address, name, **labels)

    job = cluster.train("a")
    cluster.await_profile("a", WHOLE.__eq__)
    cluster.run("slurm-miso", "resize", job, "3g")
    wait_for(lambda: value("restarts_total") == 1 and value("slices", profile="3g.20gb", state="ready") == 1)
    assert value("job_slice", job_id=job, profile="3g.20gb") == value("moves_total") == value("wait_seconds_count") == 1
    assert value("free_compute") == 4 and value("restart_seconds_total") > 0 and value("stuck_slices") == 0
    told = re.findall(r"(\w+) (\S+) MIG-", text_of(open_directory / "told"))
    assert told == [("made", WHOLE), ("going", WHOLE), ("made", "3g.20gb")]
    examples = (ROOT / "etc/alerts.yml").read_text() + json.dumps(json.loads((ROOT / "etc/grafana.json").read_text()))
    served = metrics_page(address) + generate_latest(WatchMetrics().registry).decode()
    assert set(re.findall(r"slurm_miso_\w+", examples)) <= set(re.findall(r"slurm_miso_\w+", served))
    assert value("gate_shut") == value("submit_plugin_loaded") == value("hooks_loaded") == value("gres_offered") == 1
    assert 0 < value("job_seconds_total") < value("gpu_seconds_total")


def test_metrics_say_until_when_a_gpu_is_borrowed(start_cluster):
    address = free_address()
    cluster = start_cluster(pool=True, settings={"metrics_address": address})
    cluster.occupy("a", gres="mig:1")
    wait_for(lambda: metric(address, "lease_end_timestamp_seconds", node="n1", gpu="0", state="borrowed") > time.time())
    cluster.release("a")
    wait_for(lambda: metric(address, "lease_end_timestamp_seconds") == 0)


def test_an_interactive_job_gets_lent_room_back_within_one_checkpoint(start_cluster):
    cluster = start_cluster(settings={"kept_sizes": [3], "restart_cost_s": 300})
    job = cluster.train("a", gres="mig:7")
    cluster.await_profile("a", WHOLE.__eq__)
    said = cluster.run("srun", "--gres=mig:3", "sh", "-c", "echo $SLURM_MISO_PROFILE", timeout=90).stdout
    assert said == "3g.20gb\n"
    wait_for(lambda: cluster.job(job)["state"] == "RUNNING")
    assert cluster.job(job)["restarts"] == 1
    assert "the site keeps the slice for urgent jobs" in cluster.run("slurm-miso", "explain", job).stdout
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(cluster.directory, "a")
    cluster.occupy("first")
    wait_for(lambda: cluster.has_begun("first"))
    waits_because(cluster, cluster.occupy("second"), "kept for interactive")
