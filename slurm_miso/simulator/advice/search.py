"""Searches for the best number of GPUs to hand over, and for the best static partition."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.policies.fixed import cut
from slurm_miso.simulator.advice.site import SiteWorkload, gpus_held
from slurm_miso.simulator.advice.trials import ADAPTIVE, STATIC, Replay, ReplayResult, Scenario, run_trial
from slurm_miso.simulator.assumptions import Assumptions, assume
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.workload import OTHER_LOADS

CAUTIOUS = Scenario("cautious", Assumptions("steep", "half"), checkpointing=0.1)
MIDDLE = Scenario("middle", Assumptions("mixed", "half"), checkpointing=0.5)
HOPEFUL = Scenario("hopeful", Assumptions("flat", "curve"), checkpointing=1.0)
_POOL_FACTORS = (0.6, 1.0, 1.5)  # of the small jobs' share of the cluster

Tried = tuple[Replay, ReplayResult]
Watch = Callable[[Iterable[ReplayResult | None], int, str], Iterable[ReplayResult | None]]


@dataclass(frozen=True)
class SearchResults:
    today: Tried
    static: Tried | None = None
    sizes: Sequence[Tried] = ()  # slurm-miso in the middle scenario, on each number of GPUs
    scenarios: Sequence[Tried] = ()  # slurm-miso on the best number: cautious, middle, hopeful
    split_only: Tried | None = None  # GPUs set apart for the same jobs, but not cut

    @property
    def middle(self) -> Tried | None:
        return self.scenarios[1] if self.scenarios else None


def search(site: SiteWorkload, setup: Setup, watch: Watch) -> SearchResults:
    base = Replay(replace(site, history=()), setup, MIDDLE)
    [today] = _tried([base], watch, "as today")
    counts = _pool_sizes(site)
    sizes = _tried([replace(base, policy=ADAPTIVE, handed=count) for count in counts], watch, "GPUs to hand over")
    if not sizes:
        return SearchResults(today)
    middle = _best(sizes)
    others = [replace(middle[0], scenario=CAUTIOUS), replace(middle[0], scenario=HOPEFUL)]
    cautious, hopeful = _tried(others, watch, "other assumptions")
    split_only = _best(_tried([replace(base, handed=count) for count in counts], watch, "set apart, not cut"))
    static = [replace(base, policy=STATIC, handed=n, layout=layout) for layout in _useful_layouts(base) for n in counts]
    statics = _tried(static, watch, "static partitions")
    return SearchResults(today, _best(statics) if statics else None, sizes, [cautious, middle, hopeful], split_only)


def at_other_loads(chosen: Sequence[Tried], watch: Watch) -> list[list[Tried]]:
    """Each trial with its arrivals spread out and pressed together, in order of load."""
    more = iter(_tried([replace(it, load=load) for it, _ in chosen for load in OTHER_LOADS], watch, "other loads"))
    return [sorted([own, *(next(more) for _ in OTHER_LOADS)], key=lambda it: it[0].load) for own in chosen]


def _tried(trials: Sequence[Replay], watch: Watch, title: str) -> list[Tried]:
    findings = watch(on_all_cores(run_trial, trials), len(trials), title)
    return [(trial, finding) for trial, finding in zip(trials, findings, strict=True) if finding]


def _best(tried: Sequence[Tried]) -> Tried:
    return min(tried, key=lambda it: (round(it[1].mean_jct_s, 3), it[0].handed))


def _pool_sizes(site: SiteWorkload) -> list[int]:
    """Around the small jobs' share of the work, leaving enough for the largest of the other jobs."""
    horizon_s = max(1.0, site.replayed[-1].submit_s)  # what a job does after the last arrival delays no newcomer
    work = {True: 0.0, False: 0.0}
    for job in site.replayed:
        work[not site.why_whole(job)] += gpus_held(job) * min(job.duration_s, horizon_s)
    most = site.gpus - max((job.gpus for job in site.replayed if site.why_whole(job)), default=0)
    if not work[True] or not most:
        return []
    fair = site.gpus * work[True] / sum(work.values())
    return sorted({min(most, max(1, round(fair * factor))) for factor in _POOL_FACTORS})


def layouts(model: GpuModel, sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """Every way to cut a GPU into these compute sizes that leaves room for no more of them."""

    def fits(layout: tuple[int, ...]) -> bool:
        try:
            return sum(layout) <= model.whole.compute and bool(cut(model, layout))
        except MisoError:
            return False

    falling = sorted(sizes, reverse=True)
    counts = range(2, model.whole.compute + 1)
    valid = [it for count in counts for it in combinations_with_replacement(falling, count) if fits(it)]
    return [it for it in valid if not any(tuple(sorted((*it, size), reverse=True)) in valid for size in sizes)]


def _useful_layouts(base: Replay) -> list[tuple[int, ...]]:
    """Those in which each slice fits some job."""
    site, model = base.site, base.site.model
    small = [job for job in site.replayed if not site.why_whole(job)]
    curves = assume(small, base.setup.curves, model, base.scenario.assumptions, base.setup.seed)[1].values()
    return layouts(model, [it.compute for it in model.profiles[:-1] if any(c.floor.admits(model, it) for c in curves)])


Findings = SearchResults  # its name in release 0.1.0
