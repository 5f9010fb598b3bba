"""CPUs and RAM on a simulated site."""

import random
from dataclasses import replace

import pytest

from slurm_miso import catalogue
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.whole_site import Site, SiteJob, simulate_site
from slurm_miso.simulator.whole_site.node_use import Resources
from tests.unit.simulator.test_routed_site import A100, SITE, TODAY, on_slices, sweep
from tests.unit.simulator.test_whole_site import random_jobs, starts

NODE = Resources(32, 1000)


def test_a_job_waits_for_cpus_beside_a_free_gpu_and_backfill_leaves_them_to_it():
    jobs = [
        SiteJob("running", 0, 100, 1, 100, needs=Resources(20)),
        SiteJob("first", 1, 100, 1, 100, needs=Resources(24)),
        SiteJob("in its way", 2, 10, 1, 500, needs=Resources(10)),
        SiteJob("beside it", 3, 400, 1, 500, needs=Resources(8)),
    ]
    found = starts(replace(TODAY, node_size=NODE), jobs)
    assert found == {"running": 0, "beside it": 3, "first": 100, "in its way": 200}


@pytest.mark.parametrize("needs", [Resources(8, 1), Resources(1, 250)])
def test_routing_does_nothing_where_a_node_holds_no_more_jobs_than_gpus(needs):
    jobs = [replace(job, needs=needs) for job in sweep("mobilenet_64")]
    assert not on_slices(simulate_site(replace(SITE, node_size=NODE), jobs))
    assert on_slices(simulate_site(replace(SITE, node_size=NODE.plus(NODE)), jobs))


@pytest.mark.parametrize(
    "site",
    [
        Site(Setup(A100, 8), resizable="half"),
        Site(Setup(A100, 8), resizable="all"),
        Site(Setup(A100, 10), "split", "half", dedicated=2),
        Site(Setup(A100, 8), resizable="none", routes=True),
    ],
)
def test_no_node_gives_out_more_than_it_has(site):
    draw = random.Random(1)
    jobs = {
        job.id: replace(job, needs=Resources(draw.choice([1, 4, 8, 32]), draw.choice([10, 300])), kind=job.workload[:1])
        for job in random_jobs(2, 80)
    }
    segments = simulate_site(replace(site, node_size=NODE), list(jobs.values())).segments
    assert {it.job_id for it in segments} == set(jobs)
    for one in segments:
        at_s = one.start_s + 1e-6
        there = {it.job_id for it in segments if it.place.node == one.place.node and it.start_s <= at_s < it.end_s}
        assert NODE.holds(Resources(*map(sum, zip(*(jobs[it].needs for it in there), strict=True))))


def test_jobs_that_have_waited_long_and_each_need_all_of_a_nodes_ram_run_in_turn():
    first = SiteJob("first", 0, 40_000, 2, 40_000)
    hungry = [SiteJob(str(it), 1, 100, 1, it, "mobilenet_64", needs=Resources(1, 1000)) for it in (6000, 3600)]
    site = Site(Setup(catalogue.gpu_model("A30"), 2), resizable="none", gpus_per_node=2, node_size=NODE)
    assert len(set(starts(site, [first, *hungry]).values())) == 3
