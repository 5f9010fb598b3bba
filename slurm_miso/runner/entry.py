"""`slurm-miso run` and `slurm-miso once`: whether to supervise a command, skip it, or just become it."""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from slurm_miso.errors import MisoError
from slurm_miso.model.messages import Phase, Report
from slurm_miso.runner import processes
from slurm_miso.runner.journal import Journal
from slurm_miso.runner.link import SpoolLink, say
from slurm_miso.runner.program import PYTHON_IGNORES, environment_for
from slurm_miso.runner.receipt import receipt
from slurm_miso.runner.redirects import TOO_MUCH, Piped, Redirects
from slurm_miso.runner.spec import CannotStart, Spec
from slurm_miso.runner.supervisor import PASSED_ON, Supervisor
from slurm_miso.spool.files import replace_file
from slurm_miso.spool.lock import LockBusy, locked

_UNNAMED = "a requeue would repeat an earlier `slurm-miso run` of its script (give each a --stage NAME)"
_CROWDED = "it has several `slurm-miso run` at once"
_MARKS_OF_A_RUN = ("SLURM_MISO_JOB", "SLURM_MISO_RUN", "SLURM_MISO_SPOOL")  # a script may change SLURM_MISO_RUN_ID


@dataclass(frozen=True)
class _Line:
    """A line of the batch script, which a requeue comes to again."""

    journal: Journal
    marker: Path
    output: Redirects | Piped

    def skip_if_finished(self, name: str) -> None:
        self.output.restore()
        if self.marker.exists():
            say(f"skipping {name}, which an earlier run finished")
            sys.exit(0)

    def finish(self) -> None:
        try:
            if self.output.is_too_much():
                self.journal.pin(TOO_MUCH)
            else:
                self.output.keep()
                self.marker.touch()
        except OSError as error:
            say(f"cannot note that this is finished, so a requeue would repeat it: {error}")

    def keep_run_id(self) -> None:
        """A script that makes up a name in each run would lose its checkpoint at each resize."""
        kept, wanted = self.marker.with_name(f"run_id.{self.marker.name}"), os.environ.get("SLURM_MISO_RUN_ID", "")
        if not kept.exists():
            replace_file(kept, os.fsencode(wanted), mode=0o600)
        elif (first := os.fsdecode(kept.read_bytes())) != wanted:
            say(f"SLURM_MISO_RUN_ID stays {first!r}, which names its checkpoint, although the script set {wanted!r}")
            os.environ["SLURM_MISO_RUN_ID"] = first


def run(spec: Spec) -> NoReturn:
    journal = Journal.of_this_job()
    if not journal or os.isatty(1) or "SLURM_MISO_SOCKET" in os.environ:
        _become(spec.command, environment_for(spec))
    is_named = bool(spec.stage)
    with ExitStack() as stack:
        try:
            earlier, marker = journal.reach("stage", spec.stage)
            if earlier:  # so that it does not resume from another's checkpoint
                spec = replace(spec, stage=f"{spec.stage or 'run'}+{earlier}")
            line = _Line(journal, marker, redirects := Redirects(marker))
            line.skip_if_finished(f"the stage {spec.stage}")
            line.keep_run_id()
            first = _first_report(journal, spec) if _is_alone(journal, stack) else None
        except (OSError, MisoError) as error:
            say(f"cannot use the spool, so the job will not be resized, but it runs: {error}")
            _become(spec.command, environment_for(spec))
        status = _supervise(spec, journal, first, redirects) if first else _call(spec.command, environment_for(spec))
        if is_named and status == 0:
            line.finish()
        elif not is_named:
            with suppress(OSError):  # the link has already said if the spool is gone
                journal.pin(_UNNAMED)
    _end_with(status)


def once(command: Sequence[str]) -> NoReturn:
    journal = Journal.of_this_job()
    if not journal:
        _become(command, os.environ)
    try:
        _, marker = journal.reach("once", *command)
        line = _Line(journal, marker, Piped(marker) if Piped.applies() else Redirects(marker))
        line.skip_if_finished(command[0])
    except OSError as error:
        say(f"cannot use the spool, so a requeue would repeat this command: {error}")
        _become(command, os.environ)
    status = _call(command, os.environ, line.output if isinstance(line.output, Piped) else None)
    if status == 0:
        line.finish()
    _end_with(status)


def _is_alone(journal: Journal, stack: ExitStack) -> bool:
    try:
        stack.enter_context(locked(journal.directory / "report.lock", wait_s=0))
    except LockBusy:
        journal.pin(_CROWDED)
        say(f"the job will not be resized: {_CROWDED}")
        return False
    return True


def _first_report(journal: Journal, spec: Spec) -> Report:
    earlier = [stint.batches for stint in journal.stints() if stint.stage == spec.stage]
    first = Report(journal.run, 0, stage=spec.stage, batches=earlier[-1] if earlier else 0, total=spec.total)
    last = journal.spool.read_report(os.getuid(), journal.job_id)
    if last and last.run == journal.run:
        return replace(first, sequence=last.sequence, move=last.move, answered=last.answered)
    return first


def _supervise(spec: Spec, journal: Journal, first: Report, redirects: Redirects) -> int:
    if not journal.run and not first.sequence and processes.has_exit_trap(os.getppid()):
        say("note: the script's EXIT trap will also run at each resize")
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    link = SpoolLink(journal, redirects)
    supervisor = Supervisor(spec, link, first)
    status = supervisor.run()
    link.close()
    if supervisor.report.phase is Phase.PARKED:
        processes.end_batch_script({name: os.environ[name] for name in _MARKS_OF_A_RUN})
        _end_with(status)
    with suppress(OSError, MisoError):  # the link has already said if the spool is gone
        journal.add_stint(link.stint(supervisor.report))
        stints = [stint for stint in journal.stints() if stint.stage == spec.stage]
        for text in receipt(stints, supervisor.exit, os.environ["SLURM_MISO_RUN_ID"]):
            say(text)
    return status


def _call(command: Sequence[str], environment: Mapping[str, str], piped: Piped | None = None) -> int:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, stdout=subprocess.PIPE if piped else None)
    except OSError as error:
        raise CannotStart.of(command[0], error) from error
    for number in PASSED_ON:
        signal.signal(number, lambda received, _: child.send_signal(received))
    if piped and child.stdout:
        with child.stdout, suppress(BrokenPipeError):
            piped.pass_on(child.stdout.fileno())
    return child.wait()


def _become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    for number in PYTHON_IGNORES:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise CannotStart.of(command[0], error) from error


def _end_with(status: int) -> NoReturn:
    """A program that died of a signal is seen to have done so."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would overwrite the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
