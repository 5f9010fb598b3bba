"""What training code imports. It needs only the standard library of Python 3.8 or later.

    for step in job.steps(range(start, total), save=save_checkpoint):
        train_one_batch()

It talks only to `slurm-miso run`, over a local socket, and does nothing where there is no wrapper.

A request to save comes as SIGUSR1, or as a free signal if that has a handler. Only the process that uses `job` is
signalled. As it exits after a save, open files are flushed, threads that are not daemons get 25 s to finish, and
gzip, zip, tar, HDF5 and Parquet files are closed.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import inspect
import json
import operator
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Callable, Iterable, Iterator, NoReturn, Sized, TypeVar

from slurm_miso.job import _allocator, _disk, _folders, _requests, _slurm_step

__all__ = [
    "advance",
    "atomic_path",
    "begin",
    "checkpoint_dir",
    "is_being_preempted",
    "items",
    "pin",
    "report_memory",
    "save_and_exit",
    "save_requested",
    "steps",
]

SAVED_EXIT = 75
T = TypeVar("T")
_REPORT_S = 0.1


def steps(
    items: Iterable[T], save: Callable[..., object] | None = None, total: int | None = None, done: int | None = None
) -> Iterator[T]:
    """Yields the items, and counts each as one batch.

    When the job is to be resized, `save` is called between two items and the program exits. If `save` takes an
    argument it gets the number of batches done, which is where to resume. Without `save` the job is only measured.
    `total` and `done` count over all runs; a `range` tells both by itself.
    """
    if save is not None and not callable(save):
        raise TypeError(f"save must be the function that saves, not what it returns: got {save!r}")
    if save is not None:
        _given(save, 0)  # report a wrong signature now rather than at the first resize
    return _steps(items, save, total, done) if _wrapper() else iter(items)


def items(work: Iterable[T]) -> Iterator[T]:
    """Yields the items of a list of work. A resumed job goes on with the first item that it had not saved.

    The program needs no code to save: its variables and its files are carried over. An iterator is read to its end
    before the first item.
    """
    listed = work if isinstance(work, Sized) and not isinstance(work, Iterator) else list(work)
    if not _wrapper():
        return iter(listed)
    work_list = importlib.import_module(f"{__name__}._resume.work_list")  # which imports PyTorch, if that is installed
    return work_list.over(listed)  # type: ignore[no-any-return]


def _steps(items: Iterable[T], save: Callable[..., object] | None, total: int | None, done: int | None) -> Iterator[T]:
    wrapper = _session
    assert wrapper
    length = operator.length_hint(items, -1)
    spans_runs = wrapper.spans_runs or done is not None  # a range may count only the remaining steps, or one epoch
    if done is None and isinstance(items, range) and items.step == 1 and (items.start or not wrapper.batches):
        done = max(0, items.start)
    is_whole_job = length >= 0 and (done is not None or not wrapper.batches)  # and not a second epoch
    wrapper.stop = (wrapper.batches if done is None else int(done)) + length if is_whole_job else None
    wrapper.begin(done, total, can_save=save is not None, ranks=1, spans_runs=spans_runs)
    if save:
        wrapper.check_start()
    while save and done is not None and _before_own_loop:
        _before_own_loop.pop()(wrapper.batches)
    for count, item in enumerate(items, 1):
        yield item
        wrapper.batches += 1
        if time.monotonic() >= wrapper.due:
            wrapper.report()
        if wrapper.save_at:
            wrapper.check_save_points()
        # After the last item, a nested loop's `save` could not tell the end of one pass from the start of the next.
        if wrapper.flag and save and count != length and save_requested():
            save_and_exit(_given(save, wrapper.batches))
    wrapper.report()


def _given(save: Callable[..., object], done: int) -> Callable[[], object]:
    try:
        inspect.signature(save).bind()
    except TypeError:
        try:
            inspect.signature(save).bind(done)
        except TypeError:
            raise TypeError("save must take no argument, or one: the number of batches done") from None
        return lambda: save(done)
    except ValueError:  # a built-in with no signature
        pass
    return save


def begin(
    done: int | None = None,
    total: int | None = None,
    *,
    can_save: bool = True,
    ranks: int = 1,
    resumed_from: str | os.PathLike[str] | None = None,
) -> None:
    """For a loop of your own: declares that it checks `save_requested`. `ranks` processes always save together.

    `resumed_from` is the checkpoint that the program has loaded, for the job's log.
    """
    wrapper = _wrapper()
    if wrapper:
        wrapper.resumed_from = os.fspath(resumed_from or wrapper.resumed_from)
        wrapper.begin(done, total, can_save=can_save, ranks=ranks, spans_runs=wrapper.spans_runs or done is not None)


def advance(batches: int = 1) -> None:
    """For a loop of your own: counts finished batches."""
    wrapper = _wrapper()
    if wrapper:
        wrapper.batches += batches
        wrapper.check_allocations()
        if time.monotonic() >= wrapper.due:
            wrapper.report()
        if wrapper.save_at:
            wrapper.check_save_points()


def save_requested() -> bool:
    """Whether to call `save_and_exit` at the next safe point. Cheap enough for any loop."""
    return bool(_session and _session.flag and _session.still_wanted())


def is_being_preempted() -> bool:
    """For a program that has caught SIGTERM: whether it should save, because Slurm is preempting the job.

    The answer is False for `scancel`, for a time limit, and for a program that has called `pin`.
    This asks Slurm, so do not call it at every step.
    """
    return "SLURM_MISO_GRACE" in os.environ and _requests.ask("sigterm") == b"preempted"


def save_and_exit(save: Callable[[], object] = lambda: None) -> None:
    """Calls `save` and exits. If `save` raises, this returns, the job keeps its slice, and training can continue.

    The training is not over, so under the wrapper no `finally` block or `atexit` handler runs. Open files are flushed.
    """
    wrapper = _wrapper()
    if not wrapper:
        save()
        raise SystemExit(SAVED_EXIT)
    from slurm_miso.job import _leaving

    try:
        wrapper.check_allocations()
        save()
        for hook in _after_own_save:
            hook()
        _leaving.flush_files()
    except Exception as error:
        traceback.print_exc()
        wrapper.flag = False
        pin(f"its save failed ({type(error).__name__})")
        return
    wrapper.confirm_saved()
    _leaving.exit_after_save(SAVED_EXIT)


def _stop(cause: str) -> NoReturn:
    """Ends a resumed run that is not the continuation of the first. Its checkpoint stays."""
    from slurm_miso.job import _leaving

    with contextlib.suppress(OSError):
        _leaving.flush_files()
    if _requests.ask("stop", cause=_requests.as_unicode(cause)) != b"noted":
        print(f"slurm-miso: the job cannot go on: {cause}\n", end="", file=sys.stderr, flush=True)
    _leaving.exit_now(1)


def _is_same_job() -> bool:
    """False in a new job that continues another's checkpoint, and so may have been given other arguments on purpose."""
    return os.environ.get("SLURM_MISO_HAS_SAVED") == "1"


