"""Enters what a script runs as shell code: functions, `eval`, sourced files, and the scripts of other shells."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from slurm_miso.script import syntax
from slurm_miso.script.builtins import apply_settings
from slurm_miso.script.context import Context, Findings
from slurm_miso.script.flow import Flow, TooLong
from slurm_miso.script.harmless import shown
from slurm_miso.script.launchers import SHELLS, ShellStart, shell_start, without_launchers
from slurm_miso.script.parser import parse
from slurm_miso.script.problem import VOUCH, Opaque, Problem
from slurm_miso.script.scope import Scope
from slurm_miso.script.setup_files import PROFILES, is_startup_file, is_trusted
from slurm_miso.script.syntax import Line, Statement
from slurm_miso.script.values import UNKNOWN, Value, joined, one_of, require_same

_OTHER_SHELLS = ("zsh", "ksh", "csh", "tcsh", "fish")
# Sites and version managers install these as shell scripts, which only choose and start the real one.
_INTERPRETER = re.compile(r"python[\d.]*|torchrun|accelerate|R|Rscript|julia|matlab|java|perl")
_HEAD_BYTES = 512
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Shell:
    """A shell that is about to start, with its code."""

    start: ShellStart
    text: str
    name: str  # of the code, for messages
    path: str | None = None
    is_bash: bool = True

    def traps(self, signal_names: Sequence[str]) -> bool:
        """A script that catches the wrapper's --signal is itself the program that saves."""
        traps = re.findall(r"""(?m)^[^#\n]*?\btrap\s+(?:--\s+)?(?:'[^']+'|"[^"]+"|[\w$]\S*)([\w \t]+)""", self.text)
        return any(name.upper() in signal_names for names in traps for name in names.split())


def interpreter_of(text: str) -> list[Value] | None:
    """The words of a script's #! line, without `env`."""
    if not text.startswith("#!"):
        return None
    words = [Value(word) for word in text[2:].partition("\n")[0].split() if word != "-S"]
    return without_launchers(words).words or None


