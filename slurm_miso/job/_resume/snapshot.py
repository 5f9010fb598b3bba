"""Finds all that a training has changed in the program's objects, and makes the same changes in a later run.

Every run builds the same objects before its loop. A snapshot taken there gives each of them a path, such as
`scheduler.optimizer.param_groups[0]`. A checkpoint holds only what has changed since, and refers to the other objects
by their paths. So a resumed run keeps its own objects, and whatever refers to one of them stays correct.
"""

from __future__ import annotations

import contextlib
import re
import types
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, NamedTuple, Tuple

from slurm_miso.job._resume import aspects, contents, data_files, figures, hidden, kinds, obstacles, pickling
from slurm_miso.job._resume.bulk import Bulk, MemberIndex
from slurm_miso.job._resume.contents import Aspect, ContentSummary, is_same
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.hidden import Unsaveable
from slurm_miso.job._resume.pytorch import torch
from slurm_miso.job._resume.walk import Obstacle, Walk, Watch, readable

Place = Tuple[str, Any]  # the name of a watch, and a key of its aspect
_FIX = "make it before the loop, or name an object whose state_dict covers it"
_SPLITS = (torch.utils.data.Subset, torch.utils.data.SubsetRandomSampler)
_COPIED_BYTES = 16 << 20


class ObjectChange(NamedTuple):
    values: dict[Any, Any]
    removed: list[Any]
    left_alone: list[Any]  # changed too, but to something that a resumed run makes for itself
    order: list[Any] | None = None  # of a dict's keys, if that has changed
    is_unchanged: bool = False  # and saved because a later run may begin with other content


