"""The shell's own commands that change only its variables, options and directory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from slurm_miso.script.expansion import Expander
from slurm_miso.script.problem import ONCE, VOUCH, Problem, Unsafe, unreadable
from slurm_miso.script.scope import Scope, on_local_disk
from slurm_miso.script.syntax import Assignment, Line
from slurm_miso.script.values import SUCCESS, Value, joined, one_of, require_same

DECLARATIONS = ("export", "declare", "typeset", "readonly", "local")
_OPTION_NAMES = {"e": "errexit", "a": "allexport", "C": "noclobber"}


@dataclass(frozen=True)
class Call:
    words: Sequence[Value]
    stdin: Value | None
    expander: Expander
    condition: Value  # whether the line runs at all: exact only if it certainly does

    @property
    def scope(self) -> Scope:
        return self.expander.scope

    @property
    def line(self) -> Line:
        return self.expander.line


def values_of(assignment: Assignment, expander: Expander) -> list[Value]:
    values = expander.fields(assignment.values) if assignment.is_array else [expander.single(assignment.values[0])]
    if not assignment.is_partial:
        return values
    scope = expander.scope
    old = scope.items(assignment.name, expander.line) if scope.is_set(assignment.name) else []
    if assignment.is_array:
        return old + values
    if assignment.index:
        index = expander.single(assignment.index)
        return [Value().given(*old, *values, index, expander.arithmetic(index.text))]
    return [joined(old[:1] + values), *old[1:]]


def declare(call: Call, assignments: Sequence[Assignment]) -> Value:
    name = call.words[0].text
    flags = "".join(word.text for word in call.words[1:] if word.text.startswith("-"))
    if name != "export" and re.search("[ni]", flags):  # a reference, or arithmetic at each later assignment
        raise unreadable(call.line)
    named: dict[str, list[Value] | None] = {}
    for word in call.words[1:]:
        require_same(word)
        if found := re.fullmatch(r"(\w+)(?:=(.*))?", word.text, re.DOTALL):
            named[found[1]] = None if found[2] is None else [replace(word, text=found[2])]
    named |= {assignment.name: values_of(assignment, call.expander) for assignment in assignments}
    for variable, values in named.items():
        if values is not None and name == "local":  # the outer value comes back, so either may be meant
            call.scope.assign(variable, [value.given(call.condition) for value in values], call.line, is_certain=False)
        elif values is not None:
            call.expander.assign(variable, values)
        if name == "export" or "x" in flags:
            require_same(Value() if values else call.condition)
            call.scope.exported.add(variable)
    return SUCCESS


def apply_settings(settings: Sequence[str], scope: Scope, line: Line, *, is_certain: bool = True) -> int:
    """Reads options as `set` does, and returns how many words they take."""
    taken = 0
    while taken < len(settings) and re.fullmatch(r"[-+]\w+", settings[taken]):
        sign, letters = settings[taken][0], settings[taken][1:]
        names = {_OPTION_NAMES.get(letter, "") for letter in letters}
        taken += 1
        if letters.endswith(("o", "O")):
            names |= set(settings[taken : taken + 1])
            taken += 1
        if sign == "-" and "noclobber" in names:
            raise Unsafe(Problem(line, "sets noclobber, so the next run could not write its files", "remove it"))
        # In doubt, variables are exported and a failure does not end the script.
        if sign == "-":
            scope.options |= names if is_certain else names & {"allexport"}
        else:
            scope.options -= names if is_certain else names - {"allexport"}
    return taken


def _set(call: Call) -> Value:
    require_same(call.condition)
    texts = [word.text for word in call.words[1:]]
    taken = apply_settings(texts, call.scope, call.line, is_certain=call.condition.is_exact)
    if rest := call.words[1 + taken :]:
        _replace_arguments(call, list(rest[1:] if rest[0].text == "--" else rest))
    return SUCCESS


def _shift(call: Call) -> Value:
    require_same(call.condition, *call.words)
    count = call.words[1] if len(call.words) > 1 else Value("1")
    if call.scope.arguments is not None:
        is_counted = count.is_exact and count.text.isdecimal()
        rest = call.scope.arguments[int(count.text) :] if is_counted else [Value().given(*call.scope.arguments)]
        _replace_arguments(call, rest)
    return SUCCESS


def _replace_arguments(call: Call, arguments: list[Value]) -> None:
    if call.condition.is_exact:
        call.scope.arguments = arguments
    else:
        call.scope.arguments = [Value().given(*arguments, *call.scope.arguments or ())]


def _unset(call: Call) -> Value:
    require_same(*call.words)
    for word in call.words[1:]:
        if word.text.isidentifier():
            call.expander.assign(word.text, [Value("", is_guess=True)])
    return SUCCESS


def _cd(call: Call) -> Value:
    scope = call.scope
    paths = [word for word in call.words[1:] if not re.fullmatch(r"-[LPe-]", word.text)]
    if call.words[0].text == "popd" or (paths and paths[0].text == "-"):
        target = Value().given(scope.directory, *scope.items("OLDPWD", call.line))
    else:
        target = scope.absolute(paths[0] if paths else scope.items("HOME", call.line)[0])
    if scope.host.is_node_local(target.text):
        target = replace(target, varies=on_local_disk(call.line, "a node's own disk"))
    call.expander.assign("OLDPWD", [scope.directory.given(*scope.items("OLDPWD", call.line))])
    scope.directory = target if call.condition.is_exact else one_of(scope.directory, target).given(call.condition)
    return Value().given(*paths)


def _read(call: Call) -> Value:
    """`read`, `mapfile`, `getopts` and `printf -v`. Any word that looks like a name may be a variable that it sets."""
    inputs = [*call.words, call.stdin or Value("")]
    if call.words[0].text == "getopts":
        inputs += call.scope.arguments or ()
    if any("%(" in word.text or word.text == "-u" for word in call.words):
        inputs.append(Value(varies=Problem(call.line, "sets a variable that may differ in the next run", VOUCH)))
    result = Value().given(*inputs)
    for name in (*(word.text for word in call.words[1:]), "REPLY", "MAPFILE", "OPTARG"):
        if name.isidentifier():
            call.expander.assign(name, [result])
    return result


def _let(call: Call) -> Value:
    require_same(*call.words)
    return call.expander.arithmetic(joined(call.words[1:], " ").text)


def _trap(call: Call) -> Value:
    if len(call.words) > 1 and call.words[1].text not in ("-", "-p", "-l"):
        fix = "remove it, and put its commands on the script's last lines"
        raise Unsafe(Problem(call.line, "sets a trap, which a requeue could run", fix))
    return SUCCESS


def _mkdir(call: Call) -> Value:
    if not any(re.fullmatch(r"-v?pv?|--parents", word.text) for word in call.words):
        fix = f"add -p, or if the folder must be new, {ONCE}"
        raise Unsafe(Problem(call.line, "runs `mkdir`, which would fail in the next run", fix))
    require_same(*call.words, call.scope.directory)
    folders = [call.scope.absolute(word).text for word in call.words[1:] if not word.text.startswith("-")]
    if call.condition.varies and folders != [call.condition.varies.tested_path]:  # as in: [ -d out ] || mkdir -p out
        raise Unsafe(call.condition.varies)
    return Value()


BUILTINS: dict[str, Callable[[Call], Value]] = {
    "set": _set,
    "shift": _shift,
    "unset": _unset,
    "let": _let,
    "trap": _trap,
    "mkdir": _mkdir,
    **dict.fromkeys(("cd", "pushd", "popd"), _cd),
    **dict.fromkeys(("read", "mapfile", "readarray", "getopts", "printf -v"), _read),
}
