import csv
import json
from collections import Counter

import pytest

from slurm_miso import assets
from slurm_miso.simulator.published.tiresias import SCHEDULES
from slurm_miso.simulator.published.tiresias.distribution import Distribution, distribution_of
from slurm_miso.simulator.published.tiresias.network import TENSORS
from slurm_miso.simulator.workload import read_workload
from tests.helpers import miso
from tests.unit.simulator.published.plain_dlas import plain_dlas
from tests.unit.simulator.published.support import ends, random_jobs, records, run

DATA = assets.DATA / "tiresias"
SIXTY = read_workload(DATA / "60_job.csv").records
SIX = records((0, 8, 2000), (100, 4, 3000), (200, 2, 5000), (900, 8, 300), (1500, 1, 9000), (2500, 4, 700))


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


# The original's figures for these two on 8 and 16 GPUs come from its defects.
EXACT = [
    it
    for it in table(DATA / "expected.csv")
    if it["schedule"] not in ("lpjf", "shortest-expected") or it["nodes"] == "8"
]


@pytest.mark.parametrize("row", EXACT, ids=lambda it: "-".join(list(it.values())[:3]))
def test_the_originals_figures(row):
    it = run(f"tiresias:{row['schedule']}/{row['scheme']}", SIXTY, 4 * int(row["nodes"])).figures()
    assert (f"{it['mean_jct_s']:.2f}", it["makespan_s"]) == (row["avg_jct_s"], int(row["makespan_s"]))


@pytest.mark.parametrize(
    ("schedule", "end_times", "preemptions", "promotions"),
    [
        ("dlas", [2000, 5000, 7300, 6000, 11300, 5700], 2, 0),
        ("dlas-gpu", [10419, 4281, 6708, 5050, 12219, 3200], 6, 0),
        ("dlas-gpu-1", [7230, 4281, 7300, 5050, 12219, 3200], 7, 2),
        ("dlas-gpu-gittins", [12100, 4400, 6156, 1200, 11661, 3200], 10, 0),
    ],
)
def test_the_six_job_example(schedule, end_times, preemptions, promotions):
    done = run(f"tiresias:{schedule}", SIX, 8)
    counts = sum(job.preemptions for job in done.log.jobs), sum(job.promotions for job in done.log.jobs)
    assert (ends(done), *counts) == (end_times, preemptions, promotions)


def test_the_events_of_the_example_and_exact_demotion():
    def events(**settings):
        return [it.time_s for it in run("tiresias:dlas-gpu", SIX, 8, **settings).log.samples]

    assert events() == [0, 100, 200, 581, 900, 1500, 2500, 3200, 4281, 4750, 5050, 5877, 6708, 9827, 10419, 12219]
    assert events(exact_demotion=True)[3] == 407  # 3,250 GPU-seconds on 8 GPUs


@pytest.mark.parametrize(
    ("schedule", "rules"),
    [
        ("dlas", {"by_gpus": False}),
        ("dlas-gpu", {}),
        ("dlas-gpu-05", {"promotion": 0.5}),
        ("dlas-gpu-2", {"promotion": 2}),
        ("dlas-gpu-gittins", {"index": distribution_of().gittins_index}),
    ],
)
def test_dlas_agrees_with_its_plain_rules_on_other_traces(schedule, rules):
    for seed in range(25):
        jobs, gpus = random_jobs(seed), 8 + 3 * (seed % 5)
        done = run(f"tiresias:{schedule}", records(*jobs), gpus)
        assert [(it.end_s, it.preemptions, it.promotions) for it in done.log.jobs] == plain_dlas(jobs, gpus, **rules)


def test_the_gittins_index_and_the_expected_size():
    assert [distribution_of().gittins_index(it) for it in (0, 500, 3250, 10**9)] == [299.701, 249.8181, 87.4493, 0]
    assert [Distribution([10, 20, 60, 900]).mean_above(it) for it in (0, 10, 60)] == [30, 40, 900]


