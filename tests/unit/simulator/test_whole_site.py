"""A whole site in the simulator: Slurm's queue, the leases and the command."""

import json
import os
import random
import signal
from collections import defaultdict
from dataclasses import replace
from itertools import combinations

import pytest

from slurm_miso import catalogue
from slurm_miso.errors import MisoError
from slurm_miso.model.plan import Rules
from slurm_miso.simulator import engine
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.profiles import miso_curves
from slurm_miso.simulator.whole_site import Site, SiteJob, simulate_site
from slurm_miso.simulator.whole_site.node_use import Resources
from tests.benchmarks import site as benchmark
from tests.helpers import SHARED, miso

A100 = catalogue.gpu_model("A100-40GB")
HEADER = "job_id,submit_s,duration_s,gpus,limit_s,workload\n"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the site traces, in ../shared")


def random_jobs(seed, count=50, limits=True):
    draw, jobs, now_s = random.Random(seed), [], 0.0
    for number in range(count):
        now_s += draw.choice([0, 5, 200, 900])
        gpus, duration_s = draw.choice([1] * 8 + [2, 3, 4, 8]), draw.choice([20, 600, 2000, 9000])
        workload = draw.choice(sorted(miso_curves())) if gpus == 1 and number % 9 else ""
        jobs.append(SiteJob(str(number), now_s, duration_s, gpus, 2 * duration_s if limits else None, workload))
    return jobs


@pytest.mark.parametrize("seed", range(2))
def test_more_resizable_jobs_are_not_crowded_out_by_a_large_one(seed):
    draw, workloads = random.Random(seed), sorted(miso_curves())
    jobs = [SiteJob(str(n), 150 * n, draw.uniform(3000, 9000), 1, 20_000, draw.choice(workloads)) for n in range(30)]
    jobs.append(SiteJob("large", 2000, 30_000, 4, 60_000))
    sites = (Site(Setup(A100, 8), resizable=it) for it in ("none", "half", "all"))
    none_s, half_s, all_s = (simulate_site(site, jobs).figures.mean_jct_s for site in sites)
    assert all_s < half_s < none_s


@pytest.mark.parametrize("resizable", ["none", "all"])
def test_where_cpus_allow_one_job_at_a_time_the_shortest_limit_goes_first(resizable):
    lengths_s = [1000, 9000, 3000, 300]
    jobs = [SiteJob(str(n), n, it, 1, 2 * it, "bert_8", needs=Resources(8)) for n, it in enumerate(lengths_s)]
    setup = Setup(A100, 1, rules=Rules(max_wait_s=10**6, max_restarts=0))
    site = Site(setup, sharing="split", dedicated=1, resizable=resizable, gpus_per_node=1, node_size=Resources(8))
    started_s = starts(site, jobs)
    assert sorted(started_s, key=started_s.get) == ["0", "3", "2", "1"]


def test_sharing_plans_among_events_changes_little(monkeypatch):
    site, jobs = (
        Site(Setup(A100, 8)),
        [replace(job, submit_s=job.submit_s / 4) for job in random_jobs(0) if job.workload],
    )
    shared = simulate_site(site, jobs).figures.mean_jct_s
    monkeypatch.setattr(engine, "PLAN_GAP_SHARE", 0)
    assert shared == pytest.approx(simulate_site(site, jobs).figures.mean_jct_s, rel=0.02)


def starts(site, jobs):
    return {it.job_id: it.start_s for it in reversed(simulate_site(site, jobs).segments)}


def test_a_job_is_backfilled_only_if_it_does_not_delay_the_first():
    jobs = [
        SiteJob("running", 0, 100, 3, 100),
        SiteJob("first", 1, 100, 4, 100),
        SiteJob("long", 2, 10, 1, 500),
        SiteJob("short", 3, 50, 1, 50),
    ]
    assert starts(Site(Setup(A100, 4), "backfill"), jobs) == {"running": 0, "short": 3, "first": 100, "long": 200}