class ObjectSnapshot:
    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        skips: Callable[[object, Any], bool] = lambda owner, key: False,
        trusted: Iterable[object] = (),
        **options: Any,
    ) -> None:
        """`trusted` objects have a `state_dict` that is saved too, so the attributes that it uses are no obstacle.

        The other arguments are those of `Walk`.
        """
        self._walk = Walk(roots, skips, **options)
        self._trusted = list(trusted)
        self._watches, self.objects = self._walk.watches, self._walk.objects
        self._restored: set[Place] = set()

    def check(self) -> None:
        """Raises NotResumable if an object has state that no checkpoint can hold."""
        found = self._obstacles()
        covered = self._covered() if found else set()
        for path, value, problem in found:
            if id(value) not in covered or obstacles.is_beyond_any_state_dict(value):
                raise NotResumable(f"`{self.readable(path)[-50:]}` {problem}")

    def readable(self, path: str) -> str:
        """Calls the adapter's `parts[1]` by the name of the program's variable."""
        part, rest = re.match(r"(parts\[\d+\])?(.*)", path, re.DOTALL).groups()  # type: ignore[union-attr]
        if part not in self.objects:
            return readable(path)
        for watch in self._watches.values():
            if isinstance(watch.contents, (contents.Globals, contents.Locals)):
                for name, value in watch.before.items():
                    if value is self.objects[part]:
                        return readable(name + rest)
        return readable(path)

    def _obstacles(self) -> list[Obstacle]:
        checked = (Obstacle(path, it, obstacles.problem_with(it)) for path, it in self._walk.to_check.items())
        return [*(it for it in checked if it.problem), *self._walk.unseen]

    def _covered(self) -> set[int]:
        """The `id` of each object that the `state_dict` of a trusted one uses, and of all that it holds."""
        used = [obstacles.attributes_in_state_dict(part) for part in self._trusted]
        # An attribute may lead back to the part, and so to its other attributes.
        inside = Walk({"used": used}, lambda owner, key: any(owner is part for part in self._trusted))
        return inside.seen | set(map(id, self._trusted))

    def _is_covered(self, owner: object, key: Any, covered: set[int]) -> bool:
        if any(owner is part for part in self._trusted) and type(key) is str:
            return key in obstacles.attributes_in_state_dict(owner)
        return id(owner) in covered

    def _changes(
        self,
        watches: Mapping[str, Watch],
        *,
        always: Collection[int] = (),
        is_saved_elsewhere: Callable[[Any], bool] = lambda tensor: False,
        matches: Callable[[Any, Any], bool] = is_same,
    ) -> dict[str, ObjectChange]:
        changes = {}
        for name, (_, aspect, before, _) in watches.items():
            now = self._walk.read(aspect)
            changed = {key: it for key, it in now.items() if key not in before or not matches(before[key], it)}
            is_unchanged = not changed
            if id(aspect.owner) in always and type(aspect) is not contents.Attributes:
                changed = now
            left_alone = [key for key in changed if _is_data(aspect, key) and is_saved_elsewhere(aspect.owner)]
            values = {key: _saved_form(it) for key, it in changed.items() if key not in left_alone}
            removed = [key for key in before if key not in now]
            order = _new_order(aspect, before, now)
            if changed or removed or order is not None:
                changes[name] = ObjectChange(
                    values, removed, left_alone, order, is_unchanged and not (removed or order)
                )
        return changes

    def _drawn_by_chance(self) -> set[int]:
        """A split or a generator may come from a source of randomness that we do not repeat."""
        splits = {id(it.indices) for it in self.objects.values() if issubclass(type(it), _SPLITS)}
        return splits | {id(it) for it in self.objects.values() if hidden.is_a_generator_of_numbers(it)}

    def changes(
        self,
        *,
        namespaces: Mapping[str, Aspect] | None = None,
        recreated: Collection[int] = (),
        is_saved_elsewhere: Callable[[Any], bool] = lambda tensor: False,
        also: Collection[int] = (),
        copies: bool = False,
    ) -> pickling.Pickled:
        """Raises NotResumable if a change cannot be saved.

        `namespaces` are those that came to be after the snapshot. `recreated` has the `id` of each object that a
        resumed run makes again before it reaches its place, and `also` of each that is saved even if it is unchanged.
        With `copies`, the result stays as it is when the program goes on.
        """
        watches = self._with(namespaces)
        always = self._drawn_by_chance().union(also)
        changes = self._changes(watches, always=always, is_saved_elsewhere=is_saved_elsewhere)
        for name, change in changes.items():
            opens_lmdb = data_files.only_opens_lmdb(change.values.values())
            for key, value in list(change.values.items()):
                if self.is_new(value) and aspects.is_a_tally_in_use(value) and id(value) not in recreated:
                    raise NotResumable(f"`{str(key)[:40]}` would start empty after a restart (make it before the loop)")
                if opens_lmdb or self._is_made_by_each_run(value, recreated):
                    _leave_alone(change, key)
            if not watches[name].has_a_name and (change.values or change.removed):
                raise NotResumable(
                    f"`{self.readable(watches[name].path)[-60:]}` has changed, and only a set, a cache, "
                    "a weak reference or a dict's keys hold it (keep it in a list too)"
                )
        changes = {name: change for name, change in changes.items() if watches[name].has_a_name}
        pickler = self._pickler(knows_records=bool(changes))
        try:
            return pickler.checked(_as_tuples(changes), copies=copies)
        except Exception:  # an object's own __reduce__ or __setstate__ may raise anything
            covered = self._covered()
        for name, change in changes.items():
            self._drop_what_cannot_be_pickled(pickler, watches[name], change, recreated, covered)
        return pickler.pickled(_as_tuples(changes), copies=copies)

    def no_changes(self) -> pickling.Pickled:
        return pickling.Pickler({}).pickled({})

    def places_in(self, pickled: pickling.Pickled) -> set[Place]:
        stored, _ = pickling.unpickled(pickled, self._walk.find)
        return {(name, key) for name, (values, *_) in stored.items() for key in values}

    def _pickler(self, *, knows_records: bool = True) -> pickling.Pickler:
        tensors = (it for it in self._watches.values() if isinstance(it.contents, contents.Tensor) and it.has_a_name)
        bases = {it.path: it.contents.owner for it in tensors if not it.contents.has_moved()}  # type: ignore[attr-defined]
        records = MemberIndex(self._walk.bulks.items() if knows_records else ())
        return pickling.Pickler(self.objects, bases, records.name_of)

    def _is_made_by_each_run(self, value: Any, recreated: Collection[int]) -> bool:
        if type(value) is Unsaveable:
            return id(value.owner) in recreated
        if _only_notes_that_a_step_was_taken(value):
            return self.is_new(value)
        if data_files.is_open_csv_writer(value):
            return False
        if data_files.is_closed_hdf5(value):
            return self.is_new(value)
        if kinds.is_unwatched(value) and type(value) is not contents.ArrayData:
            return self.is_new(value) and not pickling.is_passed_by_value(value)
        if obstacles.is_handle(type(value)):
            return self.is_new(value) and not obstacles.problem_with(value)
        return hidden.is_opaque_iterator(value) and id(value) in recreated

    def is_new(self, value: object) -> bool:
        return id(value) not in self._walk.seen

    def would_lose_its_state(self, value: object) -> bool:
        """For an object that a resumed run makes again, and that the loop may have changed since."""
        if hidden.is_opaque_iterator(value) or aspects.is_a_tally_in_use(value):
            return True
        if type(value) in kinds.PLAIN or self._is_made_by_each_run(value, ()) or _is_spent(value):
            return False
        return self._pickler().problem_with(value) is not None

    def _with(self, namespaces: Mapping[str, Aspect] | None) -> dict[str, Watch]:
        return {**self._watches, **{path: Watch(path, it, {}) for path, it in (namespaces or {}).items()}}

    def _drop_what_cannot_be_pickled(
        self,
        pickler: pickling.Pickler,
        watch: Watch,
        change: ObjectChange,
        recreated: Collection[int],
        covered: set[int],
    ) -> None:
        aspect = watch.contents
        is_variable = isinstance(aspect, (contents.Globals, contents.Locals))
        for position, (key, value) in enumerate(list(change.values.items())):
            error = pickler.problem_with((key, value))
            if error is None:
                continue
            is_temporary = is_variable and key not in watch.before and _is_spent(value)
            is_covered = self._is_covered(aspect.owner, key, covered) or (is_variable and id(value) in covered)
            if not (is_covered or is_temporary or id(value) in recreated):
                name = self.readable(aspect.name(watch.path, key, position))[-60:]
                raise NotResumable(f"`{name}` {_why_it_cannot_be_saved(value, error)}")
            _leave_alone(change, key)

    def restore(
        self,
        pickled: pickling.Pickled,
        namespaces: Mapping[str, Aspect] | None = None,
        adopter: pickling.Adopter | None = None,
        *,
        is_same_job: bool = True,
    ) -> list[str]:
        """Also undoes whatever else has changed since the snapshot. Returns what this run has no object for."""
        stored, missing = pickling.unpickled(pickled, self._walk.find, adopter)
        watches, by_chance = self._with(namespaces), self._drawn_by_chance()
        saved: list[tuple[Watch, ObjectChange]] = []
        for name, fields in stored.items():
            watch, change = watches.get(name) or self._walk.watch_of(name), ObjectChange(*fields)
            if watch is None:
                if ":" in name and not change.is_unchanged:
                    missing.append(name.rpartition(":")[0])
            elif is_same_job or not change.is_unchanged or id(watch.contents.owner) in by_chance:
                saved.append((watch, change))
        saved = [(watch, change) for watch, change in saved if _fits(watch, change, missing)]
        changes = {id(watch): change for watch, change in saved}
        for name, watch in watches.items():
            change = changes.get(id(watch), ObjectChange({}, [], []))
            self._restored.update((name, key) for key in (*change.values, *change.left_alone))
            self._undo(watch, change)
        for watch, change in saved:
            _apply(watch, change)
        return missing

    def _undo(self, watch: Watch, change: ObjectChange) -> None:
        """What has changed in this run, and had not in the run that saved."""
        aspect, before = watch.contents, watch.before
        settled = {*change.values, *change.left_alone, *change.removed}
        undoable = {key: old for key, old in before.items() if key not in settled and _has_a_copy(old)}
        is_dict = type(aspect) is contents.Items
        if not (undoable or is_dict):
            return
        now = self._walk.read(aspect)
        values = {key: _copy_of(old) for key, old in undoable.items() if key not in now or not is_same(old, now[key])}
        added = [key for key in now if is_dict and key not in before and key not in settled]
        if values or added:
            aspect.write(values, added)
        if isinstance(aspect, contents.Items) and not settled:
            _put_in_order(aspect, list(before))

    def not_restored(self) -> list[str]:
        """What has changed in this run alone, and was too large for a copy. `load_state_dict` may change a tensor."""
        large = {
            name: watch
            for name, watch in self._watches.items()
            if isinstance(watch.contents, (Bulk, hidden.Hidden))
            and any((name, key) not in self._restored and not _has_a_copy(it) for key, it in watch.before.items())
        }
        return [
            large[name].path
            for name, key in self._changed_places(large)
            if (name, key) not in self._restored and not _has_a_copy(large[name].before[key])
        ]

    def _changed_places(self, watches: Mapping[str, Watch]) -> Iterator[Place]:
        for name, (_, aspect, before, _) in watches.items():
            yield from ((name, key) for key, it in self._walk.read(aspect).items() if not is_same(before.get(key), it))

    def changed_places(self) -> list[Place]:
        """Of content that is summarised, and so has no copy unless `keep_copies` makes one."""
        kinds_of_summary = (Bulk, hidden.Hidden, contents.Tensor)
        watches = {name: it for name, it in self._watches.items() if isinstance(it.contents, kinds_of_summary)}
        return list(self._changed_places(watches))

    def keep_copies(self, also: Collection[Place] = (), *, of_tensors: bool = True) -> None:
        """Lets `restore` also undo changes to the smallest tensors, arrays and records. Call it before any change."""
        summaries = [
            ((name, key), value)
            for name, watch in self._watches.items()
            if of_tensors or not isinstance(watch.contents, contents.Tensor)
            for key, value in watch.before.items()
            if issubclass(type(value), ContentSummary) and not value.copy
        ]
        total = 0
        for place, summary in sorted(summaries, key=lambda it: it[1].size):
            total += summary.size
            if total <= _COPIED_BYTES or place in also:
                with contextlib.suppress(Exception):  # an object's own copying may raise anything
                    if type(summary.fetch()) is not Unsaveable:
                        summary.keep_a_copy()

    def drop_copies(self) -> None:
        for watch in self._watches.values():
            for value in watch.before.values():
                if issubclass(type(value), ContentSummary) and type(value) is not contents.Elements:
                    value.copy = None

    def first_values(self) -> Iterator[tuple[tuple[str, str], Any]]:
        """Each named value at the time of the snapshot, with its place."""
        for name, watch in self._watches.items():
            if watch.has_a_name and not isinstance(watch.contents, contents.Tensor):
                yield from (((name, key), value) for key, value in watch.before.items() if type(key) is str)

    def replace_first_values(self, values: Mapping[tuple[str, str], object]) -> list[Any]:
        """Changes the objects and the snapshot alike. Returns the values that were there instead."""
        replaced = []
        for (name, key), value in values.items():
            watch = self._watches.get(name)
            if watch and key in watch.before and not (type(old := watch.before[key]) is type(value) and old == value):
                replaced.append(old)
                watch.before[key] = value
                watch.contents.write({key: value}, [])
        return replaced

    def checksums(self, apart_from: Collection[int] = ()) -> dict[str, object]:
        """Of each tensor, array and large container at the time of the snapshot, except those with the given `id`s."""
        found: dict[str, object] = {}
        for name, (_, aspect, before, has_a_name) in self._watches.items():
            if not has_a_name or id(aspect.owner) in apart_from:
                continue
            if isinstance(aspect, Bulk):
                found[name] = aspect.checksum
            for value in before.values():
                if type(value) is ContentSummary and value.checksum is not None:
                    found[name] = value.checksum
        return found

    def is_overwritten(self, name: str) -> bool:
        """For a name among the `checksums`: whether the content at the time of the snapshot no longer matters."""
        _, aspect, before, _ = watch = self._watches[name]
        if isinstance(aspect, Bulk):  # what was saved may refer to any of its records by number
            return aspect.is_flat and all((name, key) in self._restored for key in before)
        if (name, "data") in self._restored or (name, "state") in self._restored:
            return True
        return any(key == "data" for _, key in self._changed_places({name: watch}))  # by a `load_state_dict`

    def is_a_generator(self, name: str) -> bool:
        return hidden.is_a_generator_of_numbers(self.owner_of(name))

    def owner_of(self, name: str) -> Any:
        return self._watches[name].contents.owner

    def changed_values(self) -> Iterator[tuple[str, Any]]:
        """For comparing two runs. Only a resumed one has had its constants rewritten, by `load_state_dict`."""
        for name, change in self._changes(self._watches, matches=contents.is_equal).items():
            path, aspect, _, has_a_name = self._watches[name]
            if isinstance(aspect, Bulk):
                yield readable(path), aspect.owner
            elif has_a_name:
                for position, (key, value) in enumerate(change.values.items()):
                    yield readable(aspect.name(path, key, position)), value


