"""The system calls that isolation needs and Python 3.11 lacks, and the kernel's lists of mounts and sockets."""

import ctypes
import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_PR_SET_CHILD_SUBREAPER = 36
_UNREACHABLE = (errno.EACCES, errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.ENOTCONN)
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Mount:
    kind: str
    is_read_only: bool


def _call(function: str, *arguments: object) -> None:
    if getattr(_libc, function)(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments)) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def mounts() -> dict[Path, Mount]:
    """Of several mounts at one path, the latest."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, options, *_ = line.split(b" ")
        path = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)
        found[Path(os.fsdecode(path))] = Mount(os.fsdecode(kind), is_read_only=b"ro" in options.split(b","))
    return found


def socket_paths() -> set[Path]:
    rows = [line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines()]
    return {Path(os.fsdecode(row[-1])) for row in rows if row and row[-1].startswith(b"/")}


def enter_mount_namespace() -> None:
    """Later mounts are seen only by this process and its children. The user keeps their own user and group ids."""
    uid, gid = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if uid else 0))
    if uid:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    # Private, because a mount that arrived from outside would be writable.
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)


def by_descriptor(path: Path) -> Path:
    """A name for `path` that still works once a mount hides it. It lasts as long as this process."""
    return Path(f"/proc/self/fd/{os.open(path, os.O_PATH)}")


def bind(source: Path, target: Path) -> None:
    _call("mount", bytes(source), bytes(target), None, _MS_BIND | _MS_REC, None)


def make_read_only(mount_point: Path) -> None:
    try:
        flags = os.statvfs(mount_point).f_flag
    except OSError as error:
        if error.errno in _UNREACHABLE:  # for the program too
            return
        raise
    # A mount that another hides is not a mount point any more. The one that hides it must come first.
    if not flags & os.ST_RDONLY:
        locked = flags & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _call("mount", None, bytes(mount_point), None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked, None)


def mount_memory(target: Path) -> None:
    _call("mount", b"tmpfs", bytes(target), b"tmpfs", 0, None)


def mount_overlay(target: Path, *, lower: Path, upper: Path, work: Path) -> None:
    # The layers are named by descriptor, because a comma or colon in a path would split the options.
    layers = [os.open(path, os.O_PATH) for path in (lower, upper, work)]
    # Without `volatile`, each overlay would flush the whole disk when the program ends.
    options = "userxattr,volatile,lowerdir={},upperdir={},workdir={}".format(*(f"/proc/self/fd/{it}" for it in layers))
    try:
        _call("mount", b"overlay", bytes(target), b"overlay", 0, options.encode())
    finally:
        for descriptor in layers:
            os.close(descriptor)


def adopt_orphans() -> None:
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
