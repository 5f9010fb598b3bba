"""What the Lightning and Trainer adapters have in common: both rely on private methods of releases that we know."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any, Callable, Iterator

# The oldest and the newest release that the tests have run on.
_KNOWN_RELEASES = {
    "lightning": ((2, 2), (2, 6)),
    "pytorch_lightning": ((2, 2), (2, 6)),
    "transformers": ((4, 57), (5, 27)),
}


def unknown_release(package: str) -> str:
    """The reason to pin the job, or an empty string."""
    version = str(sys.modules[package].__version__)
    oldest, newest = _KNOWN_RELEASES[package]
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        return ""
    return "it uses {} {}, and slurm-miso knows how to resume only {}.{} to {}.{}".format(
        package, version[:30], *oldest, *newest
    )


@contextlib.contextmanager
def intercepted(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """For one object and for the length of the block. `replacement` gets the original method as its first argument."""
    original, own = getattr(owner, name), vars(owner).get(name)
    vars(owner)[name] = lambda *arguments, **options: replacement(original, *arguments, **options)
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        if own:
            vars(owner)[name] = own
