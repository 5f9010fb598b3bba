"""PyTorch, as the other modules here import it. A list of work must also be saved where PyTorch is not installed."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

IS_INSTALLED = importlib.util.find_spec("torch") is not None


class _Absent(type):
    """Each name under it is a class that nothing belongs to, so a test for a tensor or a loader just says no."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, _Absent(name, (), {}))
        return getattr(cls, name)


if IS_INSTALLED or TYPE_CHECKING:
    import torch
else:
    torch = _Absent("torch", (), {})

DataLoader, Dataset = torch.utils.data.DataLoader, torch.utils.data.Dataset
IterableDataset = torch.utils.data.IterableDataset


def uses_cuda() -> bool:
    return IS_INSTALLED and bool(torch.cuda.is_initialized())


__all__ = ["IS_INSTALLED", "DataLoader", "Dataset", "IterableDataset", "torch", "uses_cuda"]
