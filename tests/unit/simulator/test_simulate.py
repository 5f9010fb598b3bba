import csv
import json
import statistics
import subprocess
import sys
from itertools import pairwise

import pytest

from slurm_miso import catalogue
from slurm_miso.policies import NAMES
from slurm_miso.policies.adaptive import Adaptive
from slurm_miso.simulator import engine
from slurm_miso.simulator.experiment import Setup, end_times, simulate, summarise
from slurm_miso.simulator.traces.generator import generate
from slurm_miso.simulator.traces.jobs import TraceJob, read_trace
from slurm_miso.simulator.traces.profiles import miso_curves
from tests.benchmarks.scheduling import REFERENCE, shared_traces
from tests.helpers import SHARED, miso

A100 = catalogue.gpu_model("A100-40GB")
HEADER = "job_id,submit_s,duration_s,workload\n"
CLEAN = HEADER + "0,0,100.5,bert_8\n1,5,200,resnet_64\n"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference traces, in ../shared")


def speed(workload, share):
    return float(miso_curves()[workload].at(share))


def mean_jct(policy, traces, gpus=8, **setup):
    return statistics.mean(
        summarise(jobs, simulate(Setup(A100, gpus, **setup), policy, jobs)).mean_jct_s for jobs in traces
    )


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.csv").write_text(miso("generate", "--jobs", 30, "--gap", 40, "--seed", 3).stdout)
    return tmp_path / "trace.csv"


TWO = [TraceJob("a", 0, 1000, "bert_8"), TraceJob("b", 100, 500, "resnet_512")]


def ends(policy, jobs=TWO):
    return end_times(simulate(Setup(A100, 1), policy, jobs))


def test_whole_is_first_come_first_served():
    assert ends("whole") == ends("full") == {"a": 1000, "b": 1500}


def test_static_gives_the_largest_idle_slice():
    assert ends("static") == pytest.approx(
        {"a": 1000 / speed("bert_8", 3 / 7), "b": 100 + 500 / speed("resnet_512", 2 / 7)}
    )


def test_the_papers_static_moves_a_job_up_and_pays_for_it():
    jobs = [TraceJob("a", 0, 50, "bert_8"), TraceJob("b", 0, 500, "resnet_512")]
    moved_s = 50 / speed("bert_8", 3 / 7)
    left_s = 500 - moved_s * speed("resnet_512", 2 / 7)
    assert ends("static-up", jobs)["b"] == pytest.approx(moved_s + 30 + left_s / speed("resnet_512", 3 / 7))


def test_mps_shares_and_speeds_up_with_no_restart():
    shared_s = 500 / speed("resnet_512", 0.5)
    assert ends("mps") == pytest.approx({"b": 100 + shared_s, "a": 1000 + shared_s * (1 - speed("bert_8", 0.5))})


def test_miso_profiles_for_30_s_and_restarts_a_resident_twice():
    outcome = simulate(Setup(A100, 1), "miso", TWO)
    own = [(it.start_s, it.place.shared, it.is_restart) for it in outcome.segments if it.job_id == "a"]
    assert own[:5] == [
        (0, False, False),
        (100, True, True),
        (130, True, False),
        (160, False, True),
        (190, False, False),
    ]
    assert outcome.restarts == {"a": 3, "b": 1}


def test_adaptive_sees_no_rate_or_total_before_its_time(monkeypatch):
    seen, plan = [], Adaptive.plan
    monkeypatch.setattr(Adaptive, "plan", lambda *it: seen.append(it[1]) or plan(*it))
    ends("adaptive", TWO[:1])
    assert [(it.now_s, bool(job.total), len(job.rates)) for it in seen for job in it.jobs] == [
        (0, False, 0),
        (10, True, 1),
    ]


@needs_shared
@pytest.mark.parametrize("scenario", ["light", "paper", "heavy"])
def test_the_baselines_match_the_independent_reference(scenario):
    traces, reference = shared_traces(scenario), REFERENCE[scenario]
    assert round(mean_jct("whole", traces)) == reference["whole"]
    for policy in ("static", "miso", "oracle"):
        assert mean_jct(policy, traces) == pytest.approx(reference[policy], rel=0.05)


