"""Reads and replaces small versioned files safely, even in a directory that a user controls."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from slurm_miso.errors import MisoError

VERSION = 1
_STALE_RETRIES = 10
T = TypeVar("T")


class BadMessage(MisoError):
    """The file exists, but is unreadable, malformed or untrustworthy."""


class Malformed(BadMessage):
    """The file was read, and reading it again will not help."""


class _Envelope(msgspec.Struct):
    version: int
    message: msgspec.Raw


def read_message(path: Path | str, kind: type[T], *, max_bytes: int, owner: int | None = None) -> T | None:
    """None if there is no such file. Never follows a link, and never blocks on a FIFO or a lock."""
    try:
        envelope = msgspec.json.decode(_read_latest(path, max_bytes, owner), type=_Envelope)
        if envelope.version > VERSION:
            raise BadMessage(f"{path} has format {envelope.version}, from a newer slurm-miso. Upgrade this one.")
        return msgspec.json.decode(envelope.message, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BadMessage(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Malformed(f"{path} is malformed") from error


def _read_latest(path: Path | str, max_bytes: int, owner: int | None) -> bytes:
    """NFS gives ESTALE if another machine replaces the file between our open and our read."""
    for _ in range(_STALE_RETRIES):
        try:
            return _read_plain_file(path, max_bytes, owner)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return _read_plain_file(path, max_bytes, owner)


def look_again_in(directory: Path) -> None:
    """Opening a directory makes NFS check it, and forget the names that it remembers as absent there."""
    with suppress(OSError):  # the read that follows reports the error
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))


def _read_plain_file(path: Path | str, max_bytes: int, owner: int | None) -> bytes:
    parent, name = os.path.split(path)
    # Opening the directory also makes NFS look again for a file that it remembers as absent.
    directory = os.open(parent or ".", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        descriptor = _open_present_version(name, directory)
    finally:
        os.close(directory)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or owner not in (None, status.st_uid):
            raise BadMessage(f"{path} is not a plain file of its writer")
        if status.st_size > max_bytes:
            raise BadMessage(f"{path} is larger than {max_bytes:,} bytes")
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def _open_present_version(name: str, directory: int) -> int:
    """Fails with ESTALE if another machine replaces the file meanwhile, where an open by name could wait for ever.

    An NFSv4 server makes the reader wait while it recalls the writer's delegation. The reader's pauses double, and
    once they are longer than the writer's, each new attempt by name meets a new file with a new delegation.
    """
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
    try:  # this gives ELOOP for a symbolic link
        return _open_without_delegation(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def write_message(path: Path, message: object, *, mode: int = 0o644) -> None:
    replace_file(path, msgspec.json.encode({"version": VERSION, "message": message}), mode=mode)


def replace_file(path: Path, content: bytes, *, mode: int = 0o644) -> None:
    """A reader sees the old content or the new, never a part. The mode is set regardless of the umask."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with os.fdopen(_open_without_delegation(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def _open_without_delegation(path: Path | str, flags: int) -> int:
    """With O_DIRECT, a client of NFS 4.1 or later declines a delegation.

    Each recall of one costs the other machine 0.1 s. And a reader that gets one just as the file is replaced can keep
    the name tied to the old file, which then gives ESTALE for as long as anyone on that machine goes on trying it.
    """
    try:
        descriptor = os.open(path, flags | os.O_DIRECT, 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        if flags & os.O_CREAT:  # a file system without O_DIRECT may have made the file before it refused
            Path(path).unlink(missing_ok=True)
        return os.open(path, flags, 0o600)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)  # our reads and writes are not aligned
    return descriptor


@contextmanager
def acting_as(uid: int, gid: int) -> Iterator[None]:
    """Switches root's effective ids for the block. It does nothing for other users."""
    if os.geteuid() != 0:
        yield
        return
    own_gid = os.getegid()
    os.setegid(gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
