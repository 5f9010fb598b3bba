"""The verdict on a batch script that has not been submitted, for `slurm-miso rehearse`."""

import os
import re
import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from slurm_miso.errors import MisoError
from slurm_miso.script.context import Start
from slurm_miso.script.host import Host
from slurm_miso.script.problem import Problem
from slurm_miso.script.syntax import Line
from slurm_miso.script.values import UNKNOWN
from slurm_miso.script.verdict import verdict_on_command, walk_batch_script
from slurm_miso.wrapper.program.spec import parse_signal

_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".sl", ".job", ".batch", ".sub")
_OF_A_BATCH_SCRIPT = re.compile(r"(?m)^#SBATCH\s|^[^#\n]*slurm[-_]miso[\"']?\s+run\b")
_OPTION_OF = {
    "SLURM_NTASKS": "--ntasks[= ]|-n",
    "SLURM_NTASKS_PER_NODE": "--ntasks-per-node[= ]",
    "SLURM_OPEN_MODE": "--open-mode[= ]",
    "SLURM_MISO_WORK_DIR": "--chdir[= ]|-D",
}


@dataclass(frozen=True)
class Pin:
    file: str
    line: int  # 0 if no single line is at fault
    text: str
    why: str
    fix: str


@dataclass(frozen=True)
class Preview:
    verdict: Literal["ready", "not ready"]
    problem: str  # empty only when the script is ready
    pins: list[Pin] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def is_batch_script(typed: str) -> bool:
    """A shell script that runs as it is typed is a program, unless it has #SBATCH lines or calls the wrapper."""
    text = Host({}, "").read(typed)
    if text is None or UNKNOWN in text:
        return text is not None and typed.endswith(_SUFFIXES) and not shutil.which(typed)
    is_shell = typed.endswith(_SUFFIXES) or bool(re.match(r"#!.*\b\w*sh\b", text))
    if shutil.which(typed):
        return is_shell and bool(_OF_A_BATCH_SCRIPT.search(text))
    return is_shell or "\n#SBATCH" in text


def preview(path: Path, arguments: Sequence[str]) -> Preview:
    text = Host({}, "").read(str(path)) or ""
    if UNKNOWN in text:
        raise MisoError(f"{path} is not plain text. If it was saved as UTF-16, save it as UTF-8.")
    problems = problems_of(text, path.name, arguments or None, _host_of_job(text))
    pins = [Pin(it.line.file, it.line.number, it.line.text, it.why, it.fix) for it in problems]
    notes = _notes_on_encoding(path.read_bytes())
    if problems:
        return Preview("not ready", problems[0].reason, pins, notes)
    return Preview("ready", "", notes=notes)


def problems_of(text: str, name: str, arguments: Sequence[str] | None, host: Host) -> list[Problem]:
    """What would pin each `slurm-miso run` of the script."""
    findings = walk_batch_script(text, arguments, host, name)
    if not findings.starts:
        absent = Problem(
            Line(name, 0, ""), "never calls `slurm-miso run`", "put `slurm-miso run --` before the program"
        )
        return [findings.first_opaque or absent]
    return list(dict.fromkeys(filter(None, map(_problem_of, findings.starts))))


def _problem_of(start: Start) -> Problem | None:
    wrapper = start.wrapper
    if not (wrapper and start.scope) or "--rerunnable" in wrapper.options:
        return None
    if start.problem:
        return start.problem
    if start.repeats and not wrapper.stage.text:
        return Problem(start.line, "has a `slurm-miso run` that a requeue would repeat", "give it a --stage NAME")
    if not wrapper.program:
        return Problem(start.line, "gives `slurm-miso run` no program", "add one after --")
    number: int | None = signal.SIGTERM if "--preset" in wrapper.options else None
    if typed := wrapper.options.get("--signal"):
        with suppress(MisoError):  # the wrapper will name the mistake
            number = parse_signal(typed.text)
    return verdict_on_command(wrapper.program, start.scope, number, wrapper.saved_exit).problem


def _host_of_job(text: str) -> Host:
    """The job gets our environment, and the variables that follow from its #SBATCH lines."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    for name, option in _OPTION_OF.items():
        for found in re.finditer(rf"(?m)^#SBATCH(?:\s[^#\n]*)?\s(?:{option})\s*[\"']?([^\s\"']+)", text):
            environment[name] = found[1]
    work_dir = str(Path(environment.get("SLURM_MISO_WORK_DIR", "")).absolute())
    environment |= {"SLURM_SUBMIT_DIR": str(Path.cwd()), "SLURM_MISO_WORK_DIR": work_dir, "SLURM_MISO_SPOOL": UNKNOWN}
    return Host(environment, work_dir)


def _notes_on_encoding(content: bytes) -> list[str]:
    notes = []
    if b"\r\n" in content:
        notes.append("sbatch will refuse its DOS line breaks. `dos2unix` removes them.")
    elif b"\r" in content and b"\n" not in content:
        notes.append("Its lines end with carriage returns, so a shell reads it as one line. `mac2unix` replaces them.")
    if "\N{NO-BREAK SPACE}".encode() in content:
        notes.append("It has no-break spaces, as text from a web page does. A shell does not take them for spaces.")
    if not content.startswith(b"#!"):
        notes.append("sbatch needs #! as its first two bytes, with no byte order mark or blank line before them.")
    return notes


def as_lines(found: Preview) -> list[str]:
    if not found.pins:
        lines = [
            "Ready to be resized: the script is safe to run again.",
            "  Its programs were not run. Check each with: slurm-miso rehearse -- PROGRAM",
        ]
    else:
        lines = ["Not ready to be resized: the job would be pinned."]
    for pin in found.pins:
        line = Line(pin.file, pin.line, pin.text)
        lines.append(f"  - {line.place} {pin.why}")
        if pin.text:
            lines.append(f"      {line.printable}")
        lines.append(f"    Fix: {pin.fix}")
    return lines + [f"  {note}" for note in found.notes]
