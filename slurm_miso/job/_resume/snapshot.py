"""Finds all that a training has changed in the program's objects, and makes the same changes in a later run.

Every run builds the same objects before its loop. A snapshot taken there gives each of them a path, such as
`scheduler.optimizer.param_groups[0]`. A checkpoint holds only what has changed since, and refers to the other objects
by their paths. So a resumed run keeps its own objects, and whatever refers to one of them stays correct.
"""

from __future__ import annotations

import collections
import io
import math
import re
import types
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

import torch

from slurm_miso.job._resume import contents, pickling
from slurm_miso.job._resume.contents import PLAIN, Aspect, ContentSummary, Elements, is_same
from slurm_miso.job._resume.errors import NotResumable

# The objects of these packages report on a training or run it, and hold nothing that its result depends on.
REPORTING_PACKAGES = frozenset(
    {"aim", "clearml", "comet_ml", "mlflow", "neptune", "tensorboard", "tensorboardX", "wandb"}
)
_UNWATCHED_PACKAGES = REPORTING_PACKAGES | {
    *("tqdm", "rich", "logging", "loguru", "matplotlib", "_csv", "csv", "psutil", "pynvml", "requests", "urllib3"),
    *("threading", "_thread", "multiprocessing", "concurrent", "asyncio", "queue", "socket", "subprocess", "weakref"),
    *("pathlib", "tempfile", "os", "typing", "re", "enum", "fsspec", "pyarrow", "tokenizers", "jsonargparse"),
}
_UNWATCHED_MODULES = ("slurm_miso.", "torch.utils.tensorboard", "torch.distributed.", "torch._", "torch.profiler")
_MOST_OBJECTS = 1_000_000
_FIX = "make it before the loop, or name an object whose state_dict covers it"


class ObjectChange(NamedTuple):
    values: dict[Any, Any]
    removed: list[Any]
    left_alone: list[Any]  # changed too, but to something that a resumed run makes for itself


class _Watch(NamedTuple):
    path: str
    contents: Aspect
    before: dict[Any, Any]
    is_trusted: bool


def is_unwatched(value: object) -> bool:
    kind = type(value)
    module = kind.__module__ if isinstance(kind.__module__, str) else ""
    return (
        module.partition(".")[0] in _UNWATCHED_PACKAGES
        or module.startswith(_UNWATCHED_MODULES)
        or issubclass(kind, (io.IOBase, types.ModuleType, types.FrameType, types.CodeType))
        or getattr(kind, "_slurm_miso_stand_in", False)
    ) and not issubclass(kind, (torch.nn.Module, torch.Tensor, torch.Generator))


