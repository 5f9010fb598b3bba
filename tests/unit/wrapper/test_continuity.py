"""The wrapper stops a run that has lost progress, and keeps checkpoints apart."""

import gzip
import os
import signal
import subprocess
import sys

import pytest

from slurm_miso.model.messages import Instruction, Phase, Verb
from slurm_miso.wrapper.continuity.resume import Position, lost_progress
from slurm_miso.wrapper.continuity.run_ids import Registration, RunState, may_continue
from tests.helpers import PYTHONS, ROOT, STEPPER, WRAPPERS, assert_each_step_ran_once, miso, steps_of, wait_for

STEP = sys.executable, STEPPER, "a"


@pytest.mark.parametrize(
    ("saved", "resumed", "is_gone", "is_lost"),
    [
        pytest.param(Position(40, 100), Position(40, 100), False, False, id="where it saved"),
        pytest.param(Position(40, 100), Position(0, 100), False, True, id="from the start"),
        pytest.param(Position(40, None, True), Position(32, None, True), False, True, id="from an older checkpoint"),
        pytest.param(Position(40, 100), Position(50, 100), True, False, id="from a later checkpoint of its own"),
        pytest.param(Position(40, 100), Position(0, 60), False, False, id="a loop over the remaining steps"),
        pytest.param(Position(240), Position(40, 100), False, False, id="a loop for each epoch"),
        pytest.param(Position(240), Position(0, 100), True, True, id="the same, without its files"),
        pytest.param(None, None, True, True, id="no counts, and no files"),
    ],
)
def test_lost_progress(saved, resumed, is_gone, is_lost):
    assert bool(lost_progress(saved, resumed, checkpoint_is_gone=is_gone)) is is_lost


@pytest.mark.parametrize("loss", ["moved", "removed", "older"])
def test_p13_a_run_that_has_lost_its_checkpoint_stops_before_its_first_batch(stage, loss):
    stage.start(*STEP)
    saved = stage.requeue()
    if loss == "moved":
        stage.environment["SLURM_MISO_CHECKPOINTS"] = "scratch"
    elif loss == "removed":
        (stage.directory / "checkpoints/7-1/done").unlink()
    else:
        (stage.directory / "checkpoints/7-1/done").write_text("2")
    assert stage.start(*STEP).wait() == 75
    cause = "the checkpoint that it saved is gone" if loss == "removed" else f"it saved at batch {saved.batches} but"
    assert cause in stage.log and cause in stage.report().notices[0]
    assert len(steps_of(stage.directory, "a")) == saved.batches


def test_p13_the_later_lines_of_a_stopped_run_do_not_run(stage):
    stage.start(*STEP)
    stage.requeue()
    (stage.directory / "checkpoints/7-1/done").unlink()
    assert stage.start(*STEP, within=("bash", "-c", '"$@"; touch published', "bash")).wait() != 0
    assert not (stage.directory / "published").exists()


@pytest.mark.parametrize("is_lost", [False, True])
def test_p13_a_program_that_only_prints_its_progress_is_checked_too(stage, is_lost):
    stage.start("--signal=USR1", "--saved-file=count-*", "--progress", r"step (\d+)", WRAPPERS / "count.sh", 9999)
    stage.report(lambda report: report.can_save and report.batches > 5)
    stage.instruct(Verb.SAVE)
    stage.report(lambda report: report.phase is Phase.SAVED)
    if is_lost:
        (stage.directory / "count-7-1.txt").write_text("1")
    stage.instruct(Verb.STAY)
    wait_for(lambda: "resumed at batch" in stage.log)
    assert ("the job is stopped" in stage.log) is is_lost
    assert not is_lost or stage.process.wait() == 75


