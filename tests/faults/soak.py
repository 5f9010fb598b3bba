"""Jobs and resizes on real Slurm under random faults: `python -m tests.faults.soak [JOBS [SEED]]`."""

import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from slurm_miso.cli.operator import Operator
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import State
from slurm_miso.sandbox import control
from slurm_miso.sandbox.layout import Shape
from slurm_miso.slurm.commands import SlurmCommands
from tests.faults.chaos import frozen, spool_gone
from tests.helpers import Cluster, steps_of, wait_for
from tests.pool_helpers import MODES, OUT_OF_MIG_MODE, leases

AT_ONCE, SIZES_EACH, FAULT_EVERY_S, STALLED_S = 14, 3, 8, 400
BEGAN_WITHOUT_SPOOL = re.compile("will not be (saved or )?resized")
DRIVER_CALLS = (
    "nvmlDeviceCreateGpuInstanceWithPlacement",
    "nvmlGpuInstanceCreateComputeInstance",
    "nvmlComputeInstanceDestroy",
    "nvmlGpuInstanceDestroy",
    "nvmlInitWithFlags",
)


class Soak:
    def __init__(self, cluster, seed):
        self.cluster, self.random, self.faults = cluster, random.Random(seed), Counter()
        self.slurm, self.operator = SlurmCommands(cluster.environment), Operator(cluster.layout.config())
        self.names, self.held_to, self.daemon, self.whole_jobs = {}, {}, None, []

    def restart_daemon(self):
        if self.daemon:
            self.daemon.kill()
            self.daemon.wait()
        with (self.cluster.layout.logs / "daemon.out").open("a") as log:
            self.daemon = self.cluster.spawn("slurm-miso", "daemon", stdout=log, stderr=subprocess.STDOUT)

    def sizes_had(self, job_id):
        return list(dict.fromkeys(size for _, size in steps_of(self.cluster.directory, self.names[job_id])))

    def push_on(self, jobs, count):
        """Each job is told another size once it has worked on the last, and ends after a few."""
        for _ in range(min(count - len(self.names), AT_ONCE - len(jobs))):
            name = f"job{len(self.names)}"
            self.names[self.cluster.train(name, gres="mig:1", stepping=["--flat", "--step-s", 0.2])] = name
        for job in (job for job in jobs if job.state is State.RUNNING):
            had = self.sizes_had(job.id)
            is_pinned = BEGAN_WITHOUT_SPOOL.search(self.cluster.log(job.id))
            if len(had) >= SIZES_EACH or is_pinned:
                self.cluster.release(self.names[job.id])
            elif had and self.held_to.get(job.id, had[0]) in had:
                self.held_to[job.id] = self.random.choice(
                    [it for it in ("1g.5gb", "2g.10gb", "3g.20gb") if it not in had]
                )
                with suppress(MisoError):  # the job has just been pinned
                    self.operator.hold(jobs, job.id, self.held_to[job.id])

    def break_something(self, jobs):
        cluster, pick = self.cluster, self.random.choice
        ledger, node, job = cluster.layout.directory / "state/ledger.sqlite", pick(["n1", "n2"]), pick(jobs).id

        def for_a_while(outage, undo=lambda: None):
            with outage:
                time.sleep(self.random.uniform(1, 6))
            undo()

        def scontrol(*words):
            return nullcontext(cluster.run("scontrol", *words, check=False))

        def end_a_lease(*words):
            for lease in leases(cluster, "running")[:1]:
                cluster.run(*(word.format(lease) for word in words), check=False)

        def refuse_mode_changes():
            pick([cluster.emulator.refuse_mode_change, cluster.emulator.fake_mode_change])(node, 0)
            end_a_lease("scancel", "{}")
            for_a_while(nullcontext(), lambda: cluster.emulator.heal(node))

        faults = {
            "lease cancelled": lambda: end_a_lease("scancel", "{}"),
            "lease timed out": lambda: end_a_lease("scontrol", "update", "JobId={}", "EndTime=now"),
            "mode change fails": refuse_mode_changes,
            "daemon killed": self.restart_daemon,
            "ledger deleted": lambda: (ledger.unlink(missing_ok=True), self.restart_daemon()),
            "ledger corrupt": lambda: (ledger.write_bytes(b"x" * 9000), self.restart_daemon()),
            "slurmctld hung": lambda: for_a_while(frozen(cluster, "slurmctld.pid")),
            "slurmd hung": lambda: for_a_while(frozen(cluster, f"slurmd-{node}.pid")),
            "Slurm restarted": lambda: control.restart_slurm(cluster.layout),
            "Slurm reconfigured": lambda: scontrol("reconfigure"),
            "gate deleted": lambda: scontrol("delete", "ReservationName=slurm-miso"),
            "spool gone": lambda: for_a_while(spool_gone(cluster)),
            "driver fails": lambda: cluster.emulator.fail(node, pick(DRIVER_CALLS), pick([0, 19, 999]), times=2),
            "driver is slow": lambda: cluster.emulator.fail(node, pick(DRIVER_CALLS), None, times=1, delay_ms=4000),
            "job suspended": lambda: for_a_while(scontrol("suspend", job), lambda: scontrol("resume", job)),
            "job held": lambda: for_a_while(scontrol("hold", job), lambda: scontrol("release", job)),
        }
        name = pick(list(faults))
        self.faults[name] += 1
        print(time.strftime("%X"), name, node, job, flush=True)
        faults[name]()

    def story_of(self, job):
        explained = self.cluster.run("slurm-miso", "explain", job.id, check=False).stdout
        return f"this job has not ended after {STALLED_S} s:\n{job}\n{explained}\n{self.cluster.log(job.id)}"

    def run(self, count):
        self.restart_daemon()
        next_fault_s, first_seen_s = time.monotonic(), {}
        while (jobs := self.slurm.jobs()) or len(self.names) < count:
            for job in jobs:
                age_s = time.monotonic() - first_seen_s.setdefault(job.id, time.monotonic())
                assert age_s < STALLED_S, self.story_of(job)
            with suppress(MisoError):
                self.push_on(jobs, count)
            if jobs and time.monotonic() > next_fault_s:
                self.whole_jobs.append(self.cluster.submit(MODES, "--time=1", gres="gpu:1"))
                self.break_something(jobs)
                next_fault_s = time.monotonic() + self.random.expovariate(1 / FAULT_EVERY_S)
            time.sleep(0.5)

    def judge(self):
        cluster = self.cluster
        listed = cluster.run("squeue", "-h", "-t", "all", "-O", "JobID:|,State:|,RestartCnt:").stdout.split()
        states = {job: state for job, state, _ in (line.split("|") for line in listed)}
        lost = [job for job in self.names if states.get(job) != "COMPLETED"]
        steps = {job: [number for number, _ in steps_of(cluster.directory, name)] for job, name in self.names.items()}
        spoilt = [job for job, numbers in steps.items() if numbers != list(range(len(numbers)))]
        resizes = sum(len(self.sizes_had(job)) - 1 for job in self.names)
        print(f"{len(self.names)} jobs, {resizes} resizes, {self.faults.total()} faults: {dict(self.faults)}")
        print(f"jobs lost: {lost}; jobs with a step lost or repeated: {spoilt}")
        harmed = [
            it
            for it in self.whole_jobs
            if cluster.ended(it) != "COMPLETED" or cluster.log(it).strip() != OUT_OF_MIG_MODE
        ]
        print(f"{len(leases(cluster, 'all'))} leases; {len(self.whole_jobs)} whole-GPU jobs, harmed: {harmed}")
        for job in [*lost, *spoilt, *harmed][:5]:
            print(f"--- job {job}, {states.get(job)}\n{cluster.log(job)}")
        for node in ("n1", "n2"):
            cluster.emulator.heal(node)
            cluster.run("slurm-miso", "node", "sync", f"--node={node}")
        wait_for(lambda: not leases(cluster))
        cluster.assert_clean()
        assert not any(any(cluster.emulator.mig_mode(node, 0)) for node in ("n1", "n2"))
        print("no node is drained, no slice or lease is left, and the pool's GPUs are out of MIG mode")
        return bool(lost or spoilt or harmed)


def main(count=300, seed=0):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        layout = stack.enter_context(control.running(Shape(nodes=2, gpus=2, daemon=False, pool=True, dedicated=1)))
        soak = Soak(Cluster(layout, directory), seed)
        print(f"logs, while it runs: {layout.logs} and {directory}", flush=True)
        stack.callback(lambda: soak.daemon.kill())
        soak.run(count)
        return soak.judge()


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
