"""`simulate`, `compare` and `sweep` across systems and formats."""

import csv
import gzip
import json
import os
import signal
import subprocess

import pytest

from slurm_miso import assets
from tests.helpers import MISO, miso, wait_for
from tests.unit.simulator.advice.histories import history

SIXTY = assets.DATA / "tiresias/60_job.csv"
SWEEP = ("sweep", "--policy", "blox:fifo,blox:las", "--loads", "2,4", "--workload", "blox-small", "--gpus", 32)


def as_json(*arguments):
    done = miso(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_every_kind_of_policy_gets_the_same_jobs_of_a_foreign_trace():
    rows, notes = as_json("compare", SIXTY, "--gpus", 2, "--policy", "whole,adaptive,tiresias:fifo,blox:las,deepboot")
    assert [it["jobs"] for it in rows] == [30] * 5
    assert rows[0]["mean_jct_s"] == rows[2]["mean_jct_s"]  # two event loops, one rule
    assert "30 that use several GPUs" in notes and "a random curve from the profiles" in notes


def test_an_option_that_no_chosen_policy_heeds_is_named():
    _, notes = as_json("simulate", "--trace", SIXTY, "--gpus", 8, "--policy=blox:fifo", "--scheme=yarn", "--round=60")
    assert notes == "Note: --scheme is an option of tiresias, and changes nothing here.\n"


def test_jobs_larger_than_the_cluster_are_left_out_aloud():
    summary, notes = as_json("simulate", "--trace", SIXTY, "--gpus", 1, "--policy", "blox:srtf")
    assert (summary["jobs"], summary["left_out"]) == (30, 30) and "30 that need more GPUs" in notes


@pytest.mark.parametrize("policy", ["tiresias:fifo/yarn", "blox:las", "deepboot"])
def test_a_name_stays_text_and_the_folder_keeps_its_files(tmp_path, policy):
    path = history(tmp_path / "history", 3, name="=cmd(),x")
    summary, _ = as_json("simulate", "--trace", path, "--gpus", 2, "--policy", policy, "--out", tmp_path)
    rows = list(csv.DictReader((tmp_path / "jobs.csv").read_text().splitlines()))
    assert [it["name"] for it in rows] == ["'=cmd(),x"] * 3 and path.exists()
    assert sum(float(it["jct_s"]) for it in rows) / 3 == pytest.approx(summary["mean_jct_s"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--policy", "tiresias:dlas-gp"], "Did you mean 'dlas-gpu'?"),
        (["--policy", "tiresias:fifo", "--scheme", "yarm"], "Did you mean 'yarn'?"),
        (["--policy", "blox:las", "--admission", "some"], "neither 'all' nor a load factor"),
        (["--policy", "depboot"], "Did you mean 'deepboot'?"),
        (["--policy", "blox:las", "--track", "70-80"], "no job is tracked"),
        (["--cluster", assets.DATA / "tiresias/n32g4.csv"], "the cluster file has 128"),
    ],
)
def test_a_mistake_gets_one_message(options, message):
    done = miso("simulate", "--trace", SIXTY, "--gpus", 8, *options)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1) and message in done.stderr


def test_a_sweep_carries_on_after_an_interruption(tmp_path):
    (tmp_path / "mine.txt").touch()
    arguments = *SWEEP, "--admission", "all,1.2", "--jobs", 150, "--out", tmp_path
    with subprocess.Popen([*MISO, *map(str, arguments)], start_new_session=True, stderr=subprocess.PIPE) as first:
        saved = wait_for(lambda: next((it for it in tmp_path.glob("*/result.json") if it.stat().st_size), None))
        os.killpg(first.pid, signal.SIGINT)
        assert b"Traceback" not in first.communicate()[1]
    written_ns = saved.stat().st_mtime_ns
    rows, notes = as_json(*arguments)
    assert "of 8 runs are already in" in notes and saved.stat().st_mtime_ns == written_ns
    assert len({(it["policy"], it["load"]) for it in rows}) == 8 and {it["jobs"] for it in rows} == {150}
    assert len((tmp_path / "sweep.csv").read_text().splitlines()) == 9
    assert (tmp_path / "mine.txt").exists() and (tmp_path / "report.html").exists()


def test_a_sweep_sets_a_traces_load_and_reuses_no_run_of_other_settings(tmp_path):
    arguments = "sweep", "--trace", SIXTY, "--policy", "tiresias:fifo", "--loads", 59 * 3600 / 1779, "--out", tmp_path
    assert [round(as_json(*arguments, "--gpus", it)[0][0]["mean_jct_s"], 2) for it in (8, 16)] == [1556.48, 200.82]


@pytest.mark.parametrize("command", [("trace", "info"), ("advise",), ("compare", "--gpus=8")])
def test_a_trace_that_does_not_fit_in_memory_is_refused_in_one_line(tmp_path, command):
    (tmp_path / "large.gz").write_bytes(gzip.compress(b'{"jobs": [') + gzip.compress(b'{"a":1},' * 2**20) * 100)
    limited = "bash", "-c", 'ulimit -v 400000; exec "$@"', "-", *MISO, *command, tmp_path / "large.gz"
    done = subprocess.run(limited, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "ran out of memory" in done.stderr
