"""Requests for `gpu`, served with slices, on real Slurm."""

import json
import re

import psutil
import pytest

from slurm_miso.spool.lock import locked
from tests.helpers import WAIT_S, gpu_user, text_of, wait_for

pytestmark = pytest.mark.slurm
WHOLE_MIB = 40192


def memory_of(cluster, job):
    assert cluster.ended(job) == "COMPLETED"
    return int(re.search(r"finished on (\d+)", cluster.log(job))[1])


def test_a_sweep_is_shrunk_and_a_large_job_of_its_kind_is_run_again(start_cluster):
    cluster = start_cluster(pool=True, route=True)

    def submit(mib, *options, then="exit $(($? + 0))"):
        script = f"echo >> runs-$SLURM_JOB_ID; {gpu_user(mib, 5, 2)}; {then}"
        return cluster.submit(script, "--job-name=sweep", "--time=10", *options, gres="gpu:1")

    sweep = submit(2000, "--array=1-8")
    first, *rest = (memory_of(cluster, f"{sweep}_{task}") for task in range(1, 9))
    assert first == WHOLE_MIB and max(rest) < WHOLE_MIB / 4
    assert "runs on a 1g.5gb slice" in cluster.log(f"{sweep}_2") and "slurm-miso" not in cluster.log(f"{sweep}_1")
    assert cluster.field(f"{sweep}_2", "TimeLimit") == "1:28:00"  # 10 minutes, at the worst speed of a seventh

    cluster.run("slurm-miso", "drain", "n1")
    large, broken = submit(38000), submit(2000, then="exit $(($? + 3))")
    once, fill = submit(2000, "--no-requeue"), submit(2000, "--array=1-5")
    after = cluster.submit("true", f"--dependency=afterok:{large}", "--kill-on-invalid-dep=yes", gres=None)
    assert memory_of(cluster, once) == WHOLE_MIB
    assert "nothing was changed, since 7 routed jobs" in cluster.run("slurm-miso", "uninstall", check=False).stderr
    cluster.run("slurm-miso", "undrain", "n1")
    assert (memory_of(cluster, large), cluster.ended(after)) == (WHOLE_MIB, "COMPLETED")
    assert cluster.field(large, "RestartCnt") == "1" and cluster.field(large, "TimeLimit") == "11:00"
    for told in (cluster.log(large), cluster.run("slurm-miso", "explain", large).stdout):
        assert re.search(r"ran out of GPU memory on .*1g\.5gb.* run again on a whole GPU", told)
    assert (cluster.ended(broken), text_of(cluster.directory / f"runs-{broken}")) == ("FAILED", "\n")
    assert "no sign of a lack of GPU memory" in cluster.log(broken)
    cluster.run("scancel", fill)
    later = submit(2000)
    assert memory_of(cluster, later) == WHOLE_MIB
    assert "a similar one, ran out of GPU memory" in cluster.run("slurm-miso", "explain", later).stdout
    watched = json.loads(cluster.run("slurm-miso", "watched", "--json").stdout)
    assert [row["kind"] for row in watched["rows"]] == ["sweep"]  # and no lease


def test_a_job_that_runs_out_of_memory_before_it_is_sampled_still_counts(start_cluster):
    cluster = start_cluster(pool=True, route=True)
    node_lock = cluster.layout.config().node_dir_of("n1") / "lock"

    def submit(mib):
        script = f"touch {mib}.began; until [ -e {mib}.stop ]; do sleep 0.1; done; {gpu_user(mib, 5, 2)}"
        return cluster.submit(script, "--job-name=sweep", "--time=10", gres="gpu:1")

    cluster.release("2000")
    assert memory_of(cluster, submit(2000)) == WHOLE_MIB
    watcher = next(it for it in psutil.Process().children(recursive=True) if "watch" in it.cmdline())
    watcher.suspend()
    large = submit(38000)
    wait_for(lambda: cluster.has_begun("38000"))
    with locked(node_lock, wait_s=WAIT_S):  # as the prologs of other jobs do
        watcher.resume()
        cluster.release("38000")
        wait_for(lambda: "It is run again" in cluster.log(large))
        wait_for(lambda: cluster.field(large, "State") != "RUNNING")
    assert memory_of(cluster, large) == WHOLE_MIB
    later = submit(2000)
    assert memory_of(cluster, later) == WHOLE_MIB
    assert "a similar one, ran out of GPU memory" in cluster.run("slurm-miso", "explain", later).stdout