def test_p13_a_command_that_skips_its_training_after_a_restart_fails(stage):
    program = "import os, runpy, sys; os.path.exists('a.steps') or runpy.run_path(sys.argv.pop(1))"
    wrapper = stage.start(sys.executable, "-c", program, STEPPER, "a")
    stage.report(lambda report: report.batches > 5)
    saved = stage.restart_in_place()
    assert wrapper.wait() == 75
    assert stage.log.count(f"it saved at batch {saved.batches}, but after the restart it ended without training") == 1


def test_a_program_with_no_way_to_save_is_told_so(stage):
    assert stage.run("true", text=True).stderr.count("has declared no way to save") == 1
    assert "no way to save" not in stage.run("--stage=b", *STEP, "--steps=2", text=True).stderr


FINALLY = """
import atexit, gzip, time
from slurm_miso import job
mark = job.checkpoint_dir() / "done"
atexit.register(print, "at exit")
with gzip.open("closed.gz", "wt") as closed:
    pass
try:
    with open("rows", "a") as rows, gzip.open("rows.gz", "at") as packed:
        start = int(mark.read_text()) if mark.exists() else 0
        for step in job.steps(range(start, 12), save=lambda n: mark.write_text(str(n))):
            print(step, file=rows)
            print(step, file=packed)
finally:
    print("finally")
"""


def test_p13_nothing_of_a_program_runs_after_its_save_and_its_files_are_whole(stage):
    stage.environment["SLURM_MISO_SAVE_AT"] = "3,7"
    stage.start(sys.executable, "-c", FINALLY)
    stage.resume_until_it_ends()
    assert stage.printed == "finally\nat exit\n" and stage.log.count("on the same slice") == 2
    rows = "".join(f"{step}\n" for step in range(12))
    assert (stage.directory / "rows").read_text() == rows
    assert gzip.decompress((stage.directory / "rows.gz").read_bytes()).decode() == rows


def test_a_program_with_its_own_use_for_sigusr1_is_not_saved_on_it(stage):
    own = "import runpy, signal, sys; signal.signal(signal.SIGUSR1, lambda *_: print('mine', flush=True))"
    wrapper = stage.start(sys.executable, "-c", f"{own}; runpy.run_path(sys.argv.pop(1))", STEPPER, "a")
    before = stage.report(lambda report: report.can_save)
    wrapper.send_signal(signal.SIGUSR1)
    wait_for(lambda: "mine" in stage.log)
    stage.report(lambda report: report.batches > before.batches + 50)
    assert stage.log.count("a from step") == 1


def test_p13_a_second_training_does_not_resume_from_the_checkpoint_of_a_resize(stage):
    stage.start("--rerunnable", "sh", "-c", '"$@" a; "$@" b --steps=3', "sh", sys.executable, STEPPER)
    stage.restart_in_place()
    (stage.directory / "a.stop").touch()
    assert stage.process.wait() == 0
    assert [step for step, _ in steps_of(stage.directory, "b")] == [0, 1, 2]
    assert (stage.directory / "checkpoints/7-1.first-training/done").exists()


def test_p13_unnamed_runs_keep_their_checkpoints_when_they_arrive_in_another_order(stage):
    def directory_of(name):
        return stage.run(sys.executable, "-c", "from slurm_miso import job; print(job.checkpoint_dir())", name).stdout

    first = {name: directory_of(name) for name in "ab"}
    stage.environment["SLURM_MISO_RUN"] = "1"
    assert {name: directory_of(name) for name in "ba"} == first and first["a"] != first["b"]


def become_job(stage, job_id, run_id):
    stage.spool.create_job_dir(os.getuid(), job_id)
    stage.environment |= {"SLURM_MISO_JOB": job_id, "SLURM_MISO_SINCE": "1700000000", "SLURM_MISO_RUN_ID": run_id}


def run_id_of(stage, job_id, exported, *options):
    become_job(stage, job_id, exported)
    return stage.run(*options, "printenv", "SLURM_MISO_RUN_ID", text=True).stdout.strip()


