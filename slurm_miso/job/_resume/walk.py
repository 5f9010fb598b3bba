"""Follows the references from a program's variables, gives each object a path, and notes what it holds at that time."""

from __future__ import annotations

import collections
import hashlib
import re
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from slurm_miso.job._resume import aspects, contents, kinds, obstacles
from slurm_miso.job._resume.bulk import Bulk, is_container, member_name
from slurm_miso.job._resume.contents import Aspect, ContentSummary, Elements
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.namespaces import ModuleData
from slurm_miso.job._resume.pickling import MISSING
from slurm_miso.job._resume.pytorch import torch

# A container is watched in bulk if it has this many elements, counting those of the containers beside it.
_BULK_FROM = 1000
_SMALLEST_BULK = 8
_MOST_OBJECTS = 1_000_000
_LONGEST_PATH = 400
_MACHINERY = ("dynamo_ctx", "gradient_state")  # of torch.compile, and of accelerate


class Watch(NamedTuple):
    path: str
    contents: Aspect
    before: dict[Any, Any]
    has_a_name: bool = True  # one that a later run gives to the same object


class Obstacle(NamedTuple):
    path: str
    value: object
    problem: str


class _Visit(NamedTuple):
    path: str
    value: Any
    siblings: int = 1  # the product of the lengths of the containers that lead to it
    has_a_name: bool = True
    is_a_librarys: bool = False


