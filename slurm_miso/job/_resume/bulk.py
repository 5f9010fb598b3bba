"""Watches a large container and the records inside it as one object, with a checksum for each chunk of them.

The work on each record is done by functions in C, and only a reference to it is kept. A record's name is its number in
the order of the search, as in `records[@4711]`, which is the same in every run that has built the same data.
"""

from __future__ import annotations

import bisect
import collections
import marshal
import operator
import sys
import zlib
from array import array
from itertools import chain, compress, islice, repeat
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from slurm_miso.job._resume import aspects, checksums, contents, hidden, kinds, obstacles
from slurm_miso.job._resume.contents import ArrayData, Aspect, ContentSummary, TensorData
from slurm_miso.job._resume.imports import is_user_module
from slurm_miso.job._resume.pytorch import IS_INSTALLED, torch

_CHUNK = 1024
_BATCH = 1 << 16
_LARGEST_TENSOR = 1 << 16
_SMALLEST_ADDRESS = 1 << 40
_MARSHAL = 2  # later versions write a value differently when something else refers to it
_TEXT_WITH_A_SLASH = b"\0\0/"  # the end of a string's length, and its first letter
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SEQUENCES = (list, collections.deque)
_WATCHED_SINGLY = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DataLoader, torch.utils.data.Dataset)


class _Shape(NamedTuple):
    """How to read and write one kind of record."""

    view: Callable[[Any], Any] | None = None  # gives a dict or a sequence, for a record that is neither
    is_mapping: bool = False
    copy: Callable[[Any], Any] | None = None  # None if it cannot change
    write: Callable[[Any, Any], None] = lambda record, saved: None
    accepts: Callable[[Any], bool] | None = None
    is_repeatable: bool = True


def _refill_mapping(record: Any, saved: Any) -> None:
    record.clear()
    record.update(saved)


def _refill_sequence(record: Any, saved: Any) -> None:
    record.clear()
    record.extend(saved)


def _read_attributes(record: Any) -> dict[str, Any]:
    return contents.Attributes(record).read()


def _write_attributes(record: Any, saved: dict[str, Any]) -> None:
    attributes = contents.Attributes(record)
    attributes.write(saved, [name for name in attributes.read() if name not in saved])


def _flat_set(record: Any) -> tuple[object]:
    """A set of anything but plain values gives an object that equals no other."""
    try:
        return (zlib.crc32(marshal.dumps(list(record), _MARSHAL)),)
    except ValueError:
        return (object(),)


def _is_flat_set(record: Any) -> bool:
    return type(_flat_set(record)[0]) is int


def _is_small_tensor(tensor: Any) -> bool:
    is_only_data = not (tensor.requires_grad or vars(tensor))
    return tensor.numel() <= _LARGEST_TENSOR and is_only_data and bool(checksums.address_of(tensor))


_MAPPING = _Shape(is_mapping=True, copy=dict, write=_refill_mapping)
_SEQUENCE = _Shape(copy=list, write=_refill_sequence)
_SET = _Shape(_flat_set, copy=set, write=_refill_mapping, accepts=_is_flat_set, is_repeatable=False)
_TUPLE = _Shape()
_CONSTANT = _Shape(view=lambda record: ())
_TENSOR = _Shape(
    view=lambda tensor: (checksums.of_tensor(tensor),),
    copy=lambda tensor: TensorData(tensor.detach()),
    write=lambda tensor, saved: saved.copy_to(tensor),
    accepts=_is_small_tensor,
)
_ARRAY = _Shape(
    view=lambda it: (checksums.of_array(it),),
    copy=ArrayData,
    write=lambda it, saved: saved.copy_to(it),
    accepts=lambda it: it.flags.writeable and not it.dtype.hasobject,
)


def is_container(kind: type) -> bool:
    return kind in (*_MAPPINGS, *_SEQUENCES, tuple, set)


def _shape_of(example: Any) -> _Shape | None:
    """None for a kind whose objects need a watch each."""
    kind = type(example)
    if kind in _MAPPINGS:
        return _MAPPING
    if kind in _SEQUENCES:
        return _SEQUENCE
    if kind is set:
        return _SET
    if kind is torch.Tensor:
        return _TENSOR
    if kinds.full_name(kind) == "numpy.ndarray":
        return _ARRAY
    if issubclass(kind, tuple) and not kind.__dictoffset__:
        return _TUPLE
    if kind is range or kinds.is_constant(kind):
        return _CONSTANT
    if not _has_only_attributes(example):
        return None
    view = _read_attributes if contents.slots_of(kind) else vars
    return _Shape(view, is_mapping=True, copy=_read_attributes, write=_write_attributes)


