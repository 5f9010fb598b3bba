"""Recognises a guard, which ends the script if a file is missing: `[ -f config.yaml ] || exit 1`.

A run that got past one will get past it again while the file stays. That is not so for a test that ends the script if
a file exists, since the job itself may make the file.
"""

from slurm_miso.script import syntax
from slurm_miso.script.scope import Scope
from slurm_miso.script.syntax import Statement, Word

_NEED_THE_FILE = ("-e", "-f", "-d", "-r", "-s", "-x")


def holds_if_present(condition: Statement) -> bool | None:
    """True for `[ -f x ]`, False for its negation, and None for anything but one test of one file."""
    match condition:
        case syntax.Block((only,)):
            return holds_if_present(only)
        case syntax.Not(body):
            holds = holds_if_present(body)
            return None if holds is None else not holds
        case syntax.Test(_, words):
            return _of_operands(words)
        case syntax.Command(_, (name, *operands)) if _literal(name) == "test":
            return _of_operands(tuple(operands))
    return None


def _of_operands(words: tuple[Word, ...]) -> bool | None:
    match [_literal(word) for word in words]:
        case [operator, _] if operator in _NEED_THE_FILE:
            return True
        case ["!", operator, _] if operator in _NEED_THE_FILE:
            return False
    return None


def only_fails(body: Statement, scope: Scope) -> bool:
    """Whether it does nothing but print and exit with an error, perhaps in a function such as `die`."""
    match body:
        case syntax.Command(_, (name, *_)) if bodies := scope.functions.get(_literal(name) or ""):
            return all(map(_prints_and_fails, bodies))
        case syntax.Block((*earlier, last)):
            return all(map(_prints, earlier)) and only_fails(last, scope)
    return _prints_and_fails(body)


def _prints_and_fails(body: Statement) -> bool:
    match body:
        case syntax.Command(_, (name, status)) if _literal(name) == "exit":
            number = _literal(status) or ""
            return number.isdecimal() and 0 < int(number) < 256
        case syntax.Block((*earlier, last)):
            return all(map(_prints, earlier)) and _prints_and_fails(last)
    return False


def _prints(statement: Statement) -> bool:
    match statement:
        case syntax.Command(_, (name, *_)):
            return _literal(name) in ("echo", "printf")
    return False


def _literal(word: Word) -> str | None:
    texts = [part.text for part in word if isinstance(part, syntax.Text)]
    return "".join(texts) if len(texts) == len(word) else None
