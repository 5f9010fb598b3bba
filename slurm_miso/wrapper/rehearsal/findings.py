"""The result of a rehearsal, and the text that reports it."""

from dataclasses import dataclass, field
from typing import Literal

_MOST_LISTED = 20


@dataclass
class Findings:
    saved: bool = False
    saved_at: int | None = None
    resumed_at: int | None = None
    save_s: float | None = None
    startup_s: float | None = None
    restart_cost_s: float | None = None
    batches_per_s: float | None = None
    problem: str = ""  # empty only when the program is ready
    notes: list[str] = field(default_factory=list)
    verdict: Literal["ready", "not ready", "not proven"] = "not ready"
    compared_at: int | None = None  # None if the runs were compared at their end, or not at all
    compared: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def as_lines(found: Findings) -> list[str]:
    if not found.problem:
        lines = ["Ready to be resized."]
    elif found.verdict == "not proven":
        lines = [f"Not proven ready to be resized: {found.problem}"]
    else:
        lines = [f"Not ready to be resized: {found.problem}"]
    lines += _listed(found.differences)
    if found.restart_cost_s is not None:
        at = f" at batch {found.saved_at}" if found.saved_at else ""
        lines.append(f"  It saved{at}, in {found.save_s or 0:.1f} s.")
        if found.resumed_at is not None:
            startup_s = found.startup_s or 0
            lines.append(f"  It resumed at batch {found.resumed_at}, and worked again after {startup_s:.1f} s.")
        lines.append(f"  A restart costs {found.restart_cost_s:.1f} s, and a few more for Slurm's requeue.")
    lines += [f"  {note}" for note in found.notes]
    if found.compared:
        lines.append(f"  The same in both runs: {some_of(found.compared, 8)}.")
    if found.unchecked:
        lines += ["  Could not check:", *_listed(found.unchecked)]
    return lines


def some_of(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _listed(items: list[str]) -> list[str]:
    lines = [f"    - {item}" for item in items[:_MOST_LISTED]]
    if len(items) > _MOST_LISTED:
        lines.append(f"    - and {len(items) - _MOST_LISTED} more, which --json lists")
    return lines
