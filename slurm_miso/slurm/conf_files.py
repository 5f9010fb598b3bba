"""Reads and edits Slurm's configuration files.

Each line that we write ends in a marker comment. A line that we replace stays above the new one, commented out with a
different marker, so that it can be restored byte for byte if the site has not edited the new one.
"""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.model import hostlist

ADDED, REPLACED = " # added by slurm-miso", "#replaced by slurm-miso: "
TAKEN = "#taken by slurm-miso: "  # comments out a line of gres.conf that is left with no GPU
FETCHED_CONF = Path("/run/slurm/conf/slurm.conf")
_PAIR = re.compile(r'([\w.]+)\s*=\s*("[^"]*"|\S*)')
_LOGICAL_LINE = re.compile(r"(?:[^\n#]*\\[ \t\r]*\n)*[^\n]*\n?")
_MAX_INCLUDE_DEPTH = 16


@dataclass(eq=False)
class Line:
    """One line of slurm.conf or gres.conf, together with its continuation lines."""

    path: Path
    number: int
    text: str

    @property
    def code(self) -> str:
        """After an edit, that of the first line that we wrote."""
        return code_of(re.sub(rf"(?m)^{REPLACED}.*\n", "", self.text))

    @property
    def pairs(self) -> dict[str, str]:
        return pairs_of(self.code)

    def replace(self, *texts: str) -> None:
        kept = "".join(f"{REPLACED}{line}\n" for line in self.text.removesuffix("\n").split("\n"))
        self.text = kept + "".join(f"{text}{ADDED}\n" for text in texts)

    def set(self, key: str, value: str) -> None:
        """A line may hold several of the keys that we set, and is still replaced only once."""
        if self.text.startswith(REPLACED):
            kept = self.text.removesuffix("\n").rpartition("\n")[0]
            self.text = f"{kept}\n{with_value(self.code, key, value)}{ADDED}\n"
        else:
            self.replace(with_value(self.code, key, value))

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"


def logical_lines(text: str) -> list[str]:
    return list(filter(None, _LOGICAL_LINE.findall(text)))


def code_of(text: str) -> str:
    """The line without its comment, and with its continuation lines joined."""
    return re.split(r"(?<!\\)#", re.sub(r"\\[ \t\r]*\n", "", text))[0].strip()


def pairs_of(code: str) -> dict[str, str]:
    """The line's KEY=VALUE pairs, with the keys in lower case."""
    return {key.lower(): value.strip('"') for key, value in _PAIR.findall(code)}


def with_value(code: str, key: str, value: str) -> str:
    """The line with this value for the key, which is added if it is not there. An empty value removes the key."""
    for pair in reversed(list(_PAIR.finditer(code))):  # if a key is repeated, the last one counts
        if pair[1].lower() == key.lower():
            if not value:
                return f"{code[: pair.start()].rstrip()}{code[pair.end() :]}".strip()
            quote = '"' if pair[2].startswith('"') or " " in value else ""
            return f"{code[: pair.start(2)]}{quote}{value}{quote}{code[pair.end(2) :]}"
    return f"{code} {key}={value}" if value else code


def entries_of(value: str) -> list[str]:
    """Splits at commas, except those in brackets."""
    return re.findall(r"(?:[^,(\[]|\([^)]*\)|\[[^]]*\])+", value)


def nodes_of(line: Line) -> tuple[str, ...]:
    try:
        return hostlist.expand(line.pairs.get("nodename", ""))
    except ValueError as error:
        raise MisoError(f"{line}: {error}.") from error


def code_for(code: str, chosen: Sequence[str]) -> str:
    """The line for only some of its nodes, each with its own address and port. Raises ValueError for a bad list."""
    pairs = pairs_of(code)
    nodes = hostlist.expand(pairs.get("nodename", ""))
    if tuple(chosen) == nodes:
        return code
    if not nodes:
        return f"NodeName={','.join(chosen)} {code}"
    for key in ("nodeaddr", "nodehostname", "bcastaddr", "port"):
        listed = re.sub(r"^\d+-\d+$", r"[\g<0>]", pairs.get(key, ""))
        values = hostlist.expand(listed) if "[" in listed else listed.split(",")
        if len(values) >= len(nodes) > 1:
            own = ",".join(values[nodes.index(node)] for node in chosen)
            code = with_value(code, key, f"[{own}]" if key == "port" and len(chosen) > 1 else own)
    return with_value(code, "NodeName", ",".join(chosen))


class ConfFile:
    """A file in slurm.conf's syntax, together with the files that it includes."""

    def __init__(self, path: Path, texts: Mapping[Path, str] | None = None) -> None:
        """`texts` is read in place of the files that it names."""
        self.path, self._texts = path, texts or {}
        self._lines_of: dict[Path, list[Line]] = {}
        self.lines = list(self._read(path, depth=0))

    def _read(self, path: Path, depth: int) -> Iterator[Line]:
        if depth > _MAX_INCLUDE_DEPTH:
            raise MisoError(f"{path} includes itself.")
        text = self._texts[path] if path in self._texts else _text_of(path)
        self._lines_of[path], number = [], 1
        for piece in logical_lines(text):
            line = Line(path, number, piece)
            self._lines_of[path].append(line)
            number += piece.count("\n")
            if included := re.fullmatch(r"include\s+(\S+)", line.code, re.IGNORECASE):
                pattern = str(self.path.parent / included[1].strip('"').replace("%c", self._cluster_name()))
                planned = [pattern] if Path(pattern) in self._texts else []
                for name in sorted(glob.glob(pattern)) or planned:  # noqa: PTH207 (the pattern is absolute)
                    yield from self._read(Path(name), depth + 1)
            elif line.code:
                yield line

    def _cluster_name(self) -> str:
        names = (line.pairs.get("clustername") for lines in self._lines_of.values() for line in lines)
        return next(filter(None, names), "").lower()

    def node_lines(self) -> list[Line]:
        return [line for line in self.lines if line.code.lower().startswith("nodename")]

    def line_with(self, key: str) -> Line | None:
        """The line that sets the key. If several do, the last one counts, as in Slurm."""
        settings = (it for it in reversed(self.lines) if not re.match(r"(?i)(node|partition)name", it.code))
        return next((line for line in settings if key.lower() in line.pairs), None)

    def value(self, key: str) -> str:
        line = self.line_with(key)
        return line.pairs[key.lower()] if line else ""

    def add(self, code: str, marker: str = ADDED) -> None:
        """The line goes into our fragment, if this file includes one."""
        path = fragment_of(self.path) if fragment_of(self.path) in self._lines_of else self.path
        lines = self._lines_of[path]
        text = f"{code}{marker}\n"
        if lines and not lines[-1].text.endswith("\n"):
            text = f"\n{text}"
        lines.append(Line(path, 0, text))

    def texts(self) -> dict[Path, str]:
        return {path: "".join(line.text for line in lines) for path, lines in self._lines_of.items()}


def fragment_of(path: Path) -> Path:
    """slurm-miso.conf for slurm.conf, and gres-miso.conf for gres.conf."""
    return path.with_name(f"{path.stem}-miso.conf")


def is_fetched(slurm_conf: Path) -> bool:
    """Whether this is a configless machine's copy of the controller's file, which slurmd or sackd overwrites."""
    return slurm_conf == FETCHED_CONF or slurm_conf.resolve().parent.name == "conf-cache"


def _text_of(path: Path) -> str:
    """It can be written back byte for byte, whatever its encoding."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return ""
