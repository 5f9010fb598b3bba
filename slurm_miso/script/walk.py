"""Judges each simple command of a script, and of the scripts that it sources or starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from slurm_miso.script import builtins, harmless, starts
from slurm_miso.script.conditions import test_status
from slurm_miso.script.context import Context, Findings, Leave, Start
from slurm_miso.script.flow import Flow, TooLong, writes_a_file
from slurm_miso.script.launchers import Launch, WrapperLine, without_launchers, wrapper_line
from slurm_miso.script.problem import ONCE, TO_A_SHARED_DISK, VOUCH, Opaque, Problem, Unsafe, Writes, once_in_a_shell
from slurm_miso.script.redirections import Streams, streams_of
from slurm_miso.script.shells import Shells
from slurm_miso.script.syntax import Command, Line
from slurm_miso.script.values import SUCCESS, Value, joined, require_same

_SHELL_FUNCTIONS_OF_TOOLS = ("module", "ml", "conda", "mamba", "micromamba")
_LEAVING = ("exit", "return", "break", "continue")
# In a script that the wrapper starts, any other command may be the program that saves.
_NEVER_SAVES = re.compile(
    r"cp|mv|rm|rmdir|ln|touch|tar|g(un)?zip|(un)?zip|xz|zstd|rsync|scp|chmod|chgrp|tee|sed|sort|awk|mktemp|mail|curl"
    r"|wget|git|pip3?|kill|mount|sbatch|scancel|scontrol|sacct|seff|alias"
)
_ONLY_WRITES = ("cp", "touch", "chmod", "chgrp")


@dataclass(frozen=True)
class Wrapped:
    """How the program in a command of `slurm-miso run` behaves."""

    signal_names: tuple[str, ...] = ()  # the ways in which `trap` may name its --signal
    status: Value = SUCCESS


class Walk:
    """`wrapped` is None for a batch script."""

    def __init__(self, wrapped: Wrapped | None = None) -> None:
        self.findings, self._wrapped = Findings(), wrapped
        self._flow = Flow(self.findings, self._command, self._note)
        self._shells = Shells(self._flow, self.findings)

    def batch_script(self, text: str, name: str, context: Context) -> Value:
        """Returns the script's exit status."""
        return self._guarded(partial(self._shells.run_batch_script, text, name, context))

    def wrapped_command(self, words: Sequence[Value], line: Line, context: Context) -> None:
        self._guarded(partial(self._external, Command(line, ()), list(words), Streams(), context))

    def _guarded(self, walk: partial[Value]) -> Value:
        try:
            return walk()
        except Unsafe as unsafe:
            self._note(unsafe)
        except TooLong as too_long:
            self._note(Opaque(Problem(too_long.line, "repeats too often for slurm-miso to follow", VOUCH)))
        except Leave as leave:
            return leave.status
        return Value()

    def _note(self, unsafe: Unsafe) -> None:
        findings = self.findings
        findings.note(unsafe)
        if self._wrapped and isinstance(unsafe, Opaque):
            findings.starts.append(Start(unsafe.problem.line, unsafe.problem, tuple(findings.files)))

    def _command(self, command: Command, context: Context) -> Value:
        line, scope = command.line, context.scope
        expander = self._flow.expander(line, context)
        words = expander.fields(command.words)
        streams = streams_of(command.redirects, expander)
        name = words[0].text if words else ""
        is_function = name in scope.functions and name not in _SHELL_FUNCTIONS_OF_TOOLS
        if is_function or name in ("source", ".", "eval"):
            self._assign_before(command, context.depending_on(Value()))
            return self._flow.redirected(line, streams, context, partial(self._in_this_shell, words, line))
        if name == "exec" and len(words) == 1:
            return self._redirect_script(line, streams, context)
        if name == "printf" and len(words) > 1 and words[1].text == "-v":
            name = "printf -v"
        if words and name not in (*builtins.DECLARATIONS, *builtins.BUILTINS, *_LEAVING, "test", "["):
            inner = context.in_subshell()
            self._assign_before(command, inner)
            status = self._external(command, words, streams, inner)
            return self._leave("exit", status, context) if name == "exec" else status
        if streams.files:
            self._note(writes_a_file(line, streams, context))
        call = builtins.Call(words, streams.stdin or context.stdin, expander, context.reached)
        if name in builtins.DECLARATIONS:
            return builtins.declare(call, command.assignments)
        if name == "mkdir" and context.reached.is_exact:
            self.findings.note_made([scope.absolute(word) for word in words[1:] if not word.text.startswith("-")], line)
        if name in builtins.BUILTINS:
            return builtins.BUILTINS[name](call)
        if name in _LEAVING:
            return self._leave(name, words[1] if len(words) > 1 else scope.status, context)
        if words:
            return test_status(command.words[1 : -1 if name == "[" else None], expander)
        earlier_status = scope.status
        for assignment in command.assignments:
            expander.assign(assignment.name, builtins.values_of(assignment, expander))
        return SUCCESS if scope.status is earlier_status else scope.status  # that of its last `$(...)`

    def _assign_before(self, command: Command, context: Context) -> None:
        expander = self._flow.expander(command.line, context)
        for assignment in command.assignments:
            expander.assign(assignment.name, builtins.values_of(assignment, expander))
            context.scope.exported.add(assignment.name)

    def _in_this_shell(self, words: list[Value], line: Line, context: Context) -> Value:
        if bodies := context.scope.functions.get(words[0].text):
            return self._shells.call_function(bodies, words[1:], line, context)
        if words[0].text == "eval":
            return self._shells.evaluate(joined(words[1:], " "), line, context)
        return self._shells.source(words[1:], line, context)

    def _redirect_script(self, line: Line, streams: Streams, context: Context) -> Value:
        require_same(context.condition, *streams.files)
        self.findings.note_logs(streams, context.scope)
        if streams.stdin or not streams.may_be_written_again(afresh=context.afresh):
            why = "redirects the whole script, and the next run would use that file again"
            raise Unsafe(Problem(line, why, "use `exec >> FILE 2>&1`"))
        return SUCCESS

    def _leave(self, how: str, status: Value, context: Context) -> Value:
        require_same(context.condition)
        if context.reached.is_exact:
            raise Leave(how, status)
        if how != "exit" or context.in_substitution:
            context.scope.may_have_left = True
        return Value().given(status)

    def _external(self, command: Command, words: list[Value], streams: Streams, context: Context) -> Value:
        line, launch = command.line, without_launchers(words)
        for name, value in launch.variables.items():
            context.scope.assign(name, [value], line, is_certain=True)
            context.scope.exported.add(name)
        if wrapper := wrapper_line(launch.words):
            self.findings.calls += 1
            if wrapper.is_once:
                return self._once(line, wrapper, streams, context)
            return self._start(command, launch, streams, context, wrapper)
        if shell := self._shells.find(launch.words, line, context.scope, looks_further=bool(self._wrapped)):
            if self._wrapped and shell.traps(self._wrapped.signal_names):
                return self._start(command, launch, streams, context)
            if problem := starts.problem_with_srun(launch, line, context.scope, may_have_several_tasks=False):
                self._note(Unsafe(problem))
            require_same(*launch.own_words)
            return self._flow.redirected(line, streams, context, partial(self._shells.run, shell, line))
        is_the_wrapped_command = not command.words
        if not is_the_wrapped_command and (status := self._harmless(line, launch, streams, context)):
            return status
        if is_the_wrapped_command or (self._wrapped and not _NEVER_SAVES.fullmatch(launch.words[0].name)):
            return self._start(command, launch, streams, context)
        raise _repeated(line, launch.words, streams, context)

    def _harmless(self, line: Line, launch: Launch, streams: Streams, context: Context) -> Value | None:
        """Returns the command's status, or None if it may do harm."""
        words = launch.words
        outcome = harmless.only_prints(words, streams.stdin or context.stdin, line, context.scope)
        if not outcome and (
            harmless.sets_up_environment(words) or (words[0].text == "alias" and context.in_startup_file)
        ):
            require_same(context.condition, *words)
            outcome = harmless.Outcome(Value(), Value())
        if not outcome:
            return None
        if streams.files or not {"--output", "--error"}.isdisjoint(launch.srun_options):
            self._note(writes_a_file(line, streams, context))
        if context.output is not None and "1" not in streams.moved:
            printed = Value().given(outcome.output) if context.repeats else outcome.output
            context.output.append(
                printed if context.reached.is_exact else replace(printed, is_guess=True).given(context.reached)
            )
        return outcome.status

    def _once(self, line: Line, wrapper: WrapperLine, streams: Streams, context: Context) -> Value:
        """A `once` that fails pins the job when it does, so here it succeeds."""
        starts.require_repeatable_once(line, wrapper, streams, context)
        if context.output is not None and "1" not in streams.moved:
            context.output.append(Value().given(context.condition))
        self.findings.note_effect(line)
        return SUCCESS

    def _start(
        self, command: Command, launch: Launch, streams: Streams, context: Context, wrapper: WrapperLine | None = None
    ) -> Value:
        findings, line = self.findings, command.line
        has_one_listener = bool(wrapper or (self._wrapped and self._wrapped.signal_names))
        of_line = starts.problem_with_srun(launch, line, context.scope, may_have_several_tasks=not has_one_listener)
        of_line = of_line or starts.problem_with_line(line, launch, streams, context, wrapper)
        start = Start(
            line,
            problem=findings.problem or of_line or starts.problem_with_inputs(line, launch, streams, context),
            folders=findings.folders_made_before_earlier_calls(),
            guarded=tuple(findings.guarded),
            files=tuple(findings.files),
            command=command,
            wrapper=wrapper,
            scope=context.scope,
            is_certain=context.reached.is_exact and not context.in_other_script,
            repeats=context.repeats,
        )
        findings.starts.append(start)
        findings.problem = findings.problem or of_line
        if self._wrapped:
            why = "starts the first of several programs, which a requeue would repeat"
            fix = "give each its own `slurm-miso run --stage NAME` in the batch script"
            findings.problem = findings.problem or Problem(line, why, fix)
            return self._wrapped.status
        if wrapper and not wrapper.stage.text and start.is_certain:
            why = "has a `slurm-miso run` that a requeue would repeat"
            findings.problem = findings.problem or Problem(line, why, "give it a --stage NAME")
        return SUCCESS  # as with `once`


def _repeated(line: Line, words: Sequence[Value], streams: Streams, context: Context) -> Unsafe:
    program = words[0]
    for variation in (word.varies for word in (*words, *streams.files)):
        if variation and variation.fix == TO_A_SHARED_DISK:  # `once` would leave the next node without it
            return Unsafe(variation)
    if not program.is_known:
        return Opaque(Problem(line, "runs a command whose name slurm-miso cannot tell", f"write it out, or {VOUCH}"))
    fix = ONCE
    if program.name == "mktemp":
        fix = "write $(slurm-miso once -- mktemp ... -p FOLDER), with a folder on a shared disk"
    elif context.condition.varies:  # the test comes first: without it, the command might overwrite something
        return Unsafe(context.condition.varies)
    elif streams.files or context.stdin or context.in_substitution:
        fix = once_in_a_shell(in_substitution=context.in_substitution)
    problem = Problem(line, f"runs `{harmless.shown(program)}`, which a requeue would repeat", fix)
    return Writes(problem) if program.name in _ONLY_WRITES else Unsafe(problem)
