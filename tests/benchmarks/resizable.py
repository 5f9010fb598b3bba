"""Whether more resizable jobs make a site slower: `python -m tests.benchmarks.resizable [STRETCHES]`.

Each stretch is 1,000 consecutive jobs of one virtual cluster in Philly's log, on as many GPUs as put the load at 0.75.
"""

import csv
import gzip
import math
import random
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from statistics import geometric_mean

from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.profiles import miso_curves
from slurm_miso.simulator.whole_site import Site, SiteJob, simulate_site
from tests.benchmarks.advise import PHILLY
from tests.benchmarks.scheduling import header, row
from tests.benchmarks.site import A100

JOBS, LOAD, LONGEST_S, MOST_GPUS_OF_A_JOB = 1000, 0.75, 3 * 86_400, 8
SIZES_OF_SITES, MOST_RATIO = range(16, 129), 1.03


def jobs_by_cluster():
    draw, workloads, clusters = random.Random(0), sorted(miso_curves()), defaultdict(list)
    with gzip.open(PHILLY, "rt") as log:
        records = sorted(csv.DictReader(log), key=lambda it: it["timestamp"])
    for record in records:
        gpus, duration_s = int(record["num_gpus"]), min(float(record["duration"]), LONGEST_S)
        if 1 <= gpus <= MOST_GPUS_OF_A_JOB and duration_s > 0:
            jobs, submit_s = clusters[record["cluster"]], datetime.fromisoformat(record["timestamp"] + "Z").timestamp()
            workload = draw.choice(workloads) if gpus == 1 else ""
            jobs.append(SiteJob(str(len(jobs)), submit_s, duration_s, gpus, max(2 * duration_s, 3600), workload))
    return clusters


def stretches():
    """Each one's name, GPUs and jobs, in a fixed random order."""
    found = []
    for cluster, jobs in jobs_by_cluster().items():
        for first in range(0, len(jobs) - JOBS + 1, JOBS):
            some = jobs[first : first + JOBS]
            busy_gpus = sum(job.gpus * job.duration_s for job in some) / (some[-1].submit_s - some[0].submit_s)
            if (gpus := 4 * math.ceil(busy_gpus / LOAD / 4)) in SIZES_OF_SITES:
                found.append((f"{cluster} from {first}", gpus, some))
    return random.Random(0).sample(found, len(found))


def replay(stretch):
    _, gpus, jobs = stretch
    setup = Setup(A100, gpus)
    sites = Site(setup, "backfill"), *(Site(setup, resizable=it) for it in ("none", "half", "all"))
    return [simulate_site(site, jobs).figures for site in sites]


def main(count=24):
    chosen, ratios = stretches()[:count], []
    header("Stretch", "GPUs", "`backfill`", "`none`", "`half`", "`all`", "`half` ÷ `none`", "`all` ÷ `half`")
    with ProcessPoolExecutor() as workers:
        for (name, gpus, _), runs in zip(chosen, workers.map(replay, chosen), strict=True):
            _, none_s, half_s, all_s = (run.mean_jct_s for run in runs)
            ratios.append((half_s / none_s, all_s / half_s))
            cells = (f"{run.mean_jct_s:,.0f} / {run.large_wait_s:,.0f}" for run in runs)
            row(name, gpus, *cells, *(f"{ratio:.2f}" for ratio in ratios[-1]))
    means = " and ".join(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    slower = sum(max(pair) > MOST_RATIO for pair in ratios)
    print(f"The ratios' geometric means are {means}. One is above {MOST_RATIO} on {slower} of {len(ratios)} stretches.")


if __name__ == "__main__":
    if PHILLY.exists():
        main(*map(int, sys.argv[1:]))
    else:
        print("skipped, since it needs the traces in ../shared")
