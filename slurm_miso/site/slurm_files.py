"""Reads and edits Slurm's configuration files, so that every edit can be undone byte for byte.

Each line that we add ends in a marker comment. A line that we replace stays above the new one, commented out with a
different marker.
"""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.site.changes import File, read_file

_ADDED, _ADDED_TO_LUA, _REPLACED = " # added by slurm-miso", " -- added by slurm-miso", "#replaced by slurm-miso: "
_PAIR = re.compile(r'([\w.]+)\s*=\s*("[^"]*"|\S*)')
_LOGICAL_LINE = re.compile(r"(?:[^\n#]*\\[ \t\r]*\n)*[^\n]*\n?")
_MAX_INCLUDE_DEPTH = 16


@dataclass
class Line:
    """One line of slurm.conf or gres.conf, together with its continuation lines."""

    path: Path
    number: int
    text: str

    @property
    def code(self) -> str:
        return re.split(r"(?<!\\)#", re.sub(r"\\[ \t\r]*\n", "", self.text))[0].strip()

    @property
    def pairs(self) -> dict[str, str]:
        """The line's KEY=VALUE pairs, with the keys in lower case."""
        return {key.lower(): value.strip('"') for key, value in _PAIR.findall(self.code)}

    def replace(self, *codes: str) -> None:
        kept = "".join(f"{_REPLACED}{line}\n" for line in self.text.removesuffix("\n").split("\n"))
        self.text = kept + "".join(f"{code}{_ADDED}\n" for code in codes)

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"


def with_value(code: str, key: str, value: str) -> str:
    """The line with this value for the key, which is added if it is not there."""
    for pair in _PAIR.finditer(code):
        if pair[1].lower() == key.lower():
            return f"{code[: pair.start(2)]}{value}{code[pair.end(2) :]}"
    return f"{code} {key}={value}"


class ConfFile:
    """A file in slurm.conf's syntax, together with the files that it includes."""

    def __init__(self, path: Path, *, without_our_edits: bool = False) -> None:
        self._path, self._without_our_edits = path, without_our_edits
        self._lines_of: dict[Path, list[Line]] = {}
        self.lines = list(self._read(path, depth=0))

    def _read(self, path: Path, depth: int) -> Iterator[Line]:
        if depth > _MAX_INCLUDE_DEPTH:
            raise MisoError(f"{path} includes itself.")
        file = read_file(path) or File("")
        text = without_edits(file.text) if self._without_our_edits else file.text
        self._lines_of[path], number = [], 1
        for piece in filter(None, _LOGICAL_LINE.findall(text)):
            line = Line(path, number, piece)
            self._lines_of[path].append(line)
            number += piece.count("\n")
            if included := re.fullmatch(r"include\s+(\S+)", line.code, re.IGNORECASE):
                pattern = str(self._path.parent / included[1].replace("%c", self._cluster_name()))
                for name in sorted(glob.glob(pattern)):  # noqa: PTH207 (the pattern is absolute)
                    yield from self._read(Path(name), depth + 1)
            elif line.code:
                yield line

    def _cluster_name(self) -> str:
        names = (line.pairs.get("clustername") for lines in self._lines_of.values() for line in lines)
        return next(filter(None, names), "")

    def node_lines(self) -> list[Line]:
        return [line for line in self.lines if line.code.lower().startswith("nodename")]

    def line_with(self, key: str) -> Line | None:
        """The line that sets the key. If several do, the last one counts, as in Slurm."""
        settings = (it for it in reversed(self.lines) if not re.match(r"(?i)(node|partition)name", it.code))
        return next((line for line in settings if key.lower() in line.pairs), None)

    def value(self, key: str) -> str:
        line = self.line_with(key)
        return line.pairs[key.lower()] if line else ""

    def add(self, code: str) -> None:
        lines = self._lines_of[self._path]
        ends_open = lines and not lines[-1].text.endswith("\n")
        lines.append(Line(self._path, 0, "\n" * bool(ends_open) + f"{code}{_ADDED}\n"))

    def texts(self) -> dict[Path, str]:
        return {path: "".join(line.text for line in lines) for path, lines in self._lines_of.items()}


def without_edits(text: str) -> str:
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    return "".join(it.removeprefix(_REPLACED) for it in lines if not it.rstrip().endswith((_ADDED, _ADDED_TO_LUA)))


def with_last_statement(lua: str, statement: str) -> str:
    """Append a statement, but before a final `return`: Lua allows nothing after one, and Slurm's example has one."""
    line = f"{statement}{_ADDED_TO_LUA}\n"
    code = re.sub(r"(?s)--\[(=*)\[.*?\]\1\]|--[^\n]*", lambda comment: re.sub(r".", " ", comment[0]), lua)
    if final := re.search(r"(?m)^[ \t]*return\b(?![\s\S]*\bend\b)", code):
        return lua[: final.start()] + line + lua[final.start() :]
    return lua + "\n" * bool(lua and not lua.endswith("\n")) + line


def as_files(texts: dict[Path, str]) -> dict[Path, File | None]:
    """Each file keeps its mode. A file that held only our lines maps to None, which deletes it."""
    files: dict[Path, File | None] = {}
    for path, text in texts.items():
        now = read_file(path)
        files[path] = File(text, now.mode if now else 0o644) if text or (now and not now.text) else None
    return files
