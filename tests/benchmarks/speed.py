"""How fast the software is: `python -m tests.benchmarks.speed`. Run it on an otherwise idle machine."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.helpers import MISO, miso
from tests.stage import Stage

STEPS = """
import time
from slurm_miso import job
began = time.perf_counter()
for _ in job.steps(range(5_000_000), save=print):
    pass
print((time.perf_counter() - began) / 5)
"""


ARRIVALS = {
    "as in `large`": ["--gap", 10],
    "every 10 s, with no burst": ["--gap", 10, "--flat"],
    "every 15 s, which the GPUs keep up with": ["--gap", 15, "--flat"],
}


def simulate(directory, jobs, *arrivals):
    trace = directory / "trace.csv"
    trace.write_text(miso("generate", "--jobs", jobs, "--seed", 9000, *arrivals).stdout)
    child = subprocess.Popen([*MISO, "simulate", "--trace", trace, "--gpus", "40", "--json"], stdout=subprocess.PIPE)
    summary, usage = json.loads(child.stdout.read()), os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, summary["plan_ms_p99"]


def main():
    with tempfile.TemporaryDirectory() as name, closing(Stage(Path(name))) as stage:
        print(f"job.steps, under the wrapper: {float(stage.run(sys.executable, '-c', STEPS).stdout):.2f} µs a step")
        for title, arrivals in ARRIVALS.items():
            seconds, megabytes, plan_ms = simulate(stage.directory, 1000, *arrivals)
            print(f"1,000 jobs, {title}: {seconds:.1f} s of CPU, {megabytes:.0f} MB, plan p99 {plan_ms:.1f} ms")
            longer_s, megabytes, _ = simulate(stage.directory, 10_000, *arrivals)
            print(f"  10,000 jobs: {longer_s / seconds:.1f} times as long, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
