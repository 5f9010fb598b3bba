"""Finds the right process to signal, and keeps its launchers from mistaking a save for the end of the program.

No later line may run as Slurm requeues the job. The wrapper outlives the shell that called it. `proctrack/linuxproc`,
however, signals a sub-script or `srun` before the script that waits for it. So a parked wrapper sends such a script
SIGSTOP and then SIGTERM, which stays pending until the SIGCONT with which Slurm begins a requeue. Resuming a
suspended job sends SIGCONT too, so a wrapper that gets Slurm's SIGTSTP in those moments requeues its job at once.
After an operator's `scontrol suspend`, that job then needs `scontrol release`.
"""

import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain, pairwise, takewhile
from pathlib import Path

import psutil

from slurm_miso.job import _slurm_step

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_EXIT_GRACE_S = 30.0
_SCRIPT_GRACE_S = 1.0
# A script may change SLURM_MISO_RUN_ID, so that is none of these.
_MARKS_WITH_A_SLICE = ("SLURM_MISO_JOB", "SLURM_MISO_RUN", "SLURM_MISO_SPOOL")
_MARKS_WITHOUT = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME", "SLURM_CONF")


def marks_of_run() -> dict[str, str]:
    """The variables by which the processes of this run of the job are recognized."""
    has_slice = all(name in os.environ for name in _MARKS_WITH_A_SLICE)
    names = _MARKS_WITH_A_SLICE if has_slice else _MARKS_WITHOUT
    return {name: os.environ[name] for name in names if name in os.environ}


