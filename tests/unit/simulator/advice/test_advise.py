import json
import re
from statistics import mean

import pytest
from msgspec.structs import replace

from slurm_miso import catalogue
from slurm_miso.errors import MisoError
from slurm_miso.policies.speed.fit import worst_slowdown
from slurm_miso.simulator.advice.arrangements import Arrangement, Run, replay, site_and_jobs
from slurm_miso.simulator.advice.search import RESIZABLE, Findings, Outcome, Search, layouts
from slurm_miso.simulator.advice.site import Given, site_of
from slurm_miso.simulator.advice.stretches import Stretch
from slurm_miso.simulator.advice.verdict import advise
from slurm_miso.simulator.assumptions import Assumptions, assume
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.profiles import miso_curves
from slurm_miso.simulator.traces.records import Slice, TraceRecord
from slurm_miso.simulator.whole_site.node_use import Resources
from tests.helpers import miso
from tests.unit.simulator.advice.histories import HEADER, history, job_rows

A100 = catalogue.gpu_model("A100-40GB")
LIGHT = "gres/gpumem=2G,gres/gpuutil=10"


def advice(site, stretches=None, **how):
    stretches = stretches or [Stretch(site.history)]
    return advise(site, stretches, Search(site, Setup(site.model, site.gpus), stretches).compare(**how))


def run_of(site, *how, **more):
    return Run(site, Setup(site.model, site.gpus), Stretch(site.history), Arrangement(*how, **more))


def sentences_with_figures(it):
    return [sentence for sentence in re.split(r"(?<=\.) ", it.headline) if "%" in sentence]


def test_it_leads_with_what_unchanged_jobs_gain(site):
    it = advice(site(4, gap_s=150, large_every=8, usage=LIGHT))
    shares = ["none", "half", "all"]
    assert [(row.sharing, row.resizable) for row in it.rows] == [
        ("today", None),
        ("routed", None),
        *((sharing, share) for sharing in ("split", "pool") for share in shares),
    ]
    today, routed, *_ = it.rows
    assert (
        it.findings[0].startswith("With no job changed") and f"by {-routed.jct_change:.0%} and free" in it.findings[0]
    )
    assert routed.gpu_hours_freed > 0 and today.multi_gpu_wait_s > 0 and it.recommendation == "pool"
    assert all("recorded GPU memory and assumed speeds" in one for one in sentences_with_figures(it))
    assert str(it.period) == "2025-03-01"


def test_no_figure_rests_on_assumed_memory_without_saying_so(site):
    it = advice(site(3, count=24))
    figures = sentences_with_figures(it)
    assert figures and all("assumed GPU memory and assumed speeds" in one for one in figures)
    cautious, hopeful = (row for row in it.other_assumptions if row.sharing == "pool")
    assert hopeful.mean_jct_s < cautious.mean_jct_s


def test_slices_gain_nothing_where_cpus_run_out_with_the_gpus(site):
    def crowded(cpus):
        given = {"node_size": Resources(cpus, 512 * 1024), "gpus_per_node": 2}
        return advice(site(2, given=given, count=24, tres="cpu=8,mem=16G,gres/gpu=1", usage=LIGHT))

    tight, roomy = crowded(16), crowded(64)
    assert tight.recommendation == "none" and "Nodes of 16 CPUs limit the gain" in tight.headline
    assert "routing would give no job a slice" in tight.findings[0]
    assert roomy.recommendation == "pool" and "limit the gain" not in roomy.headline


@pytest.mark.parametrize(
    ("routed", "pools", "ending"),
    [
        (0.9, (0.9, 0.9, 0.9), "and turn routing on."),
        (1.0, (0.9, 0.9, 0.9), "and have jobs ask for slices."),
        (1.05, (0.9, 0.9, 0.9), "and have jobs ask for slices. Leave routing off."),
        (1.0, (1.2, 0.9, 0.9), "at least half of them will be resizable."),
        (1.0, (1.2, 0.97, 0.9), "nearly all of them will be resizable."),
        (1.05, (1.2, 0.97, 0.97), "There is little to gain from slurm-miso."),
    ],
)
def test_it_recommends_no_step_that_its_own_figures_show_to_harm(site, routed, pools, ending):
    busy = site(1, count=8)
    today = replay(run_of(busy, "today"))

    def outcome(factor, *how):
        jobs = [job._replace(end_s=job.submit_s + factor * (job.end_s - job.submit_s)) for job in today.jobs]
        return Outcome(Arrangement(*how), [replace(today, jobs=jobs, figures={**today.figures, "sliced": 1})])

    by_share = {share: outcome(factor, "pool", share) for share, factor in zip(RESIZABLE, pools, strict=True)}
    found = Findings(outcome(1, "today"), outcome(routed, "routed"), by_share)
    assert advise(busy, [Stretch(busy.history)], found).headline.endswith(ending)


