"""What the wrapper and `once` do about a script that a requeue could not repeat."""

import shlex
import signal
import subprocess
import sys

import pytest

from slurm_miso.model.messages import Phase, Verb
from slurm_miso.wrapper.continuity.redirects import Redirects
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.pins import Pins
from slurm_miso.wrapper.plain_job import PlainLink
from tests.helpers import MISO, STEPPER, assert_each_step_ran_once, stepper, text_of, wait_for

STEP = sys.executable, STEPPER, "a"
ONCE = shlex.join([*MISO, "once", "--"])


def shell(stage, line):
    subprocess.run(["sh", "-c", line], env=stage.environment, cwd=stage.directory)


def pin_of_next_run(stage):
    stage.start("--stage=next", *STEP)
    return stage.report(lambda report: report.stage == "next" and report.batches).pinned_because


def test_a_wrapped_script_that_fails_the_test_is_never_asked_to_save(stage):
    stage.start("sh", "-c", f"rm -f old\n{stepper('a')}")
    stage.report(lambda report: report.batches)
    stage.instruct(Verb.SAVE)
    report = stage.report(lambda report: report.move)
    assert (report.phase, report.can_save, report.may_restart) == (Phase.RUNNING, False, False)
    assert "line 1 of the text of `sh -c`: rm -f old" in stage.log
    assert stage.log.count(f"the job will not be resized: {report.pinned_because}") == 1


def test_a_finished_stage_that_failed_the_test_does_not_pin_the_next(stage):
    assert (
        b"will not be resized" in stage.run("--stage=first", "sh", "-c", f"touch x; {stepper('b', '--steps=1')}").stderr
    )
    assert not pin_of_next_run(stage)


def test_an_edit_to_a_file_that_a_wrapped_script_sources_pins_the_job(stage):
    (stage.directory / "settings").write_text("LR=0.1")
    stage.start("sh", "-c", f". ./settings; {stepper('a')}")
    stage.report(lambda report: report.can_save)
    (stage.directory / "settings").write_text("LR=0.5")
    stage.instruct(Verb.SAVE)
    assert "settings" in stage.report(lambda report: report.pinned_because).pinned_because


def test_a_line_that_has_passed_is_not_pinned_when_its_script_cannot_be_read_later(stage):
    stage.run("true")
    for name in ("scontrol", "squeue"):
        (stage.directory / name).symlink_to("/bin/false")
    stage.environment |= {"SLURM_JOB_ID": "7", "PATH": f"{stage.directory}:/bin", "SLURM_MISO_RUN": "1"}
    assert b"will not be resized" not in stage.run("true").stderr
    assert b"the batch script cannot be read" in stage.run("--stage=new", "true").stderr


def test_once_in_a_wrapped_script_is_skipped_when_the_script_restarts_in_place(stage):
    stage.start("sh", "-c", f"{ONCE} sh -c 'echo x >> prepared'; {stepper('a')}")
    saved = stage.restart_in_place()
    stage.report(lambda report: report.batches > saved.batches)
    assert text_of(stage.directory / "prepared") == "x\n"
    assert_each_step_ran_once(stage.directory, "a")


@pytest.mark.parametrize("command", [["run", "--stage=a"], ["once"]], ids=["a stage", "once"])
def test_a_command_that_exits_with_0_on_sigterm_has_not_finished(stage, command):
    script = "trap 'exit 0' TERM; echo x >> began; until [ -e stop ]; do sleep 0.05; done"
    line = [*MISO, *command, "--", "sh", "-c", script]
    stage.process = subprocess.Popen(line, env=stage.environment, cwd=stage.directory)
    wait_for(lambda: text_of(stage.directory / "began"))
    stage.process.send_signal(signal.SIGTERM)
    assert stage.process.wait() == 0
    (stage.directory / "stop").touch()
    subprocess.run(line, env=stage.environment | {"SLURM_MISO_RUN": "1"}, cwd=stage.directory, check=True)
    assert text_of(stage.directory / "began") == "x\nx\n"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"{ONCE} false", "has failed"),
        (f"{shlex.join(MISO)} run --stage a false", "has failed"),
        (f"{ONCE} test ! -e /dev/shm/data-of-no-job", "own disk"),
        (f"made=$({ONCE} sh -c 'echo /dev/sh$0/made' m)", "own disk"),
        (f"{ONCE} echo header > a.steps", "move that > into the command"),
        (f"{ONCE} echo x > moved; {ONCE} mv moved elsewhere", "move that > into the command"),
        (f"{ONCE} echo x > kept", ""),
    ],
)
def test_an_earlier_line_that_a_requeue_could_not_skip_pins_the_job(stage, line, reason):
    shell(stage, line)
    if reason:
        pin_of_next_run(stage)
        stage.report(lambda report: reason in report.pinned_because)
    else:
        assert not pin_of_next_run(stage)


def test_a_job_without_a_slice_knows_of_its_pin_too(tmp_path):
    journal = Journal(tmp_path, "7", run=0, since=1, default_run_id="7")
    link = PlainLink(Pins(journal, Redirects(tmp_path / "copy")))
    assert not link.pinned_because()
    journal.pin("a reason")
    assert wait_for(link.pinned_because) == "a reason"
