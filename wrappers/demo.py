"""Shows a job being resized, and its GPU going to a whole-GPU job and back.

`make demo` runs `slurm-miso sandbox run --pool -- python wrappers/demo.py`.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rich.console import Console, Group
from rich.live import Live

from slurm_miso.cli.status.facts import gather
from slurm_miso.cli.status.render import render
from slurm_miso.config import load_config
from slurm_miso.slurm.commands import SlurmCommands

TRAIN = Path(__file__).with_name("train.py").absolute()
STEPS = 1100
LIMIT_S = 180
console = Console() if sys.stdout.isatty() else Console(width=160)
config, slurm = load_config(Path(os.environ["SLURM_MISO_CONF"])), SlurmCommands()


def sbatch(gres, script):
    console.print(f"[bold]$ sbatch --gres={gres} --wrap '{script}'", highlight=False)
    command = ["sbatch", "--parsable", f"--gres={gres}", "--wrap", script]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def submit(name, steps):
    return sbatch("mig:5gb", f"slurm-miso run -- python train.py --steps {steps} --out {name}.npy")


def watch(caption, until):
    """Shows the slices until `until` accepts the jobs, keyed by id. Without a terminal it prints each change."""
    console.print(f"\n[bold green]{caption}")
    deadline, shown = time.monotonic() + LIMIT_S, None
    with Live(console=console, auto_refresh=False) as live:
        while time.monotonic() < deadline:
            status = gather(config, slurm.jobs())
            if console.is_terminal:
                live.update(Group(render(status), ""), refresh=True)
            elif layout_of(status) != shown and all(job.state == "RUNNING" for job in status.jobs):
                shown = layout_of(status)
                console.print(render(status), "")
            if until({job.job_id: job for job in status.jobs}):
                return
            time.sleep(0.25)
    sys.exit(f"the demo waited {LIMIT_S} s in vain")


def layout_of(status):
    return [(gpu.slices, gpu.lease and gpu.lease.state) for gpu in status.gpus]


def is_measured(jobs, job_id):
    job = jobs.get(job_id)
    return job and job.state == "RUNNING" and job.batches_per_s and job.batches >= 50


def lend_to_a_whole_gpu_job():
    sbatch("gpu:1", "touch began; until [ -e done ]; do sleep 0.2; done")
    watch("The GPU has left MIG mode, and goes to an ordinary whole-GPU job.", lambda _: Path("began").exists())
    subprocess.run(["squeue", "--Format=JobID:8,Name:18,State:10,tres-per-node"], check=True)
    last = submit("last", 140)
    watch("A small job comes, and its lease waits in Slurm's queue.", lambda _: gather(config, []).leases)
    console.print(render(gather(config, slurm.jobs())), "")
    Path("done").touch()
    watch("The whole-GPU job ends, and the GPU is borrowed again.", lambda jobs: is_measured(jobs, last))
    watch("With no slice wanted, it is Slurm's.", lambda jobs: not jobs and not gather(config, []).leases)


def main():
    Path("train.py").symlink_to(TRAIN)
    console.print("Slurm, the daemon, the hooks and the training are real. The A100 is emulated.\n")
    console.print(render(gather(config, slurm.jobs())), "")
    first = submit("resized", STEPS)
    watch(
        "A lease borrows the GPU from Slurm, and the first job has it to itself.", lambda jobs: is_measured(jobs, first)
    )
    second = submit("second", 260)
    watch("Another comes. The first saves, is requeued, and resumes on less.", lambda jobs: is_measured(jobs, second))
    submit("third", 140)
    watch("A third comes, and the slices are cut again.", lambda jobs: jobs.keys() <= {first})
    watch("They have ended, and the first grows back.", lambda jobs: not jobs)
    if config.pool:
        lend_to_a_whole_gpu_job()

    console.print(f"[bold]$ slurm-miso explain {first}", highlight=False)
    subprocess.run(["slurm-miso", "explain", first], check=True)
    console.print(f"\n[bold]$ cat slurm-{first}.out", highlight=False)
    log = Path(f"slurm-{first}.out").read_text()
    print(log, flush=True)
    console.print("[bold green]The same training, undisturbed and outside Slurm:")
    subprocess.run(["python", "train.py", f"--steps={STEPS}", "--step-s=0", "--out=undisturbed.npy"], check=True)
    resizes = log.count("slurm-miso: saved")
    if resizes < 2 or not np.array_equal(np.load("resized.npy"), np.load("undisturbed.npy")):
        sys.exit(f"FAILED: after {resizes} resizes, the weights should have been equal")
    console.print(f"\n[bold green]After {resizes} resizes, the final weights equal those of the undisturbed run.")


with tempfile.TemporaryDirectory(prefix="slurm-miso-demo-") as scratch:
    os.chdir(scratch)
    main()
