"""Chooses the stretches of a history that are replayed, and sets the scene for each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from slurm_miso.simulator.advice.site import SiteWorkload, gpu_seconds
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site import Site, simulate_site
from slurm_miso.simulator.whole_site.inputs import limit_s, on_site
from slurm_miso.simulator.workload import Workload

STRETCHES = 5
# A plan takes longer on a larger cluster, so the jobs of a stretch fall as the GPUs rise, within these bounds.
_JOBS_TIMES_GPUS, _FEWEST_JOBS, _MOST_JOBS = 512_000, 500, 1000
_WHOLE_UP_TO = 7  # stretches; with their warm-up, five take as long
_LEAD_IN = 0.25  # of a stretch's jobs
_WATCHED_OF_A_KIND = 16
# In overload the queue grows without end, and would make a stretch as slow to replay as the whole history.
LONGEST_QUEUE = 3000


@dataclass(frozen=True)
class Stretch:
    scored: Sequence[TraceRecord]  # the jobs that the figures cover
    warm_up: Sequence[TraceRecord] = ()  # those that run or wait as it begins, and then some that come first
    watched: Sequence[TraceRecord] = ()  # earlier jobs of the same kinds, which routing has seen
    origin_s: float = 0.0  # the time in the history from which these jobs count
    is_queue_cut: bool = False


class _Today(NamedTuple):
    starts_s: Sequence[float]  # of each job of the history
    gpus: Mapping[str, int]  # by job id, the number of one of its GPUs


class _Block(NamedTuple):
    """Consecutive jobs, with their means today. Blocks sort from the quietest to the busiest."""

    wait_s: float
    load: float
    duration_s: float
    first: int


def stretch_length(gpus: int) -> int:
    return min(max(_JOBS_TIMES_GPUS // gpus, _FEWEST_JOBS), _MOST_JOBS)


def sample(site: SiteWorkload) -> list[Stretch]:
    """All of a short history. Of a long one, a typical stretch from each fifth, from the quietest to the busiest."""
    length = stretch_length(site.gpus)
    if len(site.history) <= _WHOLE_UP_TO * length:
        return [Stretch(site.history)]
    today = _today(site)
    ranked = [it for it in _by_busyness(site.history, today.starts_s, length) if it.first]  # the first has no warm-up
    fifths = (ranked[at * len(ranked) // STRETCHES : (at + 1) * len(ranked) // STRETCHES] for at in range(STRETCHES))
    firsts = [_most_typical(fifth).first for fifth in fifths]
    return [_warmed_up(site.history, today, first, length) for first in sorted(firsts)]


def one_stretch(site: SiteWorkload, length: int, busyness: float) -> Stretch:
    """`busyness` is 0 for the quietest stretch, and 1 for the busiest."""
    if len(site.history) <= length:
        return Stretch(site.history)
    today = _today(site)
    ranked = _by_busyness(site.history, today.starts_s, length)
    first = ranked[round(busyness * (len(ranked) - 1))].first
    return _warmed_up(site.history, today, first, length)


def _today(site: SiteWorkload) -> _Today:
    """Whole GPUs need no planner, so all of a history is quick to replay. Recorded waits include holds as well."""
    if any(job.slice for job in site.history):
        return _Today([job.start_s for job in site.history], {})
    plain = Site(Setup(site.model, site.gpus), "backfill", gpus_per_node=site.gpus_per_node, node_size=site.node_size)
    run = simulate_site(*on_site(plain, Workload(site.path, site.history)))
    return _Today([job.start_s for job in run.jobs], {it.job_id: it.place.gpu for it in run.segments})


def _by_busyness(jobs: Sequence[TraceRecord], starts_s: Sequence[float], length: int) -> list[_Block]:
    blocks = []
    for first in range(0, len(jobs) - length + 1, length):
        own = jobs[first : first + length]
        block = _Block(
            wait_s=fmean(starts_s[at] - job.submit_s for at, job in enumerate(own, first)),
            load=sum(map(gpu_seconds, own)) / max(1.0, own[-1].submit_s - own[0].submit_s),
            duration_s=fmean(job.duration_s for job in own),
            first=first,
        )
        blocks.append(block)
    return sorted(blocks)


def _most_typical(blocks: Sequence[_Block]) -> _Block:
    wait_s, duration_s = fmean(it.wait_s for it in blocks), fmean(it.duration_s for it in blocks)
    return min(blocks, key=lambda it: abs(it.wait_s - wait_s) + abs(it.duration_s - duration_s))


def _warmed_up(jobs: Sequence[TraceRecord], today: _Today, first: int, length: int) -> Stretch:
    """The jobs that were running come at 0 s, and those that waited at 1 s, so that each finds its GPUs again."""
    lead = max(0, first - int(_LEAD_IN * length))
    now_s = jobs[lead].submit_s
    origin_s = now_s - 2
    running, waiting, ended = [], [], []
    for job, start_s in zip(jobs[:lead], today.starts_s, strict=False):
        if start_s > now_s:
            waiting.append(structs.replace(job, submit_s=1.0))
        elif start_s + job.duration_s > now_s:
            ran_s = origin_s - start_s
            left_s, allowed_s = job.duration_s - ran_s, max(job.duration_s, limit_s(job)) - ran_s
            running.append(structs.replace(job, submit_s=0.0, duration_s=left_s, limit_s=allowed_s))
        else:
            ended.append(job)
    # In this order they keep their neighbours, which decide when a whole node comes free.
    running.sort(key=lambda job: (today.gpus.get(job.id, 0), -job.gpus, job.node))
    arriving = [structs.replace(job, submit_s=job.submit_s - origin_s) for job in jobs[lead : first + length]]
    warm_up = [*running, *waiting[-LONGEST_QUEUE:], *arriving[: first - lead]]
    watched = _latest_of_their_kinds(ended, [*warm_up, *arriving])
    return Stretch(arriving[first - lead :], warm_up, watched, origin_s, len(waiting) > LONGEST_QUEUE)


def _latest_of_their_kinds(earlier: Sequence[TraceRecord], jobs: Sequence[TraceRecord]) -> list[TraceRecord]:
    wanted = Counter(dict.fromkeys((job.kind for job in jobs if job.kind), _WATCHED_OF_A_KIND))
    latest = []
    for job in reversed(earlier):
        if wanted[job.kind] > 0:
            wanted[job.kind] -= 1
            latest.append(job)
    return latest[::-1]
