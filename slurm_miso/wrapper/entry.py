"""`slurm-miso run` and `slurm-miso once`: decides whether to supervise a command, skip it, or just exec it."""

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

from slurm_miso.errors import LockBusy, MisoError
from slurm_miso.script.host import Host
from slurm_miso.slurm.own_job import OwnJobClient, PreemptionRule
from slurm_miso.spool.files import replace_file
from slurm_miso.spool.lock import locked
from slurm_miso.wrapper.continuity.continuity import Continuity
from slurm_miso.wrapper.continuity.redirects import TOO_MUCH, Piped, Redirects
from slurm_miso.wrapper.continuity.run_ids import RunIds, RunState
from slurm_miso.wrapper.inherited import drop_inherited
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.outlasting.keeper import Keeper
from slurm_miso.wrapper.pins import Pins, put_script_to_the_test
from slurm_miso.wrapper.plain_job import journal_of_plain_job
from slurm_miso.wrapper.program.program import PYTHON_IGNORES, environment_for
from slurm_miso.wrapper.program.spec import CannotStart, Spec
from slurm_miso.wrapper.supervision import Supervision
from slurm_miso.wrapper.supervisor import PASSED_ON

_UNNAMED = "a requeue would repeat an earlier `slurm-miso run` of its script (give each a --stage NAME)"
_FAILED = "a requeue would repeat a `once` or a stage of its script that has failed (stop there, as with `set -e`)"
_ON_LOCAL_DISK = (
    "a `once` of its script uses a node's own disk, which the next run will not find as it was left "
    "(use a shared disk, or drop `once` and add --rerunnable to `run`)"
)
_CROWDED = "its script runs several `slurm-miso run` commands at once"


@dataclass(frozen=True)
class _Line:
    """A line of the batch script. After a requeue, the script reaches it again."""

    journal: Journal
    marker: Path
    output: Redirects | Piped

    def skip_if_finished(self, name: str) -> None:
        RunIds(self.journal).inherit_line(self.marker)
        self.output.restore()
        if self.marker.exists():
            self._note_output()
            say(f"skipping {name}, which an earlier run finished")
            sys.exit(0)

    def finish(self) -> None:
        try:
            if self.output.is_too_much():
                self.journal.pin(TOO_MUCH)
            else:
                self.output.keep()
                self._note_output()
                self.marker.touch()
                self.journal.note_progress()
        except OSError as error:
            say(f"cannot record that this command has finished, so a requeue would repeat it: {error}")

    def _note_output(self) -> None:
        if isinstance(self.output, Redirects):
            self.output.note_finished()

    def leave_unfinished(self, reason: str) -> None:
        """The script may go on, and a later run would then repeat this line."""
        with suppress(OSError):  # the link has already reported a spool that is gone
            self.journal.pin(reason)

    def settle_run_id(self, run_ids: RunIds) -> str:
        """Sets SLURM_MISO_RUN_ID to that of the line's first run, because it names the line's checkpoints."""
        kept = self.marker.with_name(f"run_id.{self.marker.name}")
        wanted = os.environ.get("SLURM_MISO_RUN_ID") or self.journal.default_run_id
        if not kept.exists():
            replace_file(kept, os.fsencode(run_ids.choose(wanted)), mode=0o600)
        run_id = os.environ["SLURM_MISO_RUN_ID"] = os.fsdecode(kept.read_bytes())
        if run_id not in (wanted, run_ids.substitute_for(wanted)):
            say(f"SLURM_MISO_RUN_ID stays {run_id!r}, which names its checkpoint, although the script set {wanted!r}")
        run_ids.mark(run_id, RunState.RUNNING)
        return run_id


