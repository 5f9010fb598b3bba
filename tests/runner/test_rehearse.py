import json
import sys

import pytest

from tests.helpers import STEPPER, WRAPPERS, miso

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
    assert not (tmp_path / "checkpoints").exists()


def test_a_sound_program_with_a_signal(tmp_path):
    done = miso("rehearse", "--signal=USR1", "--progress", r"step (\d+)", WRAPPERS / "count.sh", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.startswith("Ready to be resized.")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["-c", LOOP.format(0, ", save=print")], "but began again at 0"),
        (["-c", LOOP.format(SAVED_AT, ", save=lambda n: open('at', 'w').write(str(n - 1))")], "repeats work"),
        (["-c", LOOP.format(0, ", save=lambda: 1 / 0")], "its save failed (ZeroDivisionError)"),
        (["-c", "raise SystemExit(4)"], "failed with status 4"),
        (["-c", f"try: exec({LOOP.format(0, ', save=print')!r})\nexcept: pass"], "caught the SystemExit"),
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
        (["--saved-exit=3", WRAPPERS / "count.sh"], "status 75, not 3"),
        (["--saved-file=other", WRAPPERS / "count.sh"], "had not written other"),
    ],
)
def test_a_wrong_description_is_told_what_to_fix(tmp_path, arguments, advice):
    assert advice in rehearse(tmp_path, "--signal=USR1", *arguments)["problem"]
