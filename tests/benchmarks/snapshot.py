"""What it costs an adapter to examine a data set: .venv-frameworks/bin/python -m tests.benchmarks.snapshot [SHAPE...]

Each shape is built in a process of its own. Times are CPU time, and memory is the rise of the process's peak.
"""

import dataclasses
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy
import torch

from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.snapshot import ObjectSnapshot


@dataclasses.dataclass
class Example:
    text: str
    weight: float = 1.0


def record(number):
    return {"x": number / 7, "weight": 1.0}


# Each shape's builder, and one edit inside it.
SHAPES = {
    "4,000 lists of 250 records": (
        lambda: [[record(n) for n in range(250)] for _ in range(4000)],
        lambda data: data[7][7].update(weight=2.0),
    ),
    "1,000,000 records": (lambda: [record(n) for n in range(10**6)], lambda data: data[7].update(weight=2.0)),
    "500,000 dataclass objects": (
        lambda: [Example(f"text {n}") for n in range(500_000)],
        lambda data: setattr(data[7], "weight", 2.0),
    ),
    "100,000 lists of 128 tokens": (lambda: [list(range(128)) for _ in range(10**5)], lambda data: data[7].reverse()),
    "60,000 pairs of a tensor and a label": (
        lambda: [(torch.ones(784), n % 10) for n in range(60_000)],
        lambda data: data[7][0].zero_(),
    ),
    "an array of 1 GB": (lambda: numpy.ones(1 << 28, "f4"), lambda data: data[:8].fill(0)),
}


def peak_mb():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def cost_of(work):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before_s, before_mb = time.process_time(), peak_mb()
    try:
        result, remark = work(), ""
    except NotResumable:
        result, remark = None, ", then pinned"
    return result, f"{time.process_time() - before_s:.1f} s, {peak_mb() - before_mb:.0f} MB{remark}"


def measure(shape):
    build, edit = SHAPES[shape]
    data = build()
    snapshot, at_start = cost_of(lambda: ObjectSnapshot({"data": data}))
    edit(data)
    at_save = cost_of(snapshot.changes)[1] if snapshot else "none"
    print(f"{shape}: start {at_start}; save {at_save}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        for name in sys.argv[1:] or SHAPES:
            subprocess.run([sys.executable, "-m", "tests.benchmarks.snapshot", name], check=True)