def test_p13_jobs_that_export_one_run_id_get_checkpoints_of_their_own(stage):
    become_job(stage, "7", "sweep")
    stage.start(*STEP)
    stage.report(lambda report: report.batches)
    assert run_id_of(stage, "8", "sweep") == "sweep-8-1700000000"
    (stage.directory / "a.stop").touch()
    assert stage.process.wait() == 0 and (stage.directory / "checkpoints/sweep").is_dir()
    assert run_id_of(stage, "9_1", "sweep") == run_id_of(stage, "9_1", "sweep", "--stage=b") == "sweep-9_1-1700000000"


def test_one_new_job_continues_a_stopped_one_by_the_line_in_its_receipt(stage):
    become_job(stage, "7", "mine")
    stage.start(*STEP)
    stage.report(lambda report: report.batches)
    stage.process.send_signal(signal.SIGUSR1)
    stage.report(lambda report: report.phase is Phase.SAVED)
    stage.move += 1
    stage.instruct(Verb.STOP)
    assert stage.process.wait() == 75 and "export SLURM_MISO_RUN_ID=mine\n" in stage.log
    (stage.directory / "a.stop").touch()
    become_job(stage, "8", "mine")
    assert "continuing job 7" in stage.run(*STEP, text=True).stderr
    assert_each_step_ran_once(stage.directory, "a")
    assert run_id_of(stage, "9", "mine") != "mine"


@pytest.mark.parametrize(
    ("run_id", "owner", "state", "job_id", "expected"),
    [
        ("sweep", "5", "stopped", "9", True),
        ("sweep", "5_1", "stopped", "5_2", False),
        ("sweep", "5_1", "stopped", "9_1", True),
        ("sweep", "4", "running", "9", False),
        ("sweep", "4", "preempted", "9", True),
        ("sweep", "5", "preempted", "9", False),
        ("4-1700000000", "4", "running", "9", True),
        ("5-1700000000", "5", "running", "9", False),
        ("4-1700000000", "4", "finished", "9", False),
    ],
)
def test_who_may_continue_a_job(run_id, owner, state, job_id, expected):
    registration = Registration(owner, "", state=RunState(state))
    assert may_continue(run_id, registration, job_id, lambda: {"5", "5_1", "9"}) is expected


@pytest.mark.parametrize(("since", "run", "is_kept"), [(100, 1, True), (200, 0, False), (200, 1, False)])
def test_a_reused_job_id_gets_an_empty_spool_directory(stage, since, run, is_kept):
    stage.spool.create_job_dir(os.getuid(), "8", 100, 0)
    (marker := stage.spool.job_dir(os.getuid(), "8") / "finished").touch()
    stage.spool.create_job_dir(os.getuid(), "8", since, run)
    assert marker.exists() is is_kept


@pytest.mark.parametrize(("run", "is_kept"), [(1, True), (0, False)])
def test_a_running_job_of_the_first_release_keeps_its_spool_directory(stage, run, is_kept):
    (marker := stage.spool.job_dir(os.getuid(), "7") / "finished").touch()
    stage.spool.create_job_dir(os.getuid(), "7", 100, run)
    assert marker.exists() is is_kept


def test_an_order_for_an_older_job_with_the_same_id_is_ignored(stage):
    become_job(stage, "7", "7-1700000000")
    stage.spool.write_instruction(os.getuid(), "7", Instruction(0, 1, Verb.GO, "stale", since=1600000000))
    stage.start(*STEP)
    assert stage.report(lambda report: report.batches > 20).answered == 0


def test_checkpoints_follow_chdir_unless_the_first_release_has_put_them_elsewhere(stage):
    stage.environment |= {"SLURM_SUBMIT_DIR": str(stage.directory / "portal"), "SLURM_MISO_WORK_DIR": "/project"}
    show = sys.executable, "-c", "from slurm_miso.job import _folders; print(_folders.of_program('7-1'))"
    assert subprocess.check_output(show, env=stage.environment, text=True) == "/project/checkpoints/7-1\n"
    (older := stage.directory / "portal/checkpoints/7-1").mkdir(parents=True)
    assert subprocess.check_output(show, env=stage.environment, text=True) == f"{older}\n"


