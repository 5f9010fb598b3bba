"""A parked wrapper holds the scripts that wait for it. The tests send Slurm's signals in the worst order."""

import ctypes
import signal
import sys
from pathlib import Path

import psutil
import pytest

from slurm_miso.model.messages import Phase, Verb
from slurm_miso.runner import script_hold
from tests.helpers import STEPPER, text_of, wait_for

INNER = "sh", "-c", '"$@"; echo inner >> after', "sh"
DRIVER = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: None)
subprocess.run(sys.argv[1:])
open("after", "a").write("outer")
"""


def shell(name, line):
    return name, "-c", f"{line}; echo outer >> after", name


def park(stage):
    stage.order(Verb.SAVE)
    stage.report(lambda report: report.phase is Phase.SAVED)
    stage.order(Verb.GO)
    stage.report(lambda report: report.phase is Phase.PARKED)


def start(stage, *within):
    outer = psutil.Process(stage.start(sys.executable, STEPPER, "a", within=within).pid)
    stage.report(lambda report: report.can_save)
    return outer


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(shell("bash", '"$@"'), id="bash"),
        pytest.param(shell("sh", '"$@"'), id="sh"),
        pytest.param(shell("bash", "trap 'echo term >> after' TERM; \"$@\" & wait"), id="a TERM trap"),
        pytest.param(shell("bash", "trap '' TERM; \"$@\""), id="TERM is ignored"),
        pytest.param((sys.executable, "-c", DRIVER), id="Python with a handler"),
    ],
)
def test_a_script_does_not_go_on_when_its_sub_script_ends_first(stage, launcher):
    outer = start(stage, *launcher, *INNER)
    park(stage)
    inner, wrapper = outer.children(recursive=True)
    for process in (wrapper, inner, outer):
        process.send_signal(signal.SIGCONT)
    inner.kill()
    wait_for(lambda: outer.status() == psutil.STATUS_TRACING_STOP or stage.process.poll() is not None)
    wrapper.terminate()
    assert stage.process.wait() < 0
    assert not text_of(stage.directory / "after")


def test_an_ordinary_script_is_not_traced(stage):
    outer = start(stage, *shell("bash", '"$@"'))
    park(stage)
    assert "TracerPid:\t0\n" in text_of(Path(f"/proc/{outer.pid}/status"))


def test_the_log_says_when_a_script_with_a_term_trap_cannot_be_held(stage):
    outer = start(stage, *shell("bash", 'trap true TERM; "$@" & wait'))
    assert ctypes.CDLL(None).ptrace(script_hold._PTRACE_SEIZE, outer.pid, None, None) == 0  # it can have one tracer
    park(stage)
    assert stage.log.count("the trap and later lines may run") == 1
