"""The lines before an adapter's loop run again at a resume. They do what they first did, or the job is pinned."""

import os
import sys

import pytest

from slurm_miso.model.messages import Phase, Verb
from tests.corpus.comparison import run

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
PROGRAM = """
import datetime, glob, os, pathlib, sqlite3, subprocess, sys, tempfile, time, uuid, torch
from slurm_miso.job.torch import steps
{before}
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in steps(12, model, optimizer):
    optimizer.zero_grad(), model(torch.randn(4, 1)).square().mean().backward(), optimizer.step()
    {inside}
print("RESULT", model.weight.item())
"""


def program(tmp_path, before="", inside="pass"):
    (path := tmp_path / "train.py").write_text(PROGRAM.format(before=before, inside=inside))
    return path


LOOKS_AROUND = """
if os.path.exists("best.txt") or glob.glob("parts/*.txt") or list(pathlib.Path("parts").rglob("*")):
    sys.exit()
try:
    earlier = open("rows.csv").read()
except FileNotFoundError:
    earlier = ""
os.mkdir("parts")
if not os.path.lexists("latest"):
    os.symlink("parts", "latest")
total = int(open("counter").read())
subprocess.run(["uname", "-a"], capture_output=True)
out = f"runs/{datetime.datetime.now():%H%M%S.%f}-{uuid.uuid4().hex}"
os.makedirs(out)
"""
WRITES = """
    for name in ("best.txt", f"parts/{step}.txt", "rows.csv", f"{out}/{step}"):
        pathlib.Path(name).write_text(f"{step} {earlier!r}")
    pathlib.Path("counter").write_text(str(total + step))
"""


def test_the_first_lines_find_the_folders_and_files_as_the_first_run_did(tmp_path):
    path = program(tmp_path, LOOKS_AROUND, WRITES.strip())
    for name in ("undisturbed", "resized"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "counter").write_text("100")
    undisturbed, resized = run(tmp_path / "undisturbed", path), run(tmp_path / "resized", path, save_at=(3, 8))
    assert (resized.resumes, resized.pinned_because) == (2, "")
    assert (resized.result, resized.files) == (undisturbed.result, undisturbed.files)
    assert resized.files["counter"] == b"111"


@pytest.mark.parametrize(
    ("before", "inside", "reason"),
    [
        ("os.system('rm -rf out; mkdir out')", "pass", "train.py:4 runs a shell command before the loop"),
        ("sqlite3.connect('study.db')", "pass", "train.py:4 opens a database"),
        ("os.rename('task', 'taken')", "pass", "it moves or removes task"),
        (
            "os.mkdir(str(int(os.stat('.').st_mtime)))",
            "pass",
            "named by the clock",
        ),
        ("out = tempfile.mkdtemp(dir='.')", "open(f'{out}/a', 'w').close()", "a folder from tempfile"),
    ],
)
def test_first_lines_that_cannot_be_repeated_pin_the_job(tmp_path, before, inside, reason):
    (tmp_path / "asked").mkdir()
    (tmp_path / "asked/task").touch()
    asked = run(tmp_path / "asked", program(tmp_path, before, inside), save_at=(3,))
    assert asked.resumes == 0 and reason in asked.pinned_because and asked.result


def test_a_library_finds_the_cache_that_it_built_in_the_first_run(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "caching.py").write_text(
        "import os\n"
        "if not os.path.exists('cache'):\n"
        "    os.makedirs('cache.incomplete/part')\n"
        "    os.rename('cache.incomplete', 'cache')\n"
    )
    resized = run(tmp_path / "resized", program(tmp_path, "import caching"), save_at=(3,), PYTHONPATH=str(library))
    assert (resized.resumes, resized.pinned_because) == (1, "")


def test_a_program_that_loads_and_overwrites_its_own_large_checkpoint_is_resized(tmp_path):
    import torch

    inside = "torch.save({'step': step, 'large': torch.zeros(2_000_000)}, 'last.pt')"
    (tmp_path / "resized").mkdir()
    torch.save({"step": 0, "large": torch.zeros(2_000_000)}, tmp_path / "resized/last.pt")
    path = program(tmp_path, "first = torch.load('last.pt')['step']", f"{inside}; print('RESULT', first)")
    resized = run(tmp_path / "resized", path, save_at=(3,))
    assert (resized.resumes, resized.pinned_because, resized.result[:-1]) == (1, "", ["RESULT 0"] * 12)


