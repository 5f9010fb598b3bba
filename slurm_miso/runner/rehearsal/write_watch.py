"""Sees each file that the program is about to write, rename or delete, whatever language it is written in.

A seccomp filter holds those system calls until a thread of ours has looked at the path; see seccomp_unotify(2).
This guards against accidents. It is not a security boundary.
"""

import errno
import fcntl
import os
import platform
import queue
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.runner.rehearsal import linux

# Gets the path, and whether the call opens it (and so follows a link). Returns whether the call may go ahead.
MayWrite = Callable[[Path, bool], bool]


@dataclass(frozen=True)
class _SystemCall:
    paths: tuple[tuple[int | None, int], ...]  # which arguments hold a directory's descriptor and a path from there
    opens: bool = False
    flags: int | None = None  # the argument that holds the flags of open()


_OPENAT = _SystemCall(((0, 1),), opens=True, flags=2)
_UNLINKAT, _RENAMEAT = _SystemCall(((0, 1),)), _SystemCall(((0, 1), (2, 3)))
_TRUNCATE = _SystemCall(((None, 0),), opens=True)
_X86_64 = {
    2: _SystemCall(((None, 0),), opens=True, flags=1),  # open
    76: _TRUNCATE,
    82: _SystemCall(((None, 0), (None, 1))),  # rename
    85: _TRUNCATE,  # creat
    87: _SystemCall(((None, 0),)),  # unlink
    257: _OPENAT,
    263: _UNLINKAT,
    264: _RENAMEAT,
    316: _RENAMEAT,  # renameat2
}
_AARCH64 = {35: _UNLINKAT, 38: _RENAMEAT, 45: _TRUNCATE, 56: _OPENAT, 276: _RENAMEAT}
# For each machine: its AUDIT_ARCH constant, the number of seccomp(), and the calls to watch.
_MACHINES = {"x86_64": (0xC000003E, 317, _X86_64), "aarch64": (0xC00000B7, 277, _AARCH64)}

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_RECEIVE, _RESPOND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _PATH_MAX = -100, 4096


def watch_writes(may_write: MayWrite) -> None:
    """Watches the programs that this thread starts from now on. Raises OSError if the kernel cannot."""
    if platform.machine() not in _MACHINES:
        raise OSError(errno.ENOSYS, f"{platform.machine()} is not supported")
    architecture, seccomp_call, calls = _MACHINES[platform.machine()]
    listener: queue.SimpleQueue[int] = queue.SimpleQueue()
    # Started before the filter exists, so that the thread's own writes do not wait for itself.
    threading.Thread(target=lambda: _serve(listener.get(), calls, may_write), daemon=True).start()
    listener.put(linux.install_seccomp_filter(seccomp_call, _filter(architecture, calls)))


def _filter(architecture: int, calls: dict[int, _SystemCall]) -> list[bytes]:
    """Classic BPF over struct seccomp_data: the call's number is at 0, the architecture at 4, the arguments at 16."""

    def step(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)

    allow, notify = step(_RETURN, _ALLOW), step(_RETURN, _NOTIFY)
    program = [step(_LOAD, 4), step(_JUMP_IF_EQUAL, architecture, 1), allow, step(_LOAD, 0)]
    for number, call in calls.items():
        body = [notify]
        if call.flags is not None:
            writing = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
            body = [step(_LOAD, 16 + 8 * call.flags), step(_JUMP_IF_ANY_BIT, writing, 1), allow, notify]
        program += [step(_JUMP_IF_EQUAL, number, 0, len(body)), *body]
    return [*program, allow]


def _serve(listener: int, calls: dict[int, _SystemCall], may_write: MayWrite) -> None:
    while True:
        with suppress(OSError):  # a signal took the caller out of its call
            request = bytearray(_REQUEST.size)
            fcntl.ioctl(listener, _RECEIVE, request)
            request_id, pid, _, number, _, _, *arguments = _REQUEST.unpack(request)
            call, error = calls[number], 0
            try:
                paths = [_path(pid, None if at is None else arguments[at], arguments[it]) for at, it in call.paths]
                if not all(may_write(path, call.opens) for path in paths):
                    error = errno.EROFS
            except OSError as failure:
                error = failure.errno or errno.EIO
            fcntl.ioctl(listener, _RESPOND, _RESPONSE.pack(request_id, 0, -error, 0 if error else _CONTINUE))


def _path(pid: int, directory: int | None, address: int) -> Path:
    """With its directories resolved, but not its last part, which may be a link."""
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        name = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])
    descriptor = _AT_FDCWD if directory is None else struct.unpack("ii", struct.pack("Q", directory))[0]
    path = Path(f"/proc/{pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{pid}/fd/{descriptor}", name)
    return Path(os.path.realpath(path.parent), path.name)
