"""The result of `[ ... ]`, and of a pattern of `case`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from slurm_miso.script.expansion import Expander
from slurm_miso.script.problem import EXPORTED, Problem
from slurm_miso.script.setup_files import is_setup_file
from slurm_miso.script.syntax import Text, Word
from slurm_miso.script.values import Value, has_succeeded, status_of

_OF_A_FILE = re.compile(r"-([bcdefghkprsuwxGLNOS]|nt|ot|ef)")


def negated(status: Value) -> Value:
    has_held = has_succeeded(status)
    return Value().given(status) if has_held is None else status_of(not has_held)


def matches(subject: Value, pattern: Word, expander: Expander) -> Value:
    value = expander.single(pattern)
    has_quoted_wildcard = re.search(r"[*?[]", value.text) and not all(_is_bare(part) for part in pattern)
    if subject.is_exact and value.is_exact and not has_quoted_wildcard and "(" not in value.text:
        return status_of(fnmatchcase(subject.text, value.text))
    return Value().given(subject, value)


def _is_bare(part: object) -> bool:
    return isinstance(part, Text) and not part.is_quoted


def test_status(words: Sequence[Word], expander: Expander) -> Value:
    values = [expander.single(word) for word in words]
    texts = [value.text for value in values]
    if any(map(_OF_A_FILE.fullmatch, texts)):
        return _of_files(values, expander)
    if "=~" in texts:
        expander.assign("BASH_REMATCH", [Value().given(*values)])
    if "-v" in texts:
        values += [value for name in texts for value in expander.scope.items(name, expander.line)]
    match texts:
        case [_, "=" | "==" | "!=" as operator, _]:
            status = matches(values[0], words[2], expander)
            return negated(status) if operator == "!=" else status
        case ["-z" | "-n" as operator, operand] if values[1].is_exact:
            return status_of(bool(operand) == (operator == "-n"))
        case [left, "-eq" | "-ne" as operator, right] if all(value.is_exact for value in values):
            if left.isdecimal() and right.isdecimal():
                return status_of((int(left) == int(right)) == (operator == "-eq"))
    return Value().given(*values)


def _of_files(values: Sequence[Value], expander: Expander) -> Value:
    """A job may change the files that its script tests, but not those that set up its shell."""
    path = expander.scope.absolute(values[-1])
    is_single = len(values) > 1 and [value.text for value in values[:-2]] in ([], ["!"])
    if not (expander.files_are_fixed or (is_single and is_setup_file(path))):
        why = "tests a file, which may differ in the next run"
        fix = f"keep its first answer: [ $(slurm-miso once -- sh -c 'TEST; echo $?') = 0 ], {EXPORTED}"
        tested_path = path.text if is_single and not path.varies else ""
        return Value(varies=Problem(expander.line, why, fix, tested_path))
    if is_single and path.is_known and not path.varies:
        host, operator, is_negated = expander.scope.host, values[-2].text, values[0].text == "!"
        if not host.exists(path.text):
            return status_of(is_negated)
        is_folder = host.is_folder(path.text)
        answers = {"-e": True, "-r": True, "-d": is_folder, "-f": not is_folder}
        if operator in answers:
            return status_of(answers[operator] != is_negated)
    return Value().given(*values)
