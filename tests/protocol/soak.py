"""Many schedules, on all cores: `python -m tests.protocol.soak [COUNT]`. `--replay SEED` prints one, step by step."""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from tests.protocol.pool_schedule import PoolSchedule
from tests.protocol.schedule import Schedule

BATCH = 500


def is_pooled(seed):
    return seed % 4 == 3


def run(seeds, log=None):
    """The resizes, and each failing seed with its error."""
    resizes, failures = 0, []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        for seed in seeds:
            try:
                kind = PoolSchedule if is_pooled(seed) else Schedule
                resizes += kind(seed, Path(directory) / "ledger.sqlite", log).run().site.resizes
            except Exception as error:
                failures.append((seed, error))
    return resizes, failures


@click.command(help="Runs COUNT schedules, by default 100,000, on all cores.")
@click.argument("count", type=click.IntRange(1), default=100_000)
@click.option("--replay", type=int, metavar="SEED", help="Prints one schedule, step by step.")
def main(count, replay):
    if replay is not None:
        log = []
        _, failures = run([replay], log)
        print(*log, sep="\n")
        for _, error in failures:
            raise error
        print(f"seed {replay} keeps every promise")
        return
    began_s, resizes, failed = time.monotonic(), 0, 0
    batches = [range(first, min(first + BATCH, count)) for first in range(0, count, BATCH)]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for batch, (more, failures) in zip(batches, pool.map(run, batches), strict=True):
            resizes, failed = resizes + more, failed + len(failures)
            for seed, error in failures:
                print(f"seed {seed}: {error!r}")
            spent_s = time.monotonic() - began_s
            print(f"{batch.stop:,} schedules, {resizes:,} resizes, {failed} failed, {spent_s:.0f} s", flush=True)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
