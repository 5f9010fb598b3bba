"""What slurm-miso adds to a job's start and restart, on real Slurm: `python -m tests.benchmarks.latency`."""

import os
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from tests.helpers import Cluster, stepper, text_of, wait_for

ROUNDS = 10
IDLE_S = 3  # Slurm runs its scheduler at most once in this time, so only after it is the cluster truly idle
SITE_TIMERS = {"tick_s": 1.0, "poll_s": 1.0}


def show(what, samples_s):
    print(
        f"{what}: median {statistics.median(samples_s) * 1000:.0f} ms, most {max(samples_s) * 1000:.0f} ms", flush=True
    )


def hook_s(cluster, name, job):
    """The hook is run by hand, for a job that is running, with what slurmd would give it."""
    given = {"SLURM_JOB_ID": job, "SLURM_JOB_UID": str(os.getuid()), "SLURMD_NODENAME": "n1"}
    given |= {"SLURM_CONF": str(cluster.layout.slurm_conf), "SLURM_JOB_COMMENT": cluster.field(job, "Comment")}
    options = ["--if-marked"] if name == "prolog" else []
    began_s = time.perf_counter()
    cluster.run(cluster.layout.directory / "hooks" / name, *options, env=given)
    return time.perf_counter() - began_s


def hooks(cluster):
    for title, gres in (("a MIG job", "mig"), ("a job with no mig", None)):
        job = cluster.occupy(str(gres), gres=gres)
        wait_for(lambda gres=gres: cluster.has_begun(str(gres)))
        epilogs, prologs = zip(
            *((hook_s(cluster, "epilog", job), hook_s(cluster, "prolog", job)) for _ in range(ROUNDS)), strict=True
        )
        show(f"prolog of {title}", prologs)
        show(f"epilog of {title}", epilogs)
        cluster.release(str(gres))
        cluster.ended(job)


def start_s(cluster, gres):
    wait_for(lambda: not cluster.run("squeue", "--noheader").stdout)
    time.sleep(IDLE_S + random.random())
    began_s = time.time()
    job = cluster.submit("date +%s.%N", gres=gres)
    cluster.ended(job)
    return float(cluster.log(job)) - began_s


def resumes_s(cluster):
    job = cluster.submit(f"date +%s.%N >> firsts\nslurm-miso run --rerunnable -- {stepper('a')}")
    saves_s = []
    for number in range(ROUNDS):
        wait_for(lambda number=number: cluster.log(job).count("a from step") == number + 1 and cluster.profile("a"))
        cluster.release(f"other{number - 1}") if number % 2 else cluster.occupy(f"other{number}")
        wait_for(lambda number=number: cluster.log(job).count("slurm-miso: saved") == number + 1)
        saves_s.append(next(cluster.directory.glob("checkpoints/*/done")).stat().st_mtime)
    wait_for(lambda: cluster.log(job).count("a from step") > ROUNDS)
    firsts_s = map(float, text_of(cluster.directory / "firsts").split()[1:])
    return [first_s - saved_s for first_s, saved_s in zip(firsts_s, saves_s, strict=True)]


def main():
    shape = Shape(settings={**SITE_TIMERS, "policy": "miso"})
    with tempfile.TemporaryDirectory() as name, control.running(shape) as layout:
        cluster = Cluster(layout, Path(name))
        hooks(cluster)
        show("submission to first line, plain", [start_s(cluster, None) for _ in range(ROUNDS)])
        show("submission to first line, MIG", [start_s(cluster, "mig") for _ in range(ROUNDS)])
        show("saved to first line of the next run", resumes_s(cluster))
    with tempfile.TemporaryDirectory() as name, control.running(replace(shape, pool=True)) as layout:
        cluster = Cluster(layout, Path(name))
        show("submission to first line, MIG on an idle pool", [start_s(cluster, "mig") for _ in range(ROUNDS)])


if __name__ == "__main__":
    main()
