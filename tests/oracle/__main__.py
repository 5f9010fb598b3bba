"""Compares slurm-miso with Slurm itself: `python -m tests.oracle [--count N] [--side dedicated] [SEED...]`."""

import argparse
import sys
from collections import Counter

from tests.oracle.player import REFERENCE, SIDES, difference, play
from tests.oracle.scenario import SITES, site_of

_STORIES_AT_ONCE = 13
# Stories that meet a difference which docs/slurm-rules.md lists. They are still played, counted and shown.
_PASSED_FOR_CPUS = "a job without a slice takes the CPUs while a MIG job waits for a lease"
_LATE_DEADLINE = "a job that cannot meet its deadline waits behind a lease"
_KNOWN = {
    "pool": {
        **dict.fromkeys((6, 16), _PASSED_FOR_CPUS),
        **dict.fromkeys((17, 24, 25), _LATE_DEADLINE),
        8: "a preempted MIG job keeps its place in the queue at once",
    },
    "dedicated": {},
    REFERENCE: {},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int)
    parser.add_argument("--count", type=int, default=28, help="with no seeds: run the first so many")
    parser.add_argument("--length", type=int, default=16, help="the events before a story's jobs are ended")
    parser.add_argument("--side", choices=SIDES, default="pool", help=f"{REFERENCE} compares Slurm with itself")
    options = parser.parse_args()
    seeds, differing, endings, preemptions = options.seeds or range(options.count), [], Counter(), 0
    known = _KNOWN[options.side]
    for site in SITES:
        of_site = [seed for seed in seeds if site_of(seed) == site]
        for batch in (of_site[at : at + _STORIES_AT_ONCE] for at in range(0, len(of_site), _STORIES_AT_ONCE)):
            expected = play(batch, REFERENCE, options.length)
            found = play(batch, options.side, options.length, expected)
            for seed in batch:
                endings.update(state for state, _ in expected[seed].queues[-1].values())
                preemptions += sum(runs for _, runs in expected[seed].queues[-1].values())
                if text := difference(expected[seed], found[seed]):
                    differing.append(seed)
                    print(f"\nSeed {seed} differs ({site}){f', as is known: {known[seed]}' if seed in known else ''}:")
                    print(text)
            print(f"{site}: {len(batch)} stories played", flush=True)
    print(f"Under Slurm alone, {preemptions} requeues, and these end states: {dict(endings.most_common())}")
    print(f"{len(seeds) - len(differing)} of {len(seeds)} stories are the same.", *differing)
    return bool(set(differing) - known.keys())


if __name__ == "__main__":
    sys.exit(main())
