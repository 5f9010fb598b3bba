"""DeepBoot's lending (Chen et al., TPDS 2023): room that is kept for urgent jobs serves others that can leave it."""

from functools import lru_cache

from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Job, Snapshot


@lru_cache(maxsize=4)
def kept_slots(gpus: tuple[tuple[GpuId, GpuModel], ...], sizes: tuple[int, ...]) -> dict[GpuId, int]:
    """From the last slots of the last GPU backward, and the same in every plan."""
    kept: dict[GpuId, int] = {}
    for size in sorted(sizes, reverse=True):
        options = (
            (gpu_id, profile.mask(start))
            for gpu_id, model in reversed(gpus)
            for profile in model.profiles
            if profile.compute == size
            for start in reversed(profile.starts)
        )
        if found := next((it for it in options if not it[1] & kept.get(it[0], 0)), None):
            kept[found[0]] = kept.get(found[0], 0) | found[1]
    return kept


def may_borrow(job: Job, rules: Rules) -> bool:
    return job.urgent or (job.resizable and job.restarts + 1 < rules.max_restarts)


def claimants(snapshot: Snapshot, rules: Rules) -> list[int]:
    """The rows of the waiting urgent jobs that fit in what other urgent jobs have left of the kept room."""
    models = {gpu.model for gpu in snapshot.gpus}
    urgent = [(row, job) for row, job in enumerate(snapshot.jobs) if job.urgent]
    left, rows = sum(rules.kept_sizes), []
    for row, job in sorted(urgent, key=lambda it: not it[1].place):
        compute = min((least.compute for model in models if (least := job.floor.smallest(model))), default=left + 1)
        if job.place or compute <= left:
            left -= compute
            rows += [] if job.place else [row]
    return rows
