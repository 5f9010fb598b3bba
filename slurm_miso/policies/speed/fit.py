"""Which slice would hold a job, judged by its peak memory and by how busy it kept a whole GPU."""

from functools import lru_cache

from slurm_miso import catalogue
from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.messages import memory_needed_mib
from slurm_miso.model.watched import WatchedRun


def worst_slowdown(use: float, sm_share: float) -> float:
    """Assumes that every kernel filled the GPU. Most do not, so the job will usually be faster than this."""
    return 1 - use + use / sm_share


def least_sm_share(use: float, max_slowdown: float) -> float:
    """The smallest share of a GPU on which `worst_slowdown` stays within `max_slowdown`."""
    return use / (max_slowdown - 1 + use) if use else 0.0


def smallest_fit(model: GpuModel, peak_mib: int, use: float, max_slowdown: float) -> Profile:
    """The whole GPU if no slice will do."""
    memory_mib, share = memory_needed_mib(peak_mib, False), least_sm_share(use, max_slowdown)
    return next((it for it in model.profiles if it.memory_mib >= memory_mib and model.share(it) >= share), model.whole)


def fraction_taken(model: GpuModel, profile: Profile) -> float:
    """A 3g slice has three of seven compute slices, but takes half of the memory, so only two fit on a GPU."""
    return max(profile.compute / model.whole.compute, profile.slots / model.whole.slots)


def model_of(run: WatchedRun) -> GpuModel | None:
    """None if the run was on a slice already, or on a card that cannot be cut."""
    return _likely_model(run.gpu, run.memory_mib) if run.supports_mig and not run.profile else None


_likely_model = lru_cache(maxsize=64)(catalogue.likely_model)