class ObjectSnapshot:
    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        skips: Callable[[object, Any], bool] = lambda owner, key: False,
        trusted: Iterable[object] = (),
        most_children: int = 5000,
        most_elements: float = math.inf,
    ) -> None:
        """A root is an object, or the `Aspect` of a namespace.

        `skips` says which attributes an adapter restores by other means. `trusted` objects have a `state_dict` that is
        saved too, so a part of theirs that cannot be pickled is no obstacle. A container of more than `most_children`
        is taken for a data set: a change to it is seen, but not a change inside one of its elements.
        """
        self._skips, self._most_children, self._most_elements = skips, most_children, most_elements
        self._trusted = {id(it) for it in trusted}
        self._watches: dict[str, _Watch] = {}
        self.objects: dict[str, object] = {}
        self._seen: set[int] = set()
        queue = collections.deque((path, root, False) for path, root in roots.items())
        while queue:
            queue.extend(self._visit(*queue.popleft()))
            if len(self.objects) > _MOST_OBJECTS:
                raise NotResumable(f"it holds over {_MOST_OBJECTS:,} objects, too many to check (use job.steps)")

    def _visit(self, path: str, value: Any, is_trusted: bool) -> Iterator[tuple[str, object, bool]]:
        if issubclass(type(value), Aspect):
            yield from self._watch(path, value, is_trusted)
            return
        if type(value) in PLAIN or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.objects[path] = value
        if is_unwatched(value):
            return
        is_trusted = is_trusted or id(value) in self._trusted
        for aspect in contents.contents_of(value, self._most_elements):
            yield from self._watch(path, aspect, is_trusted)
        references = contents.fixed_references(value)
        if len(references) <= self._most_children:
            yield from ((f"{path}({position})", it, is_trusted) for position, it in enumerate(references))

    def _watch(self, path: str, aspect: Aspect, is_trusted: bool) -> Iterator[tuple[str, object, bool]]:
        before = self._read(aspect)
        self._watches[f"{path}:{type(aspect).__name__}"] = _Watch(path, aspect, before, is_trusted)
        if len(before) > self._most_children:
            return
        for position, (key, value) in enumerate(before.items()):
            if type(value) is Elements:
                is_ordered = not isinstance(aspect.owner, set)
                if is_ordered and len(value.elements) <= self._most_children:
                    yield from ((f"{path}[{index}]", it, is_trusted) for index, it in enumerate(value.elements))
            elif type(value) is not ContentSummary:
                yield aspect.name(path, key, position), value, is_trusted

    def _read(self, aspect: Aspect) -> dict[Any, Any]:
        values = aspect.read()
        if type(aspect) is not contents.Attributes:
            return values
        owner = aspect.owner
        return {key: it for key, it in values.items() if not (_is_machinery(owner, key) or self._skips(owner, key))}

    def _changes(
        self,
        watches: Mapping[str, _Watch],
        is_saved_elsewhere: Callable[[Any], bool],
        matches: Callable[[Any, Any], bool] = is_same,
    ) -> dict[str, ObjectChange]:
        changes = {}
        split = {id(it.indices) for it in self.objects.values() if issubclass(type(it), _SPLITS)}  # type: ignore[attr-defined]
        for name, (_, aspect, before, _) in watches.items():
            now = self._read(aspect)
            always = id(aspect.owner) in split  # it may come from a source of randomness that we do not repeat
            changed = {
                key: it for key, it in now.items() if always or key not in before or not matches(before[key], it)
            }
            left_alone = [key for key in changed if key == "data" and is_saved_elsewhere(aspect.owner)]
            values = {key: _saved_form(it) for key, it in changed.items() if key not in left_alone}
            removed = [key for key in before if key not in now]
            if changed or removed:
                changes[name] = ObjectChange(values, removed, left_alone)
        return changes

    def changes(
        self,
        *,
        namespaces: Mapping[str, Aspect] | None = None,
        recreated: Collection[int] = (),
        is_saved_elsewhere: Callable[[Any], bool] = lambda tensor: False,
    ) -> pickling.Pickled:
        """Raises NotResumable if a change cannot be saved.

        `namespaces` are those of functions that were called after the snapshot. `recreated` has the `id` of each object
        that a resumed run makes again before it reaches its place.
        """
        watches = self._with(namespaces)
        changes = self._changes(watches, is_saved_elsewhere)
        for change in changes.values():
            for key, value in list(change.values.items()):
                if self._is_made_by_each_run(value, recreated):
                    _leave_alone(change, key)
        pickler = pickling.Pickler(self.objects)
        if not pickler.can_pickle(changes):
            for name, change in changes.items():
                self._drop_what_cannot_be_pickled(pickler, watches[name], change, recreated)
        return pickler.pickled({name: tuple(change) for name, change in changes.items()})

    def _is_made_by_each_run(self, value: Any, recreated: Collection[int]) -> bool:
        if type(value) is contents.UnsaveablePosition:
            return id(value.iterator) in recreated
        if is_unwatched(value):
            return self.is_new(value) and not pickling.is_value(value)
        return contents.is_opaque_iterator(value) and id(value) in recreated

    def is_new(self, value: object) -> bool:
        return id(value) not in self._seen

    def would_lose_its_state(self, value: object) -> bool:
        """For an object that a resumed run makes again, and that the loop may have changed since."""
        if contents.is_opaque_iterator(value):
            return True
        return not (is_unwatched(value) or _is_spent(value) or pickling.Pickler(self.objects).can_pickle(value))

    def _with(self, namespaces: Mapping[str, Aspect] | None) -> dict[str, _Watch]:
        return {**self._watches, **{path: _Watch(path, it, {}, False) for path, it in (namespaces or {}).items()}}

    def _drop_what_cannot_be_pickled(
        self, pickler: pickling.Pickler, watch: _Watch, change: ObjectChange, recreated: Collection[int]
    ) -> None:
        is_variable = isinstance(watch.contents, (contents.Globals, contents.Locals))
        for position, (key, value) in enumerate(list(change.values.items())):
            if pickler.can_pickle((key, value)):
                continue
            is_temporary = is_variable and key not in watch.before and _is_spent(value)
            if not (watch.is_trusted or is_temporary or id(value) in recreated):
                name = readable(watch.contents.name(watch.path, key, position))[-60:]
                if type(value) is contents.UnsaveablePosition or contents.is_opaque_iterator(value):
                    raise NotResumable(
                        f"`{name}` is an iterator, whose position cannot be saved "
                        "(draw the batches from the loader that epochs() yields)"
                    )
                raise NotResumable(
                    f"`{name}` has changed to a {type(value).__name__[:30]} that cannot be saved ({_FIX})"
                )
            _leave_alone(change, key)

    def restore(self, pickled: pickling.Pickled, namespaces: Mapping[str, Aspect] | None = None) -> list[str]:
        """Also undoes whatever else has changed since the snapshot. Returns what this run has no object for."""
        stored, missing = pickling.unpickled(pickled, self.objects)
        changes, watches = {name: ObjectChange(*it) for name, it in stored.items()}, self._with(namespaces)
        for name, (_, aspect, before, _) in watches.items():
            values, removed, left_alone = changes.get(name, ObjectChange({}, [], []))
            values = {key: it for key, it in values.items() if it is not pickling.MISSING}
            undoable = {key: old for key, old in before.items() if type(old) is not ContentSummary or old.has_a_copy}
            now = self._read(aspect) if undoable or type(aspect) is contents.Items else {}
            for key, old in undoable.items():
                is_settled = key in values or key in left_alone or key in removed
                if not is_settled and (key not in now or not is_same(old, now[key])):
                    values[key] = _saved_form(old)
            if type(aspect) is contents.Items:
                removed = removed + [key for key in now if not (key in before or key in values or key in left_alone)]
            if values or removed:
                aspect.write(values, removed)
        return [*missing, *(name.rpartition(":")[0] for name in changes if name not in watches and ":" in name)]

    def first_values(self) -> Iterator[tuple[tuple[str, str], Any]]:
        """Each named value at the time of the snapshot, with its place."""
        for name, watch in self._watches.items():
            if len(watch.before) <= self._most_children and not isinstance(watch.contents, contents.Tensor):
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

    def keep_copies(self) -> None:
        """Lets `restore` also undo changes to tensors, arrays and generators. Call it right after the snapshot."""
        for watch in self._watches.values():
            for value in watch.before.values():
                if type(value) is ContentSummary and value.checksum is not None:
                    value.keep_a_copy()

    def checksums(self, apart_from: Collection[int] = ()) -> dict[str, object]:
        """The checksum of each tensor and array at the time of the snapshot, except those with the given `id`s."""
        return {
            name: value.checksum
            for name, watch in self._watches.items()
            if id(watch.contents.owner) not in apart_from
            for value in watch.before.values()
            if type(value) is ContentSummary and value.checksum is not None
        }

    def changed_names(self) -> set[str]:
        """Among those of `checksums`."""
        changes = self._changes(self._watches, lambda tensor: False)
        return {name for name, change in changes.items() if change.values.keys() & {"data", "state"}}

    def changed_values(self) -> Iterator[tuple[str, Any]]:
        """For comparing two runs. Only a resumed one has had its constants rewritten, by `load_state_dict`."""
        for name, change in self._changes(self._watches, lambda tensor: False, contents.is_equal).items():
            path, aspect, *_ = self._watches[name]
            for position, (key, value) in enumerate(change.values.items()):
                yield readable(aspect.name(path, key, position)), value


