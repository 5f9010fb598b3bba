"""Calls a function, which starts the program, in an isolated process of its own."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

from slurm_miso.errors import MisoError
from slurm_miso.wrapper.isolation import linux
from slurm_miso.wrapper.isolation.refusals import refused_write
from slurm_miso.wrapper.isolation.workspace import Workspace
from slurm_miso.wrapper.program import processes
from slurm_miso.wrapper.program.spec import CannotStart

_KEPT_OUTPUT_BYTES = 1 << 20
_FORK = multiprocessing.get_context("fork")
Result = TypeVar("Result")


class Interrupted(Exception):
    """The user, or Slurm, ended the run with a signal."""


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    result: Result
    output: bytes  # the end of standard output
    errors: str  # the end of standard error

    @property
    def refused_write(self) -> str:
        return refused_write(self.errors)


@dataclass(frozen=True)
class _Failure:
    message: str
    exit_status: int


def run_isolated(
    workspace: Workspace, function: Callable[[], Result], environment: Mapping[str, str], *, quiet: bool = False
) -> Outcome[Result]:
    """The output is kept, and is also passed on unless `quiet`."""
    (output, output_inlet), (errors, errors_inlet) = os.pipe(), os.pipe()
    results, results_inlet = _FORK.Pipe(duplex=False)

    def isolated() -> None:
        os.dup2(output_inlet, 1)
        os.dup2(errors_inlet, 2)
        os.environ.clear()
        os.environ.update(environment)
        result: Result | _Failure
        try:
            workspace.enter()
            linux.adopt_orphans()
            result = function()
        except MisoError as error:
            result = _Failure(str(error), error.exit_status)
        finally:
            processes.signal_family(signal.SIGKILL)  # Slurm, too, ends whatever a job leaves behind
        results_inlet.send(result)

    child = _FORK.Process(target=isolated)
    child.start()
    os.close(output_inlet)
    os.close(errors_inlet)
    results_inlet.close()
    with _ending_children_on_signals() as was_signalled, results:
        printed = _collect({output: 1, errors: 2}, results, quiet)
        try:
            result = results.recv()
        except EOFError:
            result = None
        child.join()
    if was_signalled():
        raise Interrupted
    if launcher := workspace.refused_launcher():
        raise MisoError(
            f"the command uses {launcher}, which was refused because its tasks could overwrite your files. "
            f"Give the program without {launcher}."
        )
    if result is None:
        raise CannotStart(f"the program's wrapper died with status {child.exitcode}.", 1)
    if isinstance(result, _Failure):
        raise CannotStart(result.message, result.exit_status)
    return Outcome(result, output=printed[1], errors=printed[2].decode(errors="replace"))


def _collect(pipes: Mapping[int, int], results: Connection, quiet: bool) -> dict[int, bytes]:
    """Reads until the pipes are empty and a result waits. Each is mapped to the descriptor that it stands for."""
    printed, unfinished = dict.fromkeys(pipes.values(), b""), set(pipes)
    while ready := unfinished.intersection(wait([*unfinished, results])):
        for pipe in ready:
            chunk, target = os.read(pipe, 1 << 16), pipes[pipe]
            printed[target] = (printed[target] + chunk)[-_KEPT_OUTPUT_BYTES:]
            if not chunk:
                unfinished.remove(pipe)
            elif not quiet:
                with suppress(OSError), os.fdopen(target, "wb", closefd=False) as ours:
                    ours.write(chunk)
    for pipe in pipes:
        os.close(pipe)
    return printed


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