def test_a_node_that_most_jobs_would_not_fit_is_refused(site):
    with pytest.raises(MisoError, match="--ram-per-node is less than most jobs"):
        site(2, given={"node_size": Resources(64, 1024)}, tres="cpu=8,mem=16G,gres/gpu=1")


def test_today_is_a_plain_queue(site):
    one, free_s, jcts_s = site(1, count=8), 0, []
    for job in one.history:
        free_s = max(free_s, job.submit_s) + job.duration_s
        jcts_s.append(free_s - job.submit_s)
    assert replay(run_of(one, "today")).figures["mean_jct_s"] == pytest.approx(mean(jcts_s))


@pytest.mark.parametrize("sharing", ["today", "routed"])
def test_an_unchanged_job_that_had_a_slice_keeps_its_size(site, sharing):
    sliced = site(1, count=8, tres="gres/gpu:1g.5gb=1")
    figures = replay(run_of(sliced, sharing)).figures
    assert figures["mean_wait_s"] == 0
    assert figures["mean_jct_s"] == pytest.approx(mean(job.duration_s for job in sliced.history))


def test_a_gpu_that_jobs_share_is_counted_once(site):
    result = replay(run_of(site(1, count=3, gap_s=0, tres="gres/gpu:1g.5gb=1"), "today"))
    assert result.gpu_seconds == pytest.approx(max(job.end_s for job in result.jobs))


def test_a_split_leaves_whole_gpus_for_the_largest_job(site):
    it = advice(site(4, count=20, gap_s=150, large_every=5))
    assert it.sliceable_share + it.whole_gpu_shares["use several GPUs"] == pytest.approx(1)
    assert max(row.gpus_handed_over for row in it.rows + it.sizes_tried) == 2


def test_a_pool_helps_where_no_split_is_possible(site):
    it = advice(site(2, count=20, large_every=10, usage=LIGHT))
    assert (it.recommendation, it.hand_over_gpus, it.sizes_tried) == ("pool", 0, [])
    assert any("No fixed split is possible" in note for note in it.notes)


@pytest.mark.parametrize(
    ("gpus", "shape", "reason"),
    [
        (4, {"tres": "gres/gpu=2"}, "at most 0.0% of the GPU time"),
        (2, {"usage": "gres/gpumem=30G,gres/gpuutil=20"}, "at most 0.0% of the GPU time"),
        (2, {"tres": "gres/gpu:v100=1"}, "these GPUs have no MIG"),
        (2, {"recorded": {"mean_use": 0.95}}, "at most 0.0% of the GPU time"),
        (None, {"count": 1}, "hardly wait"),
        (None, {"count": 12, "recorded": {"wait_s": None}}, "records no waits"),
        (8, {"count": 12, "recorded": {"wait_s": 900}}, "the history shows a mean wait of 900 s"),
    ],
)
def test_it_says_when_there_is_little_to_gain(site, gpus, shape, reason):
    it = advice(site(gpus, **shape))
    assert (it.little_to_gain, it.recommendation, it.hand_over_gpus) == (True, "none", 0) and reason in it.headline


def test_a_full_peak_of_use_changes_nothing(site):
    busy, unknown = (site(3, usage=f"gres/gpumem=3G{peak}") for peak in (",gres/gpuutil=100", ""))
    assert site_and_jobs(run_of(busy, "routed")) == site_and_jobs(run_of(unknown, "routed"))


def test_measurements_let_pinned_jobs_have_less_than_half_a_gpu(site):
    def pinned(**recorded):
        return run_of(site(1, count=14, gap_s=1, recorded=recorded), "pool", "none")

    measured, unknown = pinned(memory_mib=2000, mean_use=0.1), pinned(memory_mib=2000)
    assert replay(measured).figures["mean_wait_s"] < 0.8 * replay(unknown).figures["mean_wait_s"]
    curves = site_and_jobs(measured)[0].setup.curves
    assert all(1 / it.at(2 / 7) <= worst_slowdown(0.1, 0.25) for it in curves.values())


def test_routing_cannot_foresee_the_one_job_of_a_kind_that_needs_a_whole_gpu(site):
    crowded = site(2, usage=LIGHT)
    crowded.history[30].memory_mib = 39_000
    assert replay(run_of(crowded, "routed")).figures["rerun"] == 1 / 40


