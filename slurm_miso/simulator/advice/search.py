"""Replays the same stretches under every arrangement, and searches for the best split and the best static layout."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import get_args

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.policies.baselines.fixed import cut
from slurm_miso.simulator.advice.arrangements import AMPLE, CAUTIOUS, HOPEFUL, Arrangement, Run, replay
from slurm_miso.simulator.advice.site import SiteWorkload, gpus_taken
from slurm_miso.simulator.advice.stretches import Stretch
from slurm_miso.simulator.cases import Result
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.whole_site.description import Resizable, SiteFigures, figures_of
from slurm_miso.simulator.whole_site.node_size import gpus_held
from slurm_miso.simulator.whole_site.node_use import NOTHING
from slurm_miso.simulator.workload import OTHER_LOADS

RESIZABLE: tuple[Resizable, ...] = get_args(Resizable)
TODAY, ROUTED = Arrangement("today"), Arrangement("routed")
# Sizes of a split, as multiples of the share of the work that could use slices.
_FIRST_SPLITS, _NEXT_STEP = (0.8, 1.2, 1.6), 0.2
SHORT_WAIT = 0.05  # of the mean completion time
_FEW_JOBS = 500  # in all runs together; they take less time than starting workers

TrackRuns = Callable[[Iterable[Result | None], int, str], Iterable[Result | None]]


@dataclass(frozen=True)
class Outcome:
    arrangement: Arrangement
    results: Sequence[Result]  # one for each stretch

    @cached_property
    def figures(self) -> SiteFigures:
        """Of all stretches together. The GPU-hours are those of the jobs that count."""
        jobs = [job for result in self.results for job in result.jobs]
        return figures_of(jobs, sum(result.gpu_seconds for result in self.results))

    @property
    def has_queue(self) -> bool:
        return self.figures.mean_wait_s >= SHORT_WAIT * self.figures.mean_jct_s


@dataclass(frozen=True)
class Findings:
    today: Outcome
    routed: Outcome | None = None  # it and the rest are missing if no job could use a slice
    pools: dict[Resizable, Outcome] = field(default_factory=dict)
    splits: dict[Resizable, Outcome] = field(default_factory=dict)  # also empty if one job needs every GPU
    splits_tried: Sequence[Outcome] = ()
    variants: Sequence[Outcome] = ()  # routing, and the pool with half resizable, under other assumptions
    static: Sequence[Outcome] = ()  # GPUs set apart, and the best static layout

    @property
    def main(self) -> list[Outcome]:
        return [it for it in (self.today, self.routed, self.splits.get("half"), self.pools.get("half")) if it]

    def with_ample_nodes(self, outcome: Outcome) -> Outcome | None:
        wanted = replace(outcome.arrangement, variant=AMPLE)
        return next((it for it in self.variants if it.arrangement == wanted), None)

    def baseline(self, outcome: Outcome) -> Outcome:
        """Today on the same nodes, so that a gain from more CPUs is not put down to slices."""
        ample = self.with_ample_nodes(self.today)
        return ample if ample and outcome.arrangement.variant == AMPLE else self.today


@dataclass(frozen=True)
class Search:
    site: SiteWorkload
    setup: Setup
    stretches: Sequence[Stretch]
    track: TrackRuns = lambda results, *_: results
    wants_plots: bool = False

    def compare(self, *, with_static: bool = False) -> Findings:
        [today] = self.replay([TODAY], "Replaying today")
        if all(self.site.whole_gpu_reason(job) for it in self.stretches for job in it.scored):
            return Findings(today)
        pools, variants = {it: Arrangement("pool", it) for it in RESIZABLE}, []
        if today.has_queue and not self.site.names_curves:
            variants += [replace(it, variant=name) for it in (ROUTED, pools["half"]) for name in (CAUTIOUS, HOPEFUL)]
        if today.has_queue and self.site.node_size != NOTHING:
            variants += [replace(it, variant=AMPLE) for it in (TODAY, ROUTED, pools["half"])]
        wanted = [ROUTED, *pools.values(), *variants]
        found = dict(zip(wanted, self.replay(wanted, "Replaying routing and one pool"), strict=True))
        splits, tried = self._search_splits()
        return Findings(
            today=today,
            routed=found[ROUTED],
            pools={share: found[it] for share, it in pools.items()},
            splits=splits,
            splits_tried=tried,
            variants=[found[it] for it in variants],
            static=self._search_layouts() if with_static else (),
        )

    def plotted_stretch(self, found: Findings) -> int:
        """The one in which jobs wait longest today."""
        waits_s = [it.figures["mean_wait_s"] for it in found.today.results]
        return waits_s.index(max(waits_s))

    def jct_by_load(self, found: Findings) -> dict[Arrangement, list[tuple[float, float]]]:
        """Repeats the plotted stretch at a lower and a higher rate of arrivals."""
        at = self.plotted_stretch(found)
        points = {it.arrangement: [(1.0, it.results[at].figures["mean_jct_s"])] for it in found.main}
        wanted = [replace(it, load=load) for it in points for load in OTHER_LOADS]
        alone = replace(self, stretches=[self.stretches[at]], wants_plots=False)
        for it in alone.replay(wanted, "Trying other loads, for the report"):
            points[replace(it.arrangement, load=1.0)].append((it.arrangement.load, it.figures.mean_jct_s))
        return points

    def _search_splits(self) -> tuple[dict[Resizable, Outcome], list[Outcome]]:
        """The size is chosen with half of the jobs resizable."""
        first = [Arrangement("split", "half", size) for size in self._split_sizes(_FIRST_SPLITS)]
        tried = self.replay(first, "Replaying fixed splits")
        if not tried:
            return {}, []
        if len(self.stretches) == 1:  # on several, a second round would take long and add less than they differ by
            factor = _best(tried).arrangement.dedicated / self._proportional_split
            sizes = self._split_sizes([factor - _NEXT_STEP, factor + _NEXT_STEP])
            nearby = [Arrangement("split", "half", size) for size in sizes]
            tried += self.replay([it for it in nearby if it not in first], "Replaying splits near the best")
        half = _best(tried)
        others = [replace(half.arrangement, resizable="none"), replace(half.arrangement, resizable="all")]
        none, every = self.replay(others, "Replaying the best split")
        return {"none": none, "half": half, "all": every}, sorted(tried, key=lambda it: it.arrangement.dedicated)

    def _search_layouts(self) -> list[Outcome]:
        """Tries every layout on the middle size, and the best of them on the other sizes."""
        sizes, model = self._split_sizes(_FIRST_SPLITS), self.site.model
        if not sizes:
            return []
        apart = self.replay([Arrangement("apart", dedicated=size) for size in sizes], "Replaying GPUs set apart")
        if self.site.gpus > 1 and sizes == [self.site.gpus]:
            sizes.insert(0, self.site.gpus - 1)  # for the jobs that are too large for a layout's slices
        middle = sizes.pop((len(sizes) - 1) // 2)
        cuts = layouts(model, [it.compute for it in model.profiles[:-1]])
        static = self.replay([Arrangement("static", dedicated=middle, layout=it) for it in cuts], "Replaying layouts")
        if static:
            resized = [replace(_best(static).arrangement, dedicated=size) for size in sizes]
            static += self.replay(resized, "Replaying the best layout")
        return [_best(it) for it in (apart, static) if it]

    @cached_property
    def _proportional_split(self) -> float:
        """Work that is left after a stretch's last arrival delays no job of it."""
        on_slices = total = 0.0
        for stretch in self.stretches:
            jobs = [*stretch.warm_up, *stretch.scored]
            span_s = max(1.0, jobs[-1].submit_s - jobs[0].submit_s)
            for job in jobs:
                work = gpus_held(job) * min(job.duration_s, span_s)
                total += work
                if not self.site.whole_gpu_reason(job):
                    on_slices += work
        return self.site.gpus * on_slices / total

    def _split_sizes(self, factors: Iterable[float]) -> list[int]:
        """Each leaves enough whole GPUs for the largest job of the history."""
        site = self.site
        whole = [gpus_taken(job.gpus, site.gpus_per_node) for job in site.history if site.whole_gpu_reason(job)]
        if not whole:  # a GPU that is left to Slurm would stay idle
            return [site.gpus]
        most = site.gpus - max(whole)
        return sorted({min(most, max(1, round(self._proportional_split * it))) for it in factors} - {0})

    def replay(self, arrangements: Sequence[Arrangement], title: str) -> list[Outcome]:
        """Leaves out an arrangement in which some job could not run."""
        site, count = replace(self.site, history=()), len(self.stretches)
        runs = [Run(site, self.setup, own, it, self.wants_plots) for it in arrangements for own in self.stretches]
        if not runs:
            return []
        is_quick = sum(len(it.stretch.warm_up) + len(it.stretch.scored) for it in runs) < _FEW_JOBS
        results = list(self.track(map(replay, runs) if is_quick else on_all_cores(replay, runs), len(runs), title))
        outcomes = []
        for number, arrangement in enumerate(arrangements):
            own = [it for it in results[number * count : (number + 1) * count] if it]
            if len(own) == count:
                outcomes.append(Outcome(arrangement, own))
        return outcomes


def _best(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=lambda it: (round(it.figures.mean_jct_s, 3), it.arrangement.dedicated))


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
