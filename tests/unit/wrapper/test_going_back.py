"""A list of work under the real wrapper saves as it goes, dies without warning, and is started again."""

import re
import shutil
import subprocess
import sys

import pytest

from slurm_miso.model.messages import Verb
from tests.helpers import ROOT, assert_each_step_ran_once, stepper, text_of, wait_for

OWN_SESSION = ("setsid",)  # the program kills its whole process group
WORK = """
import json, os, shutil, signal, time
from pathlib import Path
from slurm_miso import job
{before}
for item in job.items({items}):
    {body}
    if str(item) == os.environ.get("SAVE_AFTER"):
        time.sleep(1)
    if str(item) == os.environ.get("DIE_AT"):
        os.killpg(0, signal.SIGKILL)
    time.sleep(0.06 * (item == 0))
{after}
"""


def write(stage, body, *, items="range(8)", before="", after=""):
    (stage.directory / "work.py").write_text(WORK.format(body=body, items=items, before=before, after=after))


def start(stage, *options, within=(), **variables):
    """It saves once, soon after its first item. An earlier run's variables are gone."""
    before, run = stage.environment, int(stage.environment["SLURM_MISO_RUN"])
    stage.environment = before | variables
    status = stage.start(*options or ("--save-every=1h",), sys.executable, "work.py", within=(*OWN_SESSION, *within))
    stage.environment = before | {"SLURM_MISO_RUN": str(run + 1)}
    return status.wait()


def crash(stage, *options, **keywords):
    """It has saved by item 3, and dies at the end of item 6."""
    assert start(stage, *options, **{"SAVE_AFTER": "2", "DIE_AT": "6", **keywords}) == -9, stage.log


def numbers(path):
    return list(map(int, text_of(path).split()))


def test_a_list_ends_with_the_files_the_output_and_the_total_of_an_undisturbed_run(stage):
    for name in ("work_list.py", "pace.py"):
        shutil.copy(ROOT / "tests/programs/long" / name, stage.directory / name.replace("_list", ""))
    assert start(stage, STEP_S="0.02", DIE_AT="60") == start(stage, DIE_AT="120") == -9
    assert start(stage) == 0, stage.log
    assert text_of(stage.directory / "done.csv") == "".join(f"{n},item-{n}\n" for n in range(200))
    *each, last = re.findall("RESULT.*", stage.log)
    assert each == [f"RESULT of item-{n}" for n in range(200)]
    scores = (float(text_of(stage.directory / f"answers/item-{n}/score.txt")) for n in range(200))
    assert float(last.split()[2]) == pytest.approx(sum(scores)) and "resumed at batch" in stage.log


@pytest.mark.parametrize(
    ("before", "body"),
    [
        pytest.param("", 'print(item, file=open("rows", "a"))', id="appends"),
        pytest.param('rows = open("rows", "w", buffering=1)', "print(item, file=rows)", id="holds it open"),
        pytest.param('rows = open("rows", "a", buffering=1)', "print(item, file=rows)", id="holds it for appending"),
        pytest.param('p = Path("rows"); p.touch()', 'p.write_text(f"{p.read_text()} {item}")', id="rewrites"),
        pytest.param(
            'p = Path("rows"); p.touch()',
            'Path("new").write_text(f"{p.read_text()} {item}"); os.replace("new", p)',
            id="replaces",
        ),
        pytest.param(
            'os.mkdir("0"); Path("0/rows").touch()',
            'os.mkdir(f"{item + 1}"); text = Path(f"{item}/rows").read_text() + f" {item}"; shutil.rmtree(f"{item}"); '
            'Path(f"{item + 1}/rows").write_text(text); Path("rows").write_text(text)',
            id="keeps only its latest folder",
        ),
        pytest.param(
            "",
            'os.rename(f"to-do/{item}", f"{item}.in"); print(Path(f"{item}.in").read_text(), file=open("rows", "a"))',
            id="moves its inputs",
        ),
    ],
)
def test_each_item_counts_once_however_the_program_writes(stage, before, body):
    (stage.directory / "to-do").mkdir()
    for item in range(8):
        (stage.directory / f"to-do/{item}").write_text(str(item))
    write(stage, body, before=before)
    crash(stage)
    crash(stage)
    assert start(stage) == 0, stage.log
    assert numbers(stage.directory / "rows") == list(range(8))


