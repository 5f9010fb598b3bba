"""Why a line pins its job, and the change that would fix it."""

from dataclasses import dataclass

from slurm_miso.script.syntax import Line

VOUCH = "if that is safe, add --rerunnable to `run`"
ONCE = "put `slurm-miso once --` before it"
EXPORTED = "with its variables exported"  # another shell would take the rest for empty
TO_A_SHARED_DISK = f"use a shared disk, or {VOUCH}"
APPEND = "use >>, with a new file for each job"


def once_in_a_shell(*, in_substitution: bool) -> str:
    """Never the whole line: what it assigns or exports would be lost with the other shell."""
    if in_substitution:
        return f"write the substitution as $(slurm-miso once -- sh -c '...'), {EXPORTED}"
    return f"run only that command or pipeline as `slurm-miso once -- sh -c '...'`, {EXPORTED}"


@dataclass(frozen=True)
class Problem:
    line: Line
    why: str  # continues "line 3 of job.sh ..."
    fix: str
    tested_path: str = ""  # if the line tests just one, and the same one in each run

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


class Writes(Unsafe):
    """A line that writes or copies a file, and removes nothing."""


def unreadable(line: Line) -> Opaque:
    return Opaque(Problem(line, "has shell syntax that slurm-miso cannot follow", f"simplify it, or {VOUCH}"))
