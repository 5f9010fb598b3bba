"""Messages to the wrapper that any process, thread or signal handler of the program may send."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import zlib

# The wrapper keeps copies of the program's inputs within these limits, and only watches the others.
LARGEST_KEPT_BYTES = 1 << 22
MOST_KEPT_FILES = 1000
_ANSWER_S = 60.0


def connect() -> socket.socket | None:
    """None where there is no wrapper."""
    name = os.environ.get("SLURM_MISO_SOCKET")
    if not name:
        return None
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    channel.settimeout(None)
    if channel.connect_ex("\0" + name) == 0:
        return channel
    channel.close()
    return None


def send(channel: socket.socket, topic: str, **details: object) -> None:
    with contextlib.suppress(OSError):
        channel.send(json.dumps({"topic": topic, **details}).encode(), socket.MSG_NOSIGNAL)


def ask(topic: str, **details: object) -> bytes:
    """Waits for the wrapper's answer, which is empty if there is none."""
    channel = connect()
    if channel:
        with channel, contextlib.suppress(OSError):
            send(channel, topic, **details)
            channel.settimeout(_ANSWER_S)
            return channel.recv(16)
    return b""


def as_unicode(text: str) -> str:
    return text.encode(errors="replace").decode()


def name_of(path: str) -> str:
    """A file's name may hold bytes that JSON cannot. `path_of` is the inverse."""
    return path if as_unicode(path) == path else os.fsencode(path).hex()


def path_of(name: str) -> str:
    return name if name.startswith("/") else os.fsdecode(bytes.fromhex(name))


def key_of(path: str) -> str:
    """Short enough for a thousand of them to fit in an environment variable."""
    return f"{zlib.crc32(os.fsencode(path)):x}"