def _only_notes_that_a_step_was_taken(value: object) -> bool:
    """A new scheduler wraps the `step` of its optimizer, only to warn of calls in the wrong order."""
    is_a_function = type(value) is types.FunctionType
    return is_a_function and "_wrapped_by_lr_sched" in vars(value) and value.__module__.startswith("torch.optim")


def _is_data(aspect: Aspect, key: Any) -> bool:
    return type(aspect) is contents.Tensor and key == "data"


def _saved_form(value: Any) -> Any:
    return value.fetch() if issubclass(type(value), ContentSummary) else value


def _has_a_copy(value: Any) -> bool:
    return not issubclass(type(value), ContentSummary) or value.copy is not None


def _copy_of(value: Any) -> Any:
    return value.copy() if issubclass(type(value), ContentSummary) else value


def _as_tuples(changes: Mapping[str, ObjectChange]) -> dict[str, tuple[Any, ...]]:
    return {name: tuple(change) for name, change in changes.items()}


def _apply(watch: Watch, change: ObjectChange) -> None:
    values = {key: it for key, it in change.values.items() if it is not pickling.MISSING}
    if values or change.removed:
        watch.contents.write(values, change.removed)
    if isinstance(watch.contents, contents.Items):
        kept = [key for key in watch.before if key not in change.removed]
        _put_in_order(watch.contents, change.order or list(dict.fromkeys([*kept, *values])))


