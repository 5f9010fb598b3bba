"""The test's verdicts: on a batch script, for each of its `slurm-miso run` lines, and on a wrapped command."""

import shlex
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from slurm_miso.script.context import Context, Findings, Start
from slurm_miso.script.host import Host
from slurm_miso.script.problem import VOUCH, Problem
from slurm_miso.script.scope import Scope, on_local_disk
from slurm_miso.script.syntax import Line
from slurm_miso.script.values import Value
from slurm_miso.script.walk import Walk, Wrapped

BATCH_SCRIPT = "the batch script"


@dataclass(frozen=True)
class Verdict:
    problem: Problem | None = None
    files: tuple[str, ...] = ()  # the scripts that the next run would read again
    folders: tuple[tuple[str, Line], ...] = ()  # those that it would make again
    guarded: tuple[tuple[str, Line], ...] = ()  # the files without which it would exit


def walk_batch_script(text: str, arguments: Sequence[str] | None, host: Host, name: str = BATCH_SCRIPT) -> Findings:
    values = None if arguments is None else [Value(argument) for argument in arguments]
    walk = Walk()
    walk.batch_script(text, name, Context(scope_of_batch_script(values, host, name)))
    return walk.findings


def scope_of_batch_script(arguments: list[Value] | None, host: Host, name: str = BATCH_SCRIPT) -> Scope:
    own_copy = Value(varies=on_local_disk(Line(name, 0, ""), "$0, the path of Slurm's copy of it"))
    return Scope(host, Value(host.work_dir), arguments, own_copy, variables={"BASH_SOURCE": [own_copy]})


def verdict_on_call(findings: Findings, stage: str, earlier_calls: int, command: Sequence[str]) -> Verdict:
    """For a running wrapper, which has been called `earlier_calls` times before with the same --stage."""
    starts = list(_lines_of_call(findings.starts, stage, earlier_calls, command))
    if len(starts) <= earlier_calls and not any(start.repeats for start in starts):
        why = "does not start this `slurm-miso run` on a line that slurm-miso can read"
        unseen = Problem(Line(BATCH_SCRIPT, 0, ""), why, f"call it from the script itself, or {VOUCH}")
        return Verdict(findings.first_opaque or unseen)
    return _verdict_on(starts)


def _lines_of_call(starts: Sequence[Start], stage: str, earlier_calls: int, command: Sequence[str]) -> Iterator[Start]:
    """Every line that may be the call, or an earlier one of the same stage."""
    certain = 0
    for start in starts:
        if not start.wrapper or not start.wrapper.stage.could_be(stage):
            continue
        program = start.wrapper.program[:1]
        if start.wrapper.stage.is_known or not program or not program[0].is_exact or program[0].text == command[0]:
            yield start
            certain += start.is_certain and start.wrapper.stage.is_exact
        if certain > earlier_calls:
            return


def _verdict_on(starts: Sequence[Start]) -> Verdict:
    problem = next((start.problem for start in starts if start.problem), None)
    files = tuple(dict.fromkeys(file for start in starts for file in start.files))
    if not starts:
        return Verdict()
    return Verdict(problem, files, starts[0].folders, starts[-1].guarded)


def verdict_on_command(words: Sequence[Value], scope: Scope, signal_number: int | None, saved_exit: int) -> Verdict:
    """For the command that a wrapper starts. Only shell code and a few launchers can fail this."""
    line = Line("the command of `slurm-miso run`", 0, shlex.join(word.text for word in words))
    names: tuple[str, ...] = ()
    if signal_number:
        name = signal.Signals(signal_number).name
        names = name, name.removeprefix("SIG"), str(int(signal_number))

    def findings_if_it_ends_with(status: Value) -> Findings:
        walk = Walk(Wrapped(names, status))
        walk.wrapped_command(words, line, Context(scope.subshell()))
        return walk.findings

    verdict = _verdict_on(findings_if_it_ends_with(Value()).starts)
    if verdict.problem or not signal_number:  # after any other kind of save, the wrapper ends the script
        return verdict
    if later := findings_if_it_ends_with(Value(str(saved_exit))).first_effect_after_a_start:
        fix = "add `|| exit` to the program's line" if saved_exit else "move it to the batch script"
        return replace(verdict, problem=Problem(later, "would also run after the program has only saved", fix))
    return verdict
