"""Reads text from a file that may be gzipped, in one pass and with limits on its size."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from slurm_miso.errors import MisoError

MAX_FILE_BYTES = 4 << 30
MAX_LINE = 1 << 20
MAX_BLANK_LINES = 1_000_000  # a small gzip file can hold billions, which would take minutes to skip
_GZIP_MAGIC = b"\x1f\x8b"


def too_large(path: Path, limit_bytes: int) -> MisoError:
    return MisoError(f"{path} is larger than {limit_bytes >> 20:,} MiB. Use a shorter period.")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 become U+FFFD, since a job's name may hold any."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large(path, MAX_FILE_BYTES)
    with path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            with io.TextIOWrapper(content, encoding="utf-8-sig", errors="replace") as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            cause = "If it was made with ssh -t, which alters binary data, leave out -t."
            raise MisoError(f"{path} is a damaged or cut-off gzip file: {error}. {cause}") from error


def read_rest(path: Path, file: TextIO, limit_bytes: int) -> str:
    """Reads in pieces, since one read up to the limit would hold a file that is too large twice over."""
    if path.stat().st_size > limit_bytes:
        raise too_large(path, limit_bytes)
    pieces, size = [], 0
    while piece := file.read(MAX_LINE):
        size += len(piece)
        if size > limit_bytes:
            raise too_large(path, limit_bytes)
        pieces.append(piece)
    return "".join(pieces)


def stream_lines(path: Path, head: Iterable[str], file: TextIO) -> Iterator[str]:
    """`head` is the lines that have already been read."""
    size = blank_lines = 0
    for line in chain(head, iter(partial(file.readline, MAX_LINE), "")):
        size += len(line)
        if len(line) == MAX_LINE:
            raise MisoError(f"{path} has a line of over {MAX_LINE:,} characters, which is too long for a trace.")
        if size > MAX_FILE_BYTES:
            raise too_large(path, MAX_FILE_BYTES)
        if line.isspace() and (blank_lines := blank_lines + 1) > MAX_BLANK_LINES:
            raise MisoError(f"{path} has more than {MAX_BLANK_LINES:,} blank lines. Remove them.")
        yield line
