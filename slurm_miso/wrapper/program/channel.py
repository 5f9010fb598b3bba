"""The wrapper's end of the socket that `slurm_miso.job` talks to.

The socket is abstract, so it reaches through srun, torchrun and Apptainer with no file to share.
"""

import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from slurm_miso.model.messages import Count
from slurm_miso.wrapper.continuity.resume import Position

_DELIVERY_S = 5.0  # a request may be waiting for a disk or for Slurm


@dataclass(frozen=True)
class Packet:
    at_s: float
    batches: Count
    total: Count | None = None
    stop: Count | None = None  # where its loop ends, in its own count
    signal: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    ranks: int = 1
    world: int = 1
    peak_mib: Count = 0
    pinned_because: Annotated[str, msgspec.Meta(max_length=200)] = ""
    saved: bool = False
    finished: bool = False  # the process is exiting, and not because of a save or an exception
    began_at: Count = 0  # the count at which its loop began
    spans_runs: bool = False  # the program gave that count itself
    resumed_from: str = ""
    checkpoint_dir: str = ""
    is_adapted: bool = False  # an adapter saves for it
    sees_failed_allocations: bool = False
    shared_file: str = ""  # it appends to this, whose rows could not be taken back after a crash
    in_step: bool = False  # it runs under srun, so Slurm signals it directly


@dataclass(frozen=True)
class ProgramRequest:
    """From any process of the program, on a connection without packets. Those from "keep" on await an answer."""

    topic: Literal[
        "loaded",  # it reads a file, which is to be watched
        "read_once",  # in its loop
        "read_again",
        "written",
        "keep",  # it reads a small file, of which it may later need a copy
        "copy",
        "disregard",  # the file may change
        "start",  # it is about to do its first batch after a restart
        "may_checkpoint",  # an adapter is about to save and go on; the save counts once `path` has been replaced
        "checkpointed",
        "not_checkpointed",
        "save_failed",  # an adapter that was to save and exit could not write, and goes on
        "forget",  # it has a checkpoint of its own, and requeues itself
        "stop",
        "failed_allocation",
        "sigterm",
        "checkpoint_dir",
    ]
    path: str = ""
    version: tuple[int, int] | None = None  # the file's size and time, as the program sees them
    appends: bool = False
    is_in_loop: bool = False
    position: Position | None = None
    cause: str = ""
    seconds: float = 0.0  # that a save has taken


@dataclass(frozen=True)
class Member:
    """A process of the program that has imported `job` and connected."""

    pid: int  # as we see it, also from another PID namespace
    connection: socket.socket

    def send(self, word: bytes) -> None:
        with suppress(OSError):
            self.connection.send(word, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def send_with_file(self, word: bytes, descriptor: int) -> None:
        with suppress(OSError):
            socket.send_fds(self.connection, [word], [descriptor], socket.MSG_NOSIGNAL)


class Channel:
    def __init__(
        self, on_packet: Callable[[Member, Packet | None], None], on_request: Callable[[Member, ProgramRequest], None]
    ) -> None:
        """`on_packet` gets None when a member has gone. Both are called in the thread of the member's connection."""
        self.name = f"slurm-miso-{os.urandom(12).hex()}"
        self._on_packet, self._on_request = on_packet, on_request
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(socket.SOMAXCONN)
        self._readers: dict[Member, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """First delivers what has been sent, since a program can exit before its packets are read."""
        self._listener.shutdown(socket.SHUT_RDWR)  # connections that are waiting are still accepted
        self._acceptor.join()
        deadline_s = time.monotonic() + _DELIVERY_S
        for member, reader in self._readers.copy().items():
            with suppress(OSError):
                member.connection.shutdown(socket.SHUT_RD)  # a process may outlive the command
            reader.join(deadline_s - time.monotonic())

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if uid == os.getuid():  # anyone on the node can find the socket
                    member = Member(pid, connection)
                    self._readers[member] = reader = threading.Thread(target=self._read, args=(member,), daemon=True)
                    reader.start()
                else:
                    connection.close()

    def _read(self, member: Member) -> None:
        with member.connection, suppress(OSError):
            while data := member.connection.recv(1 << 16):
                with suppress(msgspec.DecodeError):
                    if data.startswith(b'{"topic"'):
                        self._on_request(member, msgspec.json.decode(data, type=ProgramRequest))
                    else:
                        self._on_packet(member, msgspec.json.decode(data, type=Packet))
        self._on_packet(member, None)
        del self._readers[member]
