import json
import os
import subprocess
import sys

import pytest

from tests.helpers import MISO, STEPPER, WRAPPERS, miso

LOOP = "import time\nfrom slurm_miso import job\nfor _ in job.steps(range({}, 10**5){}): time.sleep(0.01)"
SAVED_AT = "int(open('at').read()) if __import__('os').path.exists('at') else 0"


def rehearse(directory, *arguments):
    done = miso("rehearse", "--json", "--after=0.2", *arguments, cwd=directory)
    findings = json.loads(done.stdout)
    assert done.returncode == bool(findings["problem"])
    return findings


def test_a_sound_program(tmp_path):
    findings = rehearse(tmp_path, sys.executable, STEPPER, "a")
    assert findings["saved"] and not findings["problem"]
    assert findings["saved_at"] == findings["resumed_at"] > 0
    assert findings["restart_cost_s"] == findings["save_s"] + findings["startup_s"]
    assert findings["saved_at"] < findings["compared_at"] < 20_000
    assert findings["compared"] == ["a.steps", "job.checkpoint_dir()/done", "the last lines printed"]
    assert not list(tmp_path.iterdir())


def test_a_sound_program_with_a_signal(tmp_path):
    arguments = "--after=0", "--signal=USR1", "--progress", r"step (\d+)", WRAPPERS / "count.sh", 60
    done = miso("rehearse", *arguments, cwd=tmp_path)
    assert done.returncode == 0 and "Ready to be resized." in done.stdout.splitlines()


def test_a_long_program_with_a_signal_is_not_proven(tmp_path):
    arguments = "--signal=USR1", "--progress", r"step (\d+) of (\d+)", WRAPPERS / "count.sh", 10**6
    findings = rehearse(tmp_path, *arguments)
    assert findings["verdict"] == "not proven" and "could not be stopped at the same batch" in findings["problem"]
    assert findings["resumed_at"] >= findings["saved_at"] > 0


def test_a_signal_ends_the_rehearsal_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "work").mkdir(), (tmp_path / "scratch").mkdir()
    command = [*MISO, "rehearse", "--after=1000", sys.executable, STEPPER, "a"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen(command, cwd=tmp_path / "work", env=environment, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "a from step 0\n"
        run.terminate()
        assert "the rehearsal was interrupted" in run.stdout.read()
    assert run.returncode == 1 and not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["-c", LOOP.format(0, ", save=print")], "but began again at 0"),
        (["-c", LOOP.format(SAVED_AT, ", save=lambda n: open('at', 'w').write(str(n - 1))")], "repeats work"),
        (["-c", LOOP.format(0, ", save=lambda: 1 / 0")], "its save failed (ZeroDivisionError)"),
        (["-c", "raise SystemExit(4)"], "failed with status 4"),
        (
            ["-c", "from slurm_miso import job; job.begin(); job.pin('it has an EMA'); job.time.sleep(600)"],
            "pinned, since it has an EMA",
        ),
        (["-c", "pass"], "declared no way to save"),
    ],
)
def test_a_faulty_program_is_told_what_to_fix(tmp_path, arguments, advice):
    assert advice in rehearse(tmp_path, sys.executable, *arguments)["problem"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--timeout=0.5", "sleep", "600"], "no handler for SIGUSR1"),
        (["--timeout=0.5", "--progress", r"batch (\d+)", WRAPPERS / "count.sh"], "matched --progress"),
        (["--saved-exit=3", WRAPPERS / "count.sh", 60], "status 75, not 3"),
        (["--saved-file=other", WRAPPERS / "count.sh", 60], "had not written other"),
    ],
)
def test_a_wrong_description_is_told_what_to_fix(tmp_path, arguments, advice):
    assert advice in rehearse(tmp_path, "--signal=USR1", *arguments)["problem"]
