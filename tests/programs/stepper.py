"""Writes a line to NAME.steps for each step, until NAME.stop exists or it has done --steps."""

import argparse
import os
import sys
import time
from pathlib import Path

from slurm_miso import job

CATCH_UP_S = 0.1

parser = argparse.ArgumentParser()
parser.add_argument("name")
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--step-s", type=float, default=0.02)
parser.add_argument("--peak-mib", type=int, default=0)
parser.add_argument("--needs-mib", type=int, default=0, help="dies as PyTorch does on a smaller slice")
parser.add_argument("--flat", action="store_true", help="as fast on any slice")
options = parser.parse_args()

if int(os.environ.get("SLURM_MISO_MEMORY_MIB", options.needs_mib)) < options.needs_mib:
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
checkpoint = job.checkpoint_dir() / "done"
start = int(checkpoint.read_text()) if checkpoint.exists() else 0
stop, evaluating = Path(f"{options.name}.stop"), Path(f"{options.name}.evaluate")
job.report_memory(options.peak_mib)


def save(done):
    with job.atomic_path(checkpoint) as draft:
        draft.write_text(str(done))
        if Path(f"{options.name}.full").exists():
            raise OSError("No space left on device")
        if Path(f"{options.name}.die").exists():
            os.kill(os.getpid(), 9)


step_s = options.step_s / (1 if options.flat else float(os.environ.get("SLURM_MISO_SM_SHARE", 1)))
due_s = time.monotonic()
print(f"{options.name} from step {start}", flush=True)
with Path(f"{options.name}.steps").open("a", buffering=1) as record:
    for step in job.steps(range(start, options.steps), save=save):
        # It makes up for short delays, so that a busy machine does not change its speed.
        due_s = max(due_s, time.monotonic() - CATCH_UP_S) + step_s
        time.sleep(max(0, due_s - time.monotonic()))
        if "CUDA_MPS_PIPE_DIRECTORY" in os.environ and Path(f"{options.name}.fault").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        print(step, os.environ.get("SLURM_MISO_PROFILE", "none"), file=record)
        while evaluating.exists():
            Path(f"{options.name}.evaluating").touch()
            time.sleep(0.02)
        if stop.exists():
            break
print(f"{options.name} finished", file=sys.stderr)
