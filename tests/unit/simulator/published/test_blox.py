import json
import math
from collections import Counter
from itertools import islice
from statistics import mean

import pytest

from slurm_miso.simulator.published.blox.stages import PLACERS
from slurm_miso.simulator.traces.blox_stream import Stream
from slurm_miso.simulator.traces.scaling import Scaling
from tests.unit.simulator.published.support import ends, random_jobs, records, run

SIX = records((0, 2, 1500), (100, 4, 600), (200, 1, 1000), (650, 2, 300), (700, 1, 450), (1000, 1, 2000))


@pytest.mark.parametrize(
    ("orders", "admissions", "end_times", "jct_s", "responsiveness_s", "preemptions"),
    [
        ("fifo", "all 1.0 1.4", [1500, 2100, 3300, 2400, 2700, 4500], 2308.33, 1558.33, 0),
        ("las tiresias", "all", [3000, 1800, 2700, 1200, 2100, 3600], 1958.33, 508.33, 6),
        ("las", "1.0", [2700, 1200, 2700, 1500, 2100, 3600], 1858.33, 808.33, 4),
        ("las", "1.4", [2700, 1200, 2400, 1500, 1800, 3600], 1758.33, 758.33, 3),
        ("srtf", "all 1.4", [2400, 900, 2100, 1200, 1500, 3600], 1508.33, 608.33, 1),
        ("srtf", "1.0", [2400, 900, 2100, 1200, 1800, 3900], 1608.33, 708.33, 1),
    ],
)
def test_the_example(orders, admissions, end_times, jct_s, responsiveness_s, preemptions):
    for name in (f"blox:{order}/scattered/{it}" for order in orders.split() for it in admissions.split()):
        done = run(name, SIX, 4)
        means = [round(done.figures()[it], 2) for it in ("mean_jct_s", "mean_responsiveness_s")]
        assert (ends(done), *means, done.log.samples[-1].preemptions) == (
            end_times,
            jct_s,
            responsiveness_s,
            preemptions,
        )


def test_the_rounds_of_the_example():
    segments = run("blox:las", SIX, 4).log.segments
    rounds = (
        "".join(sorted(it.job.record.id for it in segments if it.start_s <= at < it.end_s))
        for at in range(0, 3600, 300)
    )
    assert " ".join(rounds) == "0 1 02 34 5 1 245 025 025 05 5 5"


def plain_rounds(jobs, gpus, key, factor):
    """The rules word for word, skipping no round."""
    served, end_times, admitted, running, now = [0] * len(jobs), {}, [], set(), 0
    while len(end_times) < len(jobs):
        for job in sorted(running):
            served[job] += 300
            if served[job] >= jobs[job][2]:
                end_times[job] = now
                running.remove(job)
                admitted.remove(job)
        while (job := len(admitted) + len(end_times)) < len(jobs) and jobs[job][0] <= now:
            if sum(jobs[it][1] for it in admitted) > factor * gpus:
                break
            admitted.append(job)
        order = sorted(admitted, key=lambda it: key(*jobs[it], served[it]))
        for position, job in enumerate(order):
            behind = [it for it in order[position + 1 :] if it in running]
            while behind and sum(jobs[it][1] for it in running | {job}) > gpus:
                running.remove(behind.pop())
            if sum(jobs[it][1] for it in running | {job}) > gpus:
                break
            running.add(job)
        now += 300
    return [end_times[job] for job in range(len(jobs))]


@pytest.mark.parametrize("factor", [math.inf, 1.2])
@pytest.mark.parametrize(
    ("order", "key"), [("fifo", lambda *it: it[0]), ("las", lambda *it: it[3]), ("srtf", lambda *it: it[2] - it[3])]
)
def test_it_agrees_with_its_plain_rules_on_other_traces(order, key, factor):
    for seed in range(8):
        jobs, gpus = random_jobs(seed), 8 + 4 * seed
        done = run(f"blox:{order}/scattered/{'all' if factor == math.inf else factor}", records(*jobs), gpus)
        assert ends(done) == plain_rounds(jobs, gpus, key, factor)


@pytest.mark.parametrize(
    ("name", "free", "gpus", "workers"),
    [
        ("scattered", [1, 0, 3], 3, [0, 2, 2]),
        ("consolidated", [4, 3, 2], 2, [2, 2]),
        ("consolidated", [4, 3, 1], 2, [1, 1]),
        ("consolidated", [3, 4, 2], 6, [1, 1, 1, 1, 2, 2]),
        ("consolidated", [1, 1, 1], 2, None),
    ],
)
def test_placement(name, free, gpus, workers):
    assert PLACERS[name](4)(free, gpus) == workers


def test_optimus_deals_out_spare_gpus_and_they_count():
    scalings = {"a": Scaling((1, 2, 2.5), 1)}
    assert ends(run("blox:optimus", records((0, 1, 3000, "a")), 4, scalings=scalings)) == [1200]


def test_a_starved_job_goes_first():
    short = [(at_s, 1, 100_000) for at_s in range(0, 5_000_000, 100_000)]
    done = run("blox:srtf", records((0, 1, 200_000), *short), 1, round_s=100_000)
    assert (done.log.jobs[0].start_s, done.log.jobs[0].end_s) == (3_600_000, 3_800_000)


def test_the_generator():
    jobs = list(islice(Stream(6), 20_000))
    assert jobs[-1].submit_s / len(jobs) == pytest.approx(600, rel=0.03)
    assert mean(job.duration_s > 60_000 for job in jobs) == pytest.approx(0.2, abs=0.01)
    shares = {gpus: count / len(jobs) for gpus, count in Counter(job.gpus for job in jobs).items()}
    assert shares == pytest.approx({1: 0.7, 2: 0.1, 4: 0.15, 8: 0.05}, abs=0.01)
    logged = records((0, 32, 4000), (0, 1, 60), (0, 2, 5000))
    kept = islice(Stream(6, logged=logged, keep_durations=True, multi_gpu=True), 3)
    assert [(it.gpus, it.duration_s) for it in kept] == [(16, 4000), (2, 5000), (16, 4000)]


def test_the_window_of_an_endless_stream_and_the_five_outputs(tmp_path):
    done = run("blox:las", Stream(4, small=True), 32, tracked=range(20, 41))
    done.write(tmp_path)
    files = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert list(files["job_stats"]) == list(files["run_time_stats"]) == [str(it) for it in range(20, 41)]
    assert mean(end - submit for submit, end in files["job_stats"].values()) == pytest.approx(
        files["summary"]["mean_jct_s"]
    )
    waits = [at - submit for submit, at in files["responsiveness"].values()]
    assert mean(waits) == pytest.approx(files["summary"]["mean_responsiveness_s"])
    rounds, last_s = [int(it) for it in files["cluster_stats"]], max(end for _, end in files["job_stats"].values())
    assert rounds == list(range(rounds[0], int(last_s) + 1, 300)) and len(done.log.jobs) > 41
    assert sum(it["num_preemptions"] for it in files["custom_metrics"].values()) == done.log.samples[-1].preemptions > 0
