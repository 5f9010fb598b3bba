"""A hand-written loop over epochs and batches, which can save between two batches or between two epochs.

To resume inside an epoch, the lines between the two `for` statements have to run a second time. So the state is
restored twice: before those lines, which may need it, and again after them, which undoes what they did.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
from types import FrameType
from typing import Any, Iterator

from slurm_miso import job
from slurm_miso.job._resume import first_values, frames, loaders, randomness, ranks, stand_in
from slurm_miso.job._resume.checkpoint import Checkpoint
from slurm_miso.job._resume.errors import NotResumable, say
from slurm_miso.job._resume.pytorch import torch
from slurm_miso.job._resume.training import Training


class Loop:
    _PLAIN_FORM = "for step in steps(...)"

    def __init__(self, training: Training, loader: Any, parts: list[Any], epochs: range) -> None:
        self._training, self._loader, self._parts, self._epochs = training, loader, parts, epochs
        self._path = training.directory / "torch.pt"
        self._length = loaders.length_of(loader)
        self._frames: list[FrameType] = []
        self._outer: Iterator[Any] | None = None
        self._epoch = self._done = self._passes = 0
        self._resuming: dict[str, Any] | None = None  # until the interrupted pass has been replayed
        self._epoch_start: frames.SideEffectWatch | None = None
        self._before_epoch: set[int] = set()
        self._made: dict[tuple[object, str], object] = {}
        self._made_an_epoch_ago: set[tuple[object, str]] = set()
        self._epochs_seen = 0
        self._waits_for_epoch_end = self._has_said_so = False

    def over_epochs(self) -> Iterator[tuple[int, Any]]:
        self._outer = self._each_epoch()
        return self._outer

    def over_steps(self) -> Iterator[int]:
        return _Pass(self, is_first=True, enters=True)

    def _each_epoch(self) -> Iterator[tuple[int, Any]]:
        self.enter()
        loader = stand_in.for_loader(self._loader, self._begin_pass)
        try:
            for self._epoch in range(self._epoch, len(self._epochs)):  # noqa: B020
                self._passes, self._waits_for_epoch_end = 0, False
                if self._training.is_asked_to_save() and self._may_save_between_epochs():
                    self._save(None)
                self._before_epoch = {id(value) for value in _variables(self._frames).values()}
                self._epoch_start = frames.SideEffectWatch()
                yield self._epochs[self._epoch], loader
                self._epoch_start.stop()
                if not self._passes and not self._resuming:  # the program has used another name for its loader
                    self._done += self._length or 1
                    self._training.has_worked = True
                    job.advance(self._length or 1)
                if self._resuming:
                    self._training.stop("it saved inside an epoch, and this run has not used that epoch's loader")
        finally:
            if self._epoch_start:
                self._epoch_start.stop()
            self._passes = -1
            self.finish()

    def enter(self) -> None:
        self._frames = frames.consumers()
        roots = {f"parts[{number}]": part for number, part in enumerate(self._parts)}
        trusted = [it for it in self._parts if not isinstance(it, (dict, torch.nn.Module, torch.optim.Optimizer))]
        variables = frames.program_variables(self._frames)
        self._training.watch({**variables, **roots, "loader": self._loader}, trusted=trusted)
        self._training.end_startup()
        saved = self._load()
        if saved and "format" in saved:
            self._count_as_the_first_run_did(saved)
        self.position = loaders.LoaderPosition([self._loader])
        if hasattr(type(self._loader), "__next__") and len(self._epochs) > 1:
            self._training.pin("its loader is an iterator, which cannot start an epoch again (pass the DataLoader)")
        if self._outer:
            self._outer_loop = frames.ForLoop(self._outer)
        else:
            atexit.register(self.finish)  # after a `break`
        resumed_from = self._path if saved else None
        if saved:
            self._epoch, self._done = saved["epoch"], saved["done"]
            if saved["bookmark"]:
                self.position.expect(saved["bookmark"])
            missing = self._restore(saved)
            if self._outer and "format" in saved:
                self._outer_loop.set_counts(saved["outer_counts"])
            if saved["bookmark"]:
                self._resuming = saved
            else:
                self._finish_resuming(saved, missing, has_same_data=True)
        total = len(self._epochs) * self._length if self._length else None
        job.begin(self._done, total, ranks=ranks.count(), resumed_from=resumed_from)

    @property
    def _numbers(self) -> Any:
        """What the program's `for` statement counts."""
        return self._epochs if self._outer else self._loader

    def _count_as_the_first_run_did(self, saved: dict[str, Any]) -> None:
        first, training = saved["numbers"], self._training
        if not first_values.restore_numbers(training.snapshot, saved["first_values"], training.startup.files):
            if first != self._numbers and job._is_same_job():
                training.stop(f"the loop is now over {self._numbers}, but it was over {first} when the program saved")
        elif self._outer:
            self._epochs = first
        else:
            self._loader, self._length = first, len(first)

    def finish(self) -> None:
        if self._frames:
            self._training.write_digest()
        self._frames = []

    def _load(self) -> dict[str, Any] | None:
        saved = self._training.load(self._path)
        if saved and "format" not in saved:
            old = saved["bookmarks"][ranks.own()]
            saved.update(bookmark=loaders.bookmark_of_format_1(old), random=old["now"])
        return saved

    def _restore(self, saved: dict[str, Any], calls: list[FrameType] | None = None) -> list[str]:
        missing = []
        if "format" in saved:
            missing = self._training.restore(saved, frames.variables_of(calls or [], "call"))
        checkpoint = self._training.checkpoint
        assert checkpoint
        if "format" not in saved:
            checkpoint.begin_again()
        for part, state in zip(self._parts, saved["parts"]):
            if state is not None:
                _load_state_dict(part, state, checkpoint)
        if "format" not in saved:
            modules = (part for part in self._parts if isinstance(part, torch.nn.Module))
            parameters = (parameter for module in modules for parameter in module.parameters())
            for parameter, gradient in zip(parameters, saved["gradients"][ranks.own()]):
                parameter.grad = None if gradient is None else checkpoint.adopt(gradient)
        return missing

    def _finish_resuming(self, saved: dict[str, Any], missing: list[str], *, has_same_data: bool) -> None:
        snapshot, problem = self._training.snapshot, ""
        if self._resuming and saved.get("format", 1) > 2 and (changed := snapshot.not_restored()):
            problem = f"the lines that start an epoch have changed `{snapshot.readable(changed[0])}` a second time"
        self._resuming = None
        self._training.finish_resuming(saved, missing, has_same_data=has_same_data, problem=problem)

    def _begin_pass(self) -> Iterator[Any]:
        if self._passes < 0:
            return iter(self._loader)  # type: ignore[no-any-return]
        self._passes += 1
        if self._epoch_start:
            self._epoch_start.stop()
        batches = _Pass(self, is_first=self._passes == 1)
        iterator: Any = stand_in.stand_in(batches.real, __next__=batches.__next__, __iter__=lambda: batches.handed_out)
        batches.handed_out = iterator
        return iterator  # type: ignore[no-any-return]

    def start_iterator(self, *, is_first: bool) -> Iterator[Any]:
        if not is_first:
            return iter(self._loader)  # type: ignore[no-any-return]
        if not self._resuming:
            self.position.begin_pass()
            return iter(self._loader)  # type: ignore[no-any-return]
        made: list[Iterator[Any]] = []
        self._has_same_data = self.position.replay(
            self._resuming["bookmark"], lambda: made.append(iter(self._loader)), lambda: next(made[0])
        )
        return made[0]

    def _calls(self) -> list[FrameType]:
        """The functions and generators that stand between the epoch's `for` statement and the batch's."""
        stack = frames.stack()
        return [it for it in stack[: stack.index(self._frames[-1])] if it not in self._frames]

    def _made_at_epoch_start(self, calls: list[FrameType]) -> dict[tuple[object, str], object]:
        """The variables that the lines between the two `for` statements have given a new object."""
        return {
            name: value
            for name, value in _variables([*calls, *self._frames]).items()
            if id(value) not in self._before_epoch and self._training.snapshot.is_new(value) and _is_small(value)
        }

    def _made_in_every_epoch(self) -> list[object]:
        return [value for name, value in self._made.items() if name in self._made_an_epoch_ago]

    def _may_save_between_epochs(self) -> bool:
        """One epoch does not show whether a leftover that cannot be saved is made again in the next."""
        is_unclear = self._epochs_seen == 1 and any(
            map(self._training.snapshot.would_lose_its_state, self._leftovers())
        )
        return not ranks.on_any(is_unclear)

    def _leftovers(self) -> list[object]:
        variables = _variables(self._frames)
        return [value for name, value in self._made.items() if variables.get(name) is value]

    def at_first_batch(self, batches: _Pass) -> None:
        if self._frames[-1] not in frames.stack():
            return  # another thread draws the batches
        calls = self._calls()
        batches.places = frames.places([*calls, *self._frames])
        if self._outer:
            self._made_an_epoch_ago, self._made = set(self._made), self._made_at_epoch_start(calls)
            self._epochs_seen += 1
        self._training.note_open_files()
        if saved := self._resuming:
            missing = self._restore(saved, calls)
            loop = frames.ForLoop(batches.handed_out)
            loop.set_counts(saved["counts"]) if "format" in saved else loop.advance_counts(self.position.fetched)
            if "format" in saved or self.position.fetched:
                randomness.restore(saved["random"], self._loader)
            self._finish_resuming(saved, missing, has_same_data=self._has_same_data)

    def after_batch(self, batches: _Pass) -> None:
        self._done += 1
        self._training.has_worked = True
        job.advance()
        # After the last batch, the end of the epoch is near and is the simpler place.
        may_save = batches.is_first and not self._waits_for_epoch_end and self.position.fetched != self._length
        if not (may_save and self._training.is_asked_to_save()):
            return
        if ranks.on_any(not self.position.is_ready()):
            self._waits_for_epoch_end = True
            return
        obstacle = self._obstacle_inside_epoch(batches)
        if not ranks.on_any(bool(obstacle)):
            self._save(batches)
        elif not self._outer:
            self._training.pin(f"{obstacle} (write `{self._PLAIN_FORM}`)")
        else:
            self._waits_for_epoch_end = True
            if obstacle and not self._has_said_so:
                self._has_said_so = True
                say(f"the program saves only between epochs, because {obstacle}")

    def _obstacle_inside_epoch(self, batches: _Pass) -> str:
        if batches.places is None or self._frames[-1] not in frames.stack():
            return "another thread draws its batches"
        if self._epoch_start and self._epoch_start.seen:
            return f"the lines before its batch loop {self._epoch_start.seen}, and would do so twice"
        loop = frames.ForLoop(batches.handed_out)
        try:
            loop.counts()
        except NotResumable as error:
            return str(error)
        for (_, name), value in self._made.items():
            if not any(value is it for it in loop.iterators()) and self._training.snapshot.would_lose_its_state(value):
                return f"`{name}`, which each epoch makes anew, cannot be saved half way"
        is_same_place = batches.places == frames.places([*self._calls(), *self._frames])
        return "" if is_same_place else "it draws batches at more than one line"

    def _save(self, batches: _Pass | None) -> None:
        self._training.save(self._path, lambda: self._capture(batches), lambda it: self._training.write(self._path, it))

    def _capture(self, batches: _Pass | None) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self._epoch, "done": self._done, "numbers": self._numbers, "bookmark": None}
        recreated: list[object] = [self._outer, self._loader]
        if self._outer:
            state["outer_counts"] = self._outer_counts(recreated, is_inside_epoch=bool(batches))
        if batches:
            loop = frames.ForLoop(batches.handed_out)
            state.update(bookmark=self.position.bookmark(), counts=loop.counts())
            recreated += [*loop.iterators(), *self._made.values()]
        else:
            recreated += self._made_in_every_epoch()
        calls = frames.variables_of(self._calls() if batches else [], "call")
        # The snapshot covers an optimizer and a dict, and keeps the objects inside them that load_state_dict replaces.
        state["parts"] = [
            None if isinstance(it, (dict, torch.optim.Optimizer)) else it.state_dict() for it in self._parts
        ]
        return {**state, **self._training.capture(calls=calls, recreated=set(map(id, recreated)))}

    def _outer_counts(self, recreated: list[object], *, is_inside_epoch: bool) -> list[int]:
        """Inside an epoch, each enumerate has already counted the epoch that a resumed run is given again."""
        recreated += self._outer_loop.iterators()
        try:
            return [count - 1 if is_inside_epoch else count for count in self._outer_loop.counts()]
        except NotResumable as error:
            raise NotResumable(f"{error} (write `for epoch, loader in epochs(...)`)") from None


