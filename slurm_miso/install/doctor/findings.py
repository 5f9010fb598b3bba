"""The results of checks. A check yields only problems. If it finds none, its docstring is printed as the result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from slurm_miso.install.doctor.context import CheckContext


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # MIG jobs run, but a feature is missing or works less well
    FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    fix: str = ""


Findings = Iterator[Finding]
Check = Callable[[CheckContext], Findings]


def failed(text: str, fix: str) -> Finding:
    return Finding(Level.FAILED, text, fix)


def warning(text: str, fix: str) -> Finding:
    return Finding(Level.WARNING, text, fix)


def skipped(why: str) -> Finding:
    return Finding(Level.SKIPPED, why)
