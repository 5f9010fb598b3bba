"""Each run of a script truncates the file of `slurm-miso run ... > file`, so the earlier output is restored."""

import fcntl
import os
import stat
from pathlib import Path

from slurm_miso.spool.files import read_message, replace_file, write_message

MAX_BYTES = 1 << 26
TOO_MUCH = f"a requeue would discard over {MAX_BYTES >> 20} MiB of output that its script redirects (use >>)"
_CHANGED = (
    "a requeue would undo changes to a file that an earlier line of its script wrote with > "
    "(move that > into the command, as in `slurm-miso once -- sh -c '... > FILE'`)"
)
_Version = tuple[int, int]


class Redirects:
    """The output streams that go to a file which is not open for appending. The job's own log is always appended to."""

    def __init__(self, copy: Path) -> None:
        streams = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
        self._starts = {stream: os.lseek(stream, 0, os.SEEK_CUR) for stream in streams if _is_rewritten(stream)}
        self._copy, self._list = copy, copy.with_name("redirected.json")
        self.paths = [str(Path(f"/proc/self/fd/{stream}").readlink()) for stream in self._starts]
        # The files of the finished lines, as those lines left them.
        self._finished = read_message(self._list, dict[str, _Version], max_bytes=1 << 22) or {}

    def _copy_of(self, stream: int) -> Path:
        return self._copy.with_name(f"{self._copy.name}.{stream}")

    def restore(self) -> None:
        for stream in self._starts:
            if self._copy_of(stream).exists():
                _write(stream, self._copy_of(stream).read_bytes())

    def discard(self) -> None:
        for stream in self._starts:
            self._copy_of(stream).unlink(missing_ok=True)

    def seek_to_end(self) -> None:
        for stream in self._starts:
            os.lseek(stream, 0, os.SEEK_END)

    def is_too_much(self) -> bool:
        return any(os.lseek(stream, 0, os.SEEK_CUR) - start > MAX_BYTES for stream, start in self._starts.items())

    def note_finished(self) -> None:
        if self.paths:
            write_message(self._list, self._finished | {path: _version(path) for path in self.paths}, mode=0o600)

    def pinned_because(self) -> str:
        if self.is_too_much():
            return TOO_MUCH
        earlier = {path: version for path, version in self._finished.items() if path not in self.paths}
        return _CHANGED if any(_version(path) != version for path, version in earlier.items()) else ""

    def keep(self) -> None:
        for stream, start in self._starts.items():
            with Path(f"/proc/self/fd/{stream}").open("rb") as written:
                written.seek(start)
                replace_file(self._copy_of(stream), written.read(), mode=0o600)


class Piped:
    """The same for `name=$(slurm-miso once ...)`, whose output cannot be read back and so is copied as it passes."""

    def __init__(self, copy: Path) -> None:
        self._copy, self._content = copy.with_name(f"{copy.name}.piped"), bytearray()

    @staticmethod
    def applies() -> bool:
        return stat.S_ISFIFO(os.fstat(1).st_mode)

    def restore(self) -> None:
        if self._copy.exists():
            _write(1, self._copy.read_bytes())

    def pass_on(self, source: int) -> None:
        while chunk := os.read(source, 1 << 16):
            self._content += b"" if self.is_too_much() else chunk
            _write(1, chunk)

    def is_too_much(self) -> bool:
        return len(self._content) > MAX_BYTES

    def first_line(self) -> str:
        return os.fsdecode(bytes(self._content[:4096])).partition("\n")[0]

    def keep(self) -> None:
        replace_file(self._copy, bytes(self._content), mode=0o600)


def _version(path: str) -> _Version:
    try:
        status = Path(path).stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def _is_rewritten(stream: int) -> bool:
    return stat.S_ISREG(os.fstat(stream).st_mode) and not fcntl.fcntl(stream, fcntl.F_GETFL) & os.O_APPEND


def _write(stream: int, content: bytes) -> None:
    with os.fdopen(stream, "wb", closefd=False) as file:
        file.write(content)
