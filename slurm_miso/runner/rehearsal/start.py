"""Runs one start of the program under the real wrapper, in a process of its own, as Slurm does after a requeue."""

import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.runner import processes
from slurm_miso.runner.rehearsal import linux
from slurm_miso.runner.rehearsal.director import Director, StartPlan, StartResult
from slurm_miso.runner.rehearsal.workspace import Workspace
from slurm_miso.runner.rehearsal.write_watch import watch_writes
from slurm_miso.runner.spec import CannotStart, Spec
from slurm_miso.runner.supervisor import PASSED_ON

_KEPT_OUTPUT_BYTES = 1 << 20
_NOT_RESULTS = re.compile(r"^/(dev|proc|sys|var/cache)/|/(__pycache__|\.cache|\.nv|\.triton|torchinductor_[^/]*)/")
_FORK = multiprocessing.get_context("fork")


class RehearsalInterrupted(Exception):
    """The user ended the rehearsal with a signal."""


def can_enter(workspace: Workspace) -> bool:
    def attempt() -> None:
        try:
            workspace.enter()
        except OSError:
            sys.exit(1)

    workspace.reset()
    child = _FORK.Process(target=attempt)
    child.start()
    child.join()
    return child.exitcode == 0


def start_once(
    spec: Spec, plan: StartPlan, workspace: Workspace, environment: Mapping[str, str], *, quiet: bool
) -> StartResult:
    """The program's output is kept, and is also passed on unless `quiet`."""
    (output, output_inlet), (results, results_inlet) = os.pipe(), _FORK.Pipe(duplex=False)

    def wrapper() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        os.dup2(output_inlet, 1)
        if quiet:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.environ.clear()
        os.environ.update(environment)
        try:
            results_inlet.send(_supervise(spec, plan, workspace))
        except MisoError as error:
            results_inlet.send((str(error), error.exit_status))

    child = _FORK.Process(target=wrapper)
    child.start()
    os.close(output_inlet)
    results_inlet.close()
    with _ending_children_on_signals() as was_signalled:
        printed, result = _collect(output, results, quiet)
        child.join()
    if was_signalled():
        raise RehearsalInterrupted
    if not isinstance(result, StartResult):
        raise CannotStart(*(result or (f"the rehearsal's wrapper died with status {child.exitcode}.", 1)))
    result.output = printed
    return result


def _supervise(spec: Spec, plan: StartPlan, workspace: Workspace) -> StartResult:
    director = Director(spec, plan)

    def may_write(path: Path, opens: bool) -> bool:
        is_allowed = workspace.may_write(path, opens)
        target = Path(os.path.realpath(path)) if opens and not path.is_relative_to("/dev") else path
        if not workspace.isolates(target) and not _NOT_RESULTS.search(str(target)):
            (director.result.outside if is_allowed else director.result.refused).add(str(target))
        return is_allowed

    workspace.enter()
    linux.adopt_orphans()
    try:
        watch_writes(may_write)
    except OSError as error:
        if workspace.needs_write_watch:
            raise MisoError(
                f"cannot protect your files from the rehearsal ({error.strerror}). "
                "It needs overlay mounts in a user namespace, or seccomp notifications. Try another machine."
            ) from error
        director.result.unwatched_because = str(error.strerror)
    try:
        return director.direct()
    finally:
        processes.signal_family(signal.SIGKILL)  # Slurm, too, ends whatever a job leaves behind


def _collect(output: int, results: Connection, quiet: bool) -> tuple[bytes, StartResult | tuple[str, int] | None]:
    printed, result = b"", None
    with results, os.fdopen(output, "rb", buffering=0) as stream:
        # Output comes first, so that all of it has been read by the time that the result is.
        while output in wait([output, results]) and (chunk := stream.read(1 << 16)):
            printed = (printed + chunk)[-_KEPT_OUTPUT_BYTES:]
            if not quiet:
                with suppress(OSError), os.fdopen(1, "wb", closefd=False) as ours:
                    ours.write(chunk)
        with suppress(EOFError):
            result = results.recv()
    return printed, result


@contextmanager
def _ending_children_on_signals() -> Iterator[Callable[[], bool]]:
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        processes.signal_family(signal.SIGKILL if len(received) > 1 else signal.SIGTERM)

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