_is_own = _folders.is_own


def pin(reason: str) -> None:
    """Keeps the job from being resized for the rest of this run. The job's log shows `reason`."""
    wrapper = _wrapper()
    if wrapper:
        wrapper.pinned_because = reason
        wrapper.report()


def report_memory(peak_mib: float) -> None:
    """Reports the peak of the GPU allocator. PyTorch programs need not call this."""
    wrapper = _wrapper()
    if wrapper:
        wrapper.peak_mib = max(wrapper.peak_mib, int(peak_mib))


def _stage() -> str:
    return os.environ.get("SLURM_MISO_STAGE", "")


def checkpoint_dir() -> Path:
    """Creates and returns a directory that belongs to this job, array task and stage, and is the same in every run."""
    global _used_checkpoint_dir
    directory = _folders.of_program(_folders.own_run_id()) / _stage()
    if _is_same_job() and not _used_checkpoint_dir:
        _requests.ask("checkpoint_dir")  # the wrapper removes the checkpoint of a training that has finished
    _used_checkpoint_dir = str(directory)
    problem = _folders.make(directory, _stage())
    if problem:
        sys.exit(f"slurm-miso: cannot write checkpoints to {directory}: {problem}. Set SLURM_MISO_CHECKPOINTS.")
    return directory


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a name to write to, which then replaces `path`. An interrupted write leaves the old file intact."""
    target = Path(path)
    draft = target.with_name(f".draft-{target.name}")  # the suffix stays, since some libraries add their own
    try:
        yield draft
        with draft.open("rb+") as written:  # Windows can flush only a file that is open for writing
            os.fsync(written.fileno())
        draft.replace(target)
        _disk.flush(target.parent)
    finally:
        with contextlib.suppress(FileNotFoundError):
            draft.unlink()


class _Session:
    """Sends the wrapper JSON packets. It answers "save", "cancel" and "exit", and "checkpoint" to an adapter."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.batches = self.peak_mib = self.signal = 0
        self.total: int | None = None
        self.stop: int | None = None
        self.ranks = 1
        self.began_at = 0
        self.can_save = self.flag = self.spans_runs = self.has_saved = self.finished = False
        self.pinned_because = self.resumed_from = self.adapters_dir = ""
        # A rehearsal names the batches after which to save, so that two runs can be compared at the same batch.
        self.save_at = sorted(int(point) for point in os.environ.get("SLURM_MISO_SAVE_AT", "").split(",") if point)
        self.shared_file: Callable[[], str] = str  # an adapter's: a file that keeps it from going back to a checkpoint
        self.can_always_go_back: Callable[[], bool] = lambda: False
        self.is_checkpoint_due = False  # the adapter is to save, and the program to go on
        self._order = b""  # the latest that `still_wanted` has not seen
        self.is_below_request = os.environ.get("SLURM_MISO_BELOW_REQUEST") == "1"
        self.has_checked_start = False
        self.due = 0.0
        self.handler = lambda *_: setattr(self, "flag", True)  # saving waits for a batch boundary
        atexit.register(self.close)

    def begin(self, done: int | None, total: int | None, *, can_save: bool, ranks: int, spans_runs: bool) -> None:
        _begin_loop()
        has_worked = self.batches != self.began_at
        self.batches = self.batches if done is None else int(done)
        self.began_at = self.began_at if has_worked else self.batches
        self.save_at = [point for point in self.save_at if point > self.batches]
        self.total = None if total is None else int(total)
        self.can_save, self.ranks, self.spans_runs = self.can_save or can_save, ranks, spans_runs
        self.report()
        self.due = 0.0  # so that the first batch is reported at once

    def report(self, saved: bool = False) -> None:
        if self.can_save and not self.finished and not (self.signal and signal.getsignal(self.signal) is self.handler):
            self._listen()
        self.due = time.monotonic() + _REPORT_S
        if self.adapters_dir and not saved:
            self._read_orders()
        state = {
            "at_s": time.monotonic(),
            "batches": self.batches,
            "total": self.total,
            "stop": self.stop,
            "signal": self.signal,
            "ranks": self.ranks,
            "world": int(os.environ.get("WORLD_SIZE", "1")),
            "peak_mib": max(self.peak_mib, _allocator.peak_mib()),
            "pinned_because": _requests.as_unicode(self.pinned_because[:200]),
            "resumed_from": _requests.as_unicode(self.resumed_from[-400:]),
            "checkpoint_dir": _requests.as_unicode(self.adapters_dir or _used_checkpoint_dir),
            "began_at": self.began_at,
            "spans_runs": self.spans_runs,
            "in_step": _slurm_step.is_in_step(os.environ),
            "is_adapted": bool(self.adapters_dir),
            "sees_failed_allocations": _allocator.counts_failures() and self.can_always_go_back(),
            "shared_file": _requests.as_unicode(self.shared_file()[:100]),
            "saved": saved,
            "finished": self.finished,
        }
        with contextlib.suppress(OSError):  # a report must never block or fail the training
            self.channel.send(json.dumps(state).encode(), socket.MSG_NOSIGNAL | (0 if saved else socket.MSG_DONTWAIT))

    def check_start(self) -> None:
        """A program that has not found its checkpoint is stopped before a batch of it can overwrite anything."""
        if _is_same_job() and not self.has_checked_start:
            self.has_checked_start = True
            position = {"batches": self.batches, "stop": self.stop, "spans_runs": self.spans_runs}
            if _requests.ask("start", position=position, path=_requests.as_unicode(_used_checkpoint_dir)) == b"stop":
                _stop("it has not resumed where it saved")

    def check_allocations(self) -> None:
        """On less memory than it asked for, a program must not get by with less, such as by skipping a batch."""
        if self.is_below_request and self.adapters_dir and _allocator.has_failed():
            from slurm_miso.job import _leaving

            with contextlib.suppress(OSError):
                _leaving.flush_files()
            _requests.ask("failed_allocation")
            _leaving.exit_now(1)

    def check_save_points(self) -> None:
        if self.batches >= self.save_at[0]:
            self.save_at = [point for point in self.save_at if point > self.batches]
            self.flag = True

    def _listen(self) -> None:
        """Takes the first signal that nobody else handles, so that no handler is ever replaced."""
        if threading.current_thread() is not threading.main_thread():
            self.pinned_because = "its training loop is not in the main thread"
            return
        wanted = int(os.environ.get("SLURM_MISO_SIGNAL", signal.SIGUSR1))
        choices = (wanted, signal.SIGUSR1, signal.SIGUSR2, *range(signal.SIGRTMIN + 14, signal.SIGRTMIN + 22))
        free = (signal.SIG_DFL, signal.default_int_handler)
        self.signal = next((int(n) for n in choices if signal.getsignal(n) in free), 0)
        if self.signal:
            signal.signal(self.signal, self.handler)
        if _gets_sigterm_when_preempted() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _on_sigterm)

    def _read_orders(self) -> None:
        with contextlib.suppress(OSError):
            for packet in iter(lambda: self.channel.recv(16, socket.MSG_DONTWAIT), b""):
                if packet == b"checkpoint":
                    self.is_checkpoint_due = True
                else:
                    self._order = packet
            self._order = b"cancel"  # the wrapper is gone, so nothing would restart the program

    def still_wanted(self) -> bool:
        self._read_orders()
        self.flag, self._order = self._order != b"cancel", b""
        return self.flag

    def confirm_saved(self) -> None:
        self.has_saved = True
        self.report(saved=True)
        with contextlib.suppress(OSError):
            while self.channel.recv(16) not in (b"exit", b""):
                pass

    def close(self) -> None:
        if not self.has_saved and not hasattr(sys, "last_value"):  # Python sets that on an uncaught exception
            self.check_allocations()
            self.finished = True
            self.report()
        # Python restores the default action as it shuts down, and a late signal would kill a finished program.
        if self.signal and signal.getsignal(self.signal) is self.handler:
            signal.signal(self.signal, signal.SIG_IGN)
        self.channel.close()


