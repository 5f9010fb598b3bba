from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from slurm_miso.simulator.published.deepboot.allocator import (
    TrainingJob,
    allocate,
    cheapest_loss,
    knapsack,
    restart_delay_s,
)
from slurm_miso.simulator.published.deepboot.replicas import Replicas
from slurm_miso.simulator.traces.scaling import Scaling
from tests.unit.simulator.published.support import ends, random_jobs, records, run

A = TrainingJob(np.array([1, 1.9, 2.7, 3.4, 3.6, 3.9]), 590, 1, (0, 0, 0, 0))
B = TrainingJob(np.array([1, 1.8, 2.4, 2.8]), 90, 2, (1, 1))
C = TrainingJob(np.array([1, 1.5]), 30, 0)
LINEAR = {"t": Scaling((1, 2, 3, 4), 1)}


@pytest.mark.parametrize(
    ("jobs", "room", "placed", "value"),
    [
        pytest.param([C, B, A], [4, 4], [(1, 1), B.holds, A.holds], 6.325, id="no inference, or it sleeps"),
        pytest.param([C, B, A], [4, 2], [(), B.holds, A.holds], 5.2, id="two protected replicas"),
        pytest.param([replace(C, age_s=0), B, A], [4, 4], [(), B.holds, (0, 0, 0, 0, 1, 1)], 5.57, id="C is new"),
        pytest.param([C], [4, 4], [(0, 0)], 1.125, id="C alone"),
    ],
)
def test_the_example(jobs, room, placed, value):
    assert allocate(jobs, room) == placed
    assert sum(job.values[len(nodes)] for job, nodes in zip(jobs, placed, strict=True)) == pytest.approx(value)


@pytest.mark.parametrize(("jobs", "asleep", "left"), [([C, B, A], 2, 0), ([C], 1, 1)])
def test_the_examples_sleeping_replicas(jobs, asleep, left):
    replicas = Replicas(2, protect_scale=1)
    for _ in range(asleep):
        replicas.finish(replicas.start("s", 1), 0)
    replicas.age(30)
    used = Counter(node for nodes in allocate(jobs, [4, 4]) for node in nodes)
    replicas.evict_beyond([4 - used[0], 4 - used[1]])
    assert len(replicas.asleep[1]) == left


def test_the_examples_two_requests_take_from_b_and_then_a():
    one, three = replace(C, holds=(1,)), replace(B, holds=(1, 1, 1))
    assert (cheapest_loss([one, three, A]), cheapest_loss([one, B, A]), cheapest_loss([C])) == (1, 2, None)


def test_the_knapsack_agrees_with_trying_everything():
    draw = np.random.default_rng(0)
    for _ in range(200):
        values = [np.append(0, draw.integers(0, 4, draw.integers(1, 5)) / 10) for _ in range(draw.integers(1, 5))]
        capacity = int(draw.integers(0, 9))
        best = min(
            (counts for counts in product(*(range(len(it)) for it in values)) if sum(counts) <= capacity),
            key=lambda it: (-round(sum(map(np.take, values, it)), 6), [count or 99 for count in it[::-1]]),
        )
        assert knapsack(values, capacity) == list(best)


def test_restart_delays():
    assert restart_delay_s(4, 2, 100, None) == 100
    assert [restart_delay_s(*it, 100, 5) for it in ((4, 2), (1, 4), (0, 2), (2, 2))] == [5, 76, 100, 100]


def test_a_job_doubles_at_each_minute_and_pays_for_it():
    done = run("deepboot", records((0, 1, 1000, "t")), 4, scalings=LINEAR, restart_s=10)
    assert [(it.start_s, len(it.placement.workers)) for it in done.log.segments] == [(0, 1), (60, 2), (120, 4)]
    assert ends(done) == [130 + np.ceil((1000 - 50 - 2 * 50) / 4)]


def test_a_request_takes_a_gpu_at_once_which_is_lent_again_after_its_protection():
    jobs = records((0, 1, 4000, "t"), (610, 1, 20, "infer-m-1"), (650, 1, 20, "infer-m-1"))
    done = run("deepboot", jobs, 4, scalings=LINEAR, restart_s=10, fast_restart_s=2)
    sizes = [(it.start_s, len(it.placement.workers)) for it in done.log.segments if it.job.number == 0]
    # The second request finds the replica warm, and its hit protects it until 670 + 45.
    assert (ends(done)[1:], sizes[-2:]) == ([635, 670], [(610, 3), (720, 4)])
    assert (done.figures()["mean_jct_s"], done.figures()["inference_mean_jct_s"]) == (ends(done)[0], 22.5)


@pytest.mark.parametrize(("scale", "second_end_s"), [(1, 15 + 30 + 15), (2, 15 + 60 + 15), (0, 35)])
def test_another_service_waits_out_the_protection(scale, second_end_s):
    jobs = records((0, 1, 10, "infer-m-1"), (20, 1, 10, "infer-m-2"))
    assert ends(run("deepboot", jobs, 1, protect_scale=scale)) == [15, second_end_s]


@pytest.mark.parametrize(("placer", "node", "kept"), [("lend", 0, 7), ("aryl", 1, 4), ("random", 0, 7)])
def test_the_placers(placer, node, kept):
    jobs = records((0, 1, 9000, "t"), (610, 1, 20, "infer-m-1"))
    done = run(f"deepboot:{placer}", jobs, 8, scalings={"t": Scaling(tuple(range(1, 9)), 1)})
    after = {it.job.number: it.placement.workers for it in done.log.segments if it.start_s == 610}
    assert (after[1], len(after[0])) == ((node,), kept)


@pytest.mark.parametrize("placer", ["lend", "aryl", "random"])
def test_on_another_trace_all_work_is_done_and_no_node_is_overfull(placer, tmp_path):
    requests = [(at_s + 7, 1, 5 + at_s % 400, f"infer-m-{at_s % 3}") for at_s in range(0, 6000, 37)]
    done = run(f"deepboot:{placer}", records(*sorted([*random_jobs(2, 15), *requests], key=lambda it: it[0])), 12)
    assert all(job.done_s >= job.work_s - 1e-6 for job in done.log.jobs)
    for at_s in {it.start_s for it in done.log.segments}:
        held = Counter(
            node for it in done.log.segments if it.start_s <= at_s < it.end_s for node in it.placement.workers
        )
        assert max(held.values()) <= 4
    done.write(tmp_path)
    times_s, allocated, *_ = np.loadtxt(tmp_path / "gpu_usage.csv", delimiter=",", skiprows=1).T
    assert np.diff(times_s) @ allocated[:-1] == sum(job.gpu_s for job in done.log.jobs)
