"""A loop over a list of work. It is saved between two items, as a training is between two batches."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any, Collection, Iterator

from slurm_miso.job._resume import digest, training
from slurm_miso.job._resume.torch_loop import Loop


def over(work: Collection[Any]) -> Iterator[Any]:
    begun = training.begin()
    return WorkList(begun, work).over_steps() if begun else iter(work)


class WorkList(Loop):
    _PLAIN_FORM = "for item in job.items(...)"

    def __init__(self, begun: training.Training, work: Collection[Any]) -> None:
        super().__init__(begun, work, [], range(1))
        # A loader shows its items only by loading them. Its data and its first batch are compared as in a training.
        is_in_memory = type(work).__module__ == "builtins" and not isinstance(work, range)
        content = digest.of_batch([str(it) if isinstance(it, PurePath) else it for it in work]) if is_in_memory else ""
        self._identity = work if isinstance(work, range) else (len(work), content)

    @property
    def _numbers(self) -> Any:
        return self._identity

    def _count_as_the_first_run_did(self, saved: dict[str, Any]) -> None:
        if saved["numbers"] != self._identity:
            self._training.stop("its list of work does not have the first run's items in the first run's order")

    def enter(self) -> None:
        super().enter()
        training.Training.is_inside_an_item = True

    def finish(self) -> None:
        training.Training.is_inside_an_item = False
        super().finish()
