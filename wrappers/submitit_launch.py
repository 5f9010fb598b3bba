"""submitit: ask for `mig`, and put the wrapper before the job's Python."""

import sys
import time

import submitit

from slurm_miso import job


def add_up(steps):
    checkpoint = job.checkpoint_dir() / "sum.txt"
    start, total = map(int, checkpoint.read_text().split()) if checkpoint.exists() else (0, 0)

    def save(done):
        with job.atomic_path(checkpoint) as draft:
            draft.write_text(f"{done} {total}")

    for step in job.steps(range(start, steps), save=save):
        total += step
        time.sleep(0.05)
    return total


executor = submitit.SlurmExecutor("submitit-logs", python=f"slurm-miso run -- {sys.executable}")
executor.update_parameters(gres="mig", time=30)
submitted = executor.submit(add_up, int(sys.argv[1]) if sys.argv[1:] else 400)
print(submitted.job_id, flush=True)
print(submitted.result())
