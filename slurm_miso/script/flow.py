"""Follows a script's control flow. Where a condition is not known, every branch is followed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from slurm_miso.script import guards, syntax
from slurm_miso.script.conditions import matches, negated, test_status
from slurm_miso.script.context import Context, Findings, Leave
from slurm_miso.script.expansion import Expander
from slurm_miso.script.problem import APPEND, VOUCH, Problem, Unsafe, Writes, once_in_a_shell, unreadable
from slurm_miso.script.redirections import Streams, streams_of, written_by_tee
from slurm_miso.script.syntax import Line, Statement
from slurm_miso.script.values import (
    SUCCESS,
    UNKNOWN,
    Value,
    has_succeeded,
    joined,
    one_of,
    require_same,
    status_of,
)

_MAX_STEPS = 20_000
_MAX_ROUNDS_FOLLOWED = 32


class TooLong(Exception):
    def __init__(self, line: Line) -> None:
        self.line = line


def writes_a_file(line: Line, streams: Streams, context: Context) -> Unsafe:
    verb = "empty" if streams.truncated else "add to"
    fix = once_in_a_shell(in_substitution=context.in_substitution)
    return Writes(Problem(line, f"would {verb} a file again in the next run", fix))


class Flow:
    def __init__(
        self, findings: Findings, run: Callable[[syntax.Command, Context], Value], note: Callable[[Unsafe], None]
    ) -> None:
        """`run` judges a simple command and returns its status. `note` is told of each line that is not safe."""
        self._findings, self._run, self._note = findings, run, note
        self._steps = 0

    def expander(self, line: Line, context: Context) -> Expander:
        def assign(name: str, values: list[Value]) -> None:
            reached = context.reached
            values = [value.given(reached) for value in values or [Value("")] if values or not reached.is_exact]
            context.scope.assign(name, values, line, is_certain=reached.is_exact)

        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooLong(line)
        return Expander(context.scope, line, partial(self._capture, context), assign, context.in_startup_file)

    def _capture(self, context: Context, body: Statement) -> Value:
        output: list[Value] = []
        inner = replace(context.in_subshell(), output=output, in_substitution=True, is_tested=True)
        context.scope.status = self.until("exit", body, inner)
        return joined(output, "\n")

    def until(self, how: str, body: Statement, context: Context) -> Value:
        """Follows a body that `exit` or `return` may leave."""
        may_have_left = context.scope.may_have_left
        try:
            status = self.follow(body, context)
        except Leave as leave:
            if how != "exit" and leave.how != how:
                raise
            status = leave.status
        if context.scope.may_have_left and not may_have_left:
            status = Value().given(status)
        context.scope.may_have_left = may_have_left
        return status

    def follow(self, statement: Statement, context: Context) -> Value:
        try:
            status = self._status_of(statement, context)
            is_one_test = isinstance(statement, syntax.Test | syntax.Command)
            is_one_test = is_one_test and guards.holds_if_present(statement) is not None
            if is_one_test and "errexit" in context.scope.options and not context.is_tested:
                require_same(self._past_guard(statement, status, context, exits_if=False))
        except Unsafe as unsafe:
            self._note(unsafe)
            status = Value()
        scope = context.scope
        scope.status = status
        can_end_it = isinstance(statement, syntax.Command | syntax.Pipeline) and not context.is_tested
        if can_end_it and "errexit" in scope.options and has_succeeded(status) is False and context.reached.is_exact:
            raise Leave("exit", status)
        return status

    def _status_of(self, statement: Statement, context: Context) -> Value:
        tested = replace(context, is_tested=True)
        match statement:
            case syntax.Command():
                return self._run(statement, context)
            case syntax.Test():
                return test_status(statement.words, self.expander(statement.line, context))
            case syntax.Block():
                status = SUCCESS
                for member in statement.statements:
                    status = self.follow(member, context)
                return status
            case syntax.Subshell():
                return self.until("exit", statement.body, context.in_subshell())
            case syntax.Redirected():
                streams = streams_of(statement.redirects, self.expander(statement.line, context))
                return self.redirected(statement.line, streams, context, partial(self.follow, statement.body))
            case syntax.Pipeline():
                return self._pipeline(statement, context)
            case syntax.AndOr():
                left = self.follow(statement.left, tested)
                if guards.only_fails(statement.right, context.scope):
                    left = self._past_guard(statement.left, left, context, exits_if=statement.is_and)
                if has_succeeded(left) is None:
                    return Value().given(left, self.follow(statement.right, context.depending_on(left)))
                return self.follow(statement.right, context) if has_succeeded(left) == statement.is_and else left
            case syntax.Not():
                return negated(self.follow(statement.body, tested))
            case syntax.Background():
                why = "runs a command in the background, so a requeue could repeat it or run later lines"
                self._note(Unsafe(Problem(statement.line, why, "remove the &, if the command ends by itself")))
                self.until("exit", statement.body, context.in_subshell())
                return SUCCESS
            case syntax.If():
                status = self.follow(statement.condition, tested)
                for branch, runs_if in ((statement.then, True), (statement.otherwise, False)):
                    if guards.only_fails(branch, context.scope):
                        status = self._past_guard(statement.condition, status, context, exits_if=runs_if)
                return self._first_that_holds([(status, statement.then), (SUCCESS, statement.otherwise)], context)
            case syntax.Case():
                return self._case(statement, context)
            case syntax.For():
                return self._for(statement, context)
            case syntax.Loop():
                return self._rounds(partial(self._round_of_loop, statement), context)
            case syntax.Function():
                require_same(context.condition)
                earlier = [] if context.reached.is_exact else context.scope.functions.get(statement.name, [])
                context.scope.functions[statement.name] = [*earlier, statement.body]
                return SUCCESS
            case syntax.Unreadable():
                raise unreadable(statement.line)

    def _past_guard(self, condition: Statement, status: Value, context: Context, *, exits_if: bool) -> Value:
        """The status of a condition on which the script exits. A guard has it in every run that gets further."""
        problem, holds_if_present = status.varies, guards.holds_if_present(condition)
        if not problem or not problem.tested_path or holds_if_present in (None, exits_if):
            return status
        path = problem.tested_path
        if not context.exit_ends_job or context.condition.varies or context.scope.host.is_node_local(path):
            return status
        if UNKNOWN not in path:
            self._findings.guarded.append((path, problem.line))
        return status_of(not exits_if)

    def _first_that_holds(self, branches: Sequence[tuple[Value, Statement]], context: Context) -> Value:
        """What one branch does is no problem for another."""
        before, problems, statuses = self._findings.problem, [], []
        for status, body in branches:
            if has_succeeded(status) is False:
                continue
            if has_succeeded(status) is None:
                context = context.depending_on(status)
            self._findings.problem = before
            statuses.append(self.follow(body, context))
            problems.append(self._findings.problem)
            if has_succeeded(status):
                break
        self._findings.problem = next(filter(None, problems), before)
        return one_of(*statuses).given(context.condition)

    def _case(self, statement: syntax.Case, context: Context) -> Value:
        expander = self.expander(statement.line, context)
        subject = expander.single(statement.subject)
        branches = []
        for patterns, body in statement.branches:
            statuses = [matches(subject, pattern, expander) for pattern in patterns]
            branches.append((SUCCESS if any(map(has_succeeded, statuses)) else one_of(*statuses), body))
        return self._first_that_holds([*branches, (SUCCESS, syntax.Block(()))], context)

    def _for(self, statement: syntax.For, context: Context) -> Value:
        items = self.expander(statement.line, context).fields(statement.items)

        def one_round(item: Value, inner: Context) -> None:
            self.expander(statement.line, inner).assign(statement.name, [item])
            self.follow(statement.body, inner)

        if len(items) > _MAX_ROUNDS_FOLLOWED or not all(item.is_known and not item.varies for item in items):
            return self._rounds(partial(one_round, one_of(*items)), context.depending_on(one_of(*items)))
        for item in items:
            try:
                one_round(item, context)
            except Leave as leave:
                if leave.how == "break":
                    break
                if leave.how != "continue":
                    raise
        return Value().given(context.scope.status)

    def _round_of_loop(self, statement: syntax.Loop, context: Context) -> None:
        tested = replace(context, is_tested=True)
        status = self.follow(statement.condition, tested)
        self.follow(statement.body, context.depending_on(status))
        self.follow(statement.condition, tested.depending_on(status))  # how often it runs depends on its own result

    def _rounds(self, one_round: Callable[[Context], None], context: Context) -> Value:
        """Goes round at least twice, and until no further variable turns out to differ between runs."""
        inner = replace(context.depending_on(Value()), repeats=True)
        varying = None
        while True:
            one_round(inner)
            now = {name for name, values in context.scope.variables.items() if joined(values).varies}
            if now == varying:
                return Value().given(context.scope.status)
            varying = now

    def redirected(self, line: Line, streams: Streams, context: Context, body: Callable[[Context], Value]) -> Value:
        """Follows several commands whose output goes to one place. Only a log may get the same lines twice."""
        before = len(self._findings.starts)
        output = None if "1" in streams.moved else context.output
        if not streams.may_be_written_again(afresh=context.afresh):
            why = "sends the output of several commands to a file, which the next run would write again"
            self._note(Unsafe(Problem(line, why, "redirect only `slurm-miso run`, or use >> FILE 2>&1")))
        require_same(*streams.files)
        status = body(replace(context, stdin=streams.stdin or context.stdin, output=output))
        if streams.files and len(self._findings.starts) == before:
            raise writes_a_file(line, streams, context)
        if len(self._findings.starts) > before:
            self._findings.note_logs(streams, context.scope)
        return status

    def _pipeline(self, pipeline: syntax.Pipeline, context: Context) -> Value:
        findings, stdin, statuses = self._findings, context.stdin, []
        for index, member in enumerate(pipeline.members):
            before, output = len(findings.starts), list[Value]()
            statuses.append(self.until("exit", member, replace(context.in_subshell(), stdin=stdin, output=output)))
            stdin = joined(output, "\n")
            if len(findings.starts) > before and (readers := pipeline.members[index + 1 :]):
                self._judge_readers(pipeline.line, member, readers, before, context)
                statuses.append(SUCCESS)
                break
        if context.output is not None and stdin:
            context.output.append(stdin)
        if "pipefail" not in context.scope.options:
            return statuses[-1]
        failed = [status for status in statuses if has_succeeded(status) is False]
        return failed[-1] if failed else one_of(*statuses)

    def _judge_readers(
        self, line: Line, writer: Statement, readers: Sequence[Statement], first_start: int, context: Context
    ) -> None:
        """The commands that read a program's output start again with it, and must neither lose nor repeat a line."""
        starts = self._findings.starts
        try:
            files = [file for reader in readers for file in self._files_of_reader(line, reader, context)]
            require_same(*files)
            is_one_log = starts[-1].command is writer or _merges_streams(writer)
            if files and not is_one_log and not context.afresh:
                why = "pipes the output of several commands to a file, which the next run would write again"
                raise Unsafe(Problem(line, why, "pipe only `slurm-miso run`, or add 2>&1 before the pipe"))
        except Unsafe as unsafe:
            self._note(unsafe)
            starts[first_start:] = [replace(it, problem=it.problem or unsafe.problem) for it in starts[first_start:]]

    def _files_of_reader(self, line: Line, reader: Statement, context: Context) -> list[Value]:
        expander = self.expander(line, context)
        if not isinstance(reader, syntax.Command) or not (tee := written_by_tee(expander.fields(reader.words))):
            why = "pipes the program's output to a command that the next run would start afresh"
            raise Unsafe(Problem(line, why, f"write to a file and read that on a later line, or {VOUCH}"))
        streams = streams_of(reader.redirects, expander)
        self._findings.note_logs(tee if tee.files else streams, context.scope)
        if (tee.truncated or streams.truncated) and not context.afresh:
            why = "pipes the program's output to a file that the next run would empty"
            raise Unsafe(Problem(line, why, "use `tee -a`, with a new file for each job" if tee.truncated else APPEND))
        return tee.appended + streams.appended


def _merges_streams(statement: Statement) -> bool:
    redirects = statement.redirects if isinstance(statement, syntax.Command | syntax.Redirected) else ()
    return any(redirect.descriptor == "2" and redirect.operator == ">&" for redirect in redirects)