class Shells:
    def __init__(self, flow: Flow, findings: Findings) -> None:
        self._flow, self._findings = flow, findings

    def find(self, words: Sequence[Value], line: Line, scope: Scope, *, looks_further: bool) -> Shell | None:
        """The shell that a command starts. With `looks_further`, it may be behind any launcher, such as a container."""
        for index, word in enumerate(words if looks_further else words[:1]):
            if _INTERPRETER.fullmatch(word.name):
                return None
            if shell := self._shell_of(words[index:], line, scope, is_command=index == 0):
                return shell
        return None

    def _shell_of(self, words: Sequence[Value], line: Line, scope: Scope, *, is_command: bool) -> Shell | None:
        program, arguments = words[0], list(words[1:])
        if program.name not in (*SHELLS, *_OTHER_SHELLS):
            interpreter = self._interpreter_of_file(program, line, scope, is_command=is_command)
            if not interpreter:
                return None
            program, arguments = interpreter[0], [*interpreter[1:], *arguments]
        if program.name in _OTHER_SHELLS:
            raise Opaque(
                Problem(line, f"starts a script of {program.name}, which is not read", f"use bash, or {VOUCH}")
            )
        start, is_bash = shell_start(arguments), program.name == "bash"
        if start.text:
            return Shell(start, _code(start.text, line), f"the text of `{program.name} -c`", is_bash=is_bash)
        path = scope.absolute(start.operands[0] if start.operands else Value())
        return Shell(start, _read(path, line, scope), shown(path), path.text, is_bash)

    def _interpreter_of_file(self, program: Value, line: Line, scope: Scope, *, is_command: bool) -> list[Value] | None:
        """The words that the kernel would run for a shell script, which end with its path."""
        if not program.is_known and program.text.endswith(".sh"):
            return [Value("bash"), program]
        if "/" in program.text:
            path = scope.absolute(program)
        elif (is_command or program.text.endswith(".sh")) and (found := scope.find_on_path(program.text, line)):
            path = Value(found).given(program)
        else:
            return None
        head = scope.host.read(path.text, _HEAD_BYTES)
        if head is None:
            return [Value("bash"), path] if path.text.endswith(".sh") else None
        interpreter = interpreter_of(head) or [Value("bash" if path.text.endswith(".sh") else "")]
        is_pips_launcher = "\n'''exec'" in head  # of a Python program whose interpreter has a long path
        is_installed = not path.text.endswith(".sh") and path.text.startswith(("/usr/", "/bin/"))
        if interpreter[0].name not in (*SHELLS, *_OTHER_SHELLS) or is_pips_launcher or is_installed:
            return None
        return [*interpreter, path]

    def run_batch_script(self, text: str, name: str, context: Context) -> Value:
        line = Line(name, 1, text.partition("\n")[0])
        interpreter = interpreter_of(text) or [Value("sh")]
        if interpreter[0].name not in SHELLS:
            raise Opaque(Problem(line, "does not name bash or sh, so the script is not read", f"use bash, or {VOUCH}"))
        shell = Shell(shell_start(interpreter[1:]), text, name, is_bash=interpreter[0].name == "bash")
        return self._begin(shell, line, context)

    def run(self, shell: Shell, line: Line, context: Context) -> Value:
        script, *arguments = shell.start.operands or [Value()]
        if shell.path:
            self._findings.note_read(shell.path)
        scope = context.scope.new_shell(script, arguments)
        inner = replace(_deeper(context, line), scope=scope, is_tested=False, in_other_script=True)
        return self._begin(shell, line, replace(inner, condition=context.reached, exit_ends_job=False))

    def _begin(self, shell: Shell, line: Line, context: Context) -> Value:
        scope = context.scope
        startup_files = []
        if shell.start.is_login:
            home = scope.items("HOME", line)[0]
            profiles = [joined([home, Value(name)], "/") for name in (PROFILES if shell.is_bash else PROFILES[-1:])]
            startup_files += [path for path in profiles if scope.host.exists(path.text)][:1]
        if shell.is_bash and scope.is_set("BASH_ENV"):
            startup_files += [path for path in scope.items("BASH_ENV", line) if scope.host.exists(path.text)]
        for path in startup_files:
            self.source([path], line, replace(context, in_startup_file=True))
        apply_settings(shell.start.settings, scope, line)
        return self._flow.until("exit", parse(shell.text, shell.name), context)

    def source(self, words: Sequence[Value], line: Line, context: Context) -> Value:
        require_same(context.condition, *words)
        scope, named = context.scope, words[0] if words else Value()
        path = scope.absolute(named)
        if is_trusted(path):
            if path.name == "activate" and scope.host.exists(path.text):  # people add their own variables to it
                self._findings.note_read(path.text)
            return Value()
        if "/" not in named.text and not scope.host.exists(path.text):
            path = Value(scope.find_on_path(named.text, line) or path.text)
        if is_startup_file(path) and path.is_known and not scope.host.exists(path.text):
            return Value()
        body = parse(_read(path, line, scope), shown(path))
        self._findings.note_read(path.text)
        inner = replace(_deeper(context, line), in_startup_file=context.in_startup_file or is_startup_file(path))
        outer_source = scope.items("BASH_SOURCE", line)
        scope.variables["BASH_SOURCE"] = [path]
        with _arguments(scope, list(words[1:]) or scope.arguments):
            status = self._flow.until("return", body, inner)
        scope.variables["BASH_SOURCE"] = outer_source
        return status

    def evaluate(self, text: Value, line: Line, context: Context) -> Value:
        body = parse(_code(text, line), f"the text of `eval` on line {line.number}")
        return self._flow.follow(body, _deeper(context, line))

    def call_function(self, bodies: Sequence[Statement], words: list[Value], line: Line, context: Context) -> Value:
        inner = _deeper(context if len(bodies) == 1 else context.depending_on(Value()), line)
        with _arguments(context.scope, words):
            return one_of(*(self._flow.until("return", syntax.Block((body,)), inner) for body in bodies))


@contextmanager
def _arguments(scope: Scope, arguments: list[Value] | None) -> Iterator[None]:
    outer, scope.arguments = scope.arguments, arguments
    try:
        yield
    finally:
        if outer is not arguments:
            scope.arguments = outer


def _deeper(context: Context, line: Line) -> Context:
    if context.depth >= _MAX_DEPTH:
        raise TooLong(line)
    return replace(context, depth=context.depth + 1)


def _code(text: Value, line: Line) -> str:
    if text.varies:
        raise Opaque(text.varies)
    if text.text.lstrip().startswith(UNKNOWN):
        raise Opaque(Problem(line, "runs shell code that slurm-miso cannot see", f"write it out, or {VOUCH}"))
    return text.text.replace(UNKNOWN, "${unknown_to_slurm_miso}")


def _read(path: Value, line: Line, scope: Scope) -> str:
    if path.varies:
        raise Opaque(path.varies)
    text = scope.host.read(path.text)
    if text is None or UNKNOWN in text:
        raise Opaque(Problem(line, "runs a script that slurm-miso cannot read", f"write its whole path, or {VOUCH}"))
    return text
