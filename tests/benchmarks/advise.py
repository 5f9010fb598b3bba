"""The figures of docs/advise.md: `python -m tests.benchmarks.advise [philly] [growth] [error]`.

`philly` times the command on all of Philly's log, and `growth` on ten times the jobs, at a normal load and in overload.
`error` compares the stretches with a replay of the whole log, which takes long and so must be asked for.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from slurm_miso.simulator.advice.arrangements import Arrangement
from slurm_miso.simulator.advice.headline import jct_change, percent_range
from slurm_miso.simulator.advice.search import ROUTED, TODAY, Search
from slurm_miso.simulator.advice.site import Given, site_of
from slurm_miso.simulator.advice.stretches import Stretch, sample
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.formats import read_history
from tests.benchmarks.scheduling import header, row
from tests.helpers import MISO, SHARED

PHILLY, PHILLY_GPUS = SHARED / "data/traces/philly/philly.csv.gz", 640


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
    header("Run", "Change", "Range", "GPU-hours freed", "Mean JCT, h", "Multi-GPU wait, h", "Dedicated GPUs")
    for it in advice["rows"] + advice["other_assumptions"]:
        gains = f"{it['jct_change']:+.0%}", percent_range(it["jct_changes"]), f"{it['gpu_hours_freed']:,.0f}"
        hours = [f"{it[name] / 3600:.1f}" for name in ("mean_jct_s", "multi_gpu_wait_s")]
        row(it["name"], *(["", "", ""] if it["sharing"] == "today" else gains), *hours, it["gpus_handed_over"] or "")
    print(advice["headline"])
    print(f"The stretches have {advice['replayed_jobs']:,} jobs and {advice['rows'][0]['gpu_hours']:,.0f} GPU-hours.")
    print(f"{advice['jobs']:,} jobs, {PHILLY_GPUS} GPUs: {wall_s:.0f} s, {cpu_s:.0f} s of CPU, {megabytes:.0f} MB")


def write_history(path, count, gpus, load):
    """A tenth of the jobs have 4 or 8 GPUs, so the mean job has 1.5."""
    draw, lines = random.Random(0), ["timestamp,duration,num_gpus"]
    for number in range(count):
        submit_s = 1_700_000_000 + round(number * 1.5 * 3000 / gpus / load)
        lines.append(f"{submit_s},{draw.expovariate(1 / 3000) + 10:.0f},{draw.choice([1] * 18 + [4, 8])}")
    path.write_text("\n".join(lines))


def growth(count=300, gpus=32):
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


def error():
    site = site_of(read_history(PHILLY), Given(PHILLY_GPUS), ())
    setup, arrangements = Setup(site.model, site.gpus), [TODAY, ROUTED, Arrangement("pool", "half")]
    header("Jobs", "Mean JCT today, h", "Unchanged jobs", "One pool, half resizable")
    for name, stretches in (("Stretches", sample(site)), ("All", [Stretch(site.history)])):
        today, *others = Search(site, setup, stretches).replay(arrangements, "")
        row(name, f"{today.figures.mean_jct_s / 3600:.1f}", *(f"{jct_change(it, today):+.0%}" for it in others))


if __name__ == "__main__":
    for part in (philly, growth, error):
        if part.__name__ in (sys.argv[1:] or ["philly", "growth"]):
            if part is not growth and not PHILLY.exists():
                print(f"{part.__name__}: skipped, since it needs the traces in ../shared")
            else:
                part()
