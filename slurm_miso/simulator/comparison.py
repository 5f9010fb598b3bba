"""Runs many simulations in parallel, on all cores."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import get_context
from typing import TypeVar

from slurm_miso.simulator.experiment import RunSummary, Setup, simulate, summarise
from slurm_miso.traces.jobs import TraceJob

Case = tuple[Setup, str, Sequence[TraceJob]]
_Task = TypeVar("_Task")
_Answer = TypeVar("_Answer")


def on_all_cores(work: Callable[[_Task], _Answer], tasks: Sequence[_Task]) -> Iterator[_Answer]:
    """Yields the results in the order of the tasks. Workers ignore Ctrl-C, and the calling process ends them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if min(len(tasks), cores) <= 1:
        yield from map(work, tasks)
        return
    with get_context("spawn").Pool(min(len(tasks), cores), signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        yield from pool.imap(work, tasks)


def summary_of(case: Case) -> RunSummary:
    return summarise(case[2], simulate(*case))


def summaries(cases: Sequence[Case]) -> Iterator[RunSummary]:
    return on_all_cores(summary_of, cases)
