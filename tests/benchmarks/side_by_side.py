"""Compares CPU times on a machine whose speed changes from minute to minute, as a shared virtual machine's does."""

import os
from concurrent.futures import ProcessPoolExecutor


def side_by_side(short, long):
    """Runs `long` once, and `short` again and again meanwhile, on the same core. Each call has a new process.

    Returns the results of `short`, and that of `long`.
    """
    one_core = 0, {min(os.sched_getaffinity(0))}
    with ProcessPoolExecutor(2, initializer=os.sched_setaffinity, initargs=one_core, max_tasks_per_child=1) as workers:
        running, results = workers.submit(long), []
        while not (results and running.done()):
            results.append(workers.submit(short).result())
        return results, running.result()
