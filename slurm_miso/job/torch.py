"""Plain PyTorch. Change the outer loop's line, and name all that has state:

for epoch, loader in epochs(10, loader, model, optimizer, scheduler):
    for batch in loader:
        ...
"""

from __future__ import annotations

import builtins
import operator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Iterable, Iterator

import torch

from slurm_miso import job
from slurm_miso.job import _adapter


def epochs(count: int, loader: Iterable[Any], *parts: Any, **named_parts: Any) -> Iterator[tuple[int, Any]]:
    """Yields each epoch's number and a stand-in for the loader. A resumed job goes on at the batch where it saved.

    A part is anything with `state_dict` and `load_state_dict`, or a plain dict for counters of your own.
    """
    state = _checked([*parts, *named_parts.values()])
    directory = _adapter.claim_checkpoints()
    if not directory:
        return ((epoch, loader) for epoch in range(count))
    return _Training(directory / "torch.pt", loader, state).epochs(count)


def steps(count: int, *parts: Any, **named_parts: Any) -> Iterator[int]:
    """As `range(count)`, for a loop that has no loader."""
    _, loader = next(epochs(1, range(count), *parts, **named_parts))
    numbers: Iterator[int] = iter(loader)
    return numbers


def _checked(parts: list[Any]) -> list[Any]:
    parts = [part for part in parts if part is not None]
    for part in parts:
        if not isinstance(part, dict) and not hasattr(part, "load_state_dict"):
            raise TypeError(f"slurm-miso cannot save a {type(part).__name__}: it has no state_dict. Put it in a dict.")
    if not parts:
        raise TypeError("name what slurm-miso is to save, as in epochs(10, loader, model, optimizer)")
    return parts


class _Training:
    def __init__(self, path: Path, loader: Iterable[Any], parts: list[Any]) -> None:
        self._path, self._loader, self._parts = path, loader, parts
        self._length = operator.length_hint(loader, -1)
        self._has_worked = False
        self._done = 0

    def _load(self) -> Any:
        """The file is our own, in a private directory, so it may hold any object."""
        saved = torch.load(self._path, map_location="cpu", weights_only=False)
        for part, state in zip(self._parts, saved["parts"]):
            part.update(state) if isinstance(part, dict) else part.load_state_dict(state)
        for parameter, gradient in zip(self._parameters(), saved["gradients"][_adapter.rank()]):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        return {"epoch": saved["epoch"], "done": saved["done"], **saved["bookmarks"][_adapter.rank()]}

    def _parameters(self) -> list[Any]:
        return [it for part in self._parts if isinstance(part, torch.nn.Module) for it in part.parameters()]

    def _save(self, epoch: int, bookmark: dict[str, Any]) -> None:
        saved = {
            "epoch": epoch,
            "done": self._done,
            "parts": [dict(part) if isinstance(part, dict) else part.state_dict() for part in self._parts],
            # A loop that accumulates gradients may be half way through a step.
            "gradients": _adapter.from_each_rank([parameter.grad for parameter in self._parameters()]),
            "bookmarks": _adapter.from_each_rank(bookmark),
        }
        if _adapter.rank() == 0:
            with job.atomic_path(self._path) as draft:
                torch.save(saved, draft)

    def epochs(self, count: int) -> Iterator[tuple[int, Any]]:
        resumed = self._load() if self._path.exists() else None
        self._done = resumed["done"] if resumed else 0
        job.begin(self._done, count * self._length if self._length > 0 else None, ranks=_adapter.ranks())
        for epoch in range(resumed["epoch"] if resumed else 0, count):
            with ExitStack() as until_first_batch:
                batches = _Pass(self._loader, self._batches(epoch, resumed, until_first_batch))
                if resumed and resumed["used"]:
                    until_first_batch.enter_context(_enumerating_from(resumed["used"], batches))
                yield epoch, batches
            resumed = None

    def _batches(self, epoch: int, resumed: dict[str, Any] | None, until_first_batch: ExitStack) -> Iterator[Any]:
        until_first_batch.close()
        if resumed:
            self._load()  # again, since the lines between the two loops have now run twice for this epoch
        replayed = _adapter.Replayed(self._loader, resumed)
        used = resumed["used"] if resumed else 0

        def save_if_asked() -> None:
            if self._has_worked and used != self._length and _adapter.on_any_rank(job.save_requested()):
                _adapter.save_together(lambda: self._save(epoch, replayed.bookmark(used)))

        save_if_asked()
        for batch in replayed:
            yield batch
            used, self._done, self._has_worked = used + 1, self._done + 1, True
            job.advance()
            save_if_asked()


class _Pass(_adapter.Replayed):
    """The epoch's first pass over the loader is the training. Any later one is the loader's own."""

    def __init__(self, loader: Iterable[Any], training: Iterator[Any]) -> None:
        super().__init__(loader)
        self._passes = [training]

    def __iter__(self) -> Iterator[Any]:
        return self._passes.pop() if self._passes else iter(self._loader)


@contextmanager
def _enumerating_from(used: int, batches: _Pass) -> Iterator[None]:
    """Loops step the optimizer by `i` of `enumerate(loader)`, which must go on from where it was, and not from 0.

    An iterable cannot tell `enumerate` that, so for the moment in which the resumed loop is entered, it is replaced.
    """
    plain = builtins.enumerate

    def resumed(iterable: Iterable[Any], start: int = 0) -> Any:
        is_ours = iterable is batches or getattr(iterable, "iterable", None) is batches  # the second is tqdm's
        return plain(iterable, start + used * is_ours)

    vars(builtins)["enumerate"] = resumed
    try:
        yield
    finally:
        vars(builtins)["enumerate"] = plain
