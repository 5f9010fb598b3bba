"""The site tables of docs/simulator.md: `python -m tests.benchmarks.site [pool] [growth] [philly] [plan]`.

`pool` runs `slurm-miso simulate` on the site traces in ../shared, and audits each schedule. `growth` times ten times
the jobs in overload, `philly` all of Philly's log, and `plan` the pool's planner on 1,000 GPUs.
"""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from slurm_miso import catalogue
from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Rules
from slurm_miso.model.pool import LeaseTerm, Lender, Pool, WholeGpuJob
from slurm_miso.model.snapshot import Floor, Gpu, Job, Snapshot
from slurm_miso.policies import make_policy
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.policies.validation import call_policy, validate
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.profiles import miso_curves
from slurm_miso.simulator.whole_site import Site, SiteJob, simulate_site, site_jobs
from slurm_miso.simulator.workload import read_workload
from tests.benchmarks.scheduling import header, row
from tests.benchmarks.side_by_side import side_by_side
from tests.helpers import MISO, SHARED

A100 = catalogue.gpu_model("A100-40GB")
GPUS = {"small-jobs": 40, "mixed": 60, "large-jobs": 56}
SKETCH = {  # mean JCT in a pool, from an independent sketch that knows true curves and ignores the slices' positions
    "small-jobs": {"none": 11_394, "half": 7_848, "all": 6_479},
    "mixed": {"none": 16_179, "half": 12_432, "all": 12_253},
    "large-jobs": {"none": 179_156, "half": 168_200, "all": 161_106},
}
MOST_RATIO, MOST_RESTARTS = 1.05, 3


def audit(trace, directory, gpus, resizable):
    command = sys.executable, SHARED / "tools/audit-site", trace, directory / "segments.csv", str(gpus), resizable
    return json.loads(subprocess.check_output(command))


def audited_run(trace, gpus, resizable, how):
    """The auditor's figures, and the run's CPU seconds and peak megabytes."""
    with tempfile.TemporaryDirectory() as out:
        options = f"--trace={trace}", f"--gpus={gpus}", f"--resizable={resizable}", how, f"--out={out}"
        run = subprocess.Popen([*MISO, "simulate", *options], stdout=subprocess.DEVNULL)
        _, run.returncode, usage = os.wait4(run.pid, 0)
        assert not run.returncode
        return audit(trace, Path(out), gpus, resizable), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def pool():
    titles = (
        "Mean JCT",
        "÷ `backfill`",
        "÷ sketch",
        "Large jobs' wait",
        "Restarts a job",
        "CPU",
        "Peak",
    )
    header("Trace", "Run", *titles, "Targets")
    for name, gpus in GPUS.items():
        trace = SHARED / f"data/sites/{name}.csv"
        today, *_ = audited_run(trace, gpus, "none", "--policy=backfill")
        row(name, "`backfill`", f"{today['mean_jct_s']:,.0f}", 1, "", f"{today['large_wait_s']:,.0f}", *[""] * 4)
        for resizable, sketch_s in SKETCH[name].items():
            found, cpu_s, megabytes = audited_run(trace, gpus, resizable, "--pool")
            jct_s, wait_s, restarts = found["mean_jct_s"], found["large_wait_s"], found["restarts_per_job"]
            is_met = max(jct_s / sketch_s, wait_s / today["large_wait_s"]) <= MOST_RATIO and restarts <= MOST_RESTARTS
            ratios = f"{jct_s / today['mean_jct_s']:.2f}", f"{jct_s / sketch_s:.3f}"
            figures = f"{jct_s:,.0f}", *ratios, f"{wait_s:,.0f}", f"{restarts:.2f}"
            row(
                name,
                f"pool, `{resizable}`",
                *figures,
                f"{cpu_s:.0f} s",
                f"{megabytes:.0f} MB",
                "met" if is_met else "MISSED",
            )


def cpu_s_of(call, *arguments):
    began_s = time.process_time()
    call(*arguments)
    return time.process_time() - began_s


def overload(count):
    """Three times the work that 16 GPUs can do."""
    draw, workloads, jobs = random.Random(0), sorted(miso_curves()), []
    for number in range(count):
        gpus, duration_s = draw.choice([1] * 18 + [4, 8]), draw.expovariate(1 / 3000) + 10
        workload = draw.choice(workloads) if gpus == 1 else ""
        jobs.append(SiteJob(str(number), number * 1.5 * 3000 / 48, duration_s, gpus, 2 * duration_s, workload))
    return jobs


def overload_cpu_s(count):
    return cpu_s_of(simulate_site, Site(Setup(A100, 16), resizable="half"), overload(count))


def growth():
    runs_s, many_s = side_by_side(partial(overload_cpu_s, 1000), partial(overload_cpu_s, 10_000))
    few_s = statistics.fmean(runs_s)
    print(f"in overload: 1,000 jobs in {few_s:.1f} s, and 10,000 in {many_s / few_s:.1f} times as long")


def philly(gpus=640):
    setup, jobs = site_jobs(read_workload(SHARED / "data/traces/philly/philly.csv.gz"), Setup(A100, gpus))
    cpu_s = cpu_s_of(simulate_site, Site(setup, resizable="half"), jobs)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(jobs):,} jobs on {gpus} GPUs, in one pool, half resizable: {cpu_s:.0f} s, {megabytes:.0f} MB")


def large_pool():
    """Every GPU is borrowed and full, and 10,000 MIG jobs and 500 whole-GPU jobs wait."""
    draw, now_s, nodes = random.Random(0), 10_000.0, [f"n{number}" for number in range(250)]
    layout = ("2g.10gb", 0), ("2g.10gb", 2), ("1g.5gb", 4), ("1g.5gb", 5), ("1g.5gb", 6)
    gpus = [Gpu(node, at, A100, lease=LeaseTerm(now_s + draw.uniform(2000, 3600))) for node in nodes for at in range(4)]
    places = [*(Place(*gpu.id, *slot) for gpu in gpus for slot in layout), *[None] * 10_000]
    jobs = []
    for number, place in enumerate(places):
        limit_s, resizable = draw.choice([600, 3600, 14_400, 86_400]), number % 2 == 0
        facts = {"started": bool(place), "limit_s": limit_s, "ends_by_s": place and now_s + 1800}
        jobs.append(Job(str(number), number / 2, Floor(), place, resizable, resizable or not place, **facts))
    waiting = [WholeGpuJob(f"w{at}", 2000 + 10 * at, draw.choice([1, 2, 4]), limit_s=3600) for at in range(500)]
    lenders = tuple(Lender(node, A100, 0) for node in nodes)
    return Snapshot(now_s, tuple(gpus), tuple(jobs), pool=Pool(lenders, tuple(waiting), notice_s=300))


def plan():
    def checked(policy, snapshot):
        validate(snapshot, call_policy(policy, snapshot, {}))

    pooled = large_pool()
    dedicated = replace(pooled, gpus=tuple(replace(gpu, lease=None) for gpu in pooled.gpus), pool=None)
    for title, snapshot in (("dedicated", dedicated), ("borrowed", pooled)):
        policy = make_policy("adaptive", Rules(), Prior(miso_curves().values()))
        seconds = statistics.median(cpu_s_of(checked, policy, snapshot) for _ in range(5))
        print(f"a plan for 1,000 {title} GPUs and 15,000 jobs: {seconds:.2f} s of CPU")


if __name__ == "__main__":
    for part in (pool, growth, philly, plan):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            if part in (pool, philly) and not SHARED.is_dir():
                print(f"{part.__name__}: skipped, since it needs the traces in ../shared")
            else:
                part()
