"""`slurm-miso run` around real programs."""

import errno
import fcntl
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from slurm_miso import job
from slurm_miso.errors import LockBusy, MisoError
from slurm_miso.model.messages import Phase, Verb
from slurm_miso.sandbox.emulator import Emulator
from slurm_miso.spool.lock import locked
from tests.helpers import MISO, STEPPER, WRAPPERS, assert_each_step_ran_once, miso, steps_of, wait_for

STEP = sys.executable, STEPPER, "a"
LOOP = """
import os, signal, sys, time
from slurm_miso import job
{before}
for step in job.steps(range(10**6), save=lambda: print("saving", flush=True)):
    time.sleep(0.01)
    {inside}
"""


def python(before="", inside="pass"):
    return sys.executable, "-c", LOOP.format(before=before, inside=inside)


def namespaces(mapping):
    command = "unshare", mapping, "--pid", "--fork", "--mount-proc"
    if subprocess.run([*command, "true"]).returncode:
        pytest.skip("this machine allows no namespaces")
    return command


def own_lines(output):
    return b"".join(line for line in output.splitlines(keepends=True) if not line.startswith(b"slurm-miso: "))


@pytest.mark.parametrize("options", [[], ["--progress", r"step (\d+)"]])
def test_streams_and_status_pass_through(stage, options):
    done = stage.run(*options, "sh", "-c", r"cat; printf 'a\377\r\n' >&2; exit 75", input=b"\x00in\xfe" * 50_000)
    assert (done.returncode, done.stdout, own_lines(done.stderr)) == (75, b"\x00in\xfe" * 50_000, b"a\xff\r\n")


def test_two_streams_into_one_log_keep_their_order(stage):
    stage.start("sh", "-c", "for n in $(seq 300); do echo out $n; echo err $n >&2; done").wait()
    assert stage.log.splitlines()[:600] == [f"{name} {n}" for n in range(1, 301) for name in ("out", "err")]


def test_a_background_child_neither_holds_the_wrapper_nor_loses_its_output(stage):
    assert stage.start("sh", "-c", "(until [ -e go ]; do sleep 0.05; done; echo late) &").wait() == 0
    (stage.directory / "go").touch()
    assert wait_for(lambda: "late\n" in stage.log)


@pytest.mark.parametrize("name", ["TERM", "HUP", "USR2", "USR1"])
def test_a_signal_reaches_the_programs_own_handler(stage, name):
    wrapper = stage.start("bash", "-c", f"trap 'exit 9' {name}; echo ready; while :; do sleep 0.05; done")
    wait_for(lambda: "ready" in stage.log)
    wrapper.send_signal(signal.Signals[f"SIG{name}"])
    assert wrapper.wait() == 9


def test_death_by_a_signal_is_seen_as_such(stage):
    assert stage.run("sh", "-c", "kill -SEGV $$").returncode == -signal.SIGSEGV