def test_which_requests_are_routed_and_that_their_steps_and_options_still_work(start_cluster):
    partitions = ("PartitionName=other Nodes=ALL",)
    cluster = start_cluster(pool=True, gpus=2, settings={"route_partitions": ["main"]}, slurm_lines=partitions)
    routed = {
        "--gres=gpu:1": True,
        "--gres=gpu": True,
        "--gpus=1": True,
        "--gpus-per-node=1": True,
        "--gpus-per-task=1 --ntasks=1": True,
        "--gres=gpu:2": False,
        "--gpus-per-task=1 --ntasks=2": False,
        "--gres=gpu:1 --partition=other": False,
        "--gres=gpu:1 --partition=main,other": False,
        "--gres=gpu:1 --comment=whole-gpu": False,
        "--gres=gpu:1 --export=ALL,SLURM_MISO_ROUTE=off": False,
        "--gres=gpu:1 --no-requeue": False,
        "--gres=gpu:1 --exclusive": False,
        "--gres=gpu:1 --mem=0": False,
        "--gres=gpu:1 --mem=256000": False,
        "--gres=gpu:1 --cpus-per-task=64": False,
        "--gres=gpu:1 --cpus-per-task=63 --mem=250000": True,
        "--gres=gpu:1 --job-name=slurm-miso-lease": False,
    }
    held = {options: cluster.submit("true", "--hold", *options.split(), gres=None) for options in routed}
    assert {options: cluster.field(job, "Licenses") == "mig_slice" for options, job in held.items()} == routed
    cluster.run("scancel", *held.values())

    show = 'echo "$SLURM_MISO_PROFILE $SLURM_GPUS_ON_NODE"'
    steps = f"set -e; srun sh -c '{show}'; srun --gres=gpu:1 true; srun --gpus=1 --mem-per-gpu=10 true"
    script = f'{steps}; echo "$SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE"'
    expected = {
        "--gpus=1 --cpus-per-gpu=3 --mem-per-gpu=500": "7g.40gb 1\n3 500\n",
        "--gres=gpu:1 --ntasks-per-gpu=2 --mem=50": "7g.40gb 1\n7g.40gb 1\n2 50\n",
        "--gpus-per-task=1 --ntasks=1 --mem=50": "7g.40gb 1\n1 50\n",
        "--gres=gpu:1g.5gb:1 --mem=50": "1g.5gb 1\n1 50\n",
        "--gpus=nvidia_a100-sxm4-40gb_2g.10gb:1 --mem=50": "2g.10gb 1\n1 50\n",
        "--gres=gpu:1g.10gb:1 --mem=50 --no-requeue": "2g.10gb 1\n1 50\n",
    }
    # Each has a name of its own, or the first one's run would be a reason to shrink the others.
    jobs = {
        options: cluster.submit(script, f"--job-name={name}", *options.split(), gres=None)
        for name, options in zip("abcdef", expected, strict=True)
    }
    assert {options: cluster.ended(job) and cluster.log(job) for options, job in jobs.items()} == expected
    for command in ("srun --gres=gpu:1g.5gb:1", "salloc --gpus=1g.5gb:1 srun"):
        assert cluster.run(*command.split(), "sh", "-c", show).stdout == "1g.5gb 1\n"
    assert cluster.run("srun", "--gres=gpu:1", "sh", "-c", show).stdout == " 1\n"
    assert cluster.run("srun", "--partition=other", "--gres=gpu:1g.5gb:1", "true", check=False).returncode

    checks = json.loads(cluster.run("slurm-miso", "doctor", "--no-job", "--json", check=False).stdout)["checks"]
    assert [it["status"] for it in checks if it["check"] == "routing"] == ["ok"]
    config = cluster.layout.config_path
    config.write_text(re.sub(r"route_partitions.*", "", config.read_text()))
    cluster.run("slurm-miso", "reload")
    wait_for(lambda: cluster.field(cluster.submit("true", "--hold", gres="gpu:1"), "Licenses") == "(null)")


@pytest.mark.accounting
def test_doctor_finds_misspelt_names(start_cluster):
    names = {"route_qos": ["Normal", "nromal"], "route_accounts": ["main", "mian"], "route_partitions": ["gpus"]}
    cluster = start_cluster(pool=True, accounting=True, settings=names)
    said = cluster.run("slurm-miso", "doctor", "--no-job", "--json", check=False).stdout
    assert set(re.findall(r"names (\w+), which Slurm does not know", said)) == {"nromal", "mian", "gpus"}
