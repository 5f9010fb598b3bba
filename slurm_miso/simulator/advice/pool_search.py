"""Compares today with one pool and with the best fixed split, when none, half or all one-GPU jobs can be resized."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

from slurm_miso.simulator.advice.arrangements import (
    Arrangement,
    ArrangementResult,
    Method,
    as_pool,
    as_today,
    run_arrangement,
)
from slurm_miso.simulator.advice.site import ReplayWindow, SiteWorkload, gpus_taken
from slurm_miso.simulator.assumptions import Assumptions
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.whole_site import SiteFigures
from slurm_miso.simulator.whole_site.description import Resizable
from slurm_miso.simulator.workload import OTHER_LOADS

RESIZABLE: tuple[Resizable, ...] = get_args(Resizable)
OTHER_ASSUMPTIONS = {"cautious": Assumptions("steep", "half"), "hopeful": Assumptions("flat", "curve")}
_FIRST_SPLITS = 5
# The planner's time grows with the jobs and with the GPUs. These bound their product.
_REPLAYED_SIZE, _PLOTTED_SIZE, _LEAST_COUNTED_GPUS = 16_000, 100_000, 32
_PLOTTED_JOBS, _PLOTTED_BUSYNESS = range(50, 1001), 0.75

TrackRuns = Callable[[Iterable[ArrangementResult], int, str], Iterable[ArrangementResult]]


class Compared(NamedTuple):
    case: Arrangement
    result: ArrangementResult

    @property
    def figures(self) -> SiteFigures:
        return self.result.figures


@dataclass(frozen=True)
class PoolComparison:
    today: Compared
    pools: dict[Resizable, Compared] = field(default_factory=dict)  # empty if no job could use a slice
    splits: dict[Resizable, Compared] = field(default_factory=dict)  # also empty if one job needs every GPU
    splits_tried: Sequence[Compared] = ()
    other_assumptions: dict[str, Compared] = field(default_factory=dict)  # the pool, with half resizable

    @property
    def main_runs(self) -> list[Compared]:
        return [self.today, *(runs["half"] for runs in (self.splits, self.pools) if runs)]


def quickest_sound_method(site: SiteWorkload) -> Method:
    return "replay" if len(site.replayed) * max(site.gpus, _LEAST_COUNTED_GPUS) <= _REPLAYED_SIZE else "estimate"


def compare_with_pool(site: SiteWorkload, setup: Setup, method: Method, track: TrackRuns) -> PoolComparison:
    """The search for the best split always uses estimates. `method` is for the runs that are reported."""
    pool = as_pool(site, setup)
    cases = [replace(as_today(site, pool), method=method)]
    verb = {"replay": "Replaying", "estimate": "Estimating"}[method]
    if not any(job.workload for job in pool.jobs):
        return PoolComparison(_run(cases, track, f"{verb} today")[0])
    varied = {} if site.has_curves_in(setup.curves) else OTHER_ASSUMPTIONS
    others = {name: as_pool(site, setup, it) for name, it in varied.items()}
    cases += [*map(pool.with_resizable, RESIZABLE), *others.values()]
    today, *runs = _run([replace(it, method=method) for it in cases], track, f"{verb} today and one pool")
    tried = _search_splits(pool, track)
    best = [_best(tried, it) for it in RESIZABLE if tried]
    if method == "replay":
        best = _run([replace(it.case, method=method) for it in best], track, "Replaying the best splits")
    return PoolComparison(
        today,
        dict(zip(RESIZABLE, runs, strict=False)),
        dict(zip(RESIZABLE, best, strict=False)),
        sorted(tried, key=lambda it: (RESIZABLE.index(it.case.site.resizable), it.case.site.dedicated)),
        dict(zip(others, runs[len(RESIZABLE) :], strict=True)),
    )


def _search_splits(pool: Arrangement, track: TrackRuns) -> list[Compared]:
    """Tries evenly spaced sizes with half of the jobs resizable, then closes in on the best for each share."""
    jobs = pool.with_resizable("none").jobs_as_run()
    whole = (gpus_taken(job.gpus, pool.site.gpus_per_node) for job in jobs if not job.workload)
    most = pool.site.setup.gpus - max(whole, default=0)
    if not most:
        return []
    if all(job.workload for job in jobs):  # a GPU that is left to Slurm would stay idle
        return _run([pool.split(most, it) for it in RESIZABLE], track, "Estimating fixed splits")
    most = min(most, _largest_sensible_split(pool))
    tried: dict[tuple[int, Resizable], Compared] = {}

    def attempt(number: int, wanted: Iterable[tuple[float, Resizable]]) -> None:
        sizes = dict.fromkeys((min(most, max(1, round(size))), resizable) for size, resizable in wanted)
        new = [it for it in sizes if it not in tried]
        title = f"Estimating fixed splits, round {number} of 3"
        tried.update(zip(new, _run([pool.split(*it) for it in new], track, title), strict=True))

    def best_size(resizable: Resizable) -> int:
        return _best(tried.values(), resizable).case.site.dedicated

    step = most / _FIRST_SPLITS
    attempt(1, ((step * (number + 1), "half") for number in range(_FIRST_SPLITS)))
    attempt(2, [(best_size("half") + side * max(1, step / 2), it) for it in RESIZABLE for side in (-1, 0, 1)])
    attempt(3, [(best_size(it) + side * max(1, step / 4), it) for it in RESIZABLE for side in (-1, 1)])
    return list(tried.values())


def _largest_sensible_split(pool: Arrangement) -> int:
    """Leaves the whole-GPU jobs what they use on average. In overload, slices get up to 1.5 times their share."""
    gpus, last_s = pool.site.setup.gpus, pool.jobs[-1].submit_s
    span_s, work_s = max(1.0, last_s - pool.jobs[0].submit_s), {True: 0.0, False: 0.0}
    for job in pool.jobs:
        work_s[bool(job.workload)] += job.gpus * min(job.duration_s, span_s)
    return math.ceil(max(gpus - work_s[False] / span_s, 1.5 * gpus * work_s[True] / sum(work_s.values())))


def _best(tried: Iterable[Compared], resizable: Resizable) -> Compared:
    own = (it for it in tried if it.case.site.resizable == resizable)
    return min(own, key=lambda it: (round(it.figures.mean_jct_s, 3), it.case.site.dedicated))


def main_runs_by_load(found: PoolComparison, track: TrackRuns) -> list[list[Compared]]:
    """Repeats each main run at a lower and a higher rate of arrivals. Each list is sorted by load."""
    cases = [replace(it.case, load=load) for it in found.main_runs for load in OTHER_LOADS]
    more = iter(_run(cases, track, "Trying other loads, for the report"))
    return [sorted([it, *(next(more) for _ in OTHER_LOADS)], key=lambda it: it.case.load) for it in found.main_runs]


def replays_to_plot(site: SiteWorkload, setup: Setup, found: PoolComparison, track: TrackRuns) -> list[Compared]:
    """An estimate has no schedule to draw, so a long history is shown by a replay of one busy stretch."""
    count = min(max(_PLOTTED_SIZE // site.gpus, _PLOTTED_JOBS[0]), _PLOTTED_JOBS[-1])
    stretch = site.stretch(ReplayWindow(count, _PLOTTED_BUSYNESS)) if len(site.scored) > count else site
    pool = as_pool(stretch, setup)
    cases = [as_today(stretch, pool)]
    cases += [pool.split(found.splits["half"].case.site.dedicated, "half")] if found.splits else []
    cases += [pool] if found.pools else []
    return _run([replace(it, method="replay", wants_plots=True) for it in cases], track, "Replaying, for the plots")


def _run(cases: Sequence[Arrangement], track: TrackRuns, title: str) -> list[Compared]:
    if not cases:
        return []
    is_quick = all(it.method == "estimate" and len(it.jobs) < 2000 for it in cases)  # than starting workers
    results = map(run_arrangement, cases) if is_quick else on_all_cores(run_arrangement, cases)
    return [Compared(*it) for it in zip(cases, track(results, len(cases), title), strict=True)]
