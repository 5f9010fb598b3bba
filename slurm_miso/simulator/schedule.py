"""The schedule of a replay in a form that both event loops share, and its reduction to data for plots."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from slurm_miso.policies.speed.curve import Vector
from slurm_miso.simulator.engine import Segment
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.published.loop import ANYWHERE, Log
from slurm_miso.simulator.results import JobTimes
from slurm_miso.simulator.traces.clusters import ClusterSpec

_POINTS, _MAX_BARS = 400, 1500
FIRST_GPUS, _SITE_GPUS_SHOWN, _WHOLE_GPUS_SHOWN = range(8), 16, 32
_WIDTHS = ((1, "1 GPU"), (2, "2 GPUs"), (4, "3-4 GPUs"), (8, "5-8 GPUs"), (np.inf, "9+ GPUs"))
RESTART = "restart"


class Bar(NamedTuple):
    """One rectangle of the timeline plot: a job on part of a GPU. GPU n spans n to n + 1 vertically."""

    start_s: float
    end_s: float
    bottom: float
    height: float
    kind: str  # the slice's size, the job's count of GPUs, or RESTART


@dataclass(frozen=True)
class Schedule:
    gpus: int
    job_times: list[JobTimes]
    held: list[tuple[float, float, float]]  # start time, end time, number of GPUs
    bars: list[Bar]


class PlotData(Struct, frozen=True):
    gpus: int
    jct_s: list[float]  # evenly spaced quantiles
    times_s: list[float]
    wanted_gpus: list[float]
    free_gpus: list[float]
    bars: list[Bar]


def schedule_on_slices(
    setup: Setup, jobs: list[JobTimes], segments: Sequence[Segment], lanes: Sequence[int]
) -> Schedule:
    """`lanes` are the GPUs that the timeline shows."""
    whole, held, bars = setup.model.whole, [], list[Bar]()
    widths = {job.job_id: _width_of(job.gpus) for job in jobs}
    for it in sorted(segments, key=lambda it: it.start_s):
        profile = setup.model.profile(it.place.profile) or whole
        held.append((it.start_s, it.end_s, profile.compute / whole.compute))
        if it.place.gpu not in lanes or len(bars) >= _MAX_BARS:
            continue
        if it.is_restart:
            kind = RESTART
        elif it.place.shared:
            kind = "MPS"
        else:
            kind = widths[it.job_id] if profile == whole else f"{profile.compute}g"
        bottom = lanes.index(it.place.gpu) + it.place.start / whole.slots
        bars.append(Bar(it.start_s, it.end_s, bottom, profile.slots / whole.slots, kind))
    return Schedule(setup.gpus, jobs, held, bars)


def busiest_gpus(segments: Sequence[Segment]) -> list[int]:
    """Those with the most changes. On a large site, the first ones hold only long jobs."""
    return sorted(gpu for gpu, _ in Counter(it.place.gpu for it in segments).most_common(_SITE_GPUS_SHOWN))


def _width_of(gpus: int) -> str:
    return next(name for most, name in _WIDTHS if gpus <= most)


def schedule_on_whole_gpus(log: Log, jobs: list[JobTimes], cluster: ClusterSpec) -> Schedule:
    held = [(it.start_s, it.end_s, float(len(it.placement.workers))) for it in log.segments]
    return Schedule(cluster.gpus, jobs, held, _lanes(log, cluster))


def _lanes(log: Log, cluster: ClusterSpec) -> list[Bar]:
    """A placement names only nodes, so each worker is drawn on the first GPU of its node that is free."""
    free_at_s, bars = [0.0] * min(cluster.gpus, _WHOLE_GPUS_SHOWN), list[Bar]()
    for it in sorted(log.segments, key=lambda it: it.start_s):
        if len(bars) >= _MAX_BARS:
            break
        gpus = len(it.placement.workers)
        kind = "inference" if it.job.record.is_inference else _width_of(gpus)
        for node in it.placement.workers:
            lanes = range(len(free_at_s))[0 if node == ANYWHERE else node * cluster.gpus_per_node :]
            lanes = lanes if node == ANYWHERE else lanes[: cluster.gpus_per_node]
            if (lane := next((lane for lane in lanes if free_at_s[lane] <= it.start_s), None)) is not None:
                free_at_s[lane] = it.end_s
                parts = (it.start_s, it.ready_s, RESTART), (it.ready_s, it.end_s, kind)
                bars += [Bar(from_s, to_s, lane, 1, name) for from_s, to_s, name in parts if to_s > from_s]
    return bars


def plot_data_of(schedule: Schedule, scored: Sequence[JobTimes]) -> PlotData:
    jct_s = np.sort([it.end_s - it.submit_s for it in scored])
    first_s = min(it.submit_s for it in schedule.job_times)
    last_s = max(chain((it.end_s for it in scored), [first_s + 1]))
    # Cut off the time axis, because a few long jobs that end late would compress the rest of the plot.
    last_s = min(
        last_s, max(first_s + 2 * (scored[-1].submit_s - first_s), float(np.median([it.end_s for it in scored])))
    )
    edges_s = np.linspace(first_s, max(last_s, first_s + 1), _POINTS + 1)
    wanted = [(it.submit_s, np.nan_to_num(it.end_s, nan=last_s), it.gpus) for it in schedule.job_times]
    return PlotData(
        gpus=schedule.gpus,
        jct_s=jct_s[np.linspace(0, len(jct_s) - 1, min(len(jct_s), _POINTS)).round().astype(int)].tolist(),
        times_s=edges_s[:-1].tolist(),
        wanted_gpus=_means(wanted, edges_s).tolist(),
        free_gpus=np.maximum(schedule.gpus - _means(schedule.held, edges_s), 0).tolist(),
        bars=[bar._replace(end_s=min(bar.end_s, last_s)) for bar in schedule.bars if bar.start_s < last_s],
    )


def _means(spans: Sequence[tuple[float, float, float]], edges_s: Vector) -> Vector:
    """For each interval between two edges, the time average of the total weight of the active spans."""
    starts_s, ends_s, weights = np.array(spans, float).reshape(-1, 3).T
    integrals = [float(weights @ (np.clip(at_s, starts_s, ends_s) - starts_s)) for at_s in edges_s]
    return np.asarray((np.diff(integrals) / np.diff(edges_s)).round(3))
