"""What every model of the queue needs: a job's rank, its smallest size, its time limit, and when slots are free.

The policies, the daemon's claims and the start estimates all take these from here, so that they agree.
"""

import math
from collections.abc import Callable, Collection, Iterable

from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.pool import WholeGpuJob
from slurm_miso.model.snapshot import Floor, Job
from slurm_miso.policies.speed.similar_jobs import SLOWDOWN_MARGIN


def rank_from(qos_depth: int, tier: int, priority: int) -> tuple[int, int, int]:
    """A key that sorts jobs as Slurm does: by QOS preemption, then by the partition's tier, then by priority."""
    return qos_depth, -tier, -priority


def rank(job: Job | WholeGpuJob) -> tuple[int, int, int]:
    """Jobs that tie stay in the snapshot's order, which is that of submission."""
    return rank_from(job.qos_depth, job.tier, job.priority)


def rank_and_age(job: Job | WholeGpuJob) -> tuple[int, int, int, float]:
    """For comparing jobs that are not in one list."""
    return *rank_from(job.qos_depth, job.tier, job.priority), job.submitted_s


class OfferedSizes:
    """The sizes that a policy cuts on each model. Most jobs have the same floor, so answers are kept."""

    def __init__(self, models: Iterable[GpuModel], sizes_on: Callable[[GpuModel], Collection[int]]) -> None:
        self._sizes = {model: sizes_on(model) for model in dict.fromkeys(models)}
        self._smallest: dict[Floor, dict[GpuModel, Profile]] = {}

    def smallest(self, floor: Floor) -> dict[GpuModel, Profile]:
        """The smallest offered profile that meets the floor, on each model that has one."""
        found = self._smallest.get(floor)
        if found is None:
            found = self._smallest[floor] = {}
            for model, sizes in self._sizes.items():
                fitting = (it for it in model.profiles if it.compute in sizes and floor.admits(model, it))
                if profile := next(fitting, None):
                    found[model] = profile
        return found

    def least_compute(self, floor: Floor) -> int:
        """0 if no offered size meets the floor."""
        return min((profile.compute for profile in self.smallest(floor).values()), default=0)

    def least_share(self, floor: Floor) -> float:
        """Of a GPU's multiprocessors."""
        return min((model.share(profile) for model, profile in self.smallest(floor).items()), default=1.0)


def worst_speed(share: float) -> float:
    """The speed that a job is sure of on this share of a GPU, relative to the whole. Its limit is stretched by it."""
    return share / SLOWDOWN_MARGIN


def least_share_within(whole_gpu_s: float, most_s: float) -> float:
    """The share on which a time on a whole GPU is stretched to `most_s`. It may be more than 1."""
    return whole_gpu_s * SLOWDOWN_MARGIN / most_s


def run_limit_s(job: Job, share: float) -> float:
    """The time limit that the job would get on this share of a GPU, before rounding. Infinite if the job has none."""
    if job.limit_s is None:
        return math.inf
    stretch = SLOWDOWN_MARGIN / share if job.limit_stretches and share < 1 else 1.0
    limit_s = job.limit_s * stretch
    return limit_s + job.restart_cost_s if job.started else limit_s


def whole_minutes_s(seconds: float) -> int:
    """Slurm rounds a time limit up to whole minutes."""
    return 60 * math.ceil(seconds / 60)


class SlotTimeline:
    """When each slot of one GPU is free, if every job on it uses its whole limit."""

    def __init__(self, model: GpuModel, free_s: float, blocked: int = 0) -> None:
        self._free_s, self._blocked = [free_s] * model.whole.slots, blocked

    def hold(self, profile: Profile, start: int, until_s: float) -> None:
        for slot in range(start, start + profile.slots):
            self._free_s[slot] = max(self._free_s[slot], until_s)

    def earliest(self, profile: Profile) -> tuple[float, int] | None:
        """When the profile first fits, and at which slot. None if it would always lie on blocked slots."""
        starts = (start for start in profile.starts if not profile.mask(start) & self._blocked)
        return min(((max(self._free_s[start : start + profile.slots]), start) for start in starts), default=None)
