"""`simulate --pool --route`: jobs that all ask for whole GPUs."""

import csv
import json
import random
from dataclasses import replace

import pytest

from slurm_miso import catalogue
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.whole_site import Site, SiteJob, simulate_site
from tests.benchmarks import unchanged
from tests.helpers import SHARED, miso

A100 = catalogue.gpu_model("A100-40GB")
SITE = Site(Setup(A100, 4), resizable="none", routes=True)
TODAY = Site(Setup(A100, 4), "backfill")


def sweep(workload, count=40, first=0):
    return [SiteJob(str(at), at, 1000, 1, 3600, workload, kind="sweep") for at in range(first, first + count)]


def on_slices(schedule):
    return [it for it in schedule.segments if it.place.profile != A100.whole.name]


def test_a_sweep_of_light_jobs_ends_sooner_after_five_have_been_watched():
    jobs = sweep("mobilenet_64")
    routed = simulate_site(SITE, jobs)
    assert routed.figures.mean_jct_s < 0.75 * simulate_site(TODAY, jobs).figures.mean_jct_s
    first = min(on_slices(routed), key=lambda it: it.start_s)
    assert first.place.profile == "4g.20gb" and first.start_s >= 1300
    assert (routed.routing.slowed, routed.routing.rerun, routed.figures.restarts_per_job) == (0, 0, 0)


def test_later_jobs_do_not_pass_the_one_that_tries_a_smaller_size():
    schedule = simulate_site(SITE, sweep("mobilenet_64"))
    assert sum(it.place.profile == "1g.5gb" for it in schedule.segments) > 10


def test_a_sweep_that_a_slice_slows_is_only_tried():
    assert 1 <= len(on_slices(simulate_site(SITE, sweep("transformer_128")))) <= 4


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param([replace(job, kind=job.id) for job in sweep("mobilenet_64")], id="no two are of one kind"),
        pytest.param([replace(job, submit_s=500 * job.submit_s) for job in sweep("mobilenet_64")], id="none waits"),
    ],
)
def test_jobs_that_get_no_slice_have_the_schedule_of_plain_slurm(jobs):
    assert simulate_site(SITE, jobs).segments == simulate_site(TODAY, jobs).segments


def test_the_router_cannot_tell_a_job_that_will_not_fit_and_it_is_run_again():
    jobs = [*sweep("mobilenet_64", 60), SiteJob("large", 4500, 1000, 1, 3600, "cyclegan_4", kind="sweep")]
    routed = simulate_site(SITE, jobs)
    failed, again = (it for it in routed.segments if it.job_id == "large")
    assert failed.has_failed and failed.end_s - failed.start_s == pytest.approx(60)
    assert (again.place.profile, again.end_s - again.start_s) == (A100.whole.name, pytest.approx(1000))
    assert max(it.start_s for it in on_slices(routed)) <= failed.end_s and routed.routing.rerun == 1 / 61


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the auditor, in ../shared")
def test_the_auditor_accepts_a_random_site_and_gives_the_same_figures(tmp_path):
    draw, trace = random.Random(3), tmp_path / "site.csv"
    jobs = [
        (40 * at + 100 * (at // 30), draw.choice([90, 900, 4000]), draw.choice([1] * 14 + [4])) for at in range(120)
    ]
    unchanged.write_trace(trace, jobs, draw)
    done = miso("simulate", "--trace", trace, "--gpus=8", "--pool", "--route", "--out", tmp_path, "--json")
    ours, audited = json.loads(done.stdout), unchanged.audit(trace, tmp_path, 8, "routed")
    assert ours["sliced"] > 0
    for name in ("mean_jct_s", "large_wait_s", "sliced", "slowed", "rerun"):
        assert ours[name] == pytest.approx(audited[name])
    with (tmp_path / "jobs.csv").open() as file:
        assert len(list(csv.DictReader(file))) == len(jobs)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "--route needs --pool"),
        (["--policy=backfill"], "--route needs --pool"),
        (["--pool", "--resizable=all"], "no job is resizable"),
        (["--pool", "--policy=whole"], "under the policy adaptive"),
    ],
)
def test_what_cannot_be_routed_is_refused(tmp_path, options, words):
    (tmp_path / "site.csv").write_text("job_id,submit_s,duration_s,gpus,workload\n0,0,100,1,gnn_64\n")
    done = miso("simulate", "--trace", tmp_path / "site.csv", "--gpus=4", "--route", *options)
    assert done.returncode and words in done.stderr


def test_without_a_rate_of_work_only_a_low_use_of_the_gpu_gets_a_slice():
    def sliced(use):
        jobs = [replace(job, use=use, peak_mib=2000) for job in sweep("mobilenet_64")]
        return len(on_slices(simulate_site(replace(SITE, gives_work_rate=False), jobs)))

    assert sliced(0.9) == 0 and sliced(0.1) > 20


def test_a_job_that_fails_anyway_is_run_again_and_ends_the_routing_of_its_kind():
    jobs = [replace(job, fails=job.id == "20") for job in sweep("mobilenet_64", 120)]
    routed = simulate_site(SITE, jobs)
    failed, again = (it for it in routed.segments if it.job_id == "20")
    assert failed.has_failed and again.place.profile == A100.whole.name
    assert max(it.start_s for it in on_slices(routed)) <= failed.end_s


def test_a_kind_that_was_watched_earlier_gets_a_slice_at_once():
    site = replace(SITE, watched=sweep("mobilenet_64", 5, first=100))
    assert min(it.start_s for it in on_slices(simulate_site(site, sweep("mobilenet_64")))) <= 1000
