"""Searches for the best number of GPUs to give to slurm-miso, and for the best static partition."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.policies.baselines.fixed import cut
from slurm_miso.simulator.advice.site import SiteWorkload, gpus_held
from slurm_miso.simulator.advice.trials import ADAPTIVE, STATIC, Replay, ReplayResult, Scenario, run_replay
from slurm_miso.simulator.assumptions import Assumptions, assume
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.workload import OTHER_LOADS

CAUTIOUS = Scenario("cautious", Assumptions("steep", "half"), checkpointing=0.1)
MIDDLE = Scenario("middle", Assumptions("mixed", "half"), checkpointing=0.5)
HOPEFUL = Scenario("hopeful", Assumptions("flat", "curve"), checkpointing=1.0)
_POOL_FACTORS = (0.6, 1.0, 1.5)  # multiples of the share of the work that could use slices

Evaluated = tuple[Replay, ReplayResult]
ShowProgress = Callable[[Iterable[ReplayResult | None], int, str], Iterable[ReplayResult | None]]


@dataclass(frozen=True)
class SearchResults:
    today: Evaluated
    static: Evaluated | None = None
    sizes: Sequence[Evaluated] = ()  # slurm-miso in the middle scenario, on each number of GPUs
    scenarios: Sequence[Evaluated] = ()  # slurm-miso on the best number: cautious, middle, hopeful
    split_only: Evaluated | None = None  # the same jobs on a separate pool of whole GPUs

    @property
    def middle(self) -> Evaluated | None:
        return self.scenarios[1] if self.scenarios else None


def search(site: SiteWorkload, setup: Setup, show_progress: ShowProgress) -> SearchResults:
    base = Replay(replace(site, history=()), setup, MIDDLE)
    [today] = _evaluate([base], show_progress, "the cluster as it runs today")
    counts = _pool_sizes(site)
    sizes = _evaluate(
        [replace(base, policy=ADAPTIVE, mig_gpus=count) for count in counts],
        show_progress,
        "numbers of GPUs for slurm-miso",
    )
    if not sizes:
        return SearchResults(today)
    middle = _best(sizes)
    others = [replace(middle[0], scenario=CAUTIOUS), replace(middle[0], scenario=HOPEFUL)]
    cautious, hopeful = _evaluate(others, show_progress, "other assumptions")
    split_only = _best(
        _evaluate([replace(base, mig_gpus=count) for count in counts], show_progress, "a separate pool of whole GPUs")
    )
    static = [
        replace(base, policy=STATIC, mig_gpus=n, layout=layout) for layout in _useful_layouts(base) for n in counts
    ]
    statics = _evaluate(static, show_progress, "static partitions")
    return SearchResults(today, _best(statics) if statics else None, sizes, [cautious, middle, hopeful], split_only)


def at_other_loads(chosen: Sequence[Evaluated], show_progress: ShowProgress) -> list[list[Evaluated]]:
    """Repeats each replay at a lower and a higher arrival rate. Each returned list is sorted by load."""
    more = iter(
        _evaluate([replace(it, load=load) for it, _ in chosen for load in OTHER_LOADS], show_progress, "other loads")
    )
    return [sorted([own, *(next(more) for _ in OTHER_LOADS)], key=lambda it: it[0].load) for own in chosen]


def _evaluate(cases: Sequence[Replay], show_progress: ShowProgress, title: str) -> list[Evaluated]:
    results = show_progress(on_all_cores(run_replay, cases), len(cases), title)
    return [(case, result) for case, result in zip(cases, results, strict=True) if result]


def _best(evaluated: Sequence[Evaluated]) -> Evaluated:
    return min(evaluated, key=lambda it: (round(it[1].mean_jct_s, 3), it[0].mig_gpus))


def _pool_sizes(site: SiteWorkload) -> list[int]:
    """The numbers of MIG GPUs to try.

    They lie around the share of the work that could use slices, and leave enough whole GPUs for the largest other
    job.
    """
    horizon_s = max(1.0, site.replayed[-1].submit_s)  # work after the last arrival delays no new job
    work = {True: 0.0, False: 0.0}
    for job in site.replayed:
        work[not site.whole_gpu_reason(job)] += gpus_held(job) * min(job.duration_s, horizon_s)
    most = site.gpus - max((job.gpus for job in site.replayed if site.whole_gpu_reason(job)), default=0)
    if not work[True] or not most:
        return []
    proportional = site.gpus * work[True] / sum(work.values())
    return sorted({min(most, max(1, round(proportional * factor))) for factor in _POOL_FACTORS})


def layouts(model: GpuModel, sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """Every layout of a GPU from these compute sizes that has no room left for another of them."""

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
    """The layouts in which every slice is large enough for at least one job."""
    site, model = base.site, base.site.model
    small = [job for job in site.replayed if not site.whole_gpu_reason(job)]
    curves = assume(small, base.setup.curves, model, base.scenario.assumptions, base.setup.seed)[1].values()
    return layouts(model, [it.compute for it in model.profiles[:-1] if any(c.floor.admits(model, it) for c in curves)])
