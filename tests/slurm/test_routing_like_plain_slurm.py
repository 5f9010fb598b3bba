"""A seeded mix of one-GPU scripts ends with the states and files that plain Slurm gives it, whatever befalls us."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from tests.helpers import Cluster, wait_for
from tests.routing import TASK, await_ends, kill_daemon, leases, needs_recent_slurm, states

pytestmark = [pytest.mark.slurm, needs_recent_slurm]
SEED = int(os.environ.get("SLURM_MISO_TEST_SEED", 1))
GPUS, TASKS = 3, 18
PROGRAM = f"{sys.executable} -IS {TASK}"
AROUND_A_PROGRAM = (
    "{}",
    "set -e\nmkdir -p out\n{}\necho done",
    "{} > log-$SLURM_ARRAY_TASK_ID 2>&1\necho done",
    "{} && touch finished-$SLURM_ARRAY_TASK_ID",
)
OTHERS = (
    "echo data | gzip > input.gz\ngunzip input.gz\n{}",
    "export CUDA_VISIBLE_DEVICES=$SLURM_JOB_GPUS\n{}",
    "{}\nexit 3",
    "srun --gres=gpu:1 {}",
)


def submit_mix(cluster, seed):
    """A sweep with one late task that no slice holds, and then odd jobs, of which one waits for the sweep."""
    chance = random.Random(seed)
    large = f"{chance.randint(TASKS - 4, TASKS)} {chance.choice(['dies', 'halves', 'falls-back'])}"
    script = chance.choice(AROUND_A_PROGRAM).format(f"{PROGRAM} sweep {large}")
    request = chance.choice(["--gres=gpu:1", "--gpus=1", "--gpus-per-node=1"])
    sweep = cluster.submit(script, request, f"--array=1-{TASKS}", "--time=5", "-o", "sweep-%a.out", gres=None)
    for number, other in enumerate(chance.sample(OTHERS, 3)):
        options = [f"--dependency=afterok:{sweep}", "--kill-on-invalid-dep=yes"] if number == 0 else []
        script = other.format(f"{PROGRAM} other{number}")
        cluster.submit(script, "-J", f"other{number}", "-o", f"other{number}.out", *options, gres="gpu:1")


def outcome(cluster):
    listing = cluster.run("squeue", "-hr", "-t", "all", "-O", "Name:|,ArrayTaskID:|,State:|,exit_code:").stdout
    ends = sorted(line for line in listing.splitlines() if "lease" not in line)
    files = (path for path in cluster.directory.iterdir() if path.is_file() and path.suffix != ".runs")
    return ends, {path.name: path.read_text() for path in files}


def slices_used(cluster):
    return sum("slice" in path.read_text() for path in cluster.directory.glob("*.runs"))


def fill_spool(cluster, stack):
    """Only root can give the spool a file system that is full. For others, it vanishes."""
    spool = cluster.layout.config_path.with_name("spool")
    kept = spool.with_name("kept")
    if os.geteuid():
        spool.rename(kept)
        spool.touch()
        return
    kept.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", kept], check=True)
    subprocess.run(["cp", "-a", f"{spool}/.", kept], check=False)  # a file may be replaced meanwhile
    (kept / "filler").write_bytes(bytes(shutil.disk_usage(kept).free))
    subprocess.run(["mount", "--bind", kept, spool], check=True)
    stack.callback(subprocess.run, ["umount", "--lazy", spool, kept], check=True)


def test_a_mix_ends_as_on_plain_slurm(open_directory):
    """The five clusters run side by side, since they mostly wait."""
    with ExitStack() as stack:
        clusters = {}
        for name in ("plain", "routed", "daemon killed", "spool full", "MIG mode blocked"):
            shape = Shape(pool=True, gpus=GPUS, plain=name == "plain", route=name != "plain", settings={"tick_s": 1})
            (directory := open_directory / name.replace(" ", "-")).mkdir()
            clusters[name] = Cluster(stack.enter_context(control.running(shape)), directory)
        clusters["plain"].environment["IS_UNWATCHED"] = "1"
        for gpu in range(GPUS):
            clusters["MIG mode blocked"].emulator.block_reset("n1", gpu)
        for cluster in clusters.values():
            submit_mix(cluster, SEED)

        faults = {"daemon killed": kill_daemon, "spool full": lambda cluster: fill_spool(cluster, stack)}

        def have_all_struck():
            for name in [name for name in faults if "admit to" in clusters[name].daemon_log()]:
                faults.pop(name)(clusters[name])
            return not faults

        stack.callback(lambda: print(*(it.daemon_log() for it in clusters.values()), sep="\n"))
        wait_for(have_all_struck)
        for cluster in clusters.values():
            await_ends(cluster)
        oracle = outcome(clusters["plain"])
        assert len(states(clusters["plain"])) == TASKS + 3
        for name, cluster in clusters.items():
            assert outcome(cluster) == oracle, name
        assert slices_used(clusters["routed"]) and leases(clusters["MIG mode blocked"])
