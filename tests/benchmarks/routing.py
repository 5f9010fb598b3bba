"""A sweep of unchanged `--gres=gpu:1` jobs on one emulated GPU, with routing off and on.

python -m tests.benchmarks.routing [TASKS [SECONDS]]

Each task holds 2,000 MiB for that many seconds, on any size: it stands for a job that a slice does not slow.
"""

import sys
import tempfile
import time
from pathlib import Path

from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from tests.helpers import OVER, Cluster, gpu_user, wait_for

TARGET = 3.0


def sweep(tasks, seconds, *, route):
    """The sweep's time from submission to its last end, and what became of a large job of the same name after it."""
    with control.running(Shape(pool=True, route=route)) as layout, tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(layout, Path(directory))

        def run(mib, *options):
            job = cluster.submit(gpu_user(mib, 5, seconds), "--job-name=sweep", "--time=10", *options, gres="gpu:1")
            listing = "squeue", "-hr", "-t", "all", "-j", job, "-o", "%T"
            states = wait_for(
                lambda: ((now := set(cluster.run(*listing).stdout.split())) <= OVER and now) or time.sleep(0.3),
                limit_s=3 * tasks * seconds + 120,
            )
            assert states == {"COMPLETED"}, cluster.daemon_log()
            return job

        began_s = time.monotonic()
        run(2000, f"--array=1-{tasks}")
        sweep_s = time.monotonic() - began_s
        return sweep_s, int(cluster.field(run(38000), "RestartCnt"))


if __name__ == "__main__":
    count, length_s = (int(word) for word in (*sys.argv[1:], *("28", "10")[len(sys.argv) - 1 :]))
    results = {route: sweep(count, length_s, route=route) for route in (False, True)}
    for route, (took_s, reruns) in results.items():
        print(
            f"routing {'on' if route else 'off'}: {count} tasks of {length_s} s took {took_s:.0f} s; "
            f"the job that needs 38,000 MiB completed in {reruns + 1} run{'s' * bool(reruns)}"
        )
    gain = results[False][0] / results[True][0]
    print(f"{gain:.1f} times sooner (target: {TARGET:g})")
    sys.exit(gain < TARGET)
