"""Walks and removes directory trees, without following links."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path


def entries(directory: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(directory) as found:
        return list(islice(found, most))
    return []


def nearest_entries(directory: Path, most: int) -> Iterator[os.DirEntry[str]]:
    """Breadth first, so that a large data set does not hide the directories beside it."""
    waiting = deque([directory])
    while waiting and most > 0:
        found = entries(waiting.popleft(), max(1, most // 2))
        most -= len(found)
        waiting += [Path(entry) for entry in found if entry.is_dir(follow_symlinks=False)]
        yield from found


def files_under(directory: Path) -> Iterator[Path]:
    """Everything but directories."""
    for entry in entries(directory):
        if entry.is_dir(follow_symlinks=False):
            yield from files_under(Path(entry))
        else:
            yield Path(entry)


def remove_tree(directory: Path) -> None:
    """Also removes directories without write permission, such as the one that an overlay mount leaves."""
    if directory.exists():
        directory.chmod(0o700)
        for entry in entries(directory):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(Path(entry))
            else:
                Path(entry).unlink()
        directory.rmdir()
