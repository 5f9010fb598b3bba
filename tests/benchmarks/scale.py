"""A large cluster: `python -m tests.benchmarks.scale [ticks] [growth] [slurm]`. Run it on an otherwise idle machine.

`ticks` runs the daemon on a real spool and ledger, with five running and ten gated jobs for each GPU. No Slurm here
can run that many, so its listing is held in memory; `slurm` times the reading of as many jobs from a real one.
`growth` passes many jobs through a small cluster, on a clock that runs fast, and watches what the daemon keeps.
"""

import logging
import os
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import psutil

from slurm_miso import catalogue
from slurm_miso.daemon.loop import Daemon
from slurm_miso.daemon.settings import Settings
from slurm_miso.model.cluster import Cluster, SlurmJob, SlurmNode, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import GpuReport, HookState, NodeReport, Report
from slurm_miso.model.ticket import Assignment, Ticket
from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.job_memo import JobMemo
from slurm_miso.spool.files import write_message
from slurm_miso.spool.layout import REPORT_NAME, Spool
from tests import helpers

A100 = catalogue.gpu_model("A100-40GB")
LAYOUT = [("2g.10gb", 0), ("2g.10gb", 2), ("1g.5gb", 4), ("1g.5gb", 5), ("1g.5gb", 6)]
ENDING_SHARE = 0.001  # of the running jobs in a tick: a job then lasts about a quarter of an hour


class Listed:
    """Starts what is admitted, ends a few jobs at each reading, and has a new one submitted for each."""

    def __init__(self, nodes, kinds):
        self.kinds = kinds
        self.nodes = {name: SlurmNode(name, cpus=64, free_cpus=44, partitions=frozenset("p")) for name in nodes}
        self.jobs, self.submitted, self.now_s = {}, 0, time.time()
        places = [Place(name, gpu, *slot) for name in nodes for gpu in range(4) for slot in LAYOUT]
        for place in [*places, *[None] * (2 * len(places))]:
            self.submit(place)

    def submit(self, place=None):
        name, self.submitted = str(self.submitted), self.submitted + 1
        assignment = place and Assignment(0, place)
        ticket = Ticket(
            "5gb", int(self.now_s), True, similar_digest=f"kind{self.submitted % self.kinds}", assignment=assignment
        )
        state = State.RUNNING if place else State.PENDING
        self.jobs[name] = SlurmJob(name, ticket, state, os.getuid(), eligible_s=0, partitions=("p",))

    def running(self):
        return [job for job in self.jobs.values() if job.state is State.RUNNING]

    def churn(self, share, step_s):
        self.now_s += step_s
        running = self.running()
        for job in running[: max(1, round(len(running) * share))]:
            del self.jobs[job.id]
            self.submit()

    def cluster(self, restore=tuple):
        return Cluster(self.now_s, tuple(self.jobs.values()), self.nodes, {}, 10**10)

    def endings(self, job_ids):
        return {}

    def update(self, update):
        job = self.jobs[update.job.id]
        self.jobs[job.id] = replace(job, ticket=update.ticket, state=State.RUNNING if update.node else job.state)


def tick_times_s(gpus, directory, *, ending_share=ENDING_SHARE, step_s=1, kinds=50):
    """Without end. Each comes with the number of jobs so far."""
    nodes, spool = [f"n{node}" for node in range(gpus // 4)], Spool(directory)
    lines = f'spool = "{directory}"', f'state_dir = "{directory}"', "[gpus]", f'"{",".join(nodes)}" = [0, 1, 2, 3]'
    (directory / "c").write_text("\n".join(["keep_s = 3600", *lines]))
    spool.create()
    for node in nodes:
        spool.write_node(NodeReport(node, 1, tuple(GpuReport(gpu, A100) for gpu in range(4)), hooks=HookState.PLUGIN))
    slurm = Listed(nodes, kinds)
    daemon = Daemon(Settings.load(directory / "c"), slurm)
    for tick in count():
        for job in slurm.running():
            speed = {"rate": 1 + int(job.id) % 5000 / 1000 + tick % 1000 / 7000, "rate_s": 60}
            spool.create_job_dir(job.uid, job.id)
            report = Report(0, tick, can_save=True, batches=1000 + tick % 1000, total=2000, startup_s=20, **speed)
            write_message(spool.job_dir(job.uid, job.id) / REPORT_NAME, report)
        slurm.churn(ending_share, step_s)
        began_s = time.process_time()
        daemon.tick()
        yield time.process_time() - began_s, slurm.submitted


def ticks():
    logging.disable()
    for gpus in (100, 1000):
        with tempfile.TemporaryDirectory() as directory:
            seconds = statistics.median(it for it, _ in islice(tick_times_s(gpus, Path(directory)), 9))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"a tick with {gpus:,} GPUs and {15 * gpus:,} jobs: {seconds:.2f} s of CPU, {megabytes:.0f} MB", flush=True
        )


def growth():
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        run = tick_times_s(8, Path(directory), ending_share=0.25, step_s=300, kinds=10**9)
        for _, submitted in islice(run, 999, 4000, 1000):
            megabytes = psutil.Process().memory_info().rss / 2**20
            ledger_kb = Path(directory, "ledger.sqlite").stat().st_size / 1024
            files = sum(len(names) for _, _, names in os.walk(directory))  # it passes over what is being removed
            print(f"{submitted:,} jobs: {megabytes:.0f} MB, a ledger of {ledger_kb:.0f} kB, {files} files", flush=True)


def forget(reader):
    """A running job's line changes every second, and is parsed again."""
    reader._memo = JobMemo()
    return reader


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
            same_s = statistics.median(timed(reader.cluster) for _ in range(5))
            changed_s = statistics.median(timed(lambda: forget(reader).cluster()) for _ in range(5))
            print(
                f"{gated:,} gated: `srun true` takes {plain_s:.2f} s. Reading Slurm takes {same_s:.2f} s if no line "
                f"has changed and {changed_s:.2f} s if all have, so {(2 * same_s + changed_s) / 3:.2f} s if 1/3 run",
                flush=True,
            )


if __name__ == "__main__":
    for part in (ticks, growth, slurm):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
