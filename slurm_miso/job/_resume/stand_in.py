"""An object that behaves as the program's loader does, and tells the adapter of each pass over it."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

_NOT_FORWARDED = {
    *("__class__", "__class_getitem__", "__del__", "__dict__", "__getattr__", "__getattribute__", "__init__"),
    *("__init_subclass__", "__iter__", "__new__", "__subclasshook__", "__weakref__"),
}


def stand_in(real: Any, **special: Callable[..., Any]) -> Any:
    """`special` has the special methods that differ from the real object's, without their `self`."""
    kind: type = type(real)
    return _class_for(kind, frozenset(special))._of(real, special)


def for_loader(loader: Any, begin_pass: Callable[[], Iterator[Any]]) -> Any:
    return stand_in(loader, __iter__=begin_pass)


@functools.lru_cache(maxsize=None)
def _class_for(kind: type, own: frozenset[str]) -> Any:
    """Python looks for special methods on the class, so the stand-in's class has exactly those of the real one."""

    def real(self: Any) -> Any:
        return object.__getattribute__(self, "_parts")[0]

    def unwrapped(value: Any) -> Any:
        return real(value) if getattr(type(value), "_slurm_miso_stand_in", False) else value

    def forward(name: str) -> Callable[..., Any]:
        return lambda self, *arguments, **options: getattr(real(self), name)(*map(unwrapped, arguments), **options)

    def replace(name: str) -> Callable[..., Any]:
        return lambda self: object.__getattribute__(self, "_parts")[1][name]()

    def make(cls: type, target: Any, special: dict[str, Any]) -> Any:
        instance: Any = object.__new__(cls)
        object.__setattr__(instance, "_parts", (target, special))
        return instance

    def attribute(self: Any, name: str) -> Any:
        return object.__getattribute__(self, name) if name in own else getattr(real(self), name)

    names = {name for name in dir(kind) if name.startswith("__") and callable(getattr(kind, name, None))}
    members: dict[str, Any] = {name: forward(name) for name in names - _NOT_FORWARDED}
    members.update({name: replace(name) for name in own})
    members.update(
        __module__=kind.__module__,
        __doc__=kind.__doc__,
        __getattribute__=attribute,  # this answers `__class__` too, so isinstance agrees
        __new__=lambda cls, *arguments, **options: kind(*arguments, **options),
        __eq__=lambda self, other: real(self) == unwrapped(other),
        __ne__=lambda self, other: real(self) != unwrapped(other),
        __reduce_ex__=lambda self, protocol: (next, (iter([real(self)]),)),  # a copy is of the real object
        _slurm_miso_stand_in=True,
        _of=classmethod(make),
    )
    return type(kind.__name__, (), members)
