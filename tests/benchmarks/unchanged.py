"""The figures of docs/routing.md: `python -m tests.benchmarks.unchanged [sites] [stretches] [--seeds N]`.

`sites` runs `slurm-miso simulate --pool --route` on the traces in ../shared/data/sites/unchanged, with each seed of
the noise. `stretches` does the same on other parts of Philly's log. An independent program audits every schedule.
"""

import argparse
import csv
import gzip
import math
import random
import subprocess
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import geometric_mean, mean

from slurm_miso import assets
from slurm_miso.policies.speed.profiles import miso_curves
from tests.benchmarks.scheduling import header, row
from tests.benchmarks.site import GPUS, audit
from tests.helpers import MISO, SHARED

SKETCH_S = {"small-jobs": 13_888, "mixed": 16_748, "large-jobs": 209_172}  # mean JCT, from an independent sketch
STRETCHES = (  # the virtual cluster, the first day, and the days
    ("6214e9", "2017-10-02", 3),
    ("6214e9", "2017-12-04", 7),
    ("6c71a0", "2017-11-06", 14),
    ("11cb48", "2017-11-06", 14),
    ("b436b2", "2017-10-16", 5),
    ("0e4a51", "2017-11-06", 28),
)
MOST_JCT, MOST_SLOWED, MOST_RERUN = 1.03, 0.02, 0.002  # on each site
DAY_S, LOAD = 86400, 0.75


def audited_run(trace, gpus, *how):
    with tempfile.TemporaryDirectory() as out:
        command = *MISO, "simulate", f"--trace={trace}", f"--gpus={gpus}", *how, f"--out={out}"
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return audit(trace, Path(out), gpus, "routed")


def compare(name, trace, gpus, seeds):
    """Prints a row for each seed, and returns the mean JCT and the ratio of the large jobs' waits."""
    today = audited_run(trace, gpus, "--policy=backfill")
    runs = []
    for seed in range(seeds):
        found = audited_run(trace, gpus, "--pool", "--route", f"--seed={seed}")
        ratio = found["mean_jct_s"] / today["mean_jct_s"]
        waits = max(1, found["large_wait_s"]) / max(1, today["large_wait_s"])
        is_met = ratio <= MOST_JCT and found["slowed"] <= MOST_SLOWED and found["rerun"] <= MOST_RERUN
        times = f"{today['mean_jct_s']:,.0f}", f"{found['mean_jct_s']:,.0f}", f"{ratio:.3f}", f"{waits:.2f}"
        shares = f"{found['sliced']:.0%}", f"{found['slowed']:.1%}", f"{found['rerun']:.2%}"
        row(name, gpus, seed, *times, *shares, "met" if is_met else "MISSED")
        runs.append((found["mean_jct_s"], waits))
    return [mean(column) for column in zip(*runs, strict=True)]


def table_header():
    times = "`backfill`", "Routed", "Ratio", "Ratio of large jobs' waits"
    header("Trace", "GPUs", "Seed", *times, "On slices", "Slowed", "Run again", "Targets")


def sites(seeds):
    table_header()
    found = {name: compare(name, SHARED / f"data/sites/unchanged/{name}.csv", GPUS[name], seeds) for name in GPUS}
    to_sketch = geometric_mean(jct_s / SKETCH_S[name] for name, (jct_s, _) in found.items())
    waits = geometric_mean(ratio for _, ratio in found.values())
    print(f"Geometric means: JCT / sketch {to_sketch:.3f} (at most 1.05), large jobs' waits {waits:.2f} (at most 1.1)")


def stretches(seeds):
    table_header()
    with gzip.open(SHARED / "data/traces/philly/philly.csv.gz", "rt") as file, tempfile.TemporaryDirectory() as out:
        log, trace, waits = list(csv.DictReader(file)), Path(out, "site.csv"), []
        for cluster, first_day, days in STRETCHES:
            jobs = stretch(log, cluster, first_day, days)
            gpus = 4 * round(sum(duration_s * gpus for _, duration_s, gpus in jobs) / (days * DAY_S) / LOAD / 4)
            write_trace(trace, jobs, random.Random(f"{cluster} {first_day}"))
            waits.append(compare(f"{cluster}, {first_day}, {len(jobs):,} jobs", trace, max(8, gpus), seeds)[1])
    print(f"Geometric mean of the large jobs' waits: {geometric_mean(waits):.2f} (at most 1.1)")


def stretch(log, cluster, first_day, days):
    jobs = []
    for job in log:
        submit_s = (datetime.fromisoformat(job["timestamp"]) - datetime.fromisoformat(first_day)).total_seconds()
        if job["cluster"] == cluster and 0 <= submit_s < days * DAY_S and int(job["num_gpus"]) in (1, 2, 3, 4, 8):
            jobs.append((submit_s, min(max(1.0, float(job["duration"])), 3 * DAY_S), int(job["num_gpus"])))
    return sorted(jobs)


def write_trace(path, jobs, draw):
    """Makes up limits, kinds and workloads by the rules that made the three sites' traces."""
    with (assets.DATA / "miso/jobs.csv").open() as file:
        workloads = [job["workload"] for job in csv.DictReader(file)]
    kinds, kind, last_s = [], 0, -math.inf
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["job_id", "submit_s", "duration_s", "gpus", "limit_s", "workload", "kind"])
        for number, (submit_s, duration_s, gpus) in enumerate(jobs):
            made_up = "", ""
            if gpus == 1:
                if submit_s - last_s > 60:
                    if kinds and draw.random() < 0.7:
                        kind = draw.randrange(max(0, len(kinds) - 30), len(kinds))
                    else:
                        kind = len(kinds)
                        kinds.append(workloads_of_a_kind(draw.choice(workloads), draw))
                made_up, last_s = (draw.choice(kinds[kind]), f"k{kind}"), submit_s
            writer.writerow([number, submit_s, duration_s, gpus, max(2 * duration_s, 3600), *made_up])


def workloads_of_a_kind(workload, draw):
    """One kind in five sweeps over all the batch sizes of its model."""
    if draw.random() >= 0.2:
        return [workload]
    return [name for name in miso_curves() if name.partition("_")[0] == workload.partition("_")[0]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for part in (sites, stretches):
        if part.__name__ in arguments.parts or not arguments.parts:
            if SHARED.is_dir():
                part(arguments.seeds)
            else:
                print(f"{part.__name__}: skipped, since it needs the traces in ../shared")
