"""Reads a pickle as plain data. Nothing that it names is imported or called, so PyTorch need not be installed."""

import hashlib
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any

DIGEST = "digest "
_LONGEST_LISTED = 64


def digest_of(data: bytes) -> str:
    return DIGEST + hashlib.sha256(data).hexdigest()[:16]


class _Recorded:
    """Stands in for any class or function, and records what the pickle does with it."""

    arguments: tuple[object, ...]
    items: dict[object, object]
    state: object

    def __new__(cls, *arguments: object, **keywords: object) -> "_Recorded":
        self = super().__new__(cls)
        self.arguments, self.items, self.state = arguments, dict(keywords.items()), None
        return self

    def __call__(self, *arguments: object) -> "_Recorded":
        return _Recorded(self, *arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[object]) -> None:
        self.items.update(enumerate(values, len(self.items)))


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage_digest: Callable[[str], str]) -> None:
        super().__init__(file)
        self._storage_digest = storage_digest

    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Recorded,), {})

    def persistent_load(self, reference: Any) -> Any:
        _, element_type, key, *_ = reference  # how torch.save refers to a tensor's data
        return element_type, self._storage_digest(key)


def read_pickle(file: IO[bytes], storage_digest: Callable[[str], str]) -> dict[str, str]:
    return flatten(_Reader(file, storage_digest).load())


def flatten(value: object, name: str = "", within: tuple[int, ...] = ()) -> dict[str, str]:
    """Nested data as {"optimizer.state.0.step": "12"}. An array, or a long list of numbers, is one digest."""
    if id(value) in within:
        return {name: "a reference to itself"}
    within = (*within, id(value))

    def as_text(part: object) -> str:
        return part if isinstance(part, str) else " ".join(flatten(part, "", within).values())

    parts: Iterable[tuple[object, object]]
    if isinstance(value, _Recorded):
        if type(value).__name__.startswith(("_rebuild_", "_reconstruct", "_frombuffer")):
            return {name: digest_of(as_text([value.arguments, value.state]).encode())}
        attributes = value.state if isinstance(value.state, dict) else {"state": value.state}
        parts = [*enumerate(value.arguments), *value.items.items()]
        if value.state:
            parts += attributes.items()
    elif isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, set | frozenset):
        return flatten(sorted(map(as_text, value)), name, within)
    elif isinstance(value, list | tuple):
        if len(value) > _LONGEST_LISTED and all(isinstance(it, int | float) for it in value):
            return {name: digest_of(repr(list(value)).encode())}
        parts = enumerate(value)
    elif isinstance(value, bytes | bytearray):
        return {name: digest_of(bytes(value))}
    else:
        return {name: value.__name__ if isinstance(value, type) else repr(value)}
    fields: dict[str, str] = {}
    for key, part in parts:
        fields |= flatten(part, f"{name}.{as_text(key)}" if name else as_text(key), within)
    return fields or {name: f"empty {type(value).__name__}"}