class Walk:
    def __init__(
        self,
        roots: Mapping[str, object],
        skips: Callable[[object, Any], bool],
        *,
        follows_globals: bool = False,
        most_children: int | None = None,
    ) -> None:
        """A root is an object, or the `Aspect` of a namespace. `skips` says which attributes to leave out.

        `follows_globals` adds the global variables that the user's functions mention. `most_children` leaves out what
        is inside larger containers, as a position in a loader did in format 2.
        """
        self._roots, self._skips = dict(roots), skips
        self._follows_globals, self._most_children = follows_globals, most_children
        self.objects: dict[str, Any] = {}
        self.watches: dict[str, Watch] = {}
        self.bulks: dict[str, Bulk] = {}
        self.unseen: list[Obstacle] = []
        self.to_check: dict[str, Any] = {}  # objects that may come to be an obstacle
        self.seen: set[int] = set()
        self._by_owner: dict[tuple[int, type], str] = {}
        self._found: dict[str, Any] = {}
        self._children_of: dict[str, dict[str, Any]] = {}
        self._unnamed: list[object] = []
        # An object takes its path from the first of these that reaches it.
        self._single: collections.deque[_Visit] = collections.deque()
        self._large: collections.deque[_Visit] = collections.deque()
        self._last: collections.deque[_Visit] = collections.deque()
        libraries = []
        for path, root in roots.items():
            if type(root) is ModuleData:
                libraries.append(_Visit(path, root, is_a_librarys=True))
            else:
                self._single.append(_Visit(path, root))
        self._last += libraries
        self._visit_all()

    def _visit_all(self) -> None:
        while self._single or self._large or self._last:
            if self._single:
                self._visit(self._single.popleft())
            elif self._large:
                self._watch_in_bulk(self._large.popleft())
            else:
                self._visit(self._last.popleft())

    def _visit(self, visit: _Visit) -> None:
        value = visit.value
        if issubclass(type(value), Aspect):
            self._watch(visit, value)
        elif type(value) not in kinds.PLAIN and id(value) not in self.seen:
            self.seen.add(id(value))
            self._examine(visit)

    def _examine(self, visit: _Visit) -> None:
        if len(visit.path) > _LONGEST_PATH:
            ending = hashlib.blake2b(visit.path.encode(errors="replace"), digest_size=8).hexdigest()
            visit = visit._replace(path=f"{visit.path[:60]}...{ending}")
        path, value, kind = visit.path, visit.value, type(visit.value)
        if len(self.objects) + len(self._unnamed) > _MOST_OBJECTS:
            raise NotResumable(
                f"`{readable(path)[:60]}` is among over {_MOST_OBJECTS:,} objects that must each be checked "
                "(keep such data in lists, dicts or arrays, or use job.steps)"
            )
        if visit.has_a_name:
            self.objects[path] = value
        else:
            self._unnamed.append(value)
        if obstacles.may_be_one(value) and (obstacles.is_library(kind) or not visit.is_a_librarys):
            self.to_check[path] = value
        if _is_left_out(value):
            return
        if self._is_large(visit):
            self._large.append(visit)
            return
        found = aspects.of(value)
        if found is None:
            if not visit.is_a_librarys:
                self.unseen.append(Obstacle(path, value, obstacles.unseen(value)))
            return
        if is_container(kind):
            visit = visit._replace(siblings=visit.siblings * len(value))
        elif issubclass(kind, torch.nn.Module):
            visit = visit._replace(siblings=1)
        for aspect in found:
            self._watch(visit, aspect)
        self._follow_references(visit)

    def _follow_references(self, visit: _Visit) -> None:
        references = aspects.fixed_references(visit.value)
        if self._may_enter(len(references)):
            self._queue(visit, _numbered(visit.path, references))
        for number, it in enumerate(aspects.unordered_references(visit.value) if self._most_children is None else []):
            if type(it) not in kinds.PLAIN and not kinds.is_constant(type(it)):
                self._last.append(visit._replace(path=f"{visit.path}{{{number}}}", value=it, has_a_name=False))
        for number, used in enumerate(aspects.globals_used_by(visit.value) if self._follows_globals else []):
            self._watch(visit._replace(path=f"{visit.path}<{number}>", siblings=1), used)

    def _is_large(self, visit: _Visit) -> bool:
        if self._most_children is not None or not is_container(type(visit.value)):
            return False
        length = len(visit.value)
        return length >= _SMALLEST_BULK and visit.siblings * length > _BULK_FROM and Bulk.can_hold(visit.value)

    def _may_enter(self, length: int) -> bool:
        return self._most_children is None or length <= self._most_children

    def _queue(self, parent: _Visit, children: Iterator[tuple[str, Any]]) -> None:
        self._single.extend(_Visit(path, it, *parent[2:]) for path, it in children if type(it) not in kinds.PLAIN)

    def _watch(self, visit: _Visit, aspect: Aspect) -> None:
        before = self.read(aspect)
        self._add(Watch(visit.path, aspect, before, visit.has_a_name))
        if self._may_enter(len(before)):
            self._queue(visit, self._children(visit.path, aspect, before))

    def _add(self, watch: Watch) -> None:
        name = f"{watch.path}:{type(watch.contents).__name__}"
        self.watches[name] = watch
        self._by_owner[id(watch.contents.owner), type(watch.contents)] = name

    def _children(self, path: str, aspect: Aspect, values: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
        for position, (key, value) in enumerate(values.items()):
            if type(value) is Elements:
                if not isinstance(aspect.owner, set) and self._may_enter(len(value.elements)):
                    yield from ((f"{path}[{index}]", it) for index, it in enumerate(value.elements))
            elif type(value) is not ContentSummary and type(value) not in kinds.PLAIN:
                yield aspect.name(path, key, position), value

    def _watch_in_bulk(self, visit: _Visit) -> None:
        bulk = Bulk(visit.value, self.seen)
        self._add(Watch(visit.path, bulk, bulk.first_reading, visit.has_a_name))
        if visit.has_a_name:
            self.bulks[visit.path] = bulk
        for number in bulk.others:
            self.seen.add(id(bulk.members[number]))
            self._examine(visit._replace(path=member_name(visit.path, number), value=bulk.members[number], siblings=1))

    def read(self, aspect: Aspect) -> dict[Any, Any]:
        values = aspect.read()
        if type(aspect) not in (contents.Attributes, contents.Tensor):
            return values
        owner = aspect.owner
        return {key: it for key, it in values.items() if not (_is_machinery(owner, key) or self._skips(owner, key))}

    def find(self, path: str) -> Any:
        """The object at a path, or MISSING. Another run may have reached an object by another route than this one."""
        if path in self.objects:
            return self.objects[path]
        if path not in self._found:
            self._found[path] = self._follow(path)
        return self._found[path]

    def _follow(self, path: str) -> Any:
        member = re.fullmatch(r"(.*)\[@(\d+)\]", path, re.DOTALL)
        if member:
            bulk = self.watch_of(f"{member[1]}:Bulk")
            members = bulk.contents.members if bulk and isinstance(bulk.contents, Bulk) else []
            return members[int(member[2])] if int(member[2]) < len(members) else MISSING
        if path in self._roots:
            return self._roots[path]
        for boundary in reversed(list(re.finditer(r"[.\[(]", path))):
            parent = path[: boundary.start()]
            if parent not in self._children_of:
                self._children_of[parent] = dict(self._all_children(parent, self.find(parent)))
            if path in self._children_of[parent]:
                return self._children_of[parent][path]
        return MISSING

    def _all_children(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if value is not MISSING:
            for aspect in _aspects_of(value):
                watch = self._own_watch(aspect)
                yield from self._children(path, aspect, watch.before if watch else self.read(aspect))
            yield from _numbered(path, aspects.fixed_references(value))

    def _own_watch(self, aspect: Aspect) -> Watch | None:
        return self.watches.get(self._by_owner.get((id(aspect.owner), type(aspect)), ""))

    def watch_of(self, name: str) -> Watch | None:
        """For a name that any run has given. A record that this run watches in bulk gets a watch with no past."""
        if name in self.watches:
            return self.watches[name]
        path, _, kind = name.rpartition(":")
        value = self.find(path) if path else MISSING
        if value is MISSING:
            return None
        if kind == Bulk.__name__:
            return self.watches.get(self._by_owner.get((id(value), Bulk), ""))
        aspect = next((it for it in _aspects_of(value) if type(it).__name__ == kind), None)
        if aspect is None:
            return None
        return self._own_watch(aspect) or Watch(path, aspect, {})


def _aspects_of(value: Any) -> list[Aspect]:
    return [value] if issubclass(type(value), Aspect) else aspects.of(value) or []


def _numbered(path: str, references: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{path}({position})", it) for position, it in enumerate(references))


def _is_left_out(value: object) -> bool:
    kind: type = type(value)
    if kinds.is_a_trackers_table(kind) or aspects.is_a_counting_bar(value):
        return False
    return (
        kinds.is_unwatched(value) or kinds.is_constant(kind) or obstacles.is_handle(kind) or obstacles.is_library(kind)
    )


def _is_machinery(owner: object, key: str) -> bool:
    """Attributes that a library fills in by itself, with what belongs to this process."""
    kind = type(owner)
    if issubclass(kind, torch.nn.parallel.DistributedDataParallel):
        return key not in ("_modules", "training")
    if issubclass(kind, torch.Tensor) and key.startswith("_"):
        return True
    if key == "_cache":
        return kinds.is_listed(kind, ("pandas",))
    return (key == "_iterator" and issubclass(kind, torch.utils.data.DataLoader)) or key in _MACHINERY


def readable(path: str) -> str:
    """`__main__.model._modules['head']._parameters['bias']` is `model.head.bias` to its author."""
    path = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", path)
    path = re.sub(r"\[@\d+\]|\{\d+\}", "[...]", path)
    return re.sub(r"^(__main__|(?:frame|call) \d+)\.|^.*<\d+>\.", "", path)