KILLED_IN_A_SAVE = """
import sys
def on_event(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(os.environ.get("DIE_BEFORE", "?")) and Path("5").exists():
        os.killpg(0, signal.SIGKILL)
sys.addaudithook(on_event)
"""


@pytest.mark.parametrize("rename", [".next", "torch.pt", ".pickle"])
def test_a_kill_at_any_point_of_a_save_leaves_a_checkpoint_that_fits_the_files(stage, rename):
    body = 'print(item, flush=True); print(item, file=open("rows", "a")); open(str(item), "x"); time.sleep(0.15)'
    write(stage, body, items="range(12)", before=KILLED_IN_A_SAVE)
    assert start(stage, "--save-every=0.2s", DIE_BEFORE=rename) == -9
    assert start(stage) == 0 and "resumed at batch" in stage.log
    assert numbers(stage.directory / "rows") == list(map(int, stage.printed.split())) == list(range(12))


def test_output_that_the_script_redirects_has_each_line_once(stage):
    write(stage, "print(item, flush=True)")
    redirected = ("sh", "-c", '"$@" > rows', "sh")
    crash(stage, within=redirected)
    assert start(stage, within=redirected) == 0
    assert numbers(stage.directory / "rows") == list(range(8))


def test_a_full_disk_costs_a_save_but_not_the_job(stage):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if 2 < item < 6 else -1, -1))"
    write(stage, f"{limit}; time.sleep(0.2)", items="range(12)", before="import resource")
    assert start(stage, "--save-every=0.1s", DIE_AT="11") == -9
    assert stage.log.count("a save has failed") == 1 and not list(stage.directory.rglob(".draft*"))
    assert start(stage) == 0
    assert int(re.search(r"resumed at batch (\d+)", stage.log)[1]) > 6


def test_a_save_for_a_resize_that_fails_does_not_end_the_saves_as_it_goes(stage):
    limit = 'resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if os.access("full", os.F_OK) else -1, -1))'
    body = f"{limit}; ballast = os.urandom(9999); time.sleep(0.05)"
    write(stage, body, items="range(9999)", before="import resource")
    (stage.directory / "full").touch()
    stage.start("--save-every=0.2s", sys.executable, "work.py")
    stage.report(lambda it: it.can_save and it.batches > 1)
    stage.instruct(Verb.SAVE)
    assert stage.report(lambda it: it.pinned_because).pinned_because == "its save failed (OSError)"
    assert not list(stage.directory.rglob("torch.pt"))
    (stage.directory / "full").unlink()
    stage.report(lambda it: it.can_save and not it.pinned_because)
    assert list(stage.directory.rglob("torch.pt")) and "Traceback" not in stage.log


def test_rows_of_a_file_that_was_there_before_are_never_taken_back(stage):
    (stage.directory / "rows").write_text("100\n")
    write(stage, 'print(item, file=open("rows", "a"))')
    crash(stage)
    assert not list(stage.directory.rglob("torch.pt"))


def test_rows_that_another_job_has_appended_are_never_taken_back(stage):
    write(stage, 'print(item, file=open("rows", "a"))')
    crash(stage)
    other = {"SLURM_MISO_JOB": "8", "SLURM_MISO_RUN_ID": "8-1"}
    stage.spool.create_job_dir(stage.directory.stat().st_uid, "8")
    assert start(stage, **other) == 0
    assert start(stage) != 0 and "cannot take back what it then wrote to rows" in stage.log
    assert numbers(stage.directory / "rows") == [*range(7), *range(8)]


def test_a_job_that_has_ended_has_no_claim_on_a_file_that_is_begun_anew(stage):
    write(stage, 'print(item, file=open("rows", "a"))')
    stage.spool.create_job_dir(stage.directory.stat().st_uid, "8")
    assert start(stage, SLURM_MISO_JOB="8", SLURM_MISO_RUN_ID="8-1") == 0
    (stage.directory / "rows").unlink()
    crash(stage)
    assert start(stage) == 0 and numbers(stage.directory / "rows") == list(range(8))


def test_a_list_in_another_order_is_not_resumed(stage):
    write(stage, "pass", items='[0, 1, 2, 3, 4, 5, 6, 7, *map(int, os.environ.get("MORE", "89"))]')
    crash(stage)
    assert start(stage, MORE="98") != 0 and "the first run's items in the first run's order" in stage.log


