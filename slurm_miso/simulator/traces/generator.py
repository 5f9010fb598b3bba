"""MISO's workload generator: its 100 measured jobs, shuffled, with whole-second Poisson gaps."""

import numpy as np

from slurm_miso import assets
from slurm_miso.simulator.traces.jobs import TraceJob
from slurm_miso.tables.rows import read_rows


def generate(
    count: int, mean_gap_s: float, seed: int, *, flat: bool = False, fillers: int = 0, subset: bool = False
) -> list[TraceJob]:
    """Unless `flat` is set, the first third of the jobs arrives twice as fast.

    The first `fillers` jobs arrive at time 0, to occupy the GPUs.
    """
    table = list(read_rows(assets.DATA / "miso/jobs.csv", ["duration_s", "workload"]))
    random = np.random.default_rng(seed)
    entries = random.permutation(len(table)) if subset else np.arange(len(table))
    chosen = random.permutation(np.resize(entries, count))
    means = np.full(count, float(mean_gap_s))
    means[: 0 if flat else count // 3 + 1] /= 2
    arrivals = random.poisson(means).cumsum().astype(float)
    if fillers:
        arrivals[fillers:] += mean_gap_s - arrivals[fillers : fillers + 1]
        arrivals[:fillers] = 0
    return [
        TraceJob(str(number), float(at_s), table[entry].number("duration_s"), table[entry].text("workload"))
        for number, (at_s, entry) in enumerate(zip(arrivals, chosen, strict=True))
    ]
