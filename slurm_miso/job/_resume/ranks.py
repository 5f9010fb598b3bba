"""Agreement between the processes of a distributed training. Every rank must make each call at the same step."""

from __future__ import annotations

from typing import Any

from slurm_miso.job._resume.pytorch import IS_INSTALLED, torch

distributed = torch.distributed


def count() -> int:
    is_distributed = IS_INSTALLED and distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_distributed else 1


def own() -> int:
    return distributed.get_rank() if count() > 1 else 0


def on_any(flag: bool) -> bool:
    return bool(highest(int(flag)))


def highest(number: int) -> int:
    if count() == 1:
        return number
    votes = torch.tensor(number, device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    distributed.all_reduce(votes, distributed.ReduceOp.MAX)
    return int(votes.item())


def from_each(value: Any) -> list[Any]:
    values = [value] * count()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values