def test_outside_slurm_it_just_runs_the_program(tmp_path):
    done = miso("run", "--stage", "x", sys.executable, STEPPER, "a", "--steps", 3, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "a from step 0\n", "a finished\n")
    assert miso("once", "--", "sh", "-c", "exit 3").returncode == 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--progress", "step (", "touch", "ran"], 1, "not a regular expression"),
        (["--progress", r"step \d+", "touch", "ran"], 1, "needs a group"),
        (["--signal", "KILL", "touch", "ran"], 1, "The choices are: USR1"),
        (["--saved-exit", "3", "touch", "ran"], 1, "Name it with --signal"),
        (["--signal=usr1", "--saved-exit=0", "touch", "ran"], 1, "--saved-file"),
        (["--signal=usr1", "--saved-file=/dev/null/x", "touch", "ran"], 1, "cannot write in /dev/null"),
        (["--stage", "../x", "touch", "ran"], 1, "letters, digits"),
        (["pyhton", "train.py"], 127, "pyhton: command not found"),
        ([STEPPER], 126, "put its interpreter before it"),
        (["--preset", "gromacs", "touch", "ran"], 1, "gmx mdrun"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_runs(stage, arguments, status, message):
    done = stage.run(*arguments, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert message in done.stderr and not (stage.directory / "ran").exists()


def test_an_unwritable_checkpoint_directory_stops_the_program_before_it_trains(stage):
    stage.environment["SLURM_MISO_CHECKPOINTS"] = "/dev/null/checkpoints"
    done = stage.run(*STEP, text=True)
    assert done.returncode == 1 and "cannot write checkpoints to /dev/null" in done.stderr
    assert not steps_of(stage.directory, "a")


def test_f8_signals_at_200_random_instants_lose_nothing(stage):
    """Some land while Python starts, and some in an evaluation."""
    instants = random.Random(8)
    wrapper = stage.start(*STEP, "--step-s", 0.002)
    for _ in range(200):
        stage.resume_if_saved()
        evaluation = stage.directory / "a.evaluate"
        evaluation.touch() if instants.random() < 0.2 else evaluation.unlink(missing_ok=True)
        time.sleep(instants.expovariate(1 / 0.06))
        wrapper.send_signal(signal.SIGUSR1)
    evaluation.unlink(missing_ok=True)
    (stage.directory / "a.stop").touch()
    stage.resume_until_it_ends()
    assert wrapper.returncode == 0 and stage.log.count("a from step") > 3
    assert_each_step_ran_once(stage.directory, "a")


def test_f8_a_kill_during_a_save_leaves_the_last_checkpoint(stage):
    wrapper = stage.start(*STEP)
    saved = stage.restart_in_place()
    stage.report(lambda report: report.can_save and report.batches > saved.batches)
    (stage.directory / "a.die").touch()
    stage.instruct(Verb.SAVE)
    assert wrapper.wait() == -signal.SIGKILL
    assert (stage.directory / "checkpoints/7-1/done").read_text() == str(saved.batches)


def test_a_save_that_fails_pins_the_job_and_training_goes_on(stage):
    (stage.directory / "a.full").touch()
    wrapper = stage.start(*STEP)
    stage.report(lambda report: report.can_save)
    stage.instruct(Verb.SAVE)
    report = stage.report(lambda report: report.pinned_because and report.phase is Phase.RUNNING)
    assert (report.move, report.can_save) == (1, False)
    stage.report(lambda later: later.batches > report.batches)
    (stage.directory / "a.stop").touch()
    assert wrapper.wait() == 0 and "No space left" in stage.log
    assert_each_step_ran_once(stage.directory, "a")


def test_a_save_is_not_confirmed_while_its_redirected_output_cannot_be_kept(stage):
    small_files_only = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    lifted = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1)); print('x' * 9999, flush=True)"
    with (stage.directory / "results").open("wb") as results, (stage.directory / "log").open("ab") as log:
        streams = {"stdout": results, "stderr": log, "cwd": stage.directory}
        command = [*MISO, "run", *python(before=lifted)]
        stage.process = subprocess.Popen(command, env=stage.environment, preexec_fn=small_files_only, **streams)
    stage.report(lambda report: report.can_save)
    stage.instruct(Verb.SAVE)
    wait_for(lambda: "trouble with the spool" in stage.log or stage.report().phase is Phase.SAVED)
    assert stage.report().phase is not Phase.SAVED
    stage.instruct(Verb.STAY)
    wait_for(lambda: (stage.directory / "results").read_text().count("x" * 9999) == 2)


def test_f10_an_existing_handler_is_neither_replaced_nor_run(stage):
    wrapper = stage.start(*python("signal.signal(signal.SIGUSR1, lambda *_: print('theirs', flush=True))"))
    stage.restart_in_place()
    assert "saving" in stage.log and "theirs" not in stage.log and wrapper.poll() is None


def test_f10_a_handler_that_replaces_ours_later_is_left_alone_too(stage):
    stage.start(*python(inside="step == 1 and signal.signal(signal.SIGUSR1, lambda *_: print('theirs', flush=True))"))
    stage.report(lambda report: report.batches > 30)
    stage.restart_in_place()
    assert "saving" in stage.log and "theirs" not in stage.log


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["bash", "-c", "{}"], id="nothing declared"),
        pytest.param(["--signal", "USR2", "bash", "-c", "{}"], id="no handler yet"),
        pytest.param(["--signal", "USR2", "bash", "-c", "trap true EXIT; {}"], id="a shell with only an EXIT trap"),
    ],
)
def test_f10_a_program_that_cannot_save_is_never_signalled(stage, arguments):
    wrapper = stage.start(*(word.format("until [ -e stop ]; do sleep 0.05; done") for word in arguments))
    stage.report(lambda report: report.sequence > 4)
    stage.instruct(Verb.SAVE)
    assert stage.report(lambda report: report.move == 1).phase is Phase.RUNNING
    (stage.directory / "stop").touch()
    assert wrapper.wait() == 0


