import json
from dataclasses import replace
from datetime import UTC, datetime
from statistics import mean

import pytest
from msgspec import structs

from slurm_miso.model.watched import WatchedRun
from slurm_miso.policies.speed.fit import worst_slowdown
from slurm_miso.simulator.advice import pool_search
from slurm_miso.simulator.advice.arrangements import as_pool, run_arrangement
from slurm_miso.simulator.advice.pool_search import compare_with_pool
from slurm_miso.simulator.advice.pool_verdict import pool_advice
from slurm_miso.simulator.advice.site import ReplayWindow, site_of
from slurm_miso.simulator.advice.watched import add_watched
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns
from tests.helpers import miso
from tests.unit.policies.routing import kinds
from tests.unit.simulator.advice.histories import HEADER, history, job_rows

BEGAN_S = datetime(2025, 3, 1, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(pool_search, "on_all_cores", map)


@pytest.fixture
def site(tmp_path):
    def site(gpus, window=None, recorded=(), **shape):
        found = read_history(history(tmp_path / "history", **shape))
        found.records = [structs.replace(job, **dict(recorded)) for job in found.records]
        return site_of(found, gpus, None, [], window, None)

    return site


def compared(site, method="estimate"):
    return compare_with_pool(site, Setup(site.model, site.gpus), method, lambda results, *_: results)


def advice(site, method="estimate"):
    return pool_advice(site, compared(site, method))


def watched_run(job_id, began_s=0, seconds=1200, **fields):
    run = WatchedRun(job_id, job_id, 0, 1000, "train", "n1", 0, 0, "NVIDIA A100-SXM4-40GB", 40960, 2000, 0.05, 100)
    return structs.replace(run, began_s=BEGAN_S + began_s, ended_s=BEGAN_S + began_s + seconds, **fields)


@pytest.mark.parametrize("method", ["estimate", "replay"])
def test_a_crowded_site_gains_from_a_pool_and_each_row_says_how_it_was_found(site, method):
    it = advice(site(4, gap_s=150, large_every=5), method)
    shares = ["none", "half", "all"]
    assert [(row.sharing, row.resizable) for row in it.rows] == [
        ("today", None),
        *((sharing, share) for sharing in ("split", "pool") for share in shares),
    ]
    assert [row.method for row in it.rows] == ["replay", *[method] * 6]
    assert (it.recommendation, it.method, it.replayed_jobs) == ("pool", method, 40)
    assert ("Estimated" in it.headline) == ("quick model" in it.assumptions[0]) == (method == "estimate")
    assert it.rows[-1].mean_jct_s < 0.95 * it.rows[0].mean_jct_s and it.rows[0].multi_gpu_wait_s > 0
    cautious, hopeful = it.other_assumptions
    assert hopeful.mean_jct_s < cautious.mean_jct_s


def test_today_is_a_plain_queue_and_keeps_recorded_slices(site):
    one, free_s, jcts_s = site(1, count=8), 0, []
    for job in one.replayed:
        free_s = max(free_s, job.submit_s) + job.duration_s
        jcts_s.append(free_s - job.submit_s)
    assert advice(one).rows[0].mean_jct_s == pytest.approx(mean(jcts_s))
    for method in ("estimate", "replay"):
        sliced = site(1, count=8, tres="gres/gpu:1g.5gb=1")
        today = advice(sliced, method).rows[0]
        assert (today.mean_wait_s, today.mean_jct_s) == (0, pytest.approx(mean(it.duration_s for it in one.replayed)))


def test_the_search_comes_close_to_the_best_of_all_splits(site):
    crowded = site(40, count=300, gap_s=22, large_every=3)
    found = compared(crowded)
    for resizable, best in found.splits.items():
        every = (run_arrangement(best.case.split(size, resizable)).figures.mean_jct_s for size in range(1, 39))
        assert best.figures.mean_jct_s <= 1.05 * min(every)


def test_a_pool_helps_where_no_split_is_possible(site):
    it = advice(site(2, large_every=10))
    assert (it.recommendation, it.hand_over_gpus, it.sizes_tried) == ("pool", 0, [])
    assert any("No fixed split is possible" in note for note in it.notes)


@pytest.mark.parametrize(
    ("gpus", "shape", "reason"),
    [
        (4, {"tres": "gres/gpu=2"}, "only 0.0% of the GPU time"),
        (2, {"tres": "gres/gpu:v100=1"}, "only 0.0% of the GPU time"),
        (2, {"recorded": {"mean_use": 0.95}}, "only 0.0% of the GPU time"),
        (None, {"count": 12}, "hardly wait"),
        (None, {"recorded": {"wait_s": None}}, "records no waits"),
    ],
)
def test_it_says_when_there_is_little_to_gain(site, gpus, shape, reason):
    it = advice(site(gpus, **shape))
    assert (it.little_to_gain, it.recommendation, it.hand_over_gpus) == (True, "none", 0) and reason in it.headline


def test_a_full_peak_of_use_changes_nothing(site):
    busy, unknown = (advice(site(3, usage=f"gres/gpumem=3G{peak}")) for peak in (",gres/gpuutil=100", ""))
    assert busy.sliceable_share == 1 and busy.rows == unknown.rows


@pytest.mark.parametrize("method", ["estimate", "replay"])
def test_measurements_let_pinned_jobs_have_less_than_half_a_gpu(site, method):
    def pinned(**recorded):
        crowded = site(1, count=14, gap_s=1, recorded=recorded)
        pool = as_pool(crowded, Setup(crowded.model, 1)).with_resizable("none")
        return pool, run_arrangement(replace(pool, method=method)).figures

    (pool, measured), (_, unknown) = pinned(memory_mib=2000, mean_use=0.1), pinned(memory_mib=2000)
    assert measured.mean_wait_s < 0.7 * unknown.mean_wait_s
    assert all(1 / it.at(2 / 7) <= worst_slowdown(0.1, 0.25) for it in pool.site.setup.curves.values())


def test_a_stretch_is_scored_without_the_jobs_that_were_running(site):
    stretch = site(8, ReplayWindow(10, 1))
    own_s = [job.duration_s for job in stretch.replayed if job.id in stretch.scored]
    assert len(stretch.replayed) > 10 and advice(stretch).rows[0].mean_jct_s == pytest.approx(mean(own_s))


@pytest.mark.parametrize(("workload", "other_rows"), [("bert_8", 0), ("my_model", 2)])
def test_a_trace_uses_the_curves_that_it_names_if_they_are_known(tmp_path, workload, other_rows):
    (tmp_path / "t.csv").write_text(f"job_id,submit_s,duration_s,workload\n1,0,100,{workload}\n")
    it = advice(site_of(read_history(tmp_path / "t.csv"), 1, None, [], None))
    assert len(it.other_assumptions) == other_rows


def test_the_size_of_a_node_comes_from_the_jobs(site):
    assert site(None, tres="gres/gpu=16,node=2").gpus_per_node == 8
    odd = site(None, count=1, tres="gres/gpu=6")
    assert (odd.gpus_per_node, odd.gpus) == (4, 8)


def test_watched_runs_are_matched_by_id_and_date(tmp_path):
    ids = "1", "2_3", "3", "4", "5"
    (tmp_path / "h").write_text(HEADER + "".join(job_rows(it, 0, 1000) for it in ids))
    found = read_history(tmp_path / "h")
    runs = [
        watched_run("1", seconds=300, use=0.1, peak_mib=3000),
        watched_run("1", 5 * 86400, seconds=900, use=0.5, run=1),
        watched_run("2_3", -8 * 3600, raw_id="9"),  # sacct's times are local
        watched_run("3", 90 * 86400),
        watched_run("4", seconds=60, is_partial=True),
        watched_run("5", use=None),
    ]
    assert add_watched(found, runs) == 3
    measured = [(3000, pytest.approx(0.4)), (2000, 0.05), (None, None), (None, None), (2000, None)]
    assert [(it.memory_mib, it.mean_use) for it in found.records] == measured


def test_the_command_uses_the_whole_history_and_a_spools_records(tmp_path):
    path, spool = history(tmp_path / "history", 1200, gap_s=30), tmp_path / "spool"
    spool.mkdir()
    assert "has no folder 'watched'" in miso("advise", path, "--watched", spool).stderr
    for job_id in "12":
        WatchedRuns(Spool(spool)).append(watched_run(job_id))
    done = miso("advise", path, "--gpus=24", "--watched", spool / "watched", "--json")
    it = json.loads(done.stdout)
    assert (it["replayed_jobs"], it["jobs_with_mean_use"], it["method"]) == (1200, 2, "estimate")
    assert "Estimating" in done.stderr
    assert json.loads(miso("advise", path, "--gpus=200", "--jobs=100", "--json").stdout)["replayed_jobs"] == 100


def test_static_gives_the_released_rows(tmp_path):
    it = json.loads(miso("advise", history(tmp_path / "history", 6), "--gpus=1", "--static", "--json").stdout)
    assert {"today", "slurm-miso, middle"} < {row["name"] for row in it["rows"]}


def test_with_records_an_unchanged_job_gets_only_the_slice_that_watched_promises(tmp_path):
    (tmp_path / "h").write_text(HEADER + "".join(job_rows(str(number), 0, 3600) for number in range(1, 14)))
    found = read_history(tmp_path / "h")
    shift_s = found.records[0].submit_s - 3 * 3600
    for job in found.records:
        job.wait_s = 12 * 3600
    watched = [
        structs.replace(it, submitted_s=shift_s, began_s=it.began_s + shift_s, ended_s=it.ended_s + shift_s)
        for it in (*kinds.runs(10), *kinds.runs(2, first=11, may_requeue=False))
    ]
    add_watched(found, watched)
    site = site_of(found, 1, None, [], None, None)
    pool = as_pool(site, Setup(site.model, 1))
    unchanged = pool.with_resizable("none")
    sliced = [job for job in unchanged.jobs_as_run() if job.workload]
    assert [job.id for job in sliced] == ["6", "7", "8", "9", "10"] and "a slice to 5," in found.notes[-1]
    assert unchanged.site.setup.curves[sliced[0].workload].at(1 / 7) == pytest.approx(1 / 1.3)
    assert all(job.workload for job in pool.with_resizable("all").jobs_as_run())
    for method in ("estimate", "replay"):
        row = next(it for it in advice(site, method).rows if (it.sharing, it.resizable) == ("pool", "none"))
        assert 0 < row.gpu_hours_freed <= 5 * (1 - 1.3 / 7)