@needs_shared
@pytest.mark.parametrize("policy", [name for name in NAMES if name != "oracle"])
def test_every_schedule_passes_the_independent_audit(trace, tmp_path, policy):
    summary = json.loads(
        miso("simulate", "--trace", trace, "--gpus", 2, "--policy", policy, "--out", tmp_path, "--json").stdout
    )
    audit = [sys.executable, SHARED / "tools/audit-segments", trace, tmp_path / "segments.csv", "2"]
    audited = json.loads(subprocess.check_output(audit))
    assert audited == pytest.approx({key: summary[key] for key in audited})


@pytest.mark.parametrize("setup", [{}, {"restart_cost_s": 5}, {"restart_cost_s": 120}, {"totals": False}], ids=str)
def test_adaptive_is_ahead_of_static_and_miso(setup):
    traces = [generate(100, 60, seed) for seed in (1, 2)]
    assert mean_jct("adaptive", traces, **setup) < min(mean_jct(it, traces, **setup) for it in ("static", "miso"))


@pytest.mark.parametrize("model", catalogue.listings())
def test_every_gpu_model_finishes_a_trace_with_all_its_work_done(model):
    jobs = generate(20, 30, 0)
    outcome = simulate(Setup(catalogue.gpu_model(model), 2, pinned_share=0.3), "adaptive", jobs)
    work = {
        job.id: sum((it.end_s - it.start_s) * it.speed for it in outcome.segments if it.job_id == job.id)
        for job in jobs
    }
    assert work == pytest.approx({job.id: job.duration_s for job in jobs})


def test_behind_a_long_queue_minor_news_shares_a_plan_and_changes_little(monkeypatch):
    workloads = sorted(miso_curves())
    jobs = [TraceJob(str(n), 2 * n, 100 + 37 * n % 900, workloads[n % len(workloads)]) for n in range(600)]
    shared = simulate(Setup(A100, 8), "adaptive", jobs)
    monkeypatch.setattr(engine, "PLAN_GAP_SHARE", 0)
    prompt = simulate(Setup(A100, 8), "adaptive", jobs)
    assert len(shared.plan_s) < 0.85 * len(prompt.plan_s)
    assert summarise(jobs, shared).mean_jct_s == pytest.approx(summarise(jobs, prompt).mean_jct_s, rel=0.02)


def test_the_outputs_agree_with_each_other(trace, tmp_path):
    (tmp_path / "mine.txt").touch()
    done = miso("simulate", "--trace", trace, "--gpus", 2, "--policy", "miso", "--prediction-noise", "--out", tmp_path)
    files = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    rows = list(csv.DictReader((tmp_path / "jobs.csv").read_text().splitlines()))
    mean_s = files["summary"]["mean_jct_s"]
    assert f"{mean_s:,.0f} s" in done.stdout and (tmp_path / "mine.txt").exists()
    assert statistics.mean(float(row["jct_s"]) for row in rows) == pytest.approx(mean_s)
    assert files["JCT"]["average"] == pytest.approx(files["QT"]["average"] + files["JRT"]["average"])
    assert files["migration"]["average"] == files["summary"]["restarts_per_job"]
    assert (files["overall_rate"][-1], list(files["progress"].values())[-1]) == pytest.approx(
        (files["summary"]["makespan_s"], 30)
    )
    assert 10 * sum(files["overall_rate"][:-1]) == pytest.approx(
        sum(float(row["duration_s"]) for row in rows), rel=0.02
    )
    assert set(files["completion"].values()) == {1} and any(files["mps_spent_time"].values())


