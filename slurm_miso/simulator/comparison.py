"""Runs many simulations in parallel, on all cores."""

import os
import pickle
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import TimeoutError as PoolTimeout
from multiprocessing import active_children, get_context
from multiprocessing.pool import IMapIterator
from multiprocessing.process import BaseProcess
from typing import TypeVar

from slurm_miso.errors import MisoError
from slurm_miso.simulator.experiment import Setup, simulate, summarise
from slurm_miso.simulator.results import RunSummary
from slurm_miso.simulator.traces.jobs import TraceJob

Case = tuple[Setup, str, Sequence[TraceJob]]
_WATCH_INTERVAL_S = 0.5
_Task = TypeVar("_Task")
_Answer = TypeVar("_Answer")


def on_all_cores(work: Callable[[_Task], _Answer], tasks: Sequence[_Task]) -> Iterator[_Answer]:
    """Yields the results in the order of the tasks. Workers ignore Ctrl-C, and the calling process ends them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if min(len(tasks), cores) <= 1:
        yield from map(work, tasks)
        return
    others = set(active_children())
    with get_context("spawn").Pool(min(len(tasks), cores), signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        workers = set(active_children()) - others
        answers = pool.imap(partial(_pickled_answer, work), map(pickle.dumps, tasks))
        for _ in tasks:
            yield pickle.loads(_next_answer(answers, workers, min(len(tasks), cores)))


def _pickled_answer(work: Callable[[_Task], _Answer], task: bytes) -> bytes:
    """If memory runs out while the pool itself unpickles something, it prints a traceback and hangs."""
    with suppress(MemoryError):
        return pickle.dumps(work(pickle.loads(task)))
    raise MemoryError  # a new one, since the first one's traceback holds on to the memory


def _next_answer(answers: "IMapIterator[bytes]", workers: set[BaseProcess], count: int) -> bytes:
    """A pool replaces a worker that dies, but would wait for that worker's task for ever."""
    while True:
        with suppress(PoolTimeout):
            return answers.next(_WATCH_INTERVAL_S)
        status = next((it.exitcode for it in workers if it.exitcode is not None), None)
        if status is not None or len(workers) < count:
            how = f"was killed by signal {-status}" if status and status < 0 else "ended early"
            raise MisoError(f"a simulation's process {how}. If memory ran out, replay fewer jobs or on fewer cores.")


def _summary(case: Case) -> RunSummary:
    return summarise(case[2], simulate(*case))


def summaries(cases: Sequence[Case]) -> Iterator[RunSummary]:
    return on_all_cores(_summary, cases)
