"""Tiresias (Gu et al., NSDI 2019): event-driven, in whole seconds, with free preemption."""

from collections.abc import Callable

from slurm_miso.simulator.published.loop import Scheduler
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.published.tiresias.distribution import QUANTUM, distribution_of
from slurm_miso.simulator.published.tiresias.dlas import Dlas
from slurm_miso.simulator.published.tiresias.gandiva import Gandiva
from slurm_miso.simulator.published.tiresias.multi_dlas import MultiDlas
from slurm_miso.simulator.published.tiresias.schemes import PLACERS, Nodes
from slurm_miso.simulator.published.tiresias.simple import Demands, FirstCome, Rank, Ranked

SCHEMES = (*PLACERS, "gandiva")
_PROMOTIONS = {"05": 0.5, "1": 1, "2": 2, "4": 4, "8": 8, "10": 10, "100": 100, "1000": 1000}
_Maker = Callable[[SystemSettings, Nodes], Scheduler]


def _ranked(rank: Rank) -> _Maker:
    return lambda _, nodes: Ranked(nodes, rank)


def _shortest_expected(settings: SystemSettings, nodes: Nodes) -> Scheduler:
    known = distribution_of(settings.distribution)
    return Ranked(nodes, lambda job, now_s: known.mean_above(job.run_time_s(now_s)))


def _gittins(settings: SystemSettings, nodes: Nodes) -> Scheduler:
    known = distribution_of(settings.distribution)
    return Ranked(nodes, lambda job, now_s: -known.gittins_index(job.run_time_s(now_s) * job.gpus), QUANTUM)


def _dlas(*, by_gpus: bool = True, promotion: float = 0, gittins: bool = False) -> _Maker:
    return lambda settings, _: Dlas(
        settings.cluster.gpus,
        by_gpus=by_gpus,
        promotion=promotion,
        index=distribution_of(settings.distribution).gittins_index if gittins else None,
        exact=settings.exact_demotion,
    )


_PLACING: dict[str, _Maker] = {
    "fifo": lambda _, nodes: FirstCome(nodes, skips=False),
    "fjf": lambda _, nodes: FirstCome(nodes, skips=True),
    "lpjf": lambda _, nodes: FirstCome(nodes, skips=False),  # the longest waiting is the first come
    "sjf": _ranked(lambda job, _: job.gpus),
    "shortest": _ranked(lambda job, now_s: job.remaining_s(now_s)),
    "shortest-gpu": _ranked(lambda job, now_s: job.remaining_s(now_s) * job.gpus),
    "shortest-expected": _shortest_expected,
    "gittins": _gittins,
}
_IGNORING_THE_SCHEME: dict[str, _Maker] = {
    "dlas": _dlas(by_gpus=False),
    "dlas-gpu": _dlas(),
    **{f"dlas-gpu-{name}": _dlas(promotion=factor) for name, factor in _PROMOTIONS.items()},
    "dlas-gpu-gittins": _dlas(gittins=True),
    # Tiresias never applies the index in these four, and its reference figures depend on that.
    **{f"dlas-gpu-gittins-{factor}": _dlas(promotion=factor) for factor in (1, 2, 4, 8)},
    "dlas-gpu-pack": _dlas(),  # every model's share of GPU memory is 1, so no two jobs pack
    "multi-dlas-gpu": lambda settings, _: MultiDlas(settings.cluster.gpus, exact=settings.exact_demotion),
    "gandiva": lambda settings, _: Gandiva(settings.cluster),
    "gpu-demands": lambda *_: Demands(),
}
SCHEDULES = (*_PLACING, *_IGNORING_THE_SCHEME)


def scheme_in_use(schedule: str, scheme: str) -> str:
    return scheme if schedule in _PLACING else "gandiva" if schedule == "gandiva" else "count"


def make_scheduler(schedule: str, scheme: str, settings: SystemSettings) -> Scheduler:
    nodes = Nodes(settings.cluster, scheme if schedule in _PLACING else "count", settings.seed)
    return (_PLACING | _IGNORING_THE_SCHEME)[schedule](settings, nodes)
