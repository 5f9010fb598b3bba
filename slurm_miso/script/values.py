"""What the test knows of a word: its text as far as it can tell, and whether the next run would have the same."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from slurm_miso.script.problem import Problem, Unsafe

UNKNOWN = "\0"  # stands for any text, within a value's text


@dataclass(frozen=True)
class Value:
    text: str = UNKNOWN
    varies: Problem | None = None  # why another run may have another value
    is_guess: bool = False  # good enough to find a file by, but not to rule a branch out

    @property
    def is_known(self) -> bool:
        return UNKNOWN not in self.text

    @property
    def is_exact(self) -> bool:
        return self.is_known and not self.is_guess and not self.varies

    @property
    def name(self) -> str:
        """The last part of a path."""
        return self.text.rpartition("/")[2]

    def given(self, *inputs: "Value") -> "Value":
        """This value, where it was worked out from `inputs`."""
        is_guess = self.is_guess or any(value.is_guess for value in inputs)
        return replace(self, varies=self.varies or first_variation(inputs), is_guess=is_guess)

    def could_be(self, text: str) -> bool:
        return bool(re.fullmatch(".*".join(map(re.escape, self.text.split(UNKNOWN))), text, re.DOTALL))


SUCCESS, FAILURE = Value("0"), Value("1")


def first_variation(values: Iterable[Value]) -> Problem | None:
    return next((value.varies for value in values if value.varies), None)


def require_same(*values: Value) -> None:
    if problem := first_variation(values):
        raise Unsafe(problem)


def joined(values: Iterable[Value], separator: str = "") -> Value:
    values = list(values)
    return Value(separator.join(value.text for value in values)).given(*values)


def one_of(*values: Value) -> Value:
    texts = {value.text for value in values}
    return Value(texts.pop() if len(texts) == 1 else UNKNOWN).given(*values)


def has_succeeded(status: Value) -> bool | None:
    return status.text == "0" if status.is_exact else None


def status_of(holds: bool) -> Value:
    return SUCCESS if holds else FAILURE
