"""Agreement between the processes of a distributed training. Every rank must make each call at the same step."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as distributed


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def own() -> int:
    return distributed.get_rank() if count() > 1 else 0


def on_any(flag: bool) -> bool:
    if count() == 1:
        return flag
    votes = torch.tensor(int(flag), device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    distributed.all_reduce(votes)
    return bool(votes.item())


def from_each(value: Any) -> list[Any]:
    values = [value] * count()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values