def _has_only_attributes(example: Any) -> bool:
    kind = type(example)
    if issubclass(kind, _WATCHED_SINGLY) or obstacles.is_handle(kind) or obstacles.is_library(kind):
        return False
    if kinds.is_unwatched(example) or (kinds.classes_in_c(kind) and kind.__name__ != "SimpleNamespace"):
        return False
    return [type(it) for it in aspects.of(example) or []] == [contents.Attributes]


@kinds.cached
def _is_leaf(kind: type) -> bool:
    """`marshal` writes a numpy scalar as its bytes."""
    return (kind in kinds.PLAIN and kind is not range) or kinds.is_numpy_scalar(kind)


class _Reading(NamedTuple):
    checksum: int
    lasting_checksum: int  # leaves out the folders of paths, which may be on a disk that each run fills anew
    children: list[Any]
    size: int


def _read(records: list[Any], shape: _Shape, *, is_first: bool) -> _Reading:
    views = list(map(shape.view, records)) if shape.view else records
    lengths = array("q", map(len, views))
    values: Iterator[Any] = chain.from_iterable(views)
    if shape.is_mapping:
        values = chain(values, chain.from_iterable(map(dict.values, views)))
    checksum = lasting = zlib.crc32(lengths)
    children: list[Any] = []
    while batch := list(islice(values, _BATCH)):
        present = set(map(type, batch))
        leaves = set(filter(_is_leaf, present))
        mask = b""
        if leaves != present:
            mask = bytes(map(leaves.__contains__, map(type, batch)))
            children += compress(batch, map(operator.not_, mask))
            batch = list(compress(batch, mask))
        written = marshal.dumps(batch, _MARSHAL)
        summary = zlib.crc32(written, zlib.crc32(mask)).to_bytes(4, "little")
        checksum = zlib.crc32(summary, checksum)
        if is_first and str in leaves and _TEXT_WITH_A_SLASH in written:
            written = marshal.dumps(list(map(without_its_folder, batch)), _MARSHAL)
            summary = zlib.crc32(written, zlib.crc32(mask)).to_bytes(4, "little")
        lasting = zlib.crc32(summary, lasting)
    return _Reading(checksum, lasting, children, 64 * len(records) + 16 * sum(lengths))


def without_its_folder(value: Any) -> Any:
    return "/" + value.rpartition("/")[2] if type(value) is str and value.startswith("/") else value


def _is_keyed_by_address(record: Any) -> bool:
    key = next(iter(record), None) if type(record) in _MAPPINGS else None
    return type(key) is int and key > _SMALLEST_ADDRESS


def _reference_counts(objects: list[Any]) -> Iterator[int]:
    return map(sys.getrefcount, objects)


def _count_with_one_holder() -> int:
    holder: list[Any] = [[]]
    return next(_reference_counts(list(holder)))


_ONE_HOLDER = _count_with_one_holder()


def _unseen(children: list[Any], seen: set[int]) -> list[Any]:
    """A record that only its parent refers to cannot be met twice, which keeps nearly all of them out of `seen`."""
    if max(_reference_counts(children), default=0) <= _ONE_HOLDER:
        return children
    found = []
    for count, child in zip(list(_reference_counts(children)), children):
        if count <= _ONE_HOLDER:
            found.append(child)
        elif id(child) not in seen:
            seen.add(id(child))
            found.append(child)
    return found


class _Chunk(NamedTuple):
    shape: _Shape
    start: int
    stop: int


class _ChunkSummary(ContentSummary):
    def keep_a_copy(self) -> None:
        """Of the records' own content. Their children are records too."""
        copies = [_detached(it) for it in self.fetch()]
        self.copy = lambda: copies


def _detached(content: Any) -> Any:
    if type(content) is TensorData:
        return TensorData(content.tensor.to("cpu", copy=True))
    return ArrayData(content.array.copy()) if type(content) is ArrayData else content