def send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def catches(pid: int, number: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return False
    return any(int(mask, 16) >> (number - 1) & 1 for mask in re.findall(r"^SigCgt:\s*(\w+)", status, re.MULTILINE))


def _name(pid: int) -> str:
    """The process's name, or for a shell script the name of its shell."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        with suppress(psutil.AccessDenied):
            if Path(process.exe()).name in _SHELLS:
                return Path(process.exe()).name
        return process.name()
    return ""


def _is_marked(process: psutil.Process, marks: Mapping[str, str]) -> bool:
    with suppress(psutil.Error):
        return process.uids().real == os.getuid() and marks.items() <= process.environ().items()
    return False


def _marked(marks: Mapping[str, str]) -> list[psutil.Process]:
    """Our own processes that were started with these variables, oldest first. They include srun's tasks."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if _is_marked(process, marks):
                found.append((process.create_time(), process.pid, process))
    return [process for *_, process in sorted(found)]


def _marked_ancestors(pid: int, marks: Mapping[str, str]) -> list[psutil.Process]:
    """The ancestors up to the last one that has the marks. Those above it, Slurm or init, serve other jobs too."""
    with suppress(psutil.Error):
        ancestors = list(takewhile(lambda parent: parent.name() != "slurmstepd", psutil.Process(pid).parents()))
        while ancestors and not _is_marked(ancestors[-1], marks):
            ancestors.pop()
        return ancestors
    return []


def batch_script() -> int | None:
    """The process that Slurm started for the job's script."""
    for process in _marked(marks_of_run()) if "SLURM_JOB_ID" in os.environ else ():
        with suppress(psutil.Error):
            if _name(process.ppid()) == "slurmstepd" and not is_in_step(process.pid):
                return process.pid
    return None


def prints_to_pipe() -> bool:
    """A task's output is always a pipe to Slurm, so in a step the answer is that of the job's `srun`."""
    printers = [os.getpid()]
    if _slurm_step.is_in_step(os.environ):
        printers = [process.pid for process in _marked(marks_of_run()) if _name(process.pid) == "srun"]
    return any(Path(f"/proc/{pid}/fd/1").is_fifo() for pid in printers)


def is_in_step(pid: int) -> bool:
    with suppress(psutil.Error):
        return _slurm_step.is_in_step(psutil.Process(pid).environ())
    return False


def listener(child: int, number: int, marks: Mapping[str, str]) -> int | None:
    """The process that has installed a handler. Its workers inherit the handler, so the oldest process is chosen."""

    def listens(pid: int) -> bool:
        # A shell with an EXIT trap and a Go launcher catch every signal. SIGVTALRM gives them away.
        return catches(pid, number) and not catches(pid, signal.SIGVTALRM) and _name(pid) not in ("srun", "slurmstepd")

    if listens(child):
        return child
    others = [process.pid for process in _marked(marks) if process.pid != child]
    if not others and catches(child, number) and _name(child) not in (*_SHELLS, "srun"):
        return child
    return next(filter(listens, others), None)


def _launchers(child: int, savers: set[int], marks: Mapping[str, str]) -> set[psutil.Process]:
    """The processes between us and the savers. srun only passes a status on, so it is left to end by itself."""
    found = {parent for pid in savers for parent in _marked_ancestors(pid, marks)}
    with suppress(psutil.Error):
        ours = {psutil.Process(child), *psutil.Process(child).children(recursive=True)}
        found.add(psutil.Process(child))  # it may be waiting for a saver that has detached itself
        for process in ours:
            if process.pid in savers or _name(process.pid) == "srun":
                found |= ours.intersection(process.parents())
    return {process for process in found if process.pid not in savers and _name(process.pid) != "srun"}


def hold_launchers(child: int, savers: Iterable[int], marks: Mapping[str, str]) -> set[psutil.Process]:
    """A shell would run its next line, and torchrun would restart its workers, once the savers exit."""
    launchers = _launchers(child, set(savers), marks)
    _signal_all(launchers, signal.SIGSTOP)
    return launchers


def end_after_save(savers: Iterable[int], launchers: set[psutil.Process]) -> None:
    """The checkpoint is confirmed, so any process that does not exit within the grace period is killed."""
    processes = set()
    for pid in savers:
        with suppress(psutil.Error):
            processes.add(psutil.Process(pid))
    _await_or_kill(processes, _EXIT_GRACE_S)
    family = set(launchers)
    for launcher in launchers:
        with suppress(psutil.Error):
            family |= set(launcher.children(recursive=True))
    _signal_all(family, signal.SIGTERM)
    # A shell that traps TERM, or is a container's first process, would go on to its next line.
    _signal_all({process for process in launchers if _name(process.pid) in _SHELLS}, signal.SIGKILL)
    _signal_all(launchers, signal.SIGCONT)
    _await_or_kill(family, _EXIT_GRACE_S)


def _started_by_a_shell(child: int, listener: int, marks: Mapping[str, str]) -> tuple[psutil.Process, psutil.Process]:
    """The process nearest to the listener whose status goes to a shell, and that shell."""
    line = [psutil.Process(listener), *_marked_ancestors(listener, marks)]
    pairs = list(pairwise(line))
    if child not in (process.pid for process in line):
        family = psutil.Process(child).children(recursive=True)
        pairs += [(process, psutil.Process(process.ppid())) for process in family if _name(process.pid) == "srun"]
    return next(pair for pair in pairs if _name(pair[1].pid) in _SHELLS)


def watch_hidden_status(child: int, listener: int, marks: Mapping[str, str], tell: Callable[[int], None]) -> int | None:
    """`program | tee` ends with 0 after a save. While the shell is stopped, the program's zombie shows its status.

    Returns the shell that is stopped until then, if there is one.
    """
    try:
        program, shell = _started_by_a_shell(child, listener, marks)
        shell.suspend()
    except (psutil.Error, StopIteration):
        return None
    with suppress(psutil.Error):
        wait_until(lambda: shell.status() == psutil.STATUS_STOPPED, _SCRIPT_GRACE_S)

    def watch() -> None:
        wait_until(lambda: not _is_alive(program), math.inf)
        with suppress(OSError, ValueError):
            tell(os.waitstatus_to_exitcode(int(Path(f"/proc/{program.pid}/stat").read_bytes().split()[-1])))
        _signal_all([shell], signal.SIGCONT)

    threading.Thread(target=watch, daemon=True).start()
    return shell.pid


def _callers(marks: Mapping[str, str]) -> list[psutil.Process]:
    """The processes of the job that wait for us, through srun too. The outermost comes first."""
    sruns = [process.pid for process in _marked(marks) if _name(process.pid) == "srun" and is_in_step(os.getpid())]
    lines = (reversed(_marked_ancestors(pid, marks)) for pid in (*sruns, os.getpid()))
    return [process for process in dict.fromkeys(chain(*lines)) if _name(process.pid) != "srun"]


def end_callers_at_requeue(marks: Mapping[str, str], requeue: Callable[[], None]) -> None:
    """Slurm may signal a sub-script before the script that waits for it, which would then run its next line.

    A stopped process keeps a SIGTERM pending. Slurm begins a requeue with SIGCONT, on which such a script dies without
    running again. Our own parent needs none of this, because we outlive it.
    """
    callers = [process for process in _callers(marks) if process.pid != os.getppid()]
    if not callers:
        return
    signal.signal(signal.SIGTSTP, lambda *_: requeue())  # Slurm is suspending the job, and would resume it with SIGCONT
    _signal_all(callers, signal.SIGSTOP)
    with suppress(psutil.Error):
        wait_until(lambda: all(it.status() == psutil.STATUS_STOPPED for it in callers), _SCRIPT_GRACE_S)
    _signal_all(callers, signal.SIGTERM)

    def follow() -> None:
        """proctrack/linuxproc loses sight of a process whose script has died, and would leave us running."""
        wait_until(lambda: not _is_alive(callers[0]), math.inf)
        send(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow, daemon=True).start()


def end_batch_script(marks: Mapping[str, str]) -> None:
    """Slurm is requeueing a parked job. If we died before the script did, its next line would run."""
    shells = [process for process in _marked(marks) if _name(process.pid) in _SHELLS]
    _await_or_kill([*_callers(marks), *shells], _SCRIPT_GRACE_S)


def signal_family(number: int) -> None:
    _signal_all(psutil.Process().children(recursive=True), number)


def is_whole_job_signal(sender: int) -> bool:
    """Slurm signals every process of a step, the program included. Only a batch script can be signalled alone."""
    is_the_script = not _slurm_step.is_in_step(os.environ) and sender == os.getppid()
    return _name(sender) == "slurmstepd" and not is_the_script


def _signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _await_or_kill(processes: Collection[psutil.Process], grace_s: float) -> None:
    wait_until(lambda: not any(map(_is_alive, processes)), grace_s)
    _signal_all(filter(_is_alive, processes), signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(holds: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
