"""What surrounds a line of a script, and what the test has found so far."""

from dataclasses import dataclass, field, replace

from slurm_miso.script.launchers import WrapperLine
from slurm_miso.script.problem import Opaque, Problem, Unsafe
from slurm_miso.script.redirections import Streams
from slurm_miso.script.scope import Scope
from slurm_miso.script.syntax import Command, Line
from slurm_miso.script.values import SUCCESS, Value


@dataclass(frozen=True)
class Context:
    scope: Scope
    condition: Value = SUCCESS  # whether the line runs: exact only if it certainly does
    stdin: Value | None = None
    output: list[Value] | None = None  # collects what is printed, where another command reads it
    repeats: bool = False  # in a loop whose rounds we cannot count
    is_tested: bool = False  # a failure here does not end the script, even with `set -e`
    in_substitution: bool = False
    exit_ends_job: bool = True  # not in a subshell or another script
    in_other_script: bool = False
    in_startup_file: bool = False
    afresh: bool = False  # the next run does all the work again, and does not resume it
    depth: int = 0

    def depending_on(self, status: Value) -> "Context":
        return replace(self, condition=Value().given(self.condition, status))

    def in_subshell(self) -> "Context":
        return replace(self, scope=self.scope.subshell(), exit_ends_job=False)

    @property
    def reached(self) -> Value:
        return Value().given(self.condition) if self.scope.may_have_left else self.condition


@dataclass(frozen=True)
class Start:
    """A line that starts what may save: `slurm-miso run`, or the program in a script that the wrapper starts."""

    line: Line
    problem: Problem | None
    files: tuple[str, ...]  # the scripts that have been read by then
    folders: tuple[tuple[str, Line], ...] = ()  # made by `mkdir -p`, and an earlier stage may have moved them
    guarded: tuple[tuple[str, Line], ...] = ()  # the script exits if one of these is missing
    command: Command | None = None
    wrapper: WrapperLine | None = None
    scope: Scope | None = None
    is_certain: bool = False
    repeats: bool = False


@dataclass
class Findings:
    problem: Problem | None = None  # the first on the way to the present line
    first_opaque: Problem | None = None
    first_effect_after_a_start: Line | None = None
    starts: list[Start] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict)  # with the number of calls before each is read
    calls: int = 0  # of `slurm-miso run` and `once`
    guarded: list[tuple[str, Line]] = field(default_factory=list)
    logs: list[Value] = field(default_factory=list)  # where a program's output goes; unknown if it is discarded
    _made: list[tuple[str, Line, int]] = field(default_factory=list)

    def note_made(self, folders: list[Value], line: Line) -> None:
        self._made += [(folder.text, line, self.calls) for folder in folders if folder.is_known]

    def folders_made_before_earlier_calls(self) -> tuple[tuple[str, Line], ...]:
        return tuple((folder, line) for folder, line, calls in self._made if calls < self.calls - 1)

    def note_logs(self, streams: Streams, scope: Scope) -> None:
        self.logs += map(scope.absolute, streams.files)
        if streams.discards:
            self.logs.append(Value())

    def note_read(self, path: str) -> None:
        self.files.setdefault(path, self.calls)

    def note(self, unsafe: Unsafe) -> None:
        self.problem = self.problem or unsafe.problem
        if isinstance(unsafe, Opaque):
            self.first_opaque = self.first_opaque or unsafe.problem
        self.note_effect(unsafe.problem.line)

    def note_effect(self, line: Line) -> None:
        if self.starts:
            self.first_effect_after_a_start = self.first_effect_after_a_start or line


class Leave(Exception):
    """`exit`, `return`, `break` or `continue` has certainly run."""

    def __init__(self, how: str, status: Value) -> None:
        self.how, self.status = how, status
