"""Each run of a script truncates the file of `slurm-miso run ... > file`, so the earlier output is restored."""

import fcntl
import os
import stat
from pathlib import Path

from slurm_miso.spool.files import replace_file

MAX_BYTES = 1 << 26
TOO_MUCH = f"a requeue would discard over {MAX_BYTES >> 20} MiB of output that its script redirects (use >>)"


class Redirects:
    """The output streams that go to a file which is not open for appending. The job's own log is always appended to."""

    def __init__(self, copy: Path) -> None:
        streams = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
        self._starts = {stream: os.lseek(stream, 0, os.SEEK_CUR) for stream in streams if _is_rewritten(stream)}
        self._copy = copy

    def _copy_of(self, stream: int) -> Path:
        return self._copy.with_name(f"{self._copy.name}.{stream}")

    def restore(self) -> None:
        for stream in self._starts:
            if self._copy_of(stream).exists():
                _write(stream, self._copy_of(stream).read_bytes())

    def is_too_much(self) -> bool:
        return any(os.lseek(stream, 0, os.SEEK_CUR) - start > MAX_BYTES for stream, start in self._starts.items())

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

    def keep(self) -> None:
        replace_file(self._copy, bytes(self._content), mode=0o600)


def _is_rewritten(stream: int) -> bool:
    return stat.S_ISREG(os.fstat(stream).st_mode) and not fcntl.fcntl(stream, fcntl.F_GETFL) & os.O_APPEND


def _write(stream: int, content: bytes) -> None:
    with os.fdopen(stream, "wb", closefd=False) as file:
        file.write(content)
