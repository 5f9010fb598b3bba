"""The figures of docs/advise.md: `python -m tests.benchmarks.advise [philly] [growth] [error]`.

`philly` times the command on all of Philly's log, and `growth` on ten times the jobs, at a normal load and in overload.
`error` compares the estimate with the planner on stretches of Philly's log.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

from slurm_miso.simulator.advice.arrangements import as_pool, as_today, run_arrangement
from slurm_miso.simulator.advice.site import site_of
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.formats import read_history
from tests.benchmarks.scheduling import header, row
from tests.helpers import MISO, SHARED

PHILLY, PHILLY_GPUS = SHARED / "data/traces/philly/philly.csv.gz", 640
STRETCH_JOBS, STRETCH_STARTS, STRETCH_LARGEST = 800, (5_000, 20_000, 35_000, 50_000, 65_000), 16


def megabytes_of_tree(pid):
    """A process and its workers. Pages that they share are counted in each."""
    total = 0
    with suppress(OSError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(map(megabytes_of_tree, (task / "children").read_text().split()))
    return total


def advise(path, gpus, cores=2):
    """The advice, wall and CPU seconds, and peak megabytes."""
    command = "taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])), *MISO, "advise", path
    with tempfile.TemporaryFile() as out:
        began_s, before, megabytes = time.monotonic(), os.times(), 0
        run = subprocess.Popen([*command, f"--gpus={gpus}", "--json"], stdout=out, stderr=subprocess.PIPE)
        while run.poll() is None:
            megabytes = max(megabytes, megabytes_of_tree(run.pid))
            time.sleep(0.1)
        if run.returncode:
            sys.exit(run.stderr.read().decode())
        out.seek(0)
        return json.load(out), time.monotonic() - began_s, sum(os.times()[2:4]) - sum(before[2:4]), megabytes


def philly():
    advice, wall_s, cpu_s, megabytes = advise(PHILLY, PHILLY_GPUS)
    header("Run", "Dedicated GPUs", "Mean JCT", "Change", "Multi-GPU jobs' wait")
    for it in advice["rows"] + advice["other_assumptions"]:
        hours = [f"{it[name] / 3600:.1f} h" for name in ("mean_jct_s", "multi_gpu_wait_s")]
        row(it["name"], it["gpus_handed_over"] or "", hours[0], f"{it['jct_change']:+.0%}", hours[1])
    print(f"{advice['jobs']:,} jobs, {PHILLY_GPUS} GPUs: {wall_s:.0f} s, {cpu_s:.0f} s of CPU, {megabytes:.0f} MB")


def write_history(path, count, gpus, load):
    """A tenth of the jobs have 4 or 8 GPUs, so the mean job has 1.5."""
    draw, lines = random.Random(0), ["timestamp,duration,num_gpus"]
    for number in range(count):
        submit_s = 1_700_000_000 + round(number * 1.5 * 3000 / gpus / load)
        lines.append(f"{submit_s},{draw.expovariate(1 / 3000) + 10:.0f},{draw.choice([1] * 18 + [4, 8])}")
    path.write_text("\n".join(lines))


def growth(count=2000, gpus=32):
    """On one core, so that the fixed cost of starting workers is in neither time."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "history.csv"
        for load in (0.8, 3):
            seconds = []
            for jobs in (count, 10 * count):
                write_history(path, jobs, gpus, load)
                seconds.append(advise(path, gpus, cores=1)[2])
            few_s, many_s = seconds
            print(f"load {load}: {count:,} jobs in {few_s:.1f} s of CPU, ten times as many in {many_s:.1f} s", end="")
            print(f", which is {many_s / few_s:.1f} times as long")


def stretch_cases(history, first):
    """Today, a split and three pools, on the most GPUs on which jobs wait half their time. No queue is too easy."""
    jobs = [it for it in history.records[first:] if it.gpus <= STRETCH_LARGEST][:STRETCH_JOBS]
    for gpus in range(160, STRETCH_LARGEST, -4):
        site = site_of(replace(history, records=jobs), gpus, None, [], None, 4)
        pool = as_pool(site, Setup(site.model, gpus))
        today = run_arrangement(as_today(site, pool)).figures
        if today.mean_wait_s >= today.mean_jct_s / 2:
            break
    splits = (pool.split(size, "half") for size in range(4, gpus - STRETCH_LARGEST + 1, 4))
    split = min(splits, key=lambda it: run_arrangement(it).figures.mean_jct_s)
    return [as_today(site, pool), split, *map(pool.with_resizable, ("none", "half", "all"))]


def error():
    history, errors = read_history(PHILLY), []
    history.records.sort(key=lambda it: it.submit_s)
    header("First job", "GPUs", "Split, half", "Pool, none", "Pool, half", "Pool, all")
    for first in STRETCH_STARTS:
        today, *cases = stretch_cases(history, first)
        today_s = run_arrangement(today).figures.mean_jct_s
        replayed = on_all_cores(run_arrangement, [replace(it, method="replay") for it in cases])
        pairs = [
            (run_arrangement(case).figures.mean_jct_s / today_s, replay.figures.mean_jct_s / today_s)
            for case, replay in zip(cases, replayed, strict=True)
        ]
        errors += [estimate / replay - 1 for estimate, replay in pairs]
        row(f"{first:,}", today.site.setup.gpus, *(f"{estimate:.2f} / {replay:.2f}" for estimate, replay in pairs))
    print("Mean JCT as a fraction of today's, estimated / replayed.")
    print(f"Error: median {median(map(abs, errors)):.0%}, from {min(errors):+.0%} to {max(errors):+.0%}")


if __name__ == "__main__":
    for part in (philly, growth, error):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            if part is not growth and not PHILLY.exists():
                print(f"{part.__name__}: skipped, since it needs the traces in ../shared")
            else:
                part()
