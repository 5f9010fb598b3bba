"""Why a line pins its job, and the change that would fix it."""

from dataclasses import dataclass

from slurm_miso.runner.script.syntax import Line

VOUCH = "if that is safe, add --rerunnable to `run`"
ONCE = "put `slurm-miso once --` before it"
ONCE_IN_A_SHELL = "run the line as `slurm-miso once -- sh -c '...'`"
TO_A_SHARED_DISK = f"use a shared disk, or {VOUCH}"
APPEND = "use >>"


@dataclass(frozen=True)
class Problem:
    line: Line
    why: str  # continues "line 3 of job.sh ..."
    fix: str
    tested_path: str = ""  # if the line tests just one

    @property
    def reason(self) -> str:
        """Others can read this in `explain`. Slurm hides a script from them, so the line's text is left out."""
        return f"{self.line.place} {self.why} ({self.fix})"

    @property
    def quotation(self) -> str:
        return f"{self.line.place}: {self.line.printable}"


class Unsafe(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Opaque(Unsafe):
    """A line that could do anything, even start a program."""


def unreadable(line: Line) -> Opaque:
    return Opaque(Problem(line, "has shell syntax that slurm-miso cannot follow", f"simplify it, or {VOUCH}"))
