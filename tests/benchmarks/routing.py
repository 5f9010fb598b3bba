"""Sweeps of unchanged `--gres=gpu:1` jobs on emulated GPUs, on plain Slurm and with routing, one after the other.

python -m tests.benchmarks.routing [small] [whole] [--seconds S]

It needs Slurm 23.02 or later: see `make benchmark-routing`. A small task stands for a job that a slice does not slow.
"""

import argparse
import sys
import time
from contextlib import ExitStack

from wrappers.demo_routing import start_site

SOONER_AT_LEAST, SLOWER_AT_MOST = 3.0, 1.1


def sweep(*, route, gpus, tasks, seconds, mib):
    """The time from its submission to its last end, and the number of leases."""
    with ExitStack() as stack:
        site = start_site(stack, route=route, gpus=gpus, tick_s=1)
        site.submit(tasks, seconds, mib)
        while site.look() and not site.took_s:
            time.sleep(0.5)
        leases = len(site.run("squeue", "-h", "--states=all", "--name=slurm-miso-lease").splitlines())
        print(f"  {'routing' if route else 'plain Slurm'}: {site.took_s:.0f} s, {leases} leases; {site.sizes()}")
        return site.took_s, leases


def small(seconds):
    print(f"100 tasks of {seconds:g} s and 2,000 MiB on one GPU")
    (plain_s, _), (routed_s, _) = (
        sweep(route=it, gpus=1, tasks=100, seconds=seconds, mib=2000) for it in (False, True)
    )
    print(f"  {plain_s / routed_s:.1f} times sooner (target: {SOONER_AT_LEAST:g})")
    return plain_s / routed_s >= SOONER_AT_LEAST


def whole(seconds):
    print(f"32 tasks of {seconds:g} s and 70,000 MiB on four GPUs")
    runs = (sweep(route=it, gpus=4, tasks=32, seconds=seconds, mib=70000) for it in (False, True))
    (plain_s, _), (routed_s, leases) = runs
    print(f"  {routed_s / plain_s:.2f} times as long (target: at most {SLOWER_AT_MOST:g}, and no lease)")
    return routed_s / plain_s <= SLOWER_AT_MOST and not leases


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", default=["small", "whole"])
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    reached = [{"small": small, "whole": whole}[name](options.seconds) for name in options.sweeps]
    sys.exit(not all(reached))
