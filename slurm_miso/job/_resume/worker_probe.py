"""Finds out whether a DataLoader's persistent workers have state, which no checkpoint reaches."""

from __future__ import annotations

import itertools
from typing import Any, Iterator

from slurm_miso.job._resume import randomness
from slurm_miso.job._resume.digest import digest
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.pytorch import DataLoader, IterableDataset, torch
from slurm_miso.job._resume.snapshot import ObjectSnapshot

_BATCHES = 3


def check(loader: Any) -> None:
    """Raises NotResumable."""
    context = loader.multiprocessing_context
    probe = DataLoader(
        _Probe(loader), None, num_workers=1, generator=torch.Generator(), multiprocessing_context=context
    )
    try:
        problem = next(iter(probe))
    except Exception as error:  # the worker could not be started, or has died
        problem = _cannot_tell(error)
    if problem:
        raise NotResumable(f"a DataLoader's persistent workers {problem} (set persistent_workers=False)")


def _cannot_tell(error: Exception) -> str:
    return f"may have state of their own, as a trial batch raised {type(error).__name__}"


class _Probe(IterableDataset):
    """Loads a few whole batches in a worker of its own, so that the program's data set is left as it is."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate, self._initialise = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._has_batches, self._batch_size = loader.batch_sampler is not None, loader.batch_size
        self._sampler = loader.batch_sampler if self._has_batches else loader.sampler

    def __iter__(self) -> Iterator[str]:
        try:
            yield self._problem()
        except Exception as error:  # the program's own code runs here
            yield _cannot_tell(error)

    def _problem(self) -> str:
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._dataset)  # it is frozen
        if self._initialise:
            self._initialise(0)
        indices = list(itertools.islice(self._sampler, _BATCHES))
        random_state, generators = digest(randomness.current()), self._snapshot().checksums()
        self._load(indices)
        after = self._snapshot()
        now = after.checksums()
        used = [name for name, it in generators.items() if now.get(name, it) != it and after.is_a_generator(name)]
        # The first loading may fill a cache or open a file. A second must change nothing.
        self._load(indices)
        if used or digest(randomness.current()) != random_state:
            return "draw random numbers, and their state cannot be saved"
        changed = next((name for name, _ in after.changed_values()), None)
        return f"change `{changed[-50:]}`, which cannot be saved" if changed else ""

    def _snapshot(self) -> ObjectSnapshot:
        return ObjectSnapshot({"dataset": self._dataset, "collate_fn": self._collate}, follows_globals=True)

    def _load(self, indices: list[Any]) -> None:
        dataset = self._dataset
        stream = iter(dataset) if isinstance(dataset, IterableDataset) else None
        for index in indices:
            if stream is not None:
                samples = list(itertools.islice(stream, self._batch_size or 1))
                if len(samples) == (self._batch_size or 1):
                    self._collate(samples if self._has_batches else samples[0])
            elif not self._has_batches:
                self._collate(dataset[index])
            elif getattr(dataset, "__getitems__", None):
                self._collate(dataset.__getitems__(index))
            else:
                self._collate([dataset[it] for it in index])
