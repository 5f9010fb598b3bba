"""What the watcher learns of jobs at a site that has no hook of ours, on real Slurm."""

import json
import socket
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.model.watched import RunEnd
from slurm_miso.slurm.shell import Shell
from slurm_miso.slurm.submissions import read_submission
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns
from tests.helpers import gpu_user, wait_for

pytestmark = pytest.mark.slurm
SECRET = "hf_9f8Kq27364550abXyz"


def runs_of(cluster, count):
    store = WatchedRuns(Spool(Path(cluster.layout.config().spool)))

    def ended():
        runs = [run for run in store.read_all() if run.end is not RunEnd.RUNNING]
        return len(runs) >= count and runs

    return {run.job_id: run for run in wait_for(ended)}


@pytest.fixture
def watching_site(start_cluster):
    """Installed as docs/quickstart-admin.md says: no GPU is managed, and Slurm's files are as they were."""
    cluster = start_cluster(plain=True, pool=True, gpus=8, models=("H100-80GB",))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    config = Path(cluster.environment["SLURM_MISO_CONF"])
    text = config.read_text().partition("[pool]")[0]
    config.write_text(text.replace('watch_metrics_address = ""', f'watch_metrics_address = "{address}"'))
    said = cluster.run("slurm-miso", "install").stdout
    assert "slurm-miso-watch" in said.partition("Next:")[2] and "slurm.conf" not in said and "slurmctld" not in said
    assert "nothing is watching the jobs of n1" in cluster.run("slurm-miso", "doctor").stdout
    with cluster.spawn("slurm-miso", "node", "watch", "--node=n1") as watcher:
        try:
            wait_for(lambda: WatchedRuns(Spool(Path(cluster.layout.config().spool))).read_latest("n1"))
            yield cluster
        finally:
            watcher.terminate()


def test_a_site_with_no_hooks_learns_all_that_routing_needs(watching_site):
    cluster, work = watching_site, gpu_user(2000, 40, 5)
    script = f"export HF_TOKEN={SECRET}\n{work}"
    task = cluster.submit(script, "--array=3", "--time=10", "--cpus-per-task=2", "--mem=1G", gres="gpu:1") + "_3"
    waiting = cluster.submit(script, "--hold", gres="gpu:1")
    plain_step = cluster.submit(f"srun -n 1 sh -c '{work}' --gpus=1", gres="gpu:1")
    gpu_step = cluster.submit(f"{work}\nsrun -n1 --gpus=1 sleep 1", gres="gpu:1")
    failed = cluster.submit(f"{work} jpeg\nexit 3", "--no-requeue", gres="gpu:1")
    notebook = cluster.submit(f"{work} graphics\njupyter lab || true", gres="gpu:1")
    cancelled = cluster.submit(f"{work}\nscancel $SLURM_JOB_ID\nsleep 60", gres="gpu:1")
    interactive = cluster.run("srun", "--gres=gpu:1", "sh", "-c", f"echo $SLURM_JOB_ID; {work}").stdout.split()[0]
    runs = runs_of(cluster, 7)
    checks = json.loads(cluster.run("slurm-miso", "doctor", "--json").stdout)["checks"]
    assert {it["check"]: it["status"] for it in checks} == dict.fromkeys(
        ("configuration", "controller", "spool", "versions", "watchers"), "ok"
    )

    assert {job: (run.end, run.needs_whole_gpu, run.is_interactive) for job, run in runs.items()} == {
        task: (RunEnd.COMPLETED, "", False),
        plain_step: (RunEnd.COMPLETED, "", False),
        gpu_step: (RunEnd.COMPLETED, "a step that names a GPU", False),
        failed: (RunEnd.FAILED, "the JPEG decoder", False),
        notebook: (RunEnd.COMPLETED, "graphics", True),
        cancelled: (RunEnd.STOPPED, "", False),
        interactive: (RunEnd.COMPLETED, "", True),
    }
    run = runs[task]
    assert 0.2 <= run.work_rate == run.sm_activity <= 0.4 and run.idle_s == 0
    assert (run.limit_s, run.cpus, run.ram_mib, run.node_cpus, run.node_gpus) == (600, 2, 1024, 64, 8)
    assert (run.may_requeue, runs[failed].may_requeue, run.script) == (True, False, ScriptVerdict())
    assert run.submitted_s <= run.began_s
    assert run.job_kind == read_submission(Shell(cluster.environment), waiting).kind != runs[failed].job_kind
    spool = Path(cluster.layout.config().spool)
    assert not [path for path in spool.rglob("*.json*") if "27364550" in path.read_text()]

    address = cluster.layout.config().watch_metrics_address
    metrics = build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read().decode()
    assert 'slurm_miso_watch_runs_total{end="completed"} 5.0' in metrics
    assert "slurm_miso_watch_errors_total 0.0" in metrics


def test_the_rate_on_a_slice_is_in_the_units_of_a_whole_gpu(start_cluster):
    cluster = start_cluster(models=("H100-80GB",), watch=True)
    small = cluster.submit(gpu_user(2000, 80, 5), gres="mig:1")
    large = cluster.submit(gpu_user(2000, 20, 5), gres="mig:4")
    runs = runs_of(cluster, 2)
    assert 0.4 <= runs[small].sm_activity <= 0.8 and 0.1 <= runs[large].sm_activity <= 0.2
    for job, multiprocessors in ((small, 16), (large, 64)):
        assert runs[job].work_rate == pytest.approx(runs[job].sm_activity * multiprocessors / 132, rel=0.01)
        assert (runs[job].end, runs[job].use, runs[job].needs_whole_gpu) == (RunEnd.COMPLETED, None, None)


@pytest.mark.accounting
def test_a_scripts_arguments_are_part_of_its_kind_whether_it_waits_or_runs(start_cluster):
    cluster = start_cluster(pool=True, watch=True, accounting=True, daemon=False)
    (cluster.directory / "job.sh").write_text(f"#!/bin/sh\n{gpu_user('$1', 10, 5)}\n")

    def submit(mib):
        return cluster.run("sbatch", "--parsable", "--hold", "--gres=gpu:1", "-a", "1-2", "job.sh", mib).stdout.strip()

    def kind_of(job):
        shell = Shell(cluster.environment)
        return wait_for(lambda: (it := read_submission(shell, f"{job}_1")).command_line and it).kind

    small, large = submit(2000), submit(3000)
    waiting, other = kind_of(small), kind_of(large)
    differing = [(a.value, b.value) for a, b in zip(waiting.numbers, other.numbers, strict=True) if a != b]
    assert (waiting.digest, differing) == (other.digest, [(2000, 3000)])
    cluster.run("scontrol", "release", f"{small}_1")
    assert runs_of(cluster, 1)[f"{small}_1"].job_kind == waiting
