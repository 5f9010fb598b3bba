"""A private view of all files, in which each run begins from the user's files as they are."""

import os
import shlex
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.wrapper.isolation import linux, overlays
from slurm_miso.wrapper.isolation.copies import Copier, upper_path
from slurm_miso.wrapper.isolation.files import files_under, remove_tree
from slurm_miso.wrapper.isolation.places import SHARED_MEMORY, Places

_LAUNCHERS = ("srun", "sbatch", "salloc")  # what these start is slurmd's child, and sees the real files


class Workspace:
    def __init__(self, places: Places, scratch: Path, *, copy: bool) -> None:
        self.directory = places.directory
        self.private = scratch / "job"  # the same directory inside and outside, emptied for each run
        self._places, self._scratch, self._copy = places, scratch, copy
        self._layers: dict[overlays.Overlay, Path] = {}
        self._uppers: dict[Path, Path] = {}
        self._before: dict[Path, tuple[int, int]] = {}

    def reset(self) -> None:
        """Discards what the last run wrote."""
        for directory in (self.private, self._scratch / "layers"):
            remove_tree(directory)
            directory.mkdir()
        likely_written = self._places.likely_written()  # this also makes an automounter mount them
        chosen = overlays.choose_overlays(linux.mounts(), likely_written)
        self._layers = {overlay: self._scratch / "layers" / str(index) for index, overlay in enumerate(chosen)}
        self._uppers = {overlay.target: layer / "upper" for overlay, layer in self._layers.items()}
        for upper in self._uppers.values():
            upper.mkdir(parents=True)
        copier = Copier(self._uppers, self._scratch)
        if self._copy:
            copier.copy_subdirectories(self.directory)
        if os.geteuid():
            copier.copy_what_others_own(self._places)
        copier.finish()
        self._before = {path: _version(upper) for path, upper in self._upper_files().items()}

    def enter(self) -> None:
        """Isolates this process, which must have one thread, and whatever it starts."""
        try:
            linux.enter_mount_namespace()
            real_mounts = linux.mounts()
            linux.bind(self._scratch, self._scratch)  # a mount of its own, which stays writable
            for path, mount in sorted(real_mounts.items()):
                if mount.kind != "autofs" and not any(map(path.is_relative_to, overlays.KERNEL_DIRECTORIES)):
                    linux.make_read_only(path)
            scratch, sockets = linux.by_descriptor(self._scratch), self._hidden_sockets()
            self._mount_overlays(scratch)
            linux.bind(scratch, self._scratch)
            for path, original in sockets.items():
                with suppress(OSError):  # its server has ended
                    linux.bind(original, path)
            self._replace_launchers()
            os.chdir(self.directory)
        except OSError as error:
            raise MisoError(
                f"cannot protect your files from the program, so it was not run ({error.strerror}). "
                "That needs Linux 5.13 with user namespaces enabled. Try another machine, or ask your administrator."
            ) from error

    def changes(self) -> dict[str, Path | None]:
        """The results that the run wrote, by their names from the working directory. None stands for a deleted file."""
        now = self._upper_files()
        changed: dict[Path, Path | None] = dict.fromkeys(self._before.keys() - now.keys())
        for path, upper in now.items():
            if _version(upper) != self._before.get(path):
                is_deleted = stat.S_ISCHR(upper.lstat().st_mode)  # how an overlay marks a deletion
                changed[path] = None if is_deleted else upper
        results = filter(self._places.is_result, changed)
        return {os.path.relpath(path, self.directory): changed[path] for path in results}

    def refused_launcher(self) -> str:
        """The name of a Slurm command with which the program has tried to leave the isolation."""
        return next((name for name in _LAUNCHERS if (self.private / f"{name}.refused").exists()), "")

    def _upper_files(self) -> dict[Path, Path]:
        return {
            target / file.relative_to(upper): file
            for target, upper in self._uppers.items()
            for file in files_under(upper)
        }

    def _hidden_sockets(self) -> dict[Path, Path]:
        """A socket, such as that of the user database, does not work through an overlay."""
        found = {}
        for path in linux.socket_paths():
            with suppress(OSError):
                if path.is_socket() and upper_path(self._uppers, path.resolve()):
                    found[path] = linux.by_descriptor(path)
        return found

    def _mount_overlays(self, scratch: Path) -> None:
        needed = {path for it in (self.directory, *self._places.isolated) for path in (it, *it.parents)}
        for overlay, layer_outside in self._layers.items():
            layer = scratch / layer_outside.relative_to(self._scratch)
            for left_by_last_start in ("work", "lower"):
                remove_tree(layer / left_by_last_start)
            if overlay.target == SHARED_MEMORY and overlay.target not in needed:
                linux.mount_memory(layer)  # a disk would slow data loaders down
                (layer / "upper").mkdir()
            try:
                overlays.mount(overlay, layer)
            except OSError as error:
                if overlay.target in needed:  # any other directory stays read-only
                    raise MisoError(
                        f"cannot protect {overlay.target} with an overlay mount, so the program was not run "
                        f"({error.strerror}). That needs Linux 5.13, and TMPDIR on a local disk."
                    ) from error

    def _replace_launchers(self) -> None:
        for name in _LAUNCHERS:
            refuser = self.private / name
            refuser.write_text(f"#!/bin/sh\n: > {shlex.quote(f'{refuser}.refused')}\nexit 1\n")
            refuser.chmod(0o700)
            for directory in {*os.get_exec_path(), "/usr/bin", "/usr/local/bin"}:
                if os.access(Path(directory, name), os.X_OK):
                    linux.bind(refuser, Path(directory, name))


@contextmanager
def temporary_workspace(
    command: Sequence[str], isolate: Sequence[Path] = (), *, copy: bool = False
) -> Iterator[Workspace]:
    scratch = Path(tempfile.mkdtemp(prefix="slurm-miso-isolated-")).resolve()
    try:
        yield Workspace(Places.of(command, isolate), scratch, copy=copy)
    finally:
        remove_tree(scratch)


def _version(file: Path) -> tuple[int, int]:
    status = file.lstat()
    return status.st_ino, status.st_ctime_ns