def test_a_declared_signal_goes_to_the_program_and_not_to_the_shell_around_it(stage):
    line = f"{WRAPPERS / 'count.sh'} 60 || exit; echo over"
    wrapper = stage.start("--signal=USR1", "--progress", r"step (\d+) of (\d+)", "bash", "-c", line)
    assert stage.restart_in_place().total == 60
    assert wrapper.wait() == 0
    assert (stage.log.count("step "), stage.log.count("over")) == (60, 1)


@pytest.mark.parametrize(("saving", "phase"), [("echo x >> state.1", Phase.SAVED), ("true", Phase.ENDED)])
def test_a_saved_file_must_really_be_written(stage, saving, phase):
    (stage.directory / "state.1").touch()
    program = f"trap '{saving}; exit 3' TERM; while :; do sleep 0.05; done"
    stage.start("--signal=TERM", "--saved-exit=3", "--saved-file=state.*", "bash", "-c", program)
    stage.report(lambda report: report.can_save)
    stage.instruct(Verb.SAVE)
    assert stage.report(lambda report: report.phase in (Phase.SAVED, Phase.ENDED)).phase is phase


def test_a_second_wrapper_at_the_same_time_pins_the_job(stage):
    stage.start(*STEP)
    stage.report(lambda report: report.can_save)
    assert stage.run("true").returncode == 0
    assert "several" in stage.report(lambda report: not report.can_save).pinned_because


def test_counts_carry_over_when_the_program_starts_again_from_zero(stage):
    stage.start(sys.executable, "-c", LOOP.format(before="", inside="pass").replace("range(10**6)", "iter(int, 1)"))
    stage.report(lambda report: report.batches > 20)
    saved = stage.restart_in_place()
    assert stage.report(lambda report: report.can_save).batches >= saved.batches > 20


def test_the_drivers_memory_figure_is_used_when_the_program_gives_none(stage, tmp_path):
    emulator = Emulator(tmp_path / "gpus")
    emulator.create({"n1": ["A100-40GB"]})
    stage.environment |= emulator.environment()
    cut = "from slurm_miso.nvidia.driver import *\n"
    cut += "with session(): g = MigGpu(0); print(g.create_compute_instance(g.create_instance(g.model.whole, 0)).uuid)"
    uuid = subprocess.check_output([sys.executable, "-c", cut], env=stage.environment, text=True).strip()
    (tmp_path / "gpus/n1/used" / uuid).write_text("7000")
    stage.environment["CUDA_VISIBLE_DEVICES"] = uuid
    stage.start(*STEP)
    report = stage.report(lambda report: report.peak_mib)
    assert (report.peak_mib, report.peak_is_exact) == (7000, False)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_f11_a_file_system_without_locks_is_named_at_once(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        pytest.raises(MisoError, match=f"{tmp_path} gives no file locks") as raised,
        locked(tmp_path / "a", wait_s=600),
    ):
        pass
    assert not isinstance(raised.value, LockBusy)


def test_f11_training_outlives_its_spool(stage):
    wrapper = stage.start(*STEP)
    stage.report(lambda report: report.batches)
    stage.spool.root.rename(stage.directory / "gone")
    wait_for(lambda: "trouble with the spool" in stage.log)
    (stage.directory / "a.stop").touch()
    assert wrapper.wait() == 0 and stage.log.count("trouble with the spool") == 1


def test_a_python_without_our_package_imports_job_under_the_wrapper_and_from_a_copy(stage):
    bare = sys.executable, "-S", STEPPER, "a"
    stage.start(*bare)
    assert stage.restart_in_place().batches
    assert miso("vendor", stage.directory).returncode == 0
    imported = subprocess.check_output(
        [*bare[:2], "-c", "from slurm_miso import job; print(job.__file__)"], cwd=stage.directory
    )
    assert imported.decode().startswith(str(stage.directory))


def test_f6_a_program_in_its_own_namespaces_is_resized_with_no_spool_in_sight(stage):
    contained = namespaces("--map-root-user")
    stage.start("--rerunnable", *contained, "sh", "-c", 'mount -t tmpfs none spool && "$@"; echo over', "sh", *STEP)
    saved = stage.restart_in_place()
    stage.report(lambda report: report.batches > saved.batches)
    assert "over" not in stage.log
    assert_each_step_ran_once(stage.directory, "a")


