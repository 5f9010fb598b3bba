"""What makes jobs one kind: the same text, but for its numbers. The watcher and the daemon both use this."""

import hashlib
import math
import re
from collections.abc import Iterable

from msgspec import Struct

_MAX_NUMBERS = 100  # later ones count as text
_LABEL_CHARACTERS = 32
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_LAST_WORD = re.compile(r"([A-Za-z_][A-Za-z_-]*?)[-_=:\s\"']*\Z")
_COMMENT = re.compile(r"(?m)^[ \t]*#(?!!|SBATCH).*\n")


class Number(Struct, frozen=True, array_like=True):
    label: str  # the word just before it, such as "batch-size"; empty if there is none
    value: float


class JobKind(Struct, frozen=True):
    digest: str = ""  # empty if the job could not be read
    numbers: tuple[Number, ...] = ()


def job_kind(parts: Iterable[str]) -> JobKind:
    """`parts` are the job's name, directory, arguments, script and the variables that it reads, in a fixed order."""
    digest, numbers = hashlib.sha256(), list[Number]()
    for part in parts:
        text, position = _COMMENT.sub("", part), 0
        for match in _NUMBER.finditer(text):
            if len(numbers) == _MAX_NUMBERS:
                break
            if math.isfinite(value := float(match[0])):
                before = text[position : match.start()]
                digest.update(before.encode(errors="replace") + b"\0")
                numbers.append(Number(_label(before), value))
                position = match.end()
        digest.update(text[position:].encode(errors="replace") + b"\1")
    return JobKind(digest.hexdigest()[:12], tuple(numbers))


def _label(before: str) -> str:
    word = _LAST_WORD.search(before[-_LABEL_CHARACTERS:].rpartition("\n")[2])
    return word[1] if word else ""
