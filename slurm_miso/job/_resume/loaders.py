"""A position in a pass over a data loader. A resumed run shuffles as that pass did, and skips the batches it used."""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any, Callable, Iterable, Iterator, Sequence

from slurm_miso.job._resume import digest, randomness, worker_probe
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.pytorch import DataLoader, torch
from slurm_miso.job._resume.snapshot import ObjectSnapshot

_AT_ITER = -1
_CHEAP_S = 0.1
_LARGEST_SHARE_OF_A_PASS = 0.02
_MOST_CHILDREN_IN_FORMAT_2 = 64


class LoaderPosition:
    """The adapter calls `begin_pass` just before `iter(loader)`, and `fetch` for each batch."""

    def __init__(
        self,
        loaders: Sequence[object],
        *,
        looks_ahead: bool = False,
        skips: Callable[[object, Any], bool] = lambda owner, key: False,
    ) -> None:
        """`looks_ahead` says that a fetch also loads the batch after it, which may draw random numbers.

        `skips` is as for the training's snapshot, since a data set may refer to the trainer.
        """
        self._loaders, self._looks_ahead = loaders, looks_ahead
        self._obstacle = ""
        self._snapshot = self._snapshot_in_format_2 = ObjectSnapshot({})
        with self._noting_obstacle():
            self._snapshot = ObjectSnapshot(
                {"loaders": list(loaders)},
                skips=lambda owner, key: _is_only_for_optimizing(owner, key) or skips(owner, key),
                follows_globals=True,
            )
        self._lasting_obstacle = self._obstacle
        lengths = [length_of(loader) for loader in loaders]
        self._restarts_every = [length for length in lengths if length] if len(loaders) > 1 else []
        self.fetched = 0
        self._pass: dict[str, Any] = {}
        self._latest: dict[int, Any] = {}
        self._first_batch_in_format_2: str | None = None
        self._began_s = self._cost_s = 0.0
        self._is_wanted = self._is_from_format_2 = False
        self._new_pass()
        self._pass["state"] = self._snapshot.no_changes()

    @contextlib.contextmanager
    def _noting_obstacle(self) -> Iterator[None]:
        try:
            yield
        except NotResumable as error:
            self._obstacle = str(error)
        except Exception as error:  # we look into arbitrary objects, and must not be what ends the program
            self._obstacle = f"its loader could not be examined ({type(error).__name__}; use job.steps)"

    def _new_pass(self) -> None:
        self.fetched, self._latest, self._obstacle = 0, {}, self._lasting_obstacle
        self._pass = {"random": {_AT_ITER: randomness.current()}, "warm": list(map(has_live_workers, self._loaders))}

    def begin_pass(self) -> None:
        """Notes the state of the samplers and the data, unless that is slow beside a pass and no save waits for it."""
        self._new_pass()
        last_pass_s = time.monotonic() - self._began_s
        if self._is_wanted or self._cost_s <= max(_CHEAP_S, _LARGEST_SHARE_OF_A_PASS * last_pass_s):
            self._is_wanted, before_s = False, time.thread_time()
            with self._noting_obstacle():
                self._pass["state"] = self._snapshot.changes(recreated=set(map(id, self._loaders)), copies=True)
            self._cost_s = time.thread_time() - before_s
        self._began_s = time.monotonic()

    def is_ready(self) -> bool:
        """Whether this pass can be saved. If it cannot, the next one can."""
        self._is_wanted = not ("state" in self._pass or self._obstacle)
        return not self._is_wanted

    def fetch(self, get: Callable[[], Any]) -> Any:
        # A sampler shuffles at its first batch, and the shorter of two loaders shuffles each time it starts again.
        if self.fetched == 0 or any(self.fetched % length == 0 for length in self._restarts_every):
            self._pass["random"][self.fetched] = randomness.current()
        elif self._looks_ahead:
            self._latest = {self.fetched: randomness.current()}
        batch = get()
        if self.fetched == 0:
            with self._noting_obstacle():
                self._pass["batch"] = digest.of_batch(batch)
                if self._is_from_format_2:
                    self._first_batch_in_format_2 = digest.of_batch_in_format_2(batch)
        self.fetched += 1
        return batch

    def counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For a framework that draws the batches itself."""
        return map(self.fetch, itertools.repeat(batches.__next__))

    def bookmark(self) -> dict[str, Any]:
        if self._obstacle:
            raise NotResumable(self._obstacle)
        return {
            **self._pass,
            "random": {**self._pass["random"], **self._latest},
            "fetched": self.fetched,
            "changed_places": self._snapshot.changed_places(),
        }

    def expect(self, bookmark: dict[str, Any]) -> None:
        """Call this before anything changes what the loaders use, which `replay` must then undo."""
        if "changed_places" in bookmark:
            self._snapshot.keep_copies(set(bookmark["changed_places"]) - self._snapshot.places_in(bookmark["state"]))
        elif "state" in bookmark:
            self._is_from_format_2 = True
            roots = {"loaders": list(self._loaders)}
            self._snapshot_in_format_2 = ObjectSnapshot(roots, most_children=_MOST_CHILDREN_IN_FORMAT_2)
            self._snapshot_in_format_2.keep_copies()

    def replay(self, bookmark: dict[str, Any], start: Callable[[], object] | None, get: Callable[[], Any]) -> bool:
        """Calls `start`, which is to make the iterator, and skips. Returns whether the data is the same as before."""
        states = bookmark["random"]
        snapshot = self._snapshot_in_format_2 if self._is_from_format_2 else self._snapshot
        if start:
            for loader, was_warm in zip(self._loaders, bookmark.get("warm", ())):
                set_workers(loader, live=was_warm)
            if "state" in bookmark:
                snapshot.restore(bookmark["state"])
            self._is_wanted = True
            randomness.restore(states[_AT_ITER], self._loaders[0])
            self.begin_pass()
            start()
        snapshot.drop_copies()
        for number in range(bookmark["fetched"]):
            if number in states:
                randomness.restore(states[number])
            try:
                self.fetch(get)
            except StopIteration:
                return False
        if self._is_from_format_2:
            self._is_from_format_2 = False
            return bookmark.get("first_batch") in (None, self._first_batch_in_format_2)
        return bookmark.get("batch") in (None, self._pass.get("batch"))


def _is_only_for_optimizing(owner: object, key: str) -> bool:
    """No loader reads these, and a copy for each pass would take much of the GPU's memory."""
    kind = type(owner)
    is_gradient = key == "grad" and issubclass(kind, torch.Tensor)
    return is_gradient or (key == "state" and issubclass(kind, torch.optim.Optimizer))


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
        worker_probe.check(loader)