_MACHINERY = ("dynamo_ctx", "gradient_state")  # of torch.compile, and of accelerate
_SPLITS = (torch.utils.data.Subset, torch.utils.data.SubsetRandomSampler)


def _is_machinery(owner: object, key: str) -> bool:
    """Attributes that PyTorch fills in by itself, with what belongs to this process."""
    kind = type(owner)
    if issubclass(kind, torch.nn.parallel.DistributedDataParallel):
        return key not in ("_modules", "training")
    return (key == "_iterator" and issubclass(kind, torch.utils.data.DataLoader)) or key in _MACHINERY


def _saved_form(value: Any) -> Any:
    return value.fetch() if issubclass(type(value), ContentSummary) else value


def _leave_alone(change: ObjectChange, key: Any) -> None:
    del change.values[key]
    change.left_alone.append(key)


def _is_spent(value: object) -> bool:
    """What the body of a loop leaves in a variable, and makes again before it next uses that variable."""
    is_finished_generator = type(value) is types.GeneratorType and value.gi_frame is None
    return is_finished_generator or type(value) is types.FunctionType or hasattr(type(value), "__exit__")


def readable(path: str) -> str:
    """`__main__.model._modules['head']._parameters['bias']` is `model.head.bias` to its author."""
    path = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", path)
    return re.sub(r"^(__main__|(?:frame|call) \d+)\.", "", path)
