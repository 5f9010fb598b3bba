"""A large cluster: `python -m tests.benchmarks.scale [ticks] [slurm]`. Run it on an otherwise idle machine.

`ticks` runs the daemon on a real spool and ledger, with five running and ten gated jobs for each GPU. No Slurm here
can run that many, so its listing is held in memory; `slurm` times the reading of as many jobs from a real one.
"""

import logging
import os
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.daemon.loop import Daemon
from slurm_miso.daemon.settings import Settings
from slurm_miso.model.cluster import Cluster, SlurmJob, SlurmNode, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import GpuReport, NodeReport, Report
from slurm_miso.model.ticket import Assignment, Ticket
from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.files import write_message
from slurm_miso.spool.layout import REPORT_NAME, Spool
from tests import helpers

A100 = catalogue.gpu_model("A100-40GB")
LAYOUT = [("2g.10gb", 0), ("2g.10gb", 2), ("1g.5gb", 4), ("1g.5gb", 5), ("1g.5gb", 6)]
ENDING_SHARE = 0.001  # of the running jobs in a tick: a job then lasts about a quarter of an hour


class Listed:
    """Starts what is admitted, ends a few jobs at each reading, and has a new one submitted for each."""

    def __init__(self, nodes):
        self.nodes = {name: SlurmNode(name, cpus=64, free_cpus=44, partitions=frozenset("p")) for name in nodes}
        self.jobs, self.submitted = {}, 0
        places = [Place(name, gpu, *slot) for name in nodes for gpu in range(4) for slot in LAYOUT]
        for place in [*places, *[None] * (2 * len(places))]:
            self.submit(place)

    def submit(self, place=None):
        name, self.submitted = str(self.submitted), self.submitted + 1
        assignment = place and Assignment(0, place)
        ticket = Ticket("5gb", int(time.time()), True, like=f"kind{self.submitted % 50}", assignment=assignment)
        state = State.RUNNING if place else State.PENDING
        self.jobs[name] = SlurmJob(name, ticket, state, os.getuid(), eligible_s=0, partitions=("p",))

    def running(self):
        return [job for job in self.jobs.values() if job.state is State.RUNNING]

    def churn(self):
        running = self.running()
        for job in running[: max(1, round(len(running) * ENDING_SHARE))]:
            del self.jobs[job.id]
            self.submit()

    def cluster(self):
        return Cluster(time.time(), tuple(self.jobs.values()), self.nodes, {}, 10**10)

    def update(self, update):
        job = self.jobs[update.job.id]
        self.jobs[job.id] = replace(job, ticket=update.ticket, state=State.RUNNING if update.node else job.state)


def tick_s(gpus, directory):
    nodes, spool = [f"n{node}" for node in range(gpus // 4)], Spool(directory)
    lines = f'spool = "{directory}"', f'state_dir = "{directory}"', "[gpus]", f'"{",".join(nodes)}" = [0, 1, 2, 3]'
    (directory / "c").write_text("\n".join(lines))
    spool.create()
    for node in nodes:
        spool.write_node(NodeReport(node, 1, tuple(GpuReport(gpu, A100) for gpu in range(4))))
    slurm, times_s = Listed(nodes), []
    daemon = Daemon(Settings.load(directory / "c"), slurm)
    for tick in range(9):
        for job in slurm.running():
            speed = {"rate": 1 + int(job.id) / 1000 + tick / 7000, "rate_s": 60}
            spool.create_job_dir(job.uid, job.id)
            report = Report(0, tick, can_save=True, batches=1000 + tick, total=2000, startup_s=20, **speed)
            write_message(spool.job_dir(job.uid, job.id) / REPORT_NAME, report)
        slurm.churn()
        began_s = time.process_time()
        daemon.tick()
        times_s.append(time.process_time() - began_s)
    return statistics.median(times_s)


def ticks():
    logging.disable()
    for gpus in (100, 1000):
        with tempfile.TemporaryDirectory() as directory:
            seconds = tick_s(gpus, Path(directory))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"a tick with {gpus:,} GPUs and {15 * gpus:,} jobs: {seconds:.2f} s of CPU, {megabytes:.0f} MB", flush=True
        )


def slurm():
    def timed(call):
        began_s = time.monotonic()
        call()
        return time.monotonic() - began_s

    with tempfile.TemporaryDirectory() as directory, control.running(Shape(settings={"tick_s": 1})) as layout:
        cluster, gated = helpers.Cluster(layout, Path(directory)), 0
        reader = SlurmCommands(cluster.environment)
        cluster.occupy("whole", gres="mig:7")
        for wanted in (0, 1500, 5000, 15_000):
            for _ in range(gated, wanted) if wanted <= 5000 else ():
                cluster.submit("true")
            if wanted > 5000:
                cluster.submit("true", f"--array=1-{wanted - gated}")
            gated = wanted
            plain_s = statistics.mean(timed(lambda: cluster.run("srun", "true")) for _ in range(10))
            read_s = statistics.median(timed(reader.cluster) for _ in range(5))
            print(f"{gated:,} gated: `srun true` takes {plain_s:.2f} s, and reading Slurm {read_s:.2f} s", flush=True)


if __name__ == "__main__":
    for part in (ticks, slurm):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
