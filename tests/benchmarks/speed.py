"""How fast the software is: `python -m tests.benchmarks.speed [steps] [large] [mixed] [tick]`.

Run it on an otherwise idle machine. `mixed` and `tick` also time the first release, which they take from git.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

from tests.benchmarks.side_by_side import side_by_side
from tests.helpers import MISO, ROOT, SHARED, miso
from tests.stage import Stage

RELEASE = "e6250e5"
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


def simulate(*options, checkout=ROOT):
    """The run's CPU seconds and peak megabytes, and its summary."""
    command = [*MISO, "simulate", *map(str, options), "--json"]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=checkout)
    summary, usage = json.loads(child.stdout.read()), os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, summary


@contextmanager
def released_checkout():
    """`python -m` finds its code when it is run there."""
    with tempfile.TemporaryDirectory() as name:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        yield Path(name)


def steps():
    with tempfile.TemporaryDirectory() as name, closing(Stage(Path(name))) as stage:
        print(f"job.steps, under the wrapper: {float(stage.run(sys.executable, '-c', STEPS).stdout):.2f} µs a step")


def simulate_generated(jobs, arrivals):
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as trace:
        print(miso("generate", "--jobs", jobs, "--seed", 9000, *arrivals).stdout, file=trace, flush=True)
        return simulate("--trace", trace.name, "--gpus", 40)


def large():
    for title, arrivals in ARRIVALS.items():
        few, many = (partial(simulate_generated, jobs, arrivals) for jobs in (1000, 10_000))
        _, megabytes, summary = few()  # alone, since a plan is timed by the clock
        runs, (longer_s, more_megabytes, _) = side_by_side(few, many)
        seconds, plan_ms = fmean(run[0] for run in runs), summary["plan_ms_p99"]
        print(f"1,000 jobs, {title}: {seconds:.1f} s of CPU, {megabytes:.0f} MB, plan p99 {plan_ms:.1f} ms")
        print(f"  10,000 jobs: {longer_s / seconds:.1f} times as long, {more_megabytes:.0f} MB", flush=True)


def mixed():
    trace = SHARED.resolve() / "data/sites/mixed.csv"
    if not trace.exists():
        print("mixed: skipped, since it needs the traces in ../shared")
        return
    replay = partial(simulate, "--trace", trace, "--gpus", 60, "--pool", "--resizable", "all")
    with released_checkout() as checkout:
        runs, (released_s, _, _) = side_by_side(replay, partial(replay, checkout=checkout))
    seconds, megabytes = fmean(run[0] for run in runs), runs[0][1]
    ratio = f"{seconds / released_s:.2f} of the {released_s:.1f} s of {RELEASE}"
    print(f"`mixed`, all resizable: {seconds:.1f} s of CPU, {ratio}; {megabytes:.0f} MB", flush=True)


def timed_tick(checkout):
    command = sys.executable, "-m", "tests.benchmarks.scale", "ticks"
    last_line = subprocess.check_output(command, cwd=checkout, text=True).splitlines()[-1]
    return last_line, float(re.search(r"([\d.]+) s of CPU", last_line)[1])


def tick():
    with released_checkout() as checkout:
        runs, (_, released_s) = side_by_side(partial(timed_tick, ROOT), partial(timed_tick, checkout))
    line, seconds = runs[0]
    print(f"{line}; {seconds / released_s:.2f} of the {released_s:.2f} s of {RELEASE}", flush=True)


if __name__ == "__main__":
    for part in (steps, large, mixed, tick):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
