"""The simulator against real jobs in the sandbox: `python -m tests.benchmarks.fidelity [SEED]`.

A generated trace gives 16 jobs of up to 1,500 s. They are shortened 10 times, as the sandbox's restarts and timers
are, and come evenly, at the load of the `paper` scenario.
The simulator's two costs are measured first, on an idle sandbox.
"""

import json
import shlex
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from slurm_miso.simulator.experiment import Setup, simulate, summarise
from slurm_miso.simulator.traces.generator import generate
from slurm_miso.simulator.traces.jobs import TraceJob
from slurm_miso.simulator.traces.profiles import miso_curves
from tests.helpers import ROOT, Cluster, text_of, wait_for

A100, GPUS, SCALE = catalogue.gpu_model("A100-40GB"), 2, 10
LOAD = 770 / 60 / 8  # whole GPUs' worth of work that comes for each GPU


@contextmanager
def sandbox(policy):
    with (
        tempfile.TemporaryDirectory() as name,
        control.running(Shape(gpus=GPUS, settings={"policy": policy})) as layout,
    ):
        yield Cluster(layout, Path(name))


def submit(cluster, job):
    curve = miso_curves()[job.workload]
    speeds = {it.name: float(curve.at(A100.share(it))) for it in A100.profiles}
    smallest = next(it for it in A100.profiles if curve.floor.admits(A100, it))
    words = ROOT / "tests/programs/paced.py", job.id, job.duration_s, curve.step_s, json.dumps(speeds)
    return cluster.submit(f"exec slurm-miso run -- python {shlex.join(map(str, words))}", gres=f"mig:{smallest.name}")


def runs(cluster, name):
    return [tuple(map(float, line.split())) for line in text_of(cluster.directory / f"{name}.times").splitlines()]


def costs_s():
    """From a submission to the first batch, and from a save to the next batch."""
    firsts_s, restarts_s = [], []
    with sandbox("adaptive") as cluster:
        for name in "abc":
            submitted_s, job = time.time(), submit(cluster, TraceJob(name, 0, 3, "bert_8"))
            wait_for(lambda job=job: cluster.job(job)["batches"])
            cluster.run("scancel", "--batch", "--signal=USR1", job)
            cluster.ended(job)
            (began_s, saved_s), (resumed_s, _) = runs(cluster, name)
            firsts_s.append(began_s - submitted_s)
            restarts_s.append(resumed_s - saved_s)
    return statistics.mean(firsts_s), statistics.mean(restarts_s)


def real_jct_s(policy, jobs):
    with sandbox(policy) as cluster:
        origin_s, ids = time.time() - jobs[0].submit_s, []
        for job in jobs:
            time.sleep(max(0, origin_s + job.submit_s - time.time()))
            ids.append(submit(cluster, job))
        assert {cluster.ended(job, 1800) for job in ids} == {"COMPLETED"}
        return statistics.mean(
            runs(cluster, job.id)[-1][1] - origin_s - job.submit_s for job in jobs
        ), cluster.layout.config()


def main(seed="9000"):
    sys.stdout.reconfigure(line_buffering=True)
    drawn = [job for job in generate(100, 60, int(seed)) if job.duration_s <= 1500][:16]
    gap_s = statistics.mean(job.duration_s for job in drawn) / SCALE / GPUS / LOAD
    jobs = [replace(job, submit_s=n * gap_s, duration_s=job.duration_s / SCALE) for n, job in enumerate(drawn)]
    first_s, restart_s = costs_s()
    print(
        f"{len(jobs)} jobs, {GPUS} GPUs; a start takes {first_s:.1f} s, a restart {restart_s:.1f} s",
        flush=True,
    )
    policies = "adaptive", "whole"
    with ThreadPoolExecutor() as pool:
        for policy, (real_s, config) in zip(policies, pool.map(real_jct_s, policies, [jobs] * 2), strict=True):
            costs = {"first_start_s": first_s, "restart_cost_s": restart_s, "measure_s": config.measure_s}
            simulated_s = summarise(
                jobs, simulate(Setup(A100, GPUS, rules=config.rules, **costs), policy, jobs)
            ).mean_jct_s
            print(f"{policy}: JCT {real_s:.1f} s real, {simulated_s:.1f} s simulated, {real_s / simulated_s - 1:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