def test_a_requeued_job_keeps_its_code_and_says_so(stage):
    write(stage, 'print(item, file=open("rows", "a"))')
    crash(stage)
    write(stage, 'print(-item, file=open("rows", "a"))')
    assert start(stage) == 0 and "work.py has been edited" in stage.log
    assert numbers(stage.directory / "rows") == list(range(8))


def test_a_job_that_failed_is_not_run_again_with_the_code_that_its_owner_has_mended(stage):
    write(stage, "assert item < 6")
    assert start(stage, SAVE_AFTER="2") == 1
    write(stage, "pass")
    assert start(stage) != 0 and "it failed and work.py was then edited" in stage.log
    assert list(stage.directory.rglob("torch.pt"))


def test_a_job_whose_checkpoint_was_deleted_starts_afresh(stage):
    write(stage, "print(item, file=rows)", before='rows = open("rows", "w")')
    crash(stage)
    next(stage.directory.rglob("torch.pt")).unlink()
    assert start(stage) == 0 and "resumed" not in stage.log
    assert numbers(stage.directory / "rows") == list(range(8))


def test_a_job_that_was_never_disturbed_leaves_no_checkpoint(stage):
    write(stage, "pass", after='print("had", len(list(Path().rglob("torch.pt"))))')
    assert start(stage, SAVE_AFTER="2") == 0 and "had 1" in stage.log
    assert not list(stage.directory.rglob("torch.pt"))


def test_a_list_is_resized_between_two_items(stage):
    write(stage, "seen.append(item)", items="(n * n for n in range(8))", before="seen = []", after="print(seen)")
    stage.environment["SLURM_MISO_SAVE_AT"] = "2,5"
    wrapper = stage.start(sys.executable, "work.py")
    stage.resume_until_it_ends()
    assert (wrapper.returncode, stage.log.count("resumed at batch")) == (0, 2)
    assert stage.printed == f"{[n * n for n in range(8)]}\n"


def test_a_save_of_the_programs_own_is_followed_by_an_exit_also_with_save_every(stage):
    wrapper = stage.start("--save-every=0.3s", "sh", "-c", f"exec {stepper('own')}")
    wait_for(lambda: stage.log.count("own from step") > 2)
    (stage.directory / "own.stop").touch()
    assert wrapper.wait() == 0 and "it has saved for --save-every" in stage.log
    assert_each_step_ran_once(stage.directory, "own")


@pytest.mark.parametrize("has_a_later_checkpoint", [False, True])
def test_rows_after_a_programs_own_save_are_taken_back_if_it_resumes_from_that_save(stage, has_a_later_checkpoint):
    (stage.directory / "work.py").write_text("""
import os, signal
from pathlib import Path
from slurm_miso import job
done = Path("done")
for step in job.steps(range(int(done.read_text()) if done.exists() else 0, 9), lambda n: done.write_text(str(n))):
    print(step, file=open("rows", "a"))
    if str(step) == os.environ.get("DIE_AT"):
        os.killpg(0, signal.SIGKILL)
""")
    stage.environment |= {"SLURM_MISO_SAVE_AT": "3", "DIE_AT": "6"}
    stage.start(sys.executable, "work.py", within=OWN_SESSION)
    stage.resume_until_it_ends()
    assert numbers(stage.directory / "rows") == list(range(7))
    if has_a_later_checkpoint:
        (stage.directory / "done").write_text("7")
    assert start(stage, "--", SLURM_MISO_RUN="1", DIE_AT="") == 0
    assert numbers(stage.directory / "rows") == list(range(9))


def test_arrays_objects_and_large_lists_are_carried_over_a_crash(stage):
    before = """
import collections, dataclasses, subprocess, numpy
@dataclasses.dataclass
class Tally:
    seen: int = 0
tally, counts, table = Tally(), collections.Counter(), numpy.zeros((8, 20_000))
records, noise = [{"n": n} for n in range(3000)], numpy.random.default_rng(1)
"""
    body = "tally.seen += 1; counts[item % 2] += 1; table[item] += noise.random(); records[item]['n'] *= 2; "
    body += "last = records[item]; ran = subprocess.run(['true']); latest = table[item] + 1"
    after = "print('RESULT', tally, counts, table.sum(), sum(it['n'] for it in records), last is records[7])"
    write(stage, body, before=before, after=after)
    plain = subprocess.check_output([sys.executable, "work.py"], cwd=stage.directory, text=True)
    crash(stage)
    assert start(stage) == 0 and "resumed at batch" in stage.log
    assert stage.printed == plain