def _load_state_dict(part: Any, state: Any, checkpoint: Checkpoint) -> None:
    if isinstance(part, dict):
        part.update(checkpoint.adopt_all(state))
    elif isinstance(part, torch.nn.Module) and type(part).load_state_dict is torch.nn.Module.load_state_dict:
        # It copies its weights in place, so those can come straight from the file.
        weights = {name for name, it in part.state_dict(keep_vars=True).items() if isinstance(it, torch.Tensor)}
        others = {name: it for name, it in state.items() if name not in weights or name.endswith("_extra_state")}
        state = copy.copy(state)
        state.update(checkpoint.adopt_all(others))
        part.load_state_dict(state)
    else:
        _load_keeping_lists(part, checkpoint.adopt_all(state))


def _load_keeping_lists(part: Any, state: Any) -> None:
    """A scheduler replaces its lists with equal ones. It keeps the old ones, which the snapshot is watching."""
    attributes = getattr(part, "__dict__", {})
    lists = {name: it for name, it in attributes.items() if _is_list_of_numbers(it)}
    part.load_state_dict(state)
    for name, old in lists.items():
        if _is_list_of_numbers(attributes.get(name)) and attributes[name] == old:
            attributes[name] = old


def _is_list_of_numbers(value: object) -> bool:
    return type(value) is list and all(type(it) in (int, float) for it in value)