def run(spec: Spec) -> NoReturn:
    drop_inherited()
    is_interactive = os.isatty(0) and os.isatty(1)  # `srun --unbuffered` makes only the output a terminal
    is_left_alone = is_interactive or "SLURM_MISO_SOCKET" in os.environ
    journal = None if is_left_alone else _journal()
    if not journal:
        if spec.periods or spec.save_every_s:
            say("--continue and --save-every have no effect here: they need a batch job with one wrapper on one node")
        _become(spec.command, environment_for(spec))
    as_typed, run_ids = spec, RunIds(journal)
    with ExitStack() as stack:
        try:
            earlier, marker = journal.reach_stage(spec.stage, spec.command)
            if earlier:  # so that it does not resume from the checkpoint of the earlier `run`
                spec = replace(spec, stage=f"{spec.stage or 'run'}+{earlier}")
            line = _Line(journal, marker, redirects := Redirects(marker))
            line.skip_if_finished(f"the stage {spec.stage}")
            run_id = line.settle_run_id(run_ids)
            supervision = None
            if _is_alone(journal, stack):
                test = put_script_to_the_test(as_typed, earlier, journal, marker.with_name(f"script.{marker.name}"))
                continuity = Continuity(spec, journal, marker.with_name(f"continuity.{marker.name}"), test.files)
                keeper = Keeper(spec, journal, marker, redirects, in_slurm="SLURM_JOB_ID" in os.environ)
                pins = Pins(journal, redirects, test.failed_because)
                supervision = Supervision(spec, pins, continuity, run_ids, keeper)
        except (OSError, MisoError) as error:
            say(f"cannot use the spool: {error}. The program runs, but the job will not be saved or resized.")
            _become(spec.command, environment_for(spec))
        if supervision:
            status = supervision.run(_preemption_rule())
            if supervision.is_being_requeued:
                _end_with(status)
            was_terminated = supervision.was_terminated
        else:
            status, was_terminated = _call(spec.command, environment_for(spec))
        has_finished = status == 0 and not was_terminated and not (as_typed.stage and _was_requeued(journal))
        if has_finished:
            run_ids.mark(run_id, RunState.FINISHED)
        if has_finished and as_typed.stage:
            line.finish()
        else:
            line.leave_unfinished(_FAILED if as_typed.stage else _UNNAMED)
    _end_with(status)


def _was_requeued(journal: Journal) -> bool:
    """Slurm's SIGTERM may reach only the program, as in a step, and Lightning exits with 0 on it."""
    if "SLURM_JOB_ID" in os.environ:
        with suppress(MisoError):
            own = OwnJobClient().describe()
            return bool(own and own.run > int(os.environ.get("SLURM_RESTART_COUNT", journal.run)))
    return False


def _preemption_rule() -> PreemptionRule:
    if "SLURM_JOB_ID" in os.environ:
        with suppress(MisoError):  # a job must run where Slurm's commands do not, as in a container
            return OwnJobClient().preemption_rule()
    return PreemptionRule.NEVER


def _journal() -> Journal | None:
    with_slice = Journal.of_this_job()
    return with_slice or (journal_of_plain_job(OwnJobClient()) if "SLURM_JOB_ID" in os.environ else None)


def once(command: Sequence[str]) -> NoReturn:
    drop_inherited()
    environment = dict(os.environ)
    journal = _journal()
    if not journal:
        _become(command, environment)
    try:
        if start := os.environ.get("SLURM_MISO_SOCKET"):  # in a script that the wrapper has started
            _, marker = journal.reach("once in", os.environ.get("SLURM_MISO_STAGE", ""), *command, start=start)
        else:
            _, marker = journal.reach("once", *command)
        line = _Line(journal, marker, Piped(marker) if Piped.applies() else Redirects(marker))
        line.skip_if_finished(command[0])
    except (OSError, MisoError) as error:
        say(f"cannot use the spool, so a requeue would repeat this command: {error}")
        _become(command, environment)
    piped = line.output if isinstance(line.output, Piped) else None
    status, was_terminated = _call(command, environment, piped)
    if status or was_terminated:
        line.leave_unfinished(_FAILED)
    elif _uses_local_disk(command, piped.first_line() if piped else ""):
        line.leave_unfinished(_ON_LOCAL_DISK)
    else:
        line.finish()
    _end_with(status)


def _uses_local_disk(command: Sequence[str], printed: str) -> bool:
    """`printed` may be a path that the command has made, as that of `mktemp` is."""
    host = Host.of_this_job()
    with suppress(OSError):
        return host.is_node_local(printed) or any(map(host.names_node_local_path, (*command[1:], str(Path.cwd()))))
    return False


def _is_alone(journal: Journal, stack: ExitStack) -> bool:
    try:
        stack.enter_context(locked(journal.directory / "report.lock", wait_s=0))
    except LockBusy:
        journal.pin(_CROWDED)
        journal.note_concurrent_wrappers()
        say(f"the job will not {'be resized' if journal.spool else 'be saved'}: {_CROWDED}")
        return False
    return True


def _call(command: Sequence[str], environment: Mapping[str, str], piped: Piped | None = None) -> tuple[int, bool]:
    """Returns the status, and whether we were sent SIGTERM."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, stdout=subprocess.PIPE if piped else None)
    except OSError as error:
        raise CannotStart.of(command[0], error) from error
    received = set()

    def pass_on(number: int, _: object) -> None:
        received.add(number)
        child.send_signal(number)

    for number in PASSED_ON:
        signal.signal(number, pass_on)
    if piped and child.stdout:
        with child.stdout, suppress(BrokenPipeError):
            piped.pass_on(child.stdout.fileno())
    return child.wait(), signal.SIGTERM in received


def _become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    for number in PYTHON_IGNORES:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise CannotStart.of(command[0], error) from error


def _end_with(status: int) -> NoReturn:
    """If the program died of a signal, the wrapper dies of the same one, so that its caller sees the same status."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would overwrite the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
