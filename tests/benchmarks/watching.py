"""The CPU time of `node watch` on a node of eight busy emulated GPUs: python -m tests.benchmarks.watching [SECONDS]"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns
from tests.helpers import Cluster, gpu_user, wait_for

GPUS, TARGET = 8, 0.01
CASES = {"8 jobs on whole GPUs": ("gpu:1", GPUS), "56 jobs on slices": ("mig:1g.5gb", 7 * GPUS)}


def share_of_a_core(gres, jobs, seconds):
    """Includes the commands that the watcher runs for each new job, but not the start of Python."""
    shape = Shape(gpus=GPUS, pool=gres == "gpu:1", watch=True, settings={"tick_s": 1})
    with control.running(shape) as layout, tempfile.TemporaryDirectory() as directory:
        cluster, store = Cluster(layout, Path(directory)), WatchedRuns(Spool(Path(layout.config().spool)))
        (watcher,) = (it for it in psutil.Process().children(recursive=True) if _is_watcher(it))
        before_s, began_s = sum(watcher.cpu_times()[:4]), time.monotonic()
        cluster.submit(gpu_user(2000, 50, seconds), f"--array=1-{jobs}", gres=gres)
        time.sleep(seconds)
        wait_for(lambda: not cluster.run("squeue", "-h").stdout or time.sleep(1), limit_s=3 * seconds + 120)
        share = (sum(watcher.cpu_times()[:4]) - before_s) / (time.monotonic() - began_s)
        wait_for(lambda: sum(run.peak_mib == 2000 for run in store.read_all()) == jobs)
        return share


def _is_watcher(process):
    try:
        return process.cmdline()[-2:] == ["node", "watch"]
    except psutil.Error:
        return False


if __name__ == "__main__":
    length_s = int(sys.argv[1]) if sys.argv[1:] else 100
    shares = {name: share_of_a_core(*case, length_s) for name, case in CASES.items()}
    for name, share in shares.items():
        print(f"{name}, of {length_s} s each: {share:.2%} of a core (target: {TARGET:.0%})")
    sys.exit(max(shares.values()) > TARGET)