def test_records_decide_a_jobs_floor_and_its_curve():
    def assumed(memory="curve", **recorded):
        records = [TraceRecord("1", 0, 1000, **recorded)] * 50
        jobs, curves = assume(records, miso_curves(), A100, Assumptions(memory=memory), seed=0)
        return jobs, [curves[job.workload] for job in jobs]

    assert {it.floor.compute for it in assumed(memory_mib=4800)[1]} == {2}  # with its margin it is over a 1g
    assert {it.floor.smallest(A100).name for it in assumed("half")[1]} == {"3g.20gb"}
    assert len(set(assumed(kind="sweep")[1])) == 1
    idle, busy = (mean(float(it.at(3 / 7)) for it in assumed(utilisation=use)[1]) for use in (0.1, 0.85))
    assert idle > busy + 0.15
    jobs, curves = assumed(slice=Slice(2 / 7, 10))
    assert [job.duration_s / it.at(2 / 7) for job, it in zip(jobs, curves, strict=True)] == pytest.approx([1000] * 50)


@pytest.mark.parametrize(("workload", "names_curves"), [("bert_8", True), ("my_model", False)])
def test_a_trace_uses_the_curves_that_it_names_if_they_are_known(tmp_path, workload, names_curves):
    (tmp_path / "t.csv").write_text(f"job_id,submit_s,duration_s,workload\n1,0,100,{workload}\n2,0,100,{workload}\n")
    it = advice(site_of(read_history(tmp_path / "t.csv"), Given(1), miso_curves()))
    assert bool(it.other_assumptions) != names_curves and str(it.period) == "day 1"


def test_the_size_of_a_node_is_the_least_that_the_history_proves(site, tmp_path):
    large = site(None, count=1, tres="cpu=100,mem=1T,gres/gpu=16,node=2")
    assert (large.gpus_per_node, large.node_size) == (8, Resources(50, 512 * 1024))
    odd = site(None, count=1, tres="gres/gpu=6")
    assert (odd.gpus_per_node, odd.gpus, odd.node_size) == (4, 8, Resources())
    rows = [job_rows(at, 0, 1000, "cpu=5,mem=10G,gres/gpu=1", node="n1" if at < 6 else "n2") for at in range(8)]
    rows.append(job_rows(8, 999, 1000, "cpu=5,mem=10G,gres/gpu=1", node="n1"))
    (tmp_path / "h").write_text(HEADER + "".join(rows))
    listed = site_of(read_history(tmp_path / "h"), Given(12), miso_curves())
    assert (listed.gpus_per_node, listed.node_size) == (6, Resources(30, 60 * 1024))


def test_kinds_come_from_users_and_names_and_only_batch_jobs_have_one(tmp_path):
    jobs = ("ann", "lr-1", "batch"), ("ann", "lr-2", "batch"), ("bob", "lr-1", "batch"), ("ann", "lr-3", "0")
    rows = (
        job_rows(at, 0, 60, usage=LIGHT, user=user, name=name, step=step) for at, (user, name, step) in enumerate(jobs)
    )
    (tmp_path / "h").write_text(HEADER + "".join(rows))
    first, second, other, interactive = site_of(read_history(tmp_path / "h"), Given(), miso_curves()).history
    assert first.kind == second.kind != other.kind and not interactive.kind
    assert [number.value for number in second.numbers] == [2]


def test_with_no_names_the_kinds_are_a_guess_and_the_headline_says_so(site):
    nameless = site(1, count=8, gap_s=30, name="")
    assert len({job.kind for job in nameless.history}) == 1
    assert len({job.kind for job in site(1, count=8, gap_s=90, name="").history}) == 8
    assert "a guess at which jobs are alike" in advice(nameless).findings[0]


def test_the_static_search_knows_every_full_layout():
    found = ["".join(map(str, it)) for it in layouts(A100, [1, 2, 3, 4])]
    assert found == ["43", "33", "421", "322", "4111", "3211", "2221", "31111", "22111", "211111", "1111111"]


def test_static_adds_the_best_layout_and_gpus_that_are_only_set_apart(site):
    today, *_, apart, static = advice(site(1, count=14, gap_s=1, usage=LIGHT), with_static=True).rows
    assert (apart.name, apart.mean_jct_s) == ("set apart, not cut", pytest.approx(today.mean_jct_s))
    assert static.name == "best static, 1+1+1+1+1+1+1" and static.jct_change < -0.5


def test_the_command(tmp_path):
    path = history(tmp_path / "history", 10, tres="cpu=2,mem=1G,gres/gpu:h200=1")
    it = json.loads(miso("advise", path, "--partition=gpu", "--ram-per-node=1.5", "--jobs=5", "--json").stdout)
    assert (it["gpu_model"], it["jobs"], it["replayed_jobs"], it["gpus"]) == ("H200", 10, 5, 5)
    assert (it["cpus_per_node"], it["ram_mib_per_node"]) == (8, 1536)
    assert "Did you mean 'gpu'?" in miso("advise", path, "--partition", "gpus").stderr
