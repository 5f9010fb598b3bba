"""No script that waits for a parked wrapper runs its next line. The tests send Slurm's signals in the worst order."""

import signal
import sys

import psutil
import pytest

from slurm_miso.model.messages import Phase, Verb
from tests.helpers import STEPPER, text_of, wait_for


def shell(name, word):
    return name, "-c", f'"$@"; echo {word} >> after', name


def parked_within(stage, *callers):
    outer = psutil.Process(stage.start(sys.executable, STEPPER, "a", within=callers).pid)
    stage.report(lambda report: report.can_save)
    stage.instruct(Verb.SAVE)
    stage.report(lambda report: report.phase is Phase.SAVED)
    stage.instruct(Verb.GO)
    stage.report(lambda report: report.phase is Phase.PARKED)
    return outer


@pytest.mark.parametrize("name", ["bash", "sh"])
def test_a_script_does_not_go_on_when_its_sub_script_ends_first(stage, name):
    outer = parked_within(stage, *shell(name, "outer"), *shell("sh", "inner"))
    inner, wrapper = outer.children(recursive=True)
    inner.kill()
    outer.send_signal(signal.SIGCONT)
    assert stage.process.wait() == -signal.SIGTERM
    wait_for(lambda: not wrapper.is_running() or wrapper.status() == psutil.STATUS_ZOMBIE)  # though nobody signals it
    assert not text_of(stage.directory / "after")


def test_the_script_that_calls_the_wrapper_is_not_stopped_and_ends_before_it(stage):
    script = parked_within(stage, *shell("bash", "outer"))
    assert script.status() != psutil.STATUS_STOPPED
    (wrapper,) = script.children()
    wrapper.terminate()
    assert stage.process.wait() < 0
    assert not text_of(stage.directory / "after")