def test_gittins_runs_the_highest_index_first():
    # After 3,250 GPU-seconds the first job's index is far below a newcomer's.
    assert ends(run("tiresias:gittins", records((0, 2, 9000), (1625, 2, 100)), 2)) == [9100, 1725]


def test_multi_dlas_carries_on_where_the_original_gives_up():
    it = run("tiresias:multi-dlas-gpu", SIXTY, 8).figures()
    assert (round(it["mean_jct_s"], 2), it["makespan_s"]) == (1397.27, 5735)


@pytest.mark.parametrize(("gpus", "guide_s"), [(8, 787.18), (16, 224.52), (32, 185.87)])
def test_gandiva_is_near_the_original(gpus, guide_s):
    assert run("tiresias:gandiva", SIXTY, gpus).figures()["mean_jct_s"] == pytest.approx(guide_s, rel=0.1)


@pytest.mark.parametrize(
    "name",
    [
        *(it for it in SCHEDULES if it != "gpu-demands" and not it[-1].isdigit()),
        *(
            f"{it}/{scheme}"
            for it in ("fjf", "shortest")
            for scheme in ("yarn", "random", "crandom", "greedy", "balance")
        ),
    ],
)
def test_every_job_does_all_its_work_and_no_node_is_overfull(name):
    done = run(f"tiresias:{name}", records(*random_jobs(1, 30, sizes=(1, 1, 2, 3, 4, 6, 8))), 16)
    assert all(0 <= job.ran_s - job.work_s < 10 * job.starts * (name == "gandiva") + 1 for job in done.log.jobs)
    for at_s in {it.start_s for it in done.log.segments}:
        held = Counter(
            node for it in done.log.segments if it.start_s <= at_s < it.end_s for node in it.placement.workers
        )
        assert all(count <= (16 if node < 0 else 4) for node, count in held.items())


def test_the_models_have_their_sizes():
    sizes = [547.1, 526.8, 506.5, 149.6, 119.7, 80.6, 235.8, 56.6, 132.8]
    assert [round(sum(it), 1) for it in TENSORS.values()] == sizes


def test_the_node_tables(tmp_path):
    run("tiresias:fifo/yarn", records((0, 6, 100, "alexnet"), (10, 1, 20)), 12).write(tmp_path)
    second = {
        name: list(table(tmp_path / f"{name}.csv")[1].values())
        for name in ("cluster", "gpu", "cpu", "network", "memory")
    }
    assert {name: " ".join(cells) for name, cells in second.items()} == {
        "cluster": "10 1 2 1 5 7 0 2 0",
        "gpu": "10 4 3 0",
        "cpu": "10 24 14 0",
        "network": "10 887.6 887.6 887.6 887.6 0.0 0.0",
        "memory": "10 48.4 48.2 47.5 39.3",
    }


def test_the_job_table_and_the_demands(tmp_path):
    run("tiresias:dlas-gpu-1", SIX, 8).write(tmp_path)
    [row] = [it for it in table(tmp_path / "job.csv") if it["job_id"] == "0"]
    assert [row[it] for it in ("time", "executed_time", "JCT", "pending_time")] == ["7230", "7230", "7230", "5230"]
    assert int(row["resume"]) == int(row["preempt"]) + 1
    run("tiresias:gpu-demands", SIX, 1).write(tmp_path)
    assert " ".join(table(tmp_path / "cluster.csv")[3].values()) == "900 0 2 4 16 0 0 0 0"


def test_gpus_alone_are_counted_and_a_cluster_file_means_yarn(tmp_path):
    def mean_jct_s(*options):
        done = miso("simulate", "--trace", DATA / "60_job.csv", "--policy", "tiresias:fifo", "--json", *options)
        return round(json.loads(done.stdout)["mean_jct_s"], 2)

    (tmp_path / "cluster.csv").write_text((DATA / "n32g4.csv").read_text().replace("1,32,", "1,4,"))
    assert (mean_jct_s("--gpus", 16), mean_jct_s("--cluster", tmp_path / "cluster.csv")) == (200.82, 219.18)
