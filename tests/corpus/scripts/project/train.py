"""train.py OUT [OPTION...] appends a row for each step. It waits at the step HOLD_AT, to be resized there."""

import os
import sys
import time
from pathlib import Path

from slurm_miso import job

out, *options = sys.argv[1:]
if "--data" in options:
    options = Path(options[-1]).read_text().split()
settings = [*options, *(os.environ[name] for name in ("LR", "SEED") if name in os.environ)]
checkpoint = job.checkpoint_dir() / "done"
start = int(checkpoint.read_text()) if checkpoint.exists() else 0

for step in job.steps(range(start, 20), save=lambda done: checkpoint.write_text(str(done))):
    if out == "-":
        print(step, *settings, flush=True)
    else:
        with Path(out).open("a") as rows:
            print(step, *settings, file=rows)
    if str(step) == os.environ.get("HOLD_AT"):
        held = Path(os.environ["HELD"])
        held.touch()
        while held.exists() and not job.save_requested():
            time.sleep(0.02)