def test_p1_the_save_of_a_detached_program_ends_nothing_outside_its_job(stage):
    # In a namespace, so that a failure cannot reach this machine's own processes.
    contained = namespaces("--map-current-user")
    beside_another_job = 'sleep 600 & "$@"; kill -0 $! && echo the other job lives'
    detached = '("$@" &); until [ -e a.stop ]; do sleep 0.05; done'
    wrapper = stage.start(
        "--rerunnable", "sh", "-c", detached, "sh", *STEP, within=(*contained, "sh", "-c", beside_another_job, "sh")
    )
    saved = stage.restart_in_place()
    stage.report(lambda report: report.batches > saved.batches)
    (stage.directory / "a.stop").touch()
    wrapper.wait()
    assert "the other job lives" in stage.log
    assert_each_step_ran_once(stage.directory, "a")


def test_a_script_that_names_each_run_anew_keeps_its_checkpoint(stage):
    show = "sh", "-c", "echo $SLURM_MISO_RUN_ID"
    for run, name in enumerate(["first", "second"]):
        stage.environment |= {"SLURM_MISO_RUN": str(run), "SLURM_MISO_RUN_ID": name}
        done = stage.run(*show, text=True)
        assert done.stdout == "first\n"
        assert ("stays 'first'" in done.stderr) == bool(run)


@pytest.mark.parametrize("ending", ["| cat", "; true", "& wait"])
def test_p1_a_shell_that_hides_the_status_of_a_save_does_not_end_the_job(stage, ending):
    wrapper = stage.start(
        "--rerunnable",
        "--signal=USR1",
        "--progress",
        r"step (\d+)",
        "bash",
        "-c",
        f"{WRAPPERS / 'count.sh'} 60 {ending}",
    )
    stage.restart_in_place()
    assert wrapper.wait() == 0
    assert re.findall(r"step (\d+) of", stage.log) == [str(step) for step in range(1, 61)]


def test_p1_a_second_training_under_one_wrapper_pins_the_job(stage):
    stage.start("--rerunnable", "sh", "-c", '"$@" --steps=3; "$@"', "sh", *STEP)
    assert not stage.report(lambda report: "--stage" in report.pinned_because).can_save


def test_our_own_commands_work_under_the_wrapper(stage):
    done = stage.run(sys.executable, "-m", "slurm_miso", "once", "echo", "inside", text=True)
    assert (done.returncode, done.stdout) == (0, "inside\n")


def test_a_warning_that_reaches_a_resuming_program_before_its_handler_loses_nothing(stage):
    starting = 'if [ -e slow ]; then rm slow; kill -USR1 $$; fi; exec "$@"'
    wrapper = stage.start("--rerunnable", "sh", "-c", starting, "sh", *STEP)
    stage.report(lambda report: report.batches)
    (stage.directory / "slow").touch()
    stage.instruct(Verb.SAVE)
    stage.report(lambda report: report.phase is Phase.SAVED)
    stage.instruct(Verb.STAY)
    stage.report(lambda report: report.phase is Phase.SAVED and report.move == 0)
    (stage.directory / "a.stop").touch()
    stage.resume_until_it_ends()
    assert wrapper.returncode == 0
    assert_each_step_ran_once(stage.directory, "a")


def test_outside_slurm_the_program_has_no_signal_blocked_or_ignored_by_us():
    show = "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"
    assert miso("run", *show).stdout == subprocess.check_output(show, text=True)


def test_a_save_that_could_never_be_called_is_refused_at_once():
    with pytest.raises(TypeError, match="no argument, or one"):
        job.steps(range(3), save=lambda model, optimizer: None)


def test_every_run_of_a_job_orders_its_sets_alike_unless_the_user_has_chosen_a_seed(stage):
    stage.environment.pop("PYTHONHASHSEED", None)
    show = sys.executable, "-c", "import os; print(os.environ['PYTHONHASHSEED'], hash('label'))"
    first = stage.run(*show).stdout
    stage.environment["SLURM_MISO_RUN"] = "1"
    assert stage.run(*show).stdout == first
    stage.environment["PYTHONHASHSEED"] = "5"
    assert stage.run(*show).stdout.startswith(b"5 ")
