"""Plain PyTorch. Change the line of the outer loop:

for epoch, loader in epochs(10, loader, model, optimizer):
    for batch in loader:
        ...
"""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from slurm_miso.job._resume import startup, training
from slurm_miso.job._resume.torch_loop import Loop

startup.observe()


def epochs(count: int | range, loader: Iterable[Any], *parts: Any, **named_parts: Any) -> Iterator[tuple[int, Any]]:
    """Yields each epoch's number and a stand-in for the loader. A resumed job goes on at the batch where it saved.

    `count` is the number of epochs, or the range that the loop was over.
    A part is anything with `state_dict` and `load_state_dict`, or a dict. Whatever else the loop changes is found and
    saved too. If some of it cannot be saved, the job is pinned and its log says what to change.
    """
    checked = _checked([*parts, *named_parts.values()])
    begun = training.begin()
    if not begun:
        return ((epoch, loader) for epoch in _numbers(count))
    return Loop(begun, loader, checked, _numbers(count)).over_epochs()


def steps(count: int | range, *parts: Any, **named_parts: Any) -> Iterator[int]:
    """As `range(count)`, for a loop that has no loader."""
    checked = _checked([*parts, *named_parts.values()])
    begun = training.begin()
    return Loop(begun, _numbers(count), checked, range(1)).over_steps() if begun else iter(_numbers(count))


def _numbers(count: int | range) -> range:
    return count if isinstance(count, range) else range(count)


def _checked(parts: list[Any]) -> list[Any]:
    parts = [part for part in parts if part is not None]
    for part in parts:
        if not isinstance(part, dict) and not hasattr(part, "load_state_dict"):
            raise TypeError(f"slurm-miso cannot save a {type(part).__name__}: it has no state_dict. Put it in a dict.")
    if not parts:
        raise TypeError("name what slurm-miso is to save, as in epochs(10, loader, model, optimizer)")
    return parts