class Bulk(Aspect):
    """The owner is the container. Each value stands for the content of one chunk of records."""

    def __init__(self, owner: Any, seen: set[int]) -> None:
        """`seen` has the `id` of each object that something else watches, and gains those that may be met again."""
        super().__init__(owner)
        self.members: list[Any] = []
        self.others: list[int] = []  # the numbers of the members that need a watch each
        self.checksum = 0  # of all the content at the start, the same in every run
        self._chunks: list[_Chunk] = []
        self.first_reading: dict[Any, Any] = {}
        waiting: dict[type, list[Any]] = {type(owner): [owner]}
        while waiting:
            records = waiting.pop(next(iter(waiting)))
            for children in self._add(records, seen):
                _sort_by_kind(_unseen(children, seen), waiting)

    @staticmethod
    def can_hold(container: Any) -> bool:
        return is_container(type(container)) and (type(container) is not set or _is_flat_set(container))

    def _add(self, records: list[Any], seen: set[int]) -> Iterator[list[Any]]:
        """The records are of one kind. Yields the children of each chunk."""
        kind, shape = type(records[0]), _shape_of(records[0])
        if shape is None:
            self._add_others(records)
            return
        if shape.accepts:
            accepted = list(map(shape.accepts, records))
            self._add_others(list(compress(records, map(operator.not_, accepted))))
            records = list(compress(records, accepted))
        if is_user_module(kind.__module__) and id(kind) not in seen:
            seen.add(id(kind))
            self._add_others([kind])
        for start in range(0, len(records), _CHUNK):
            part = records[start : start + _CHUNK]
            chunk = _Chunk(shape, len(self.members), len(self.members) + len(part))
            self.members += part
            reading = _read(part, shape, is_first=True)
            if shape.is_repeatable and not _is_keyed_by_address(part[0]):
                self.checksum = zlib.crc32(reading.lasting_checksum.to_bytes(4, "little"), self.checksum)
            if shape.copy:
                self.first_reading[len(self._chunks)] = self._summary(chunk, reading)
                self._chunks.append(chunk)
            yield reading.children

    def _add_others(self, objects: list[Any]) -> None:
        self.others += range(len(self.members), len(self.members) + len(objects))
        self.members += objects

    def _records(self, chunk: _Chunk) -> list[Any]:
        return self.members[chunk.start : chunk.stop]

    def _summary(self, chunk: _Chunk, reading: _Reading) -> ContentSummary:
        def fetch() -> list[Any]:
            assert chunk.shape.copy
            return list(map(chunk.shape.copy, self._records(chunk)))

        size = reading.size
        if chunk.shape in (_TENSOR, _ARRAY):
            size += sum(_bytes_in(record) for record in self._records(chunk))
        identities = zlib.crc32(array("Q", map(id, reading.children)))
        return _ChunkSummary(None, fetch, only_in_this_process=(reading.checksum, identities), size=size)

    def read(self) -> dict[Any, Any]:
        return {
            number: self._summary(chunk, _read(self._records(chunk), chunk.shape, is_first=False))
            for number, chunk in enumerate(self._chunks)
        }

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        for number, saved in values.items():
            chunk = self._chunks[number]
            for record, content in zip(self._records(chunk), saved):
                chunk.shape.write(record, content)

    @property
    def is_flat(self) -> bool:
        return len(self.members) == 1

    def fits(self, values: dict[Any, Any]) -> bool:
        lengths = {number: chunk.stop - chunk.start for number, chunk in enumerate(self._chunks)}
        return all(lengths.get(number) == len(saved) for number, saved in values.items())

    def name(self, path: str, key: Any, position: int) -> str:
        return path


def _bytes_in(record: Any) -> int:
    return int(record.nbytes if hidden.is_array(record) else record.numel() * record.element_size())


def _sort_by_kind(objects: list[Any], groups: dict[type, list[Any]]) -> None:
    present = dict.fromkeys(map(type, objects))
    for kind in present:
        is_of_kind = map(operator.is_, map(type, objects), repeat(kind))
        groups.setdefault(kind, []).extend(objects if len(present) == 1 else compress(objects, is_of_kind))


def member_name(path: str, number: int) -> str:
    return f"{path}[@{number}]"


class MemberIndex:
    """Finds a record's name by its address. Two sorted arrays take a fifth of the memory of a dict."""

    def __init__(self, bulks: Iterable[tuple[str, Bulk]]) -> None:
        self._paths: list[str] = []
        self._starts: list[int] = []
        self.kinds: set[type] = set()
        addresses = array("q")
        for path, bulk in bulks:
            self._paths.append(path)
            self._starts.append(len(addresses))
            addresses.extend(map(id, bulk.members))
            self.kinds.update(map(type, bulk.members))
        self._addresses, self._numbers = addresses[:], addresses[:]
        if not IS_INSTALLED:
            self._numbers = array("q", sorted(range(len(addresses)), key=addresses.__getitem__))
            self._addresses = array("q", sorted(addresses))
        elif addresses:
            source, *results = (
                torch.frombuffer(it, dtype=torch.int64) for it in (addresses, self._addresses, self._numbers)
            )
            torch.sort(source, out=tuple(results))

    def name_of(self, value: object) -> str | None:
        if type(value) not in self.kinds:
            return None
        place = bisect.bisect_left(self._addresses, id(value))
        if place == len(self._addresses) or self._addresses[place] != id(value):
            return None
        number = self._numbers[place]
        bulk = bisect.bisect_right(self._starts, number) - 1
        return member_name(self._paths[bulk], number - self._starts[bulk])
