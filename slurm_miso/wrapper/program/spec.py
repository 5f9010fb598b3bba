"""What the user told `slurm-miso run` about their program."""

import math
import os
import re
import shutil
import signal
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.job import SAVED_EXIT

_CATCHABLE = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "XCPU", "URG")
_UNITS_S = {"s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400}
_TIME_PART = rf"([0-9]+(?:\.[0-9]+)?)({'|'.join(_UNITS_S)})"


@dataclass(frozen=True)
class Spec:
    command: tuple[str, ...]
    signal: int | None = None
    saved_exit: int = SAVED_EXIT
    saved_file: str | None = None
    progress: re.Pattern[str] | None = None
    total: int | None = None
    stage: str = ""
    rerunnable: bool = False  # its owner vouches that the batch script can run again
    periods: int = 0  # how often the job may be continued at its time limit
    save_every_s: float | None = None  # None leaves it to the cost of a save


class CannotStart(MisoError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.exit_status = status  # the status that a shell would exit with

    @classmethod
    def of(cls, program: str, error: OSError) -> "CannotStart":
        return cls(f"{program} cannot be run: {error.strerror}. Check its #! line.", 126)


def parse_signal(typed: str) -> int:
    numbers = {name: int(signal.Signals[f"SIG{name}"]) for name in _CATCHABLE}
    name = typed.upper().removeprefix("SIG")
    if name.isdecimal() and int(name) in numbers.values():
        return int(name)
    if name not in numbers:
        raise unknown_choice("signal", typed, _CATCHABLE)
    return numbers[name]


def parse_interval(typed: str) -> float:
    """A bare number is refused, since it means minutes to Slurm and seconds to `sleep`."""
    text = typed.lower().replace(" ", "")
    if text == "never":
        return math.inf
    parts = re.findall(_TIME_PART, text) if re.fullmatch(f"(?:{_TIME_PART})+", text) else []
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in parts)
    if not seconds:
        raise MisoError(f"--save-every {typed!r}: expected a time with its unit, such as 90s, 30m or 1h30m, or never.")
    return seconds


def parse_progress(typed: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(typed)
    except re.error as error:
        raise MisoError(f"--progress {typed!r} is not a regular expression: {error}.") from error
    if not pattern.groups:
        raise MisoError(f"--progress {typed!r} needs a group around the number of batches done, as in 'step (\\d+)'.")
    return pattern


def checked(spec: Spec) -> Spec:
    """Finds mistakes before any training starts."""
    require_program(spec.command)
    if spec.stage and not re.fullmatch(r"\w[\w.-]{0,63}", spec.stage, re.ASCII):
        raise MisoError(f"--stage {spec.stage!r}: use up to 64 letters, digits, dots, dashes and underscores.")
    if not spec.signal and (spec.saved_file or spec.saved_exit != SAVED_EXIT):
        raise MisoError("--saved-exit and --saved-file describe how a program answers a signal. Name it with --signal.")
    if spec.saved_exit == 0 and not spec.saved_file:
        raise MisoError(
            "with --saved-exit 0, a save looks the same as a finished program. Name the checkpoint with --saved-file."
        )
    if spec.saved_file:
        folder = next(path for path in Path(spec.saved_file).absolute().parents if os.path.lexists(path))
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise MisoError(f"--saved-file {spec.saved_file}: cannot write in {folder}.")
    return spec


def require_program(command: tuple[str, ...]) -> None:
    if shutil.which(command[0]):
        return
    if os.path.lexists(command[0]):
        hint = "make it executable, or" if "/" in command[0] else f"write ./{command[0]}, or"
        raise CannotStart(f"{command[0]} cannot be run: {hint} put its interpreter before it.", 126)
    raise CannotStart(f"{command[0]}: command not found.", 127)


def _gromacs(spec: Spec) -> Spec:
    """On TERM, mdrun writes its checkpoint at the next neighbour search and exits 1. With -cpi it resumes."""
    words = spec.command
    if "mdrun" not in words:
        raise MisoError("the gromacs preset is for a command such as: gmx mdrun -deffnm md")

    def value_of(flag: str) -> str | None:
        following = words[words.index(flag) + 1 :][:1] if flag in words else ()
        return following[0] if following and not following[0].startswith("-") else None

    checkpoint = (value_of("-cpo") or value_of("-deffnm") or "state").removesuffix(".cpt") + ".cpt"
    if (value_of("-cpi") or checkpoint).removesuffix(".cpt") + ".cpt" != checkpoint:
        raise MisoError(f"-cpi must name the checkpoint that mdrun writes, {checkpoint}, or a resize would lose work.")
    if value_of("-nsteps"):
        raise MisoError("mdrun counts -nsteps from each restart. Set the length in the .tpr: gmx convert-tpr -nsteps")
    if "-cpi" in words and not value_of("-cpi"):
        words = tuple(word for word in words if word != "-cpi")
    if "-cpi" not in words:
        words += ("-cpi", checkpoint)
    if "-v" not in words:
        words += ("-v",)
    progress = spec.progress or re.compile(r"\bstep (\d+)")
    return replace(spec, command=words, signal=signal.SIGTERM, saved_exit=1, saved_file=checkpoint, progress=progress)


PRESETS = {"gromacs": _gromacs}
