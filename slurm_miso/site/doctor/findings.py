"""What a check says. A check yields only what is wrong; its docstring says what holds when nothing is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from slurm_miso.site.doctor.patient import Patient


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # MIG jobs run, but something is lost
    FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    fix: str = ""


Findings = Iterator[Finding]
Check = Callable[[Patient], Findings]


def failed(text: str, fix: str) -> Finding:
    return Finding(Level.FAILED, text, fix)


def warning(text: str, fix: str) -> Finding:
    return Finding(Level.WARNING, text, fix)


def skipped(why: str) -> Finding:
    return Finding(Level.SKIPPED, why)
