import random

from slurm_miso.simulator.published.choice import system_named
from slurm_miso.simulator.published.running import SystemRun
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.traces.clusters import cluster_of
from slurm_miso.simulator.traces.records import TraceRecord


def records(*jobs):
    """From (submit, GPUs, duration), and perhaps a workload."""
    return [
        TraceRecord(str(number), submit_s, duration_s, gpus, gpus * duration_s, *workload)
        for number, (submit_s, gpus, duration_s, *workload) in enumerate(jobs)
    ]


def random_jobs(seed, count=60, sizes=(1, 1, 1, 2, 4, 8)):
    """Long enough to be demoted, and on a coarse grid so that events coincide."""
    draw = random.Random(seed)
    submits = sorted(draw.randrange(0, 400 * count, 50) for _ in range(count))
    return [(at_s, draw.choice(sizes), 50 * round(10 ** draw.uniform(0, 2.4))) for at_s in submits]


def run(policy, jobs, gpus, **settings):
    return SystemRun(system_named(policy), SystemSettings(cluster_of(gpus), **settings), jobs)


def ends(done):
    return [job.end_s for job in done.log.jobs]
