"""What the framework adapters share: the checkpoint's place, random state, and agreement between ranks."""

from __future__ import annotations

import os
import random
import sys
from itertools import islice
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

import torch
import torch.distributed as distributed

from slurm_miso import job


def claim_checkpoints() -> Path | None:
    """None outside a MIG job, and for any training after a program's first, which must not load the first's."""
    if "SLURM_MISO_RUN_ID" not in os.environ:
        return None
    names = ("SLURM_MISO_RUN", "SLURM_MISO_SOCKET", "TORCHELASTIC_RESTART_COUNT", "RANK", "LOCAL_RANK")
    directory = job.checkpoint_dir()
    try:
        (directory / "-".join([".claimed", *(os.environ.get(name, "") for name in names)])).touch(exist_ok=False)
    except FileExistsError:
        job.pin("it trains a second model (give each its own `slurm-miso run --stage`)")
        return None
    return directory


def ranks() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if ranks() > 1 else 0


def on_any_rank(flag: bool) -> bool:
    """Every rank must call this at the same step."""
    if ranks() == 1:
        return flag
    votes = torch.tensor(int(flag), device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    distributed.all_reduce(votes)
    return bool(votes.item())


def from_each_rank(value: Any) -> list[Any]:
    values = [value] * ranks()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def save_together(save: Callable[[], object]) -> None:
    """All ranks exit, or, if the save fails on any, all train on."""

    def checked() -> None:
        try:
            save()
        except Exception:
            on_any_rank(True)
            raise
        if on_any_rank(False):
            raise RuntimeError("another rank could not save")

    job.save_and_exit(checked)


def random_state(loader: object = None) -> dict[str, Any]:
    numpy, generator = sys.modules.get("numpy"), getattr(loader, "generator", None)
    return {
        "python": random.getstate(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "numpy": numpy and numpy.random.get_state(),
        "loader": generator.get_state() if isinstance(generator, torch.Generator) else None,
    }


def set_random_state(state: dict[str, Any], loader: Any = None) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"])
    if state["numpy"]:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if state["loader"] is not None:
        loader.generator.set_state(state["loader"])


class Replayed:
    """A loader that can go on from the middle of a pass: it shuffles as it did then, and skips what was used."""

    def __init__(self, loader: Iterable[Any], bookmark: dict[str, Any] | None = None) -> None:
        self._loader, self._bookmark = loader, bookmark
        self._at_start: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        bookmark, self._bookmark = self._bookmark, None
        if bookmark:
            set_random_state(bookmark["at_start"], self._loader)
        self._at_start = random_state(self._loader)
        batches = iter(self._loader)
        if bookmark and bookmark["used"]:
            for _ in islice(batches, bookmark["used"]):
                pass
            set_random_state(bookmark["now"], self._loader)
        yield from batches

    def bookmark(self, used: int) -> dict[str, Any]:
        now = random_state(self._loader)
        return {"used": used, "at_start": self._at_start if used else now, "now": now}