def _new_order(aspect: Aspect, before: dict[Any, Any], now: dict[Any, Any]) -> list[Any] | None:
    """The keys of a dictionary, if adding and removing keys alone would leave them in another order."""
    if type(aspect) is contents.Items and not _is_in_order(now, _natural_order(before, now)):
        return list(now)
    return None


def _natural_order(before: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[Any]:
    return [*(key for key in before if key in now), *(key for key in now if key not in before)]


def _is_in_order(keys: Iterable[Any], order: list[Any]) -> bool:
    return all(is_same(key, wanted) or hash(key) == hash(wanted) for key, wanted in zip(keys, order))


def _put_in_order(items: contents.Items, order: list[Any]) -> None:
    keys = items.read()
    if len(order) == len(keys) and not _is_in_order(keys, order):
        items.reorder(order)


def _fits(watch: Watch, change: ObjectChange, missing: list[str]) -> bool:
    """The chunks of a container with other records cannot be written."""
    if isinstance(watch.contents, Bulk) and not watch.contents.fits(change.values):
        missing.append(watch.path)
        return False
    return True


def _leave_alone(change: ObjectChange, key: Any) -> None:
    del change.values[key]
    change.left_alone.append(key)


def _why_it_cannot_be_saved(value: Any, error: Exception) -> str:
    if type(value) is Unsaveable:
        return str(value.problem)
    if hidden.is_opaque_iterator(value):
        return hidden.ITERATOR
    if figures.holds_a_plot(value):
        return figures.NOT_PICKLED
    if error.args == (obstacles.PAGED,):
        return obstacles.PAGED
    return (
        obstacles.problem_with(value) or f"has changed to a {type(value).__name__[:30]} that cannot be saved ({_FIX})"
    )


def _is_spent(value: object) -> bool:
    """What the body of a loop leaves in a variable, and makes again before it next uses that variable."""
    is_finished_generator = type(value) is types.GeneratorType and value.gi_frame is None
    if is_finished_generator or type(value) is types.FunctionType or figures.is_closed(value):
        return True
    # A simulator or an open file is a context manager too, and may be used again by a later step.
    return hasattr(type(value), "__exit__") and not _holds_hidden_state(value)


def _holds_hidden_state(value: object) -> bool:
    try:
        inside = ObjectSnapshot({"it": value})
        return bool(inside._obstacles()) or any(hidden.is_open_reader(it) for it in inside.objects.values())
    except Exception:  # we look into an arbitrary object, and must not be what ends the program
        return True
