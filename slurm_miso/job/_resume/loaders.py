"""A position in a pass over a data loader. A resumed run shuffles as that pass did, and skips the batches it used."""

from __future__ import annotations

import itertools
import random
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch.utils.data import DataLoader, IterableDataset

from slurm_miso.job._resume import randomness
from slurm_miso.job._resume.digest import digest
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.snapshot import ObjectSnapshot

_AT_ITER = -1


class LoaderPosition:
    """The adapter calls `begin_pass` just before `iter(loader)`, and `fetch` for each batch."""

    def __init__(self, loaders: Sequence[object], *, looks_ahead: bool = False) -> None:
        """`looks_ahead` says that a fetch also loads the batch after it, which may draw random numbers."""
        self._loaders, self._looks_ahead = loaders, looks_ahead
        # This is read in each epoch, so it leaves the data out: it is for samplers, generators and counters.
        self._snapshot = ObjectSnapshot({"loaders": list(loaders)}, most_children=64, most_elements=1 << 20)
        self._snapshot.keep_copies()
        lengths = [length_of(loader) for loader in loaders]
        self._restarts_every = [length for length in lengths if length] if len(loaders) > 1 else []
        self.fetched = 0
        self._pass: dict[str, Any] = {}
        self._latest: dict[int, Any] = {}
        self.begin_pass()

    def begin_pass(self) -> None:
        self.fetched, self._latest = 0, {}
        self._pass = {"random": {_AT_ITER: randomness.current()}, "warm": list(map(has_live_workers, self._loaders))}
        try:
            content, tensors = self._snapshot.changes(recreated=set(map(id, self._loaders)))
            self._pass["state"] = content, [tensor.clone() for tensor in tensors]
        except NotResumable as error:
            self._pass["obstacle"] = str(error)

    def fetch(self, get: Callable[[], Any]) -> Any:
        # A sampler shuffles at its first batch, and the shorter of two loaders shuffles each time it starts again.
        if self.fetched == 0 or any(self.fetched % length == 0 for length in self._restarts_every):
            self._pass["random"][self.fetched] = randomness.current()
        elif self._looks_ahead:
            self._latest = {self.fetched: randomness.current()}
        batch = get()
        if self.fetched == 0:
            self._pass["first_batch"] = digest(batch)
        self.fetched += 1
        return batch

    def counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For a framework that draws the batches itself."""
        return map(self.fetch, itertools.repeat(batches.__next__))

    def bookmark(self) -> dict[str, Any]:
        if "obstacle" in self._pass:
            raise NotResumable(self._pass["obstacle"])
        return {**self._pass, "random": {**self._pass["random"], **self._latest}, "fetched": self.fetched}

    def replay(self, bookmark: dict[str, Any], start: Callable[[], object] | None, get: Callable[[], Any]) -> bool:
        """Calls `start`, which is to make the iterator, and skips. Returns whether the data is the same as before."""
        states = bookmark["random"]
        if start:
            for loader, was_warm in zip(self._loaders, bookmark.get("warm", ())):
                set_workers(loader, live=was_warm)
            if "state" in bookmark:
                self._snapshot.restore(bookmark["state"])
            randomness.restore(states[_AT_ITER], self._loaders[0])
            self.begin_pass()
            start()
        for number in range(bookmark["fetched"]):
            if number in states:
                randomness.restore(states[number])
            try:
                self.fetch(get)
            except StopIteration:
                return False
        return bookmark.get("first_batch") in (None, self._pass.get("first_batch"))


def bookmark_of_format_1(old: dict[str, Any]) -> dict[str, Any]:
    return {"fetched": old["used"], "random": {_AT_ITER: old["at_start"]}}


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _data_loader(loader: Any) -> Any:
    is_wrapped = type(loader).__module__ == "accelerate.data_loader"
    return vars(loader).get("base_dataloader", loader) if is_wrapped else loader


def has_live_workers(loader: object) -> bool:
    loader = _data_loader(loader)
    return issubclass(type(loader), DataLoader) and loader.persistent_workers and loader._iterator is not None


def set_workers(loader: object, *, live: bool) -> None:
    """Starting persistent workers takes a random number, which later passes do not take."""
    if live and not has_live_workers(loader):
        iter(_data_loader(loader))
    elif not live and has_live_workers(loader):
        _data_loader(loader)._iterator = None


def check_workers(loaders: Iterable[Any]) -> None:
    """Persistent workers carry their random state from one epoch to the next, where no checkpoint reaches it."""
    for loader in map(_data_loader, filter(has_live_workers, loaders)):
        probe = DataLoader(_RandomnessProbe(loader), batch_size=None, num_workers=1, generator=torch.Generator())
        if next(iter(probe)):
            raise NotResumable(
                "a DataLoader's persistent workers draw random numbers, and their state cannot be saved "
                "(set persistent_workers=False)"
            )


class _RandomnessProbe(IterableDataset):
    """Loads one sample in a worker of its own, so that the program's data set is left as it is."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._has_batches = loader.batch_sampler is not None

    def __iter__(self) -> Iterator[bool]:
        def state() -> str:
            return digest([torch.get_rng_state(), hash(random.getstate()), randomness.current()["numpy"]])

        before, dataset = state(), self._dataset
        snapshot = ObjectSnapshot(
            {"dataset": dataset, "collate": self._collate}, most_children=64, most_elements=1 << 20
        )
        generators = snapshot.checksums()
        sample = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
        self._collate([sample] if self._has_batches else sample)
        after = ObjectSnapshot({"dataset": dataset, "collate": self._collate}, most_children=64, most_elements=1 << 20)
        yield state() != before or any(after.checksums().get(name, it) != it for name, it in generators.items())
