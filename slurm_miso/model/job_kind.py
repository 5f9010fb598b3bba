"""What makes a user's jobs one kind: the same text, but for its numbers. The watcher and the daemon must agree on it.

A script may hold a password or a key, so a kind holds only digests, short numbers that are no part of a long word,
and the names of options and variables.
"""

import hashlib
import re
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

_MAX_NUMBERS = 100  # later ones count as text
_LABEL_CHARACTERS = 32
# A UUID or a hash names one job, as a serial number does.
_NUMBER = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![0-9a-z])(?=[a-f]*[0-9])[0-9a-f]{8,}(?![0-9a-z.])"
    r"|[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
)
_OPTION_OR_VARIABLE = re.compile(r"\s(?:--?([A-Za-z][A-Za-z_-]*)[ =]|([A-Za-z_][A-Za-z_.]*)=)[\"']?\Z")
_QUANTITY = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,20})?(?:[eE][-+]?[0-9]{1,2})?")
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{16}")
_CONTEXT_CHARACTERS = 100
_WORD_SO_FAR = re.compile(r"(?:-[^\s\0]+ +)?[^\s\0]*\Z")  # with the option that it is given to
_SECRET = re.compile(r"(?:key|token|secret|pass|passwd|password|(?<![a-z])pin)[\"']?[ =:]|://[^/]*:", re.IGNORECASE)
_COMMENT = re.compile(r"(?m)^[ \t]*#(?!!|SBATCH).*\n")


class Number(Struct, frozen=True, array_like=True):
    label: str  # the option or variable that it is given to, such as "batch-size"; empty if there is none
    value: float | str  # text is the digest of a name or of what may be a secret, and can only be equal or not


class JobKind(Struct, frozen=True):
    digest: str = ""  # empty if the job could not be read
    numbers: tuple[Number, ...] = ()


class Submission(Struct, frozen=True):
    """A batch job in its owner's own words. It is never stored."""

    job_id: str  # of the whole array, for an array task
    name: str
    directory: str
    script: str
    command_line: str | None = ""  # empty if the script reads no arguments; None if it does, and Slurm will not say

    @property
    def kind(self) -> JobKind:
        if self.command_line is not None:
            return job_kind((self.name, self.directory, self.command_line, self.script))
        # Arguments that nobody can see are known to be the same only for the tasks of one array.
        kind = job_kind((self.name, self.directory, "", self.script))
        return JobKind(_digest(f"{kind.digest} {self.job_id}")[:12], kind.numbers)


def job_kind(parts: Iterable[str]) -> JobKind:
    text = "\0".join(_COMMENT.sub("", part) for part in parts)
    shape = _NUMBER.sub("\1", text, count=_MAX_NUMBERS)
    salt = _digest(f"salt {shape}")  # without the text, a short number cannot be found by trying them all
    numbers = []
    for position, match in enumerate(islice(_NUMBER.finditer(text), _MAX_NUMBERS)):
        value = float(match[0]) if _is_quantity(match) else _digest(f"{salt} {position} {match[0]}")[:8]
        numbers.append(Number(_label(text, match.start()), value))
    return JobKind(_digest(shape)[:12], tuple(numbers))


def _is_quantity(match: re.Match[str]) -> bool:
    """Routing must know how far a batch size or a model's size lies from those that it has seen."""
    text, start = match.string, match.start()
    before = _WORD_SO_FAR.search(text, max(0, start - _CONTEXT_CHARACTERS), start)
    if not _QUANTITY.fullmatch(match[0]) or (before and _SECRET.search(before[0])):
        return False
    return not any(_LONG_WORD.match(text, first) for first in range(max(0, start - 15), start + 1))


def _label(text: str, position: int) -> str:
    found = _OPTION_OR_VARIABLE.search(text, max(0, position - _LABEL_CHARACTERS), position)
    return (found[1] or found[2]) if found else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