def _variables(of: list[FrameType]) -> dict[tuple[object, str], object]:
    return {(frame.f_code, name): value for frame in of for name, value in list(frame.f_locals.items())}


def _is_small(value: object) -> bool:
    """The list of recreated objects must not keep the batches and activations of the epoch's start alive."""
    return not issubclass(type(value), (torch.Tensor, list, tuple, dict))


class _Pass:
    """One pass over the loader. Only an epoch's first pass can be resumed in the middle."""

    def __init__(self, loop: Loop, *, is_first: bool, enters: bool = False) -> None:
        self._loop, self.is_first, self._enters = loop, is_first, enters
        self.real = iter(()) if enters else loop.start_iterator(is_first=is_first)
        self.handed_out: Any = self
        self.places: list[Any] | None = None
        self._has_begun = self._is_over = False

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        if self._is_over:
            return next(self.real)
        if self._has_begun:
            self._loop.after_batch(self)
        else:
            self._has_begun = True
            if self._enters:
                self._loop.enter()
                self.real = self._loop.start_iterator(is_first=True)
            if self.is_first:
                self._loop.at_first_batch(self)
        with contextlib.suppress(StopIteration):
            return self._loop.position.fetch(self.real.__next__) if self.is_first else next(self.real)
        self._is_over = True
        if self._enters:
            self._loop.finish()
        raise StopIteration
