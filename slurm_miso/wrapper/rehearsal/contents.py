"""Turns a file into named fields or lines, so that files with equal content compare equal whatever their bytes."""

import csv
import functools
import gzip
import hashlib
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from slurm_miso.wrapper.rehearsal.pickles import DIGEST, digest_of, flatten, read_pickle
from slurm_miso.wrapper.rehearsal.tensorboard import read_scalars
from slurm_miso.wrapper.rehearsal.times import field_without_times, without_stamps, without_times

_LARGEST_TEXT_BYTES = 64 << 20
WHOLE_FILE = "content"


@dataclass(frozen=True)
class FieldContent:
    fields: dict[str, str]

    @classmethod
    def of(cls, fields: dict[str, str]) -> "FieldContent":
        return cls({without_stamps(name) or WHOLE_FILE: field_without_times(name, it) for name, it in fields.items()})


@dataclass(frozen=True)
class LineContent:
    lines: list[str]
    kind: Literal["table", "scalars", "log", "text"]


FileContent = FieldContent | LineContent


def read_content(path: Path | None) -> FileContent:
    if path is None:
        return FieldContent({WHOLE_FILE: "deleted"})
    if path.is_symlink():
        return FieldContent.of({WHOLE_FILE: f"a link to {path.readlink()}"})
    if not path.is_file():
        return FieldContent({WHOLE_FILE: "not a regular file"})
    try:
        content = _parse(path)
    except Exception:  # a damaged or unusual file makes a parser raise anything; its bytes are compared instead
        content = None
    with path.open("rb") as file:
        return content or FieldContent({WHOLE_FILE: _digest_of_stream(file)})


def _parse(path: Path) -> FileContent | None:
    with path.open("rb") as file:
        head = file.read(8)
        file.seek(0)
        if "tfevents" in path.name:
            return LineContent([without_times(line) for line in read_scalars(file.read())], "scalars")
        if path.suffix == ".safetensors":
            return _read_safetensors(file)
        if head.startswith(b"PK\3\4"):
            return _read_archive(file)
        if head.startswith(b"\x1f\x8b"):  # its header holds the time
            with gzip.open(file) as unpacked:
                return FieldContent({WHOLE_FILE: _digest_of_stream(unpacked)})
        if head.startswith(b"\x80"):
            fields = read_pickle(file, str)
            return None if file.read(1) else FieldContent.of(fields)
        if path.stat().st_size > _LARGEST_TEXT_BYTES or b"\0" in (data := file.read()):
            return None
    return _read_text(data.decode(), path.suffix)


def _read_text(text: str, suffix: str) -> FileContent:
    if suffix == ".json":
        with suppress(ValueError):  # it may hold one JSON value on each line
            return FieldContent.of(flatten(json.loads(text)))
    return _as_lines(text, suffix)


def _as_lines(text: str, suffix: str) -> LineContent:
    lines = text.splitlines()
    if suffix in (".csv", ".tsv") and lines:
        header, *rows = csv.reader(lines, delimiter="," if suffix == ".csv" else "\t")
        if all(name[:1].isalpha() for name in header) and all(len(row) == len(header) for row in rows):
            # Each value gets its column's name, which shows whether it is a time.
            named = [" ".join(f"{name}={it}" for name, it in zip(header, row, strict=True) if it) for row in rows]
            lines = [lines[0], *named]
    lines = [without_times(line) for line in lines]
    if suffix in (".csv", ".tsv", ".jsonl", ".json"):
        return LineContent(lines, "table")
    return LineContent(lines, "log" if suffix in (".log", ".out", ".err") else "text")


def _read_archive(file: IO[bytes]) -> FieldContent:
    with zipfile.ZipFile(file) as archive:

        @functools.cache
        def member_digest(name: str) -> str:
            with archive.open(name) as member:
                return _digest_of_stream(member)

        index = next((name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"), None)
        if index is None:
            return FieldContent.of({name: member_digest(name) for name in archive.namelist()})
        with archive.open(index) as pickled:  # written by torch.save
            folder = index.removesuffix(".pkl")
            return FieldContent.of(read_pickle(pickled, lambda key: member_digest(f"{folder}/{key}")))


def _read_safetensors(file: IO[bytes]) -> FieldContent:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    fields, data_start = flatten(header.pop("__metadata__", {}), "metadata"), file.tell()
    for name, tensor in header.items():
        begin, end = tensor["data_offsets"]
        file.seek(data_start + begin)
        fields[name] = digest_of(f"{tensor['dtype']}{tensor['shape']}".encode() + file.read(end - begin))
    return FieldContent.of(fields)


def _digest_of_stream(file: IO[bytes] | gzip.GzipFile) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return DIGEST + digest.hexdigest()[:16]
