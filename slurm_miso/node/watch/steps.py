"""Finds out whether a job's steps ask for its GPU by name, as `srun --gpus=1` does.

Slurm cannot say: it shows a step that names nothing with its job's request. So the command line of each `srun` is read.
A step may last for milliseconds, so a thread does that as soon as the step's socket appears.
"""

import ctypes
import os
import re
import select
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from slurm_miso.errors import MisoError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, and the steps that Slurm adds itself
_IN_CREATE = 0x100
_EVENT = struct.Struct("iIII")  # inotify's, which ends with the length of the name that follows
_STOP_CHECK_S = 1.0
_FORGET_S = 60
_OTHER_USER_S = 1.0
_GPU_OPTION = re.compile(r"-G.*|--(gpu.*|[a-z-]+-per-gpu(=.*)?|(gres|tres-[a-z-]+)=.*gpu.*)")
_TAKES_NO_VALUE = re.compile(
    r"-[EHIklKOQsuvXZ]+|--(unbuffered|label|exact|exclusive|overlap|quiet|verbose|kill-on-bad-exit|no-kill"
    r"|preserve-env|pty|whole|oversubscribe|overcommit|propagate)"
)


def names_a_gpu(arguments: Sequence[str], environment: Mapping[str, str]) -> bool:
    """`arguments` follow the word `srun`. A program's own option, as in `srun python x.py --gpus 1`, is not one."""
    if any("gpu" in environment.get(name, "") for name in ("SLURM_GRES", "SLURM_STEP_GRES")):
        return True
    return any(_GPU_OPTION.fullmatch(option) for option in _options(arguments))


def _options(arguments: Sequence[str]) -> Iterator[str]:
    """Each as NAME=VALUE, where its value is the next word."""
    words = iter(arguments)
    for word in words:
        if word == "--" or not word.startswith("-"):
            return
        has_its_value = "=" in word if word.startswith("--") else len(word) > 2
        if has_its_value or _TAKES_NO_VALUE.fullmatch(word):
            yield word
            continue
        value = next(words, "")
        yield f"{word}={value}"
        if value.startswith("-"):  # so the option was a flag that we do not know
            yield from _options([value, *words])


@dataclass
class _JobSteps:
    touched_s: float = 0.0
    steps: set[int] = field(default_factory=set)
    sruns: set[tuple[int, float]] = field(default_factory=set)  # each one's process id and start
    has_named_a_gpu: bool = False

    @property
    def named_a_gpu(self) -> bool | None:
        if self.has_named_a_gpu:
            return True
        return False if len(self.sruns) >= len(self.steps) else None


class Steps:
    def __init__(self, directory: Path, node: str) -> None:
        self._socket = re.compile(rf"{re.escape(node)}_([0-9]+)\.([0-9]+)(\..*)?")
        self._jobs: dict[str, _JobSteps] = {}
        self._ignored: set[str] = set()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._events = _watch_for_new_files(directory)
        threading.Thread(target=self._follow, name="steps", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def named_a_gpu(self, raw_id: str) -> bool | None:
        """None if a step ended before its `srun` could be read."""
        with self._lock:
            return self._jobs.get(raw_id, _JobSteps()).named_a_gpu

    def note_jobs(self, present: set[str], ignored: set[str]) -> None:
        """The steps of an ignored job cost nothing."""
        with self._lock:
            self._ignored = ignored
            oldest_s = time.monotonic() - _FORGET_S
            self._jobs = {key: it for key, it in self._jobs.items() if key in present or it.touched_s > oldest_s}

    def _follow(self) -> None:
        while not self._closing.is_set():
            if select.select([self._events], [], [], _STOP_CHECK_S)[0]:
                self._read_sruns(self._note(_new_names(self._events)))
        os.close(self._events)

    def _note(self, names: list[str]) -> list[_JobSteps]:
        """Returns the jobs that have a new step."""
        jobs = []
        with self._lock:
            for found in filter(None, map(self._socket.fullmatch, names)):
                if int(found[2]) < _FIRST_SPECIAL_STEP and found[1] not in self._ignored:
                    job = self._jobs.setdefault(found[1], _JobSteps())
                    job.steps.add(int(found[2]))
                    job.touched_s = time.monotonic()
                    jobs.append(job)
        return jobs

    def _read_sruns(self, jobs: list[_JobSteps]) -> None:
        if not jobs:
            return
        for process_id in sorted(psutil.pids(), reverse=True):  # the newest first
            if all(job.named_a_gpu is not None for job in jobs):
                return
            with suppress(OSError, psutil.Error):
                if _is_srun(process_id):
                    self._read_srun(psutil.Process(process_id))

    def _read_srun(self, process: psutil.Process) -> None:
        arguments, environment = process.cmdline()[1:], _environment_of(process)
        if _is_srun(process.ppid()):  # srun forks a helper
            return
        named_job = next((it.partition("=")[2] for it in _options(arguments) if it.startswith("--jobid=")), "")
        with self._lock:
            if job := self._jobs.get(named_job or environment.get("SLURM_JOB_ID", "")):
                job.sruns.add((process.pid, process.create_time()))
                job.has_named_a_gpu |= names_a_gpu(arguments, environment)


def _environment_of(process: psutil.Process) -> dict[str, str]:
    """While the main thread writes to the spool, the whole watcher acts as another user, who may not read this."""
    deadline = time.monotonic() + _OTHER_USER_S
    while True:
        try:
            return process.environ()
        except psutil.AccessDenied:
            if os.getuid() != 0 or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _is_srun(process_id: int) -> bool:
    return Path(f"/proc/{process_id}/comm").read_bytes() == b"srun\n"


def _watch_for_new_files(directory: Path) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    events = int(libc.inotify_init1(os.O_CLOEXEC))
    if events >= 0 and libc.inotify_add_watch(events, os.fsencode(directory), _IN_CREATE) >= 0:
        return events
    cause = os.strerror(ctypes.get_errno())
    if events >= 0:
        os.close(events)
    raise MisoError(f"cannot follow the job steps in {directory}: {cause}")


def _new_names(events: int) -> list[str]:
    data, names = os.read(events, 1 << 16), []
    while data:
        end = _EVENT.size + _EVENT.unpack_from(data)[-1]
        names.append(os.fsdecode(data[_EVENT.size : end].rstrip(b"\0")))
        data = data[end:]
    return names