def test_a_modules_packages_reach_the_program_but_not_the_wrapper(stage):
    (stage.directory / "click.py").write_text("raise ImportError('built for another Python')")
    stage.environment["PYTHONPATH"] = str(stage.directory)
    done = miso("run", "printenv", "PYTHONPATH", env=stage.environment, cwd=ROOT)
    assert done.stdout.endswith(f":{stage.directory}\n")


def test_a_vendored_copy_runs_where_there_is_nothing_of_unix(tmp_path):
    miso("vendor", tmp_path)
    program = """
import os, signal, socket
del os.register_at_fork, socket.AF_UNIX, socket.MSG_NOSIGNAL, signal.SIGUSR1, signal.SIGRTMIN, signal.pthread_sigmask
from slurm_miso import job
for step in job.steps(range(3), save=print):
    with job.atomic_path(job.checkpoint_dir() / "done") as draft:
        draft.write_text(str(step))
assert not job.save_requested() and not job.is_being_preempted()
"""
    subprocess.run([sys.executable, "-S", "-c", program], cwd=tmp_path, env={}, check=True)
    assert (tmp_path / "checkpoints/local/done").read_text() == "2"


def test_the_time_of_a_slow_save_is_reported_while_it_lasts(stage):
    program = """
import os, time
from slurm_miso import job
def save():
    open("saving", "w")
    while not os.path.exists("saved"):
        time.sleep(0.01)
for _ in job.steps(iter(int, 1), save=save):
    time.sleep(0.01)
"""
    stage.start(sys.executable, "-c", program)
    assert stage.report(lambda report: report.can_save).stalled_s == 0
    stage.instruct(Verb.SAVE)
    wait_for((stage.directory / "saving").exists)
    stage.instruct(Verb.STAY)
    stalled = stage.report(lambda report: report.phase is Phase.RUNNING and report.stalled_s > 1)
    (stage.directory / "saved").touch()
    resumed = stage.report(lambda report: report.save_s and report.batches > stalled.batches + 20)
    assert resumed.save_s > 1 and resumed.stalled_s > stalled.stalled_s
    assert stage.report(lambda report: report.batches > resumed.batches).stalled_s == resumed.stalled_s


@pytest.mark.parametrize(
    "name",
    [
        "time.strftime('%Y%m%d-%H%M%S')",
        "f'{datetime.datetime.now():%S.%f}'",
        "datetime.datetime.now().isoformat()",
        "'{0.month}-{0.day}_{0.hour}-{0.minute}-{0.microsecond}'.format(datetime.datetime.now())",
        "f'run-{time.time_ns()}'",
        "uuid.uuid4().hex",
    ],
)
@pytest.mark.parametrize("python", PYTHONS)
def test_a_folder_named_by_the_clock_stays_one(stage, name, python):
    program = f"""
import datetime, os, time, uuid
from slurm_miso import job
os.makedirs(out := "runs/" + {name}, exist_ok=True)
for step in job.steps(range(len(os.listdir(out)), 4), save=print):
    open(f"{{out}}/{{step}}", "x").close()
    time.sleep(0.6 if step < 2 else 0)  # so that the clock shows another second
assert type(vars(datetime.datetime)["now"]).__name__ == "classmethod_descriptor"
"""
    stage.environment["SLURM_MISO_SAVE_AT"] = "2"
    wrapper = stage.start(python, "-c", program)
    stage.resume_until_it_ends()
    (folder,) = (stage.directory / "runs").iterdir()
    assert wrapper.returncode == 0 and len(list(folder.iterdir())) == 4 and "on the same slice" in stage.log