@pytest.mark.parametrize(
    ("seed", "site", "limits"),
    [
        (0, Site(Setup(A100, 8), resizable="half"), True),
        (1, Site(Setup(A100, 8), resizable="all"), True),
        (2, Site(Setup(A100, 8), resizable="none"), True),
        (3, Site(Setup(A100, 10), resizable="half", dedicated=1), False),
        (4, Site(Setup(A100, 10), "split", "half", dedicated=2), True),
        (5, Site(Setup(A100, 8, rules=Rules(max_load=0.3, max_restarts=2))), True),
        (6, Site(Setup(A100, 8), resizable="half", policy="whole"), True),
    ],
)
def test_every_job_gets_its_work_done_on_gpus_of_its_own(seed, site, limits):
    jobs, finished = random_jobs(seed, limits=limits), []
    schedule = simulate_site(site, jobs, lambda: finished.append(1))
    on_gpu, work_s = defaultdict(list), defaultdict(float)
    for it in schedule.segments:
        on_gpu[it.place.gpu].append(it)
        work_s[it.job_id] += (it.end_s - it.start_s) * it.speed
    for one, other in (pair for segments in on_gpu.values() for pair in combinations(segments, 2)):
        is_apart = min(one.end_s, other.end_s) - max(one.start_s, other.start_s) < 1e-6
        assert is_apart or not one.place.slots(A100) & other.place.slots(A100)
    assert work_s == pytest.approx({job.id: job.duration_s * job.gpus for job in jobs}, rel=1e-6)
    assert not any(schedule.restarts.get(job.id) for at, job in enumerate(jobs) if not site.is_resizable(job, at))
    assert len(finished) == len(jobs)


@pytest.mark.parametrize("resizable", ["none", "all"])
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(resizable):
    stream = [SiteJob(str(at), 150.0 * at, 1500, 1, 2000, "resnet_64") for at in range(150)]
    jobs = [*stream, SiteJob("large", 1000, 100, 4, 100)]
    longest_earlier_s = 2000 * 1.25 * 7 / 3  # the limit of a job that was ahead of it, on half a GPU
    assert starts(Site(Setup(A100, 4), resizable=resizable), jobs)["large"] < 1000 + longest_earlier_s + Rules().lease_s


def test_nor_a_stream_of_large_jobs_a_small_one():
    stream = [SiteJob(str(at), 50.0 * at, 100, 4, 100) for at in range(100)]
    jobs = [*stream, SiteJob("small", 120, 500, 1, 1000, "resnet_64")]
    assert starts(Site(Setup(A100, 4)), jobs)["small"] == 300


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dedicated": 9}, "the site has 8"),
        ({"sharing": "split"}, "no GPU is dedicated"),
        ({"dedicated": 1}, "needs 8 whole GPUs"),
    ],
)
def test_a_site_that_cannot_run_a_job_says_so(changes, message):
    jobs = [SiteJob("0", 0, 10, 1, 20, "bert_8"), SiteJob("1", 0, 10, 8, 20)]
    with pytest.raises(MisoError, match=message):
        simulate_site(replace(Site(Setup(A100, 8)), **changes), jobs)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("1,0,5,0,9,", ["--pool"], "line 3"),
        ("1,0,5,2,soon,", ["--pool"], "line 3"),
        ("1,0,5,1,9,bert_9", ["--pool"], "not in the profiles"),
        ("", ["--resizable=half"], "is for a whole site"),
        ("", ["--pool", "--policy=backfill"], "whole GPUs only"),
        ("", ["--pool", "--policy=deepboot"], "one MIG policy"),
    ],
)
def test_a_mistake_gets_one_message(row, options, message, tmp_path):
    (tmp_path / "site.csv").write_text(f"{HEADER}0,0,10,1,20,bert_8\n{row}\n")
    done = miso("simulate", "--trace", tmp_path / "site.csv", "--gpus=4", *options)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


@needs_shared
def test_the_commands_schedule_passes_the_audit(tmp_path):
    lines = (SHARED / "data/sites/large-jobs.csv").read_text().splitlines(keepends=True)
    (tmp_path / "site.csv").write_text("".join(lines[:200]))
    options = "--gpus=56", "--resizable=half", "--pool", "--out", tmp_path, "--json"
    figures = json.loads(miso("simulate", "--trace", tmp_path / "site.csv", *options).stdout)
    audited = benchmark.audit(tmp_path / "site.csv", tmp_path, 56, "half")
    assert audited == pytest.approx({name: figures[name] for name in audited}, abs=0.01)


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="with one core, the work is done in this process")
def test_a_worker_that_dies_ends_the_comparison():
    with pytest.raises(MisoError, match="a simulation's process"):
        list(on_all_cores(die, [1, 2]))
