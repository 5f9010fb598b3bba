"""Why a job stays on a whole GPU."""

from enum import StrEnum

from msgspec import Struct


class Rule(StrEnum):
    PROVED = "Proved"
    OF_THAT_KIND = "Of that kind"
    FAST_ENOUGH = "Fast enough"
    REPEATABLE = "Repeatable"
    KEPT = "Kept"
    USEFUL = "Useful"


class Refusal(Struct, frozen=True):
    rule: Rule
    why: str  # a clause that can follow "since"
    remedy: str = ""  # a sentence that says what the owner could change; empty if nothing would help

    def __str__(self) -> str:
        return f"{self.why} (rule: {self.rule}). {self.remedy}".strip()