_session: _Session | None = None
_looked = False
_used_checkpoint_dir = ""
_at_loop_start: list[Callable[[], None]] = []  # each is called once, when the lines that every run repeats are over
_before_own_loop: list[Callable[[int], None]] = []  # each gets the batch at which `steps` begins
_after_own_save: list[Callable[[], None]] = []


def _begin_loop() -> None:
    while _at_loop_start:
        _at_loop_start.pop()()


def _wrapper() -> _Session | None:
    global _session, _looked
    if not _looked:
        _looked, channel = True, _requests.connect()
        if channel:
            _session = _Session(channel)
        elif os.environ.get("SLURM_MISO_SOCKET"):
            line = "slurm-miso: cannot reach `slurm-miso run`, so this job will not be resized\n"
            print(line, end="", file=sys.stderr)
    return _session


def _gets_sigterm_when_preempted() -> bool:
    """Slurm begins the grace time by sending SIGTERM to every process under `srun`."""
    return "SLURM_MISO_GRACE" in os.environ and _slurm_step.is_in_step(os.environ)


def _save_if_preempted() -> bool:
    if _session and is_being_preempted():
        _session.flag = True
        return True
    return False


def _on_sigterm(number: int, _frame: object) -> None:
    """Turns a preemption into a request to save. Any other SIGTERM has the effect that it would have without us."""
    # A later handler may call this one, as Lightning's does, and then decides by itself whether to exit.
    if not _save_if_preempted() and signal.getsignal(number) is _on_sigterm:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def _forget_wrapper() -> None:
    """A forked worker must not hold its parent's connection open."""
    global _session, _looked
    if _session:
        _session.channel.close()
        _session.is_below_request = False
        if signal.getsignal(signal.SIGTERM) is _on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _session, _looked = None, False


def _drop_submitters_wrapper() -> None:
    """A wrapped program without a slice has submitted this job, at a site that has no hook to drop its variables."""
    submitter, own = os.environ.get("SLURM_MISO_WRAPPED_JOB"), os.environ.get("SLURM_JOB_ID")
    if not (submitter and own) or submitter == own or "SLURM_MISO_SPOOL" in os.environ:
        return
    for name in ("SOCKET", "STAGE", "SIGNAL", "WRAPPED_JOB", "WATCHED", "GRACE", "HAS_SAVED", "RUN", "WORK_DIR"):
        os.environ.pop(f"SLURM_MISO_{name}", None)
    if os.environ.get("SLURM_MISO_RUN_ID", "").partition("-")[0] in ("", submitter):
        os.environ.pop("SLURM_MISO_RUN_ID", None)


_drop_submitters_wrapper()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_wrapper)
# These modules install their hooks when they are imported, and only a supervised program needs them.
if "SLURM_MISO_WATCHED" in os.environ and "SLURM_MISO_SOCKET" in os.environ:
    importlib.import_module(f"{__name__}._inputs")
if _gets_sigterm_when_preempted():
    importlib.import_module(f"{__name__}._loader_workers")
