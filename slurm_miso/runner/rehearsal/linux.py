"""The system calls that a rehearsal needs and Python 3.11 lacks."""

import ctypes
import os

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_NEW_LISTENER = 1, 8
_libc = ctypes.CDLL(None, use_errno=True)


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _call(function: str, *arguments: object) -> int:
    result: int = getattr(_libc, function)(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def enter_mount_namespace() -> None:
    """Later mounts are seen only by this process and its children. The user keeps their own user and group ids."""
    uid, gid = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if uid else 0))
    if uid:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "w") as file:  # noqa: PTH123
                file.write(text)
    _call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)


def mount_overlay(target: os.PathLike[str], upper: os.PathLike[str], work: os.PathLike[str]) -> None:
    # The layers are named by descriptor, because a comma or colon in a path would split the options.
    layers = [os.open(path, os.O_PATH) for path in (target, upper, work)]
    options = "userxattr,lowerdir={},upperdir={},workdir={}".format(*(f"/proc/self/fd/{it}" for it in layers))
    try:
        _call("mount", b"overlay", os.fsencode(target), b"overlay", 0, options.encode())
    finally:
        for descriptor in layers:
            os.close(descriptor)


def adopt_orphans() -> None:
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def install_seccomp_filter(seccomp_call: int, instructions: list[bytes]) -> int:
    """Applies to this thread and whatever it starts. Returns the descriptor on which the filter reports."""
    program = _FilterProgram(len(instructions), b"".join(instructions))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return _call(
        "syscall", seccomp_call, _SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_NEW_LISTENER, ctypes.byref(program)
    )
