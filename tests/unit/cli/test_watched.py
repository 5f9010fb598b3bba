"""`slurm-miso watched` promises only what routing would do."""

import json
import time

import pytest
from msgspec.structs import replace

from slurm_miso.cli.status.watched import grouped, summed
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.model.watched import RunEnd
from slurm_miso.policies.routing.hindsight import outcomes
from slurm_miso.policies.routing.refusal import Rule
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns
from tests.helpers import miso
from tests.unit.policies.routing.kinds import HOUR_S, PRIOR, run, runs

FREED = 1 - 1.3 / 7  # by an hour at 5% use on the smallest slice


def total_of(watched):
    return summed(watched, outcomes(watched, 1.5, PRIOR), 1.5)


def held_back(total):
    return {it.rule: it.jobs for it in total.held_back}


def test_the_five_watched_jobs_and_the_last_in_the_queue_free_nothing():
    total = total_of(runs(20))
    assert (total.routed_jobs, held_back(total)) == (14, {Rule.PROVED: 5, Rule.USEFUL: 1})
    assert (total.freed_gpu_hours, total.by_asking_gpu_hours) == pytest.approx((14 * FREED, 6 * FREED))


@pytest.mark.parametrize(
    ("facts", "rule"),
    [
        pytest.param({"is_batch": False}, Rule.REPEATABLE, id="srun"),
        pytest.param({"may_requeue": False}, Rule.REPEATABLE, id="--no-requeue"),
        pytest.param({"script": ScriptVerdict("line 3 removes a file")}, Rule.REPEATABLE, id="its script"),
        pytest.param({"whole_gpu_options": ("--cpus-per-gpu",)}, Rule.KEPT, id="an option"),
        pytest.param({"max_time_s": 2 * HOUR_S}, Rule.KEPT, id="it may need all the time that there is"),
        pytest.param({"cpus": 16}, Rule.USEFUL, id="its CPUs"),
        pytest.param({"submitted_s": 1e9}, Rule.USEFUL, id="no job waited"),
        pytest.param({"is_batch": None}, Rule.PROVED, id="a record of an earlier release"),
    ],
)
def test_what_routing_never_gives_is_left_to_the_owners(facts, rule):
    total = total_of(runs(20, **facts))
    assert (total.routed_jobs, total.freed_gpu_hours, total.held_back[0].rule) == (0, 0, rule)
    assert total.by_asking_gpu_hours == pytest.approx(20 * FREED)


def test_jobs_that_ran_side_by_side_had_no_evidence_of_each_other():
    together = [replace(it, began_s=100.0 + at, ended_s=HOUR_S) for at, it in enumerate(runs(20))]
    assert held_back(total_of(together)) == {Rule.PROVED: 20}


def test_one_users_jobs_prove_nothing_for_another():
    assert total_of([run(number, uid=number % 4) for number in range(1, 21)]).routed_jobs == 0


def test_a_trial_is_counted_and_nothing_is_promised_of_its_result():
    total = total_of(runs(20, use=0.95, work_rate=0.1))
    assert total.routed_jobs == 1 and total.freed_gpu_hours < 0.1
    assert total.held_back[0].rule is Rule.FAST_ENOUGH and "only a trial" in total.held_back[0].why


@pytest.mark.parametrize("facts", [{"peak_mib": 30_000}, {"end": RunEnd.FAILED}], ids=["too large", "failed"])
def test_a_job_that_would_be_run_again_costs_time_and_ends_its_kinds_gain(facts):
    total = total_of([*runs(7), run(8, **facts), *runs(12, first=9)])
    assert (total.routed_jobs, held_back(total)[Rule.REPEATABLE]) == (3, 12)
    assert total.freed_gpu_hours == pytest.approx(2 * FREED - 1.3 / 7)


@pytest.mark.parametrize(
    ("facts", "fits", "freed"),
    [
        pytest.param({"use": 0.0}, "1g.5gb", 6 / 7, id="idle and small"),
        pytest.param({}, "1g.5gb", FREED, id="the time that it would lose is not freed"),
        pytest.param({"use": 0.0, "peak_mib": 4800}, "2g.10gb", 5 / 7, id="memory needs a margin"),
        pytest.param({"use": 0.0, "peak_mib": 15000}, "3g.20gb", 1 / 2, id="a 3g takes half of the card"),
        pytest.param({"use": 0.9}, None, 0, id="busy"),
        pytest.param({"peak_mib": 30000}, None, 0, id="large"),
        pytest.param({"needs_whole_gpu": "graphics"}, None, 0, id="graphics"),
        pytest.param({"supports_mig": False}, None, 0, id="a card that cannot be cut"),
        pytest.param({"samples": 1}, None, 0, id="hardly sampled"),
        pytest.param({"profile": "3g.20gb", "use": None}, None, 0, id="on a slice already"),
    ],
)
def test_what_an_owner_could_ask_for(facts, fits, freed):
    total = total_of([run(1, **facts)])
    assert (total.fits, total.by_asking_gpu_hours) == (fits, pytest.approx(freed, abs=1e-5))


def test_a_job_fits_only_if_all_its_runs_do_and_rows_ignore_the_numbers_in_names():
    watched = [run(1, name="t-1"), run(2, job_id="1", name="t-1", run=1, peak_mib=30000), run(3, name="t-0.25")]
    (row,) = grouped(watched, {}, "kind", 1.5)
    assert (row.kind, row.jobs, row.fitting_jobs, row.gpu_hours) == ("t-#", 2, 1, 3)


def test_the_command_reports_the_three_gains_apart_and_says_why(tmp_path):
    Spool(tmp_path).create()
    (tmp_path / "conf").write_text(f'spool = "{tmp_path}"')
    notebook = run(1, name="jupyter\x1b", job_id="90", raw_id="90", uid=0, is_batch=False, idle_s=1800.0)
    stalled = run(2, name="stalled", job_id="91", raw_id="91", profile="3g.20gb", sm_share=0.5, idle_s=1440.0)
    shift_s = time.time() - 30 * HOUR_S
    for it in (*runs(20), notebook, stalled):
        times = {name: getattr(it, name) + shift_s for name in ("submitted_s", "began_s", "ended_s")}
        WatchedRuns(Spool(tmp_path)).append(replace(it, **times))
    said = miso("watched", "--config", tmp_path / "conf").stdout
    assert "a slice to 14 of 21 jobs, and freed 11.4 of 21.5 GPU-hours" in said
    assert "Owners could free 5.7 more" in said
    assert "0.7 GPU-hours idle, of which notebooks and other interactive jobs held 0.5" in said
    assert "jupyter?, 1 job (Repeatable): it is not a batch job. Use sbatch" in said
    first = json.loads(miso("watched", "--config", tmp_path / "conf", "--json").stdout)["rows"][0]
    assert (first["kind"], first["routed_jobs"], first["held_back"][0]["rule"]) == ("train", 14, "Proved")
