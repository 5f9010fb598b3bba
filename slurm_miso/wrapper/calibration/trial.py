"""Runs a program on the slice at hand until its rate is known, and stops it."""

import os
import queue
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.model.trial import Trial
from slurm_miso.nvidia.driver import used_mib
from slurm_miso.wrapper.isolation import Interrupted, run_isolated, temporary_workspace
from slurm_miso.wrapper.program import processes
from slurm_miso.wrapper.program.program import Program
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.protocol import Exit

_KILL_AFTER_S = 5.0


def try_here(spec: Spec, work_s: float, limit_s: float, isolate: Sequence[Path], *, copy: bool) -> Trial:
    """Whatever the program writes is discarded."""
    profile = os.environ.get("SLURM_MISO_PROFILE", "")
    try:
        with temporary_workspace(spec.command, isolate, copy=copy) as workspace:
            workspace.reset()
            environment = os.environ | {
                "SLURM_MISO_CHECKPOINTS": str(workspace.private / "checkpoints"),
                # The user's shell may export a real job's id, which also names that job's run in a tracker.
                "SLURM_MISO_RUN_ID": f"calibration-{os.urandom(4).hex()}",
            }
            outcome = run_isolated(workspace, lambda: _measure(spec, profile, work_s, limit_s), environment)
    except Interrupted:
        return Trial(profile, problem="the job was cancelled")
    except MisoError as error:
        return Trial(profile, problem=str(error).rstrip("."))
    if outcome.result.problem and outcome.refused_write:
        return Trial(profile, problem=outcome.refused_write.rstrip("."))
    return outcome.result


def _measure(spec: Spec, profile: str, work_s: float, limit_s: float) -> Trial:
    calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve_until(holds: Callable[[], bool], most_s: float) -> None:
        deadline = time.monotonic() + most_s
        while program.status is None and not holds() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                calls.get(timeout=0.1)()
        while program.status is not None and not calls.empty():
            calls.get()()

    program = Program(spec, calls.put, lambda: None)
    serve_until(lambda: program.meter.rate()[1] >= work_s, limit_s + work_s)
    trial = _found(program, profile, limit_s + work_s)
    for number in (signal.SIGTERM, signal.SIGKILL):
        processes.signal_family(number)
        serve_until(lambda: False, _KILL_AFTER_S)
    return trial


def _found(program: Program, profile: str, waited_s: float) -> Trial:
    rate, _ = program.meter.rate()
    if program.status and program.how_it_ended() is Exit.OUT_OF_MEMORY:
        return Trial(profile)
    if program.status:
        return Trial(profile, problem=f"the program ended with status {program.status}")
    if not rate:
        when = f"in {waited_s:g} s" if program.status is None else "before it ended"
        return Trial(profile, problem=f"too few batches were seen {when}. Count them with job.steps, or --progress")
    peak_mib = program.peak_mib or used_mib(os.environ.get("CUDA_VISIBLE_DEVICES", "")) or None
    return Trial(profile, 1 / rate, program.startup_s, peak_mib)
