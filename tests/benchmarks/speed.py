"""How fast the software is: `python -m tests.benchmarks.speed`. Run it on an otherwise idle machine."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.config import Config
from slurm_miso.control.reconcile import reconcile
from slurm_miso.control.tick import World
from slurm_miso.model.cluster import Cluster, SlurmJob, SlurmNode, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import GpuReport, NodeReport, Report
from slurm_miso.model.ticket import Assignment, Ticket
from slurm_miso.policies import make_policy
from slurm_miso.speed.estimator import Prior
from slurm_miso.traces.profiles import miso_curves
from tests.helpers import MISO, miso
from tests.stage import Stage

STEPS = """
import time
from slurm_miso import job
began = time.perf_counter()
for _ in job.steps(range(5_000_000), save=print):
    pass
print((time.perf_counter() - began) / 5)
"""


def simulate(directory, jobs, *arrivals):
    trace = directory / "trace.csv"
    trace.write_text(miso("generate", "--jobs", jobs, "--gap", 10, "--seed", 9000, *arrivals).stdout)
    began_s = time.perf_counter()
    child = subprocess.Popen([*MISO, "simulate", "--trace", trace, "--gpus", "40", "--json"], stdout=subprocess.PIPE)
    summary, usage = json.loads(child.stdout.read()), os.wait4(child.pid, 0)[2]
    return time.perf_counter() - began_s, usage.ru_maxrss / 1024, summary["plan_ms_p99"]


def decide_s(gpus):
    """`reconcile` alone, without the reading of Slurm and the spool: five running and ten gated jobs for each GPU."""
    model, names = catalogue.gpu_model("A100-40GB"), [f"n{node}" for node in range(gpus // 4)]
    layout = [("2g.10gb", 0), ("2g.10gb", 2), ("1g.5gb", 4), ("1g.5gb", 5), ("1g.5gb", 6)]
    places = [Place(name, gpu, *slot) for name in names for gpu in range(4) for slot in layout]
    jobs = tuple(
        SlurmJob(
            str(number),
            Ticket("5gb", 0, wrapped=True, assignment=place and Assignment(0, place)),
            State.RUNNING if place else State.PENDING,
            eligible_s=0,
            partitions=("p",),
        )
        for number, place in enumerate([*places, *[None] * (2 * len(places))])
    )
    nodes = {name: SlurmNode(name, cpus=64, free_cpus=44, partitions=frozenset("p")) for name in names}
    reported = {name: NodeReport(name, 1, tuple(GpuReport(gpu, model) for gpu in range(4))) for name in names}
    config, ledger, times_s = Config("/", {",".join(names): [0, 1, 2, 3]}), Ledger(), []
    policy = make_policy("adaptive", config.rules, Prior(miso_curves().values()))
    for tick in range(5):
        reports = {
            job.id: Report(0, tick, can_save=True, batches=tick, total=10**4, rate=1 + (n + tick / 7) / 1000, rate_s=60)
            for n, job in enumerate(jobs[: len(places)])
        }
        began_s = time.perf_counter()
        ledger = reconcile(
            World(Cluster(100 + tick, jobs, nodes, {}, 10**9), reported, reports), ledger, config, policy
        ).ledger
        times_s.append(time.perf_counter() - began_s)
    return statistics.median(times_s)


def main():
    with tempfile.TemporaryDirectory() as name, closing(Stage(Path(name))) as stage:
        print(f"job.steps, under the wrapper: {float(stage.run(sys.executable, '-c', STEPS).stdout):.2f} µs a step")
        print(f"deciding one tick: {decide_s(100):.2f} s for 100 GPUs, {decide_s(1000):.2f} s for 1,000", flush=True)
        for title, arrivals in (("the paper's arrivals", []), ("flat arrivals", ["--flat"])):
            seconds, megabytes, plan_ms = simulate(stage.directory, 1000, *arrivals)
            print(f"simulate, 1,000 jobs, {title}: {seconds:.1f} s, {megabytes:.0f} MB, plan p99 {plan_ms:.1f} ms")
        # Only flat arrivals keep the load the same: the paper's opening burst overloads the GPUs while it lasts.
        longer_s, megabytes, _ = simulate(stage.directory, 10_000, "--flat")
        print(f"10,000 jobs, flat arrivals: {longer_s / seconds:.1f} times as long, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
