"""Slices kept for urgent jobs, which movable jobs use meanwhile. After DeepBoot (Chen et al., TPDS 2023).

Urgent jobs are the interactive ones, and those of `urgent_partitions`. Up to the kept total they go before all
others. They wait for as long as the job in their way takes to save, and longer if it fails to or moves are paused.
"""

from functools import lru_cache

from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Job, Snapshot

Gpus = tuple[tuple[GpuId, GpuModel], ...]


def kept_slices(gpus: Gpus, sizes: tuple[int, ...]) -> list[tuple[GpuId, int]]:
    """The GPU and slots of each kept slice that fits. They fill the last GPU from its end, the same in every plan."""
    kept: list[tuple[GpuId, int]] = []
    for size in sorted(sizes, reverse=True):
        taken = _by_gpu(kept)
        options = (
            (gpu_id, profile.mask(start))
            for gpu_id, model in reversed(gpus)
            for profile in model.profiles
            if profile.compute == size
            for start in reversed(profile.starts)
        )
        if found := next((it for it in options if not it[1] & taken.get(it[0], 0)), None):
            kept.append(found)
    return kept


@lru_cache(maxsize=4)
def kept_slots(gpus: Gpus, sizes: tuple[int, ...]) -> dict[GpuId, int]:
    return _by_gpu(kept_slices(gpus, sizes))


def _by_gpu(slices: list[tuple[GpuId, int]]) -> dict[GpuId, int]:
    slots: dict[GpuId, int] = {}
    for gpu_id, mask in slices:
        slots[gpu_id] = slots.get(gpu_id, 0) | mask
    return slots


def may_use_kept_slots(job: Job, rules: Rules) -> bool:
    return job.urgent or (job.resizable and job.restarts + 1 < rules.max_restarts)


def entitled_rows(snapshot: Snapshot, rules: Rules) -> list[int]:
    """The rows of the waiting urgent jobs that fit in the kept total, after the urgent jobs that already run."""
    models = {gpu.model for gpu in snapshot.gpus}
    urgent = [(row, job) for row, job in enumerate(snapshot.jobs) if job.urgent]
    left, rows = sum(rules.kept_sizes), []
    for row, job in sorted(urgent, key=lambda it: not it[1].place):
        compute = min((least.compute for model in models if (least := job.floor.smallest(model))), default=left + 1)
        if job.place or compute <= left:
            left -= compute
            if not job.place:
                rows.append(row)
    return rows