def test_a_driver_that_starts_the_training_pins_the_job(tmp_path):
    (driver := tmp_path / "driver.py").write_text(
        "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]])"
    )
    asked = run(tmp_path / "asked", driver, program(tmp_path), save_at=(3,))
    assert asked.resumes == 0 and "driver.py starts the training" in asked.pinned_because


def test_a_private_checkpoint_is_hidden_and_only_its_owner_can_enter_its_folder(stage):
    stage.environment["SLURM_MISO_SAVE_AT"] = "3"
    stage.start(sys.executable, program(stage.directory))
    stage.resume_until_it_ends()
    records = stage.directory / f".slurm-miso-{os.getuid()}"
    assert (records / "checkpoints/7-1/torch.pt").exists() and records.stat().st_mode & 0o777 == 0o700
    assert not (stage.directory / "checkpoints").exists()


# Stands in for CUDA's allocator, which counts a failure even if the program catches it.
SKIPS_WHAT_DOES_NOT_FIT = """
from slurm_miso.job import _allocator
class Cuda:
    failures = 0
    max_memory_allocated = staticmethod(int)
    memory_stats = staticmethod(lambda: {"num_ooms": Cuda.failures})
_allocator._cuda = lambda: Cuda
os.makedirs(out := f"out-{os.environ['SLURM_MISO_RUN_ID']}", exist_ok=True)
"""
KEEPS_ITS_LATEST = """
    if step == 9 and os.environ["SLURM_MISO_BELOW_REQUEST"] == "1":
        Cuda.failures += 1
        continue
    for name in ("rows", "late") if step > 5 else ("rows",):
        with open(f"{out}/{name}", "a") as file:
            print(step, file=file)
    open(f"{out}/model-{step}", "x").close()
    if step:
        os.remove(f"{out}/model-{step - 1}")
"""


def test_a_caught_lack_of_memory_on_a_slice_of_our_choosing_goes_back_to_the_checkpoint(stage):
    path = program(stage.directory, SKIPS_WHAT_DOES_NOT_FIT, KEEPS_ITS_LATEST.strip())
    stage.environment |= {"SLURM_MISO_SAVE_AT": "3", "SLURM_MISO_BELOW_REQUEST": "0"}
    for run_number, phase in enumerate([Phase.SAVED, Phase.OUT_OF_MEMORY]):
        stage.start(sys.executable, path)
        report = stage.report(lambda it, run=run_number: it.run == run and it.phase is not Phase.RUNNING)
        assert (report.phase, report.sees_failed_allocations, report.pinned_because) == (phase, True, "")
        stage.process.terminate()
        stage.process.wait()
        stage.environment |= {"SLURM_MISO_RUN": str(run_number + 1), "SLURM_MISO_BELOW_REQUEST": str(1 - run_number)}
    assert stage.start(sys.executable, path).wait() == 0
    files = {file.name: file.read_text().split() for file in (stage.directory / "out-7-1").iterdir()}
    assert files == {"rows": list(map(str, range(12))), "late": list(map(str, range(6, 12))), "model-11": []}


def test_a_program_that_appends_to_a_shared_file_keeps_the_memory_that_it_asked_for(stage):
    inside = "print(step, file=open('all-results', 'a'))"
    stage.environment["SLURM_MISO_SAVE_AT"] = "3"
    stage.start(sys.executable, program(stage.directory, SKIPS_WHAT_DOES_NOT_FIT, inside))
    assert not stage.report(lambda report: report.phase is Phase.SAVED).sees_failed_allocations
    stage.move += 1
    stage.instruct(Verb.STOP)


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("# save_and_exit is not used here\nfrom slurm_miso import job", None),
        ("def save_and_exit(): ...\nsave_and_exit()", None),
        ("from slurm_miso import job\nself.save_and_exit()", None),
        ("from slurm_miso import job\njob.save_and_exit(save)", 2),
        ("import slurm_miso.job as resizing\nresizing.save_and_exit(save)", 2),
        ("from slurm_miso.job import save_and_exit", 1),
    ],
)
def test_only_a_real_use_of_save_and_exit_turns_the_adapters_off(tmp_path, source, line):
    from slurm_miso.job._resume.automatic import _line_that_saves

    (tmp_path / "train.py").write_text(source)
    assert _line_that_saves(tmp_path / "train.py") == line
