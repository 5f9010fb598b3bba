"""Does SECONDS of whole-GPU work, at the speed that SPEEDS gives its slice. Notes its times in NAME.times."""

import json
import os
import sys
import time
from pathlib import Path

from slurm_miso import job

name, seconds, step_s, speeds = sys.argv[1], float(sys.argv[2]), float(sys.argv[3]), json.loads(sys.argv[4])
checkpoint = job.checkpoint_dir() / "done"
start = int(checkpoint.read_text()) if checkpoint.exists() else 0
began_s = time.time()
try:
    for step in job.steps(range(start, round(seconds / step_s)), save=lambda done: checkpoint.write_text(str(done))):
        due_s = began_s + (step + 1 - start) * step_s / speeds[os.environ["SLURM_MISO_PROFILE"]]
        time.sleep(max(0, due_s - time.time()))
finally:
    with Path(f"{name}.times").open("a") as times:
        print(began_s, time.time(), file=times)
