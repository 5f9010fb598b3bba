"""Notices a command, a connection or a database in the lines before the loop. We cannot undo what those do twice."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path
from types import FrameType
from typing import Any, Sequence

from slurm_miso.job._resume.imports import is_user_file

_COMMAND_EVENTS = {"subprocess.Popen": 1, "os.system": 0, "os.posix_spawn": 1}  # where each has its command
_EVENTS = frozenset((*_COMMAND_EVENTS, "socket.connect", "sqlite3.connect"))
_ONLY_LOOKS = re.compile(
    r"(hostname|uname|lscpu|nproc|free|df|id|whoami|which|echo|env|printenv|file|ldd|fc-list|nvidia-smi)"
    r"|ldconfig -p|nvcc (-V|--version)|scontrol show|squeue|mkdir -p|(python\S* -m )?pip3? (freeze|list|show)"
    r"|git( -C \S+)? (rev-parse|describe|log|diff|status|show|version|--version|branch --show-current)"
)
# These compile, fetch into a cache, start the program's own ranks and workers, or are checked as trackers.
_HARMLESS_MODULES = (
    *("torch.distributed", "torch._inductor", "torch._dynamo", "torch.utils.cpp_extension", "torch.hub", "triton"),
    *("torch.utils.data", "multiprocessing", "ctypes.util", "platform", "matplotlib", "cpuinfo", "joblib", "filelock"),
    *("huggingface_hub", "datasets", "wandb", "mlflow", "albumentations.check_version", "slurm_miso.job._inputs"),
    "multiprocess",
    *(f"{package}.strategies.launchers" for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")),
)
_LAUNCHERS = ("torch", "accelerate", "submitit", "slurm_miso", "lightning", "conda", "uv", "poetry", "pipenv")
_STARTED_BY = "SLURM_MISO_STARTED_BY"


class OutsideEffects:
    def __init__(self, program: str) -> None:
        """`program` is the script or the module that this Python runs."""
        self.first = _driver(program)  # the reason to pin the job
        self.has_asked_git = False
        self._is_watching, self._pid = True, os.getpid()
        sys.addaudithook(self._on_event)

    def end(self) -> None:
        self._is_watching = False
        if os.getpid() != self._pid:
            self.first = "it trains in a forked process, whose first lines we cannot follow (train in the main one)"

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not self._is_watching or self.first:
            return
        effect = _describe(event, arguments)
        if not effect:
            self.has_asked_git |= event in _COMMAND_EVENTS and "git" in str(arguments[_COMMAND_EVENTS[event]])
            return
        frame: FrameType | None = sys._getframe(1)
        while frame and not is_user_file(frame.f_code.co_filename):
            if f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{name}." for name in _HARMLESS_MODULES)):
                return
            frame = frame.f_back
        line = f"{Path(frame.f_code.co_filename).name[:30]}:{frame.f_lineno}" if frame else "it"
        self.first = (
            f"{line} {effect} before the loop, and a resumed run would do so again "
            "(move that to the batch script, under `slurm-miso once`)"
        )


def _describe(event: str, arguments: tuple[Any, ...]) -> str:
    """Empty for what is harmless."""
    if event == "sqlite3.connect":
        is_harmless = re.search(r"^$|:memory:|mode=(ro|memory)\b|immutable=1", os.fsdecode(arguments[0]))
        return "" if is_harmless else "opens a database"
    if event == "socket.connect":
        is_ours = isinstance(arguments[1], str) and arguments[1].startswith("\0slurm-miso-")
        return "" if is_ours else "connects to a server"
    command = arguments[_COMMAND_EVENTS[event]]
    words = [os.fsdecode(it) for it in ([command] if isinstance(command, (str, bytes, os.PathLike)) else command)]
    if event == "os.system" or (words[1:2] == ["-c"] and Path(words[0]).name in ("sh", "bash")):
        line = words[0 if event == "os.system" else 2]
        if re.search(r"[;&|<>`\n]|\$\(", line):
            return "runs a shell command"
        try:
            words = shlex.split(line)
        except ValueError:
            return "runs a shell command"
    return "" if not words or _only_looks(words) else f"runs `{Path(words[0]).name[:20]}`"


def _only_looks(words: Sequence[str]) -> bool:
    line = " ".join([Path(words[0]).name, *words[1:], ""])
    known = _ONLY_LOOKS.match(line)
    starts_another = line.startswith("env ") and len(words) > 1
    return bool(known and line[known.end()] == " " and not starts_another and "--output" not in line)


def _driver(program: str) -> str:
    """A script of the user's that starts the training as another process would be run again, out of our sight."""
    socket = os.environ.get("SLURM_MISO_SOCKET", "")
    started_by_socket, _, driver = os.environ.get(_STARTED_BY, "").partition(" ")
    if sys.argv[0] == "-m":
        script, is_users = program, program.partition(".")[0] not in _LAUNCHERS
    else:
        script = os.path.abspath(program)
        is_users = script.endswith(".py") and is_user_file(script)
    if started_by_socket != socket:  # it is another job's
        driver = ""
    if not driver and is_users:
        os.environ[_STARTED_BY] = f"{socket} {script}"
    if driver in ("", script):  # Lightning starts its other ranks from the same script
        return ""
    return (
        f"{Path(driver).name[:30]} starts the training as another process, and a resumed run would repeat its lines "
        "(give the training a `slurm-miso run` of its own)"
    )
