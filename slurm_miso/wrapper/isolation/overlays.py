"""Chooses the directories that get an overlay mount, and mounts them."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.wrapper.isolation import linux
from slurm_miso.wrapper.isolation.files import entries

KERNEL_DIRECTORIES = (Path("/proc"), Path("/sys"))
_ROOT, _DEVICES = Path("/"), Path("/dev")
_SYSTEM_DIRECTORIES = (_DEVICES, Path("/boot"), Path("/etc"), Path("/run"), Path("/usr"))
LARGEST_COPIED_BYTES = 16 << 20


@dataclass(frozen=True)
class Overlay:
    target: Path
    has_mounts_below: bool


def choose_overlays(mounts: Mapping[Path, linux.Mount], likely_written: Sequence[Path]) -> list[Overlay]:
    """Inner directories come first.

    The kernel refuses to overlay a directory that has a mount below it, so its subdirectories get one each.
    """
    above_mounts = {parent for path in mounts for parent in path.parents}
    wanted = {path for directory in likely_written for path in (directory, *directory.parents)}

    def is_worth_visiting(directory: Path) -> bool:
        if directory in KERNEL_DIRECTORIES:
            return False
        if directory in wanted:
            return True
        if any(map(directory.is_relative_to, _SYSTEM_DIRECTORIES)):
            return False
        is_top = directory.parent == _ROOT or directory in mounts or directory in above_mounts
        return os.access(directory, os.X_OK if is_top else os.W_OK)

    def visit(directory: Path, mount: linux.Mount) -> Iterator[Overlay]:
        mount = mounts.get(directory, mount)
        can_be_written = not mount.is_read_only and mount.kind != "autofs" and directory != _DEVICES
        if directory in above_mounts or directory == _ROOT:
            for entry in entries(directory):
                if entry.is_dir(follow_symlinks=False) and is_worth_visiting(Path(entry)):
                    yield from visit(Path(entry), mount)
            if can_be_written and directory in likely_written:
                yield Overlay(directory, has_mounts_below=True)
        elif can_be_written:
            yield Overlay(directory, has_mounts_below=False)

    return list(visit(_ROOT, linux.Mount("", is_read_only=False)))


def mount(overlay: Overlay, layer: Path) -> None:
    """What the program writes goes to `layer`/upper."""
    target, lower = overlay.target, overlay.target
    originals = {}
    if overlay.has_mounts_below:
        lower = layer / "lower"
        originals = {path: linux.by_descriptor(path) for path in _imitate(target, lower)}
    (layer / "work").mkdir()
    linux.mount_overlay(target, lower=lower, upper=layer / "upper", work=layer / "work")
    for path, original in originals.items():
        linux.bind(original, path)


def _imitate(directory: Path, imitation: Path) -> list[Path]:
    """Copies the links and small files. Returns the other entries, for which it leaves empty mount points."""
    imitation.mkdir()
    others = []
    for entry in entries(directory):
        with suppress(FileNotFoundError, PermissionError):
            status, copy = entry.stat(follow_symlinks=False), imitation / entry.name
            is_small = stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST_COPIED_BYTES
            if entry.is_symlink() or (is_small and os.access(entry, os.R_OK)):
                shutil.copy2(entry, copy, follow_symlinks=False)
                continue
            if entry.is_dir():
                copy.mkdir()
            else:
                copy.touch()
            others.append(Path(entry))
    return others
