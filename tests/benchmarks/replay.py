"""How fast histories are read and replayed: `python -m tests.benchmarks.replay [PHILLY.csv.gz]`."""

import gzip
import os
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

from tests.helpers import MISO, SHARED

PHILLY_GPUS = 512


def measure(title, *arguments):
    process = subprocess.Popen([*MISO, *map(str, arguments), "--json"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    print(f"{title:<58}{usage.ru_utime + usage.ru_stime:6.1f} s of CPU {usage.ru_maxrss / 1024 * 1.048576:5.0f} MB")


def write_export(path, rows):
    """The hardest case for memory: every row is a job on GPUs, with a name of its own."""
    with path.open("w") as file:
        file.write("JobID|User|Partition|Submit|Start|End|ElapsedRaw|State|AllocTRES|JobName\n")
        for number in range(rows):
            elapsed_s, gpus = 60 + number % 9973, 1 + (number % 4 == 0)
            offsets_s = 7 * number, 7 * number + 30, 7 * number + 30 + elapsed_s
            times = "|".join((datetime(2025, 1, 1) + timedelta(seconds=it)).isoformat() for it in offsets_s)
            tres = f"billing=8,cpu=8,gres/gpu:a100={gpus},gres/gpu={gpus},mem={1 + number % 500}G,node=1"
            file.write(f"{10**6 + number}|u{number % 90}|gpu|{times}|{elapsed_s}|COMPLETED|{tres}|run-{number}\n")


def main():
    philly = Path(sys.argv[1]) if sys.argv[1:] else SHARED / "data/traces/philly/philly.csv.gz"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace"
        for rows in (250_000, 1_000_000):
            write_export(path, rows)
            measure(f"read {rows:,} sacct rows", "trace", "info", path)
        if not philly.exists():
            print(f"Philly's trace is not at {philly}, so its replays are skipped.")
            return
        header, *jobs = gzip.decompress(philly.read_bytes()).decode().strip().splitlines()
        jobs.sort()
        for policy in ("tiresias:fifo", "tiresias:dlas-gpu"):
            for count in (len(jobs) // 4, len(jobs) // 2, len(jobs)):
                path.write_text("\n".join([header, *jobs[:count]]))
                arguments = "simulate", "--trace", path, "--gpus", PHILLY_GPUS, "--policy", policy
                measure(f"{count:,} Philly jobs, {PHILLY_GPUS} GPUs, {policy}", *arguments)


if __name__ == "__main__":
    main()