def test_compare_gives_what_simulate_gives(trace):
    compared = json.loads(miso("compare", trace, "--gpus", 2, "--policy", "whole,Static", "--json").stdout)
    alone = json.loads(miso("simulate", "--trace", trace, "--gpus", 2, "--policy", "static", "--json").stdout)
    assert [it["policy"] for it in compared] == ["whole", "static"]
    assert compared[1]["mean_jct_s"] == alone["mean_jct_s"]
    assert f"{alone['mean_jct_s']:,.0f}" in miso("compare", trace, "--gpus", 2, "--policy", "static").stdout


def test_the_generator_follows_the_paper():
    jobs = generate(3000, 60, 0)
    gaps = [after.submit_s - before.submit_s for before, after in pairwise(jobs)]
    assert (statistics.mean(gaps[:1000]), statistics.mean(gaps[1000:])) == pytest.approx((30, 60), rel=0.03)
    assert statistics.variance(gaps[1000:]) == pytest.approx(60, rel=0.15)  # Poisson, not exponential
    assert round(statistics.mean(job.duration_s for job in jobs)) == 770
    assert [job.submit_s for job in generate(10, 60, 0, fillers=3)][:4] == [0, 0, 0, 60]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n,,,\r\n",
        "My trace\n\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Workload\tJob ID\tsubmit_s\tduration_s\tnote\nBERT_8\t0\t0\t100.5\tx\n resnet_64 \t1\t5\t2e2\t\n",
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "trace.csv").write_bytes(saved.encode())
    expected = [TraceJob("0", 0, 100.5, "bert_8"), TraceJob("1", 5, 200, "resnet_64")]
    assert read_trace(tmp_path / "trace.csv", miso_curves(), A100) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("job_id,submit_s,workload\n0,0,bert_8\n", [], "line 1: no column duration_s"),
        (CLEAN + "2,9,10,bert_9\n", [], "line 4: the workload 'bert_9' is not in the profiles. Did you mean"),
        (CLEAN + "\n2,-9,10,bert_8\n", [], "line 5: submit_s is -9, but must not be negative"),
        (CLEAN + "2,9,nan,bert_8\n", [], "line 4: duration_s is 'nan'"),
        (CLEAN + "1,9,10,bert_8\n", [], "line 4: the job_id '1' comes twice"),
        (HEADER, [], "has no jobs"),
        (
            CLEAN,
            ["--profiles", "profiles.csv", "--gpu-model", "A30"],
            "line 2: job 0 (bert_8) fits no slice of the A30",
        ),
        (CLEAN, ["--policy", "static", "--layout", "2,2,2"], "job 0 (bert_8) fits no slice that this policy makes"),
        (CLEAN, ["--policy", "static", "--layout", "4,4"], "cannot be cut 4,4"),
        (CLEAN, ["--policy", "adaptiv"], "Did you mean 'adaptive'?"),
        (CLEAN, ["--profiles", "none.csv"], "none.csv: No such file"),
    ],
)
def test_a_bad_input_gets_one_message(tmp_path, text, options, message):
    (tmp_path / "trace.csv").write_text(text)
    columns = ",".join(f"step_s_{size}g" for size in (7, 4, 3, 2, 1))
    (tmp_path / "profiles.csv").write_text(f"workload,{columns}\nbert_8,1,,,,\nresnet_64,1,1,1,1,1\n")
    done = miso("simulate", "--trace", "trace.csv", "--gpus", 1, "--json", *options, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert message in done.stderr


def test_a_job_id_stays_text_in_a_spreadsheet(tmp_path):
    (tmp_path / "trace.csv").write_text(HEADER + "=1+1,0,5,bert_8\n")
    miso("simulate", "--trace", "trace.csv", "--gpus", 1, "--out", ".", cwd=tmp_path)
    assert (tmp_path / "jobs.csv").read_text().splitlines()[1].startswith("'=1+1,")


@pytest.mark.parametrize("gap_s", [120, 60, 30])
def test_with_half_the_jobs_pinned_adaptive_still_beats_static(gap_s):
    traces = [generate(100, gap_s, seed) for seed in (1, 2)]
    assert mean_jct("adaptive", traces, pinned_share=0.5) < mean_jct("static", traces, pinned_share=0.5)
