import json
from dataclasses import replace
from statistics import mean

import pytest
from msgspec import structs

from slurm_miso import catalogue
from slurm_miso.simulator.advice import search
from slurm_miso.simulator.advice.site import ReplayWindow, site_of
from slurm_miso.simulator.advice.trials import Replay, ReplayResult
from slurm_miso.simulator.advice.verdict import advise
from slurm_miso.simulator.assumptions import Assumptions, assume
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.profiles import miso_curves
from slurm_miso.simulator.traces.records import Slice, TraceRecord
from tests.helpers import miso
from tests.unit.simulator.advice.histories import HEADER, history, job_rows

A100 = catalogue.gpu_model("A100-40GB")


@pytest.fixture
def advice(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "on_all_cores", map)  # starting workers takes longer than these replays

    def advice(gpus, **shape):
        site = site_of(read_history(history(tmp_path / "history", **shape)), gpus, None, [], ReplayWindow())
        return advise(site, search.search(site, Setup(site.model, site.gpus), lambda findings, *_: findings))

    return advice


def test_a_crowded_site_of_small_jobs_gains_within_a_range(advice):
    it = advice(3, usage="gres/gpumem=3G,gres/gpuutil=20")
    rows = {row.name.split(", ")[-1]: row for row in it.rows}
    assert (it.little_to_gain, it.sliceable_share, it.sliceable_share_recorded) == (False, 1, 1)
    assert f"Hand over {it.hand_over_gpus} of 3 GPUs" in it.headline
    assert rows["hopeful"].mean_jct_s < rows["cautious"].mean_jct_s
    assert rows["middle"].mean_wait_s < rows["today"].mean_wait_s and rows["middle"].gpu_hours_freed > 0
    assert rows["middle"].mean_jct_s == min(row.mean_jct_s for row in it.sizes_tried)


def test_a_job_of_unknown_memory_gets_half_a_gpu_or_more():
    curves = assume([TraceRecord("1", 0, 1000)] * 50, miso_curves(), A100, search.CAUTIOUS.assumptions, seed=0)[1]
    assert {it.floor.smallest(A100).name for it in curves.values()} == {"3g.20gb"}


def test_the_headline_says_when_a_static_partition_wins_or_the_real_waits_were_long(tmp_path):
    site = site_of(read_history(history(tmp_path / "history")), 4, None, [], ReplayWindow())
    trial = Replay(site, Setup(A100, 4), search.MIDDLE, mig_gpus=2, layout=(4, 3))

    def headline(static_s, wait_s, recorded_wait_s=0):
        today, static, ours = ((trial, ReplayResult(wait_s, it, it, 1, None)) for it in (1000, static_s, 800))
        waited = replace(site, replayed=[structs.replace(job, wait_s=recorded_wait_s) for job in site.replayed])
        return advise(waited, search.SearchResults(today, static, [ours], [ours] * 3, today)).headline

    assert "static" not in headline(790, 500) and "mean wait" not in headline(1000, 0)
    assert headline(600, 500).endswith("2 GPUs, cut 4+3, does better here: mean completion time falls by 40%.")
    assert "the history shows a mean wait of 900 s" in headline(1000, 0, 900)


def test_today_is_a_plain_queue(advice, tmp_path):
    it, free_s, jcts_s = advice(1, count=8), 0, []
    for number, job in enumerate(read_history(tmp_path / "history").records):
        free_s = max(free_s, 200 * number) + job.duration_s
        jcts_s.append(free_s - 200 * number)
    assert it.rows[0].mean_jct_s == mean(jcts_s)


def test_jobs_of_several_gpus_keep_enough_whole_gpus(advice):
    it = advice(4, gap_s=150, large_every=5)
    assert it.sliceable_share + it.whole_gpu_shares["use several GPUs"] == pytest.approx(1)
    assert 0.6 < it.sliceable_share < 0.8 and max(row.gpus_handed_over for row in it.rows + it.sizes_tried) == 2


@pytest.mark.parametrize(
    ("gpus", "shape", "reason"),
    [
        (4, {"tres": "gres/gpu=2"}, "only 0.0% of the GPU time"),
        (2, {"usage": "gres/gpumem=30G,gres/gpuutil=20"}, "only 0.0% of the GPU time"),
        (2, {"tres": "gres/gpu:v100=1"}, "only 0.0% of the GPU time"),
        (2, {"large_every": 5}, "the largest job needs every GPU"),
        (None, {"count": 12}, "hardly wait"),
        (1, {"tres": "gres/gpu:1g.5gb=1", "count": 12}, "hardly wait"),
    ],
)
def test_it_says_when_there_is_little_to_gain(advice, gpus, shape, reason):
    it = advice(gpus, **shape)
    assert (it.little_to_gain, it.hand_over_gpus) == (True, 0) and reason in it.headline


def test_the_static_search_knows_every_full_layout():
    found = ["".join(map(str, it)) for it in search.layouts(A100, [1, 2, 3, 4])]
    assert found == ["43", "33", "421", "322", "4111", "3211", "2221", "31111", "22111", "211111", "1111111"]


def test_records_decide_a_jobs_floor_and_its_curve():
    def assumed(**recorded):
        jobs, curves = assume([TraceRecord("1", 0, 1000, **recorded)] * 50, miso_curves(), A100, Assumptions(), seed=0)
        return jobs, [curves[job.workload] for job in jobs]

    assert {it.floor.compute for it in assumed(memory_mib=4800)[1]} == {2}  # with its margin it is over a 1g
    idle, busy = (mean(float(it.at(3 / 7)) for it in assumed(utilisation=use)[1]) for use in (0.1, 0.85))
    assert idle > busy + 0.15
    jobs, curves = assumed(slice=Slice(2 / 7, 10))
    assert [job.duration_s / it.at(2 / 7) for job, it in zip(jobs, curves, strict=True)] == pytest.approx([1000] * 50)


@pytest.mark.parametrize(("busyness", "first"), [(0, "11"), (0.5, "1"), (1, "21")])
def test_a_long_history_is_replayed_in_part_behind_its_running_jobs(tmp_path, busyness, first):
    lengths_s = [500] * 9 + [5000] + [10] * 10 + [9000] * 10
    (tmp_path / "h").write_text(HEADER + "".join(job_rows(n + 1, 100 * n, it) for n, it in enumerate(lengths_s)))
    site = site_of(read_history(tmp_path / "h"), 8, None, [], ReplayWindow(10, busyness))
    assert site.scored == {str(int(first) + it) for it in range(10)}
    left_s = [job.duration_s for job in site.replayed if job.id not in site.scored]
    assert left_s == {"1": [], "11": [100, 200, 300, 4900], "21": [3900]}[first]


def test_the_command(tmp_path):
    path = history(tmp_path / "history", 10, tres="gres/gpu:h200=1")
    it = json.loads(miso("advise", path, "--partition", "gpu", "--json").stdout)
    assert (it["gpu_model"], it["jobs"], it["gpus"]) == ("H200", 10, 5)
    assert "Did you mean 'gpu'?" in miso("advise", path, "--partition", "gpus").stderr
