"""Many simulations, on all cores."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from slurm_miso.simulator.experiment import Setup, Summary, simulate, summarise
from slurm_miso.traces.jobs import TraceJob

Case = tuple[Setup, str, Sequence[TraceJob]]


def summary_of(case: Case) -> Summary:
    return summarise(case[2], simulate(*case))


def summaries(cases: Sequence[Case]) -> Iterator[Summary]:
    """In the order of the cases."""
    workers = min(len(cases), len(os.sched_getaffinity(0)))
    pool = ProcessPoolExecutor(workers, get_context("spawn"))
    try:
        yield from pool.map(summary_of, cases)
    finally:
        pool.shutdown(cancel_futures=True)
