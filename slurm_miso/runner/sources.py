"""Notices edits to the program's own code and configuration, which a restart would pick up."""

import fnmatch
import hashlib
import os
import re
import shlex
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_MAX_BYTES = 1 << 24  # anything larger is data
_SOURCE_NAME = re.compile(
    r".*\.(py|sh|bash|ipynb|r|jl|lua|pl|rb|js|m|ya?ml|json5?|jsonnet|toml|ini|cfg|conf|config|gin|xml|env|args|in)",
    re.IGNORECASE | re.DOTALL,
)
_INPUT_OPTION = re.compile(r"(conf|config|cfg|params|settings|args|flagfile)([-_.]?(file|path))?$")
_OUTPUT_OPTION = re.compile(
    r"(^-o|\b(out|output|log|logs|save|ckpt|checkpoint|resume|state|results?|metrics|report|history))"
    r"([-_.]?(file|path|json|to))?$"
)
FileVersion = tuple[int, int, int, int]


def version_of(path: str) -> FileVersion | None:
    """Changes whenever the file is written or replaced. None if there is no such regular file."""
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        if stat.S_ISREG(status.st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _digest(path: str) -> str | None:
    version = version_of(path)
    if version and version[1] <= _MAX_BYTES:
        with suppress(OSError):
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return None


def named_in(command: Sequence[str], saved_file: str | None = None) -> list[str]:
    """The absolute paths of the scripts and configuration files that a command line may name. Some may not exist."""
    found = []
    for option, value in _arguments(command):
        is_input = option == "@" or _INPUT_OPTION.search(option)
        is_output = _OUTPUT_OPTION.search(option.replace("_", "-")) or fnmatch.fnmatch(value, saved_file or "")
        is_source = _SOURCE_NAME.fullmatch(value) or (version_of(value) and _is_program(value))
        if value.isprintable() and not is_output and (is_input or is_source):
            found.append(os.path.abspath(value))  # noqa: PTH100 - resolving would hide a change to a link
    return found


def _arguments(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word that could be a path, with the option that it belongs to."""
    option = ""
    for word in words:
        name, equals, value = word.partition("=")
        if re.fullmatch(r"-[a-z]*c", option) and " " in word:  # as in: bash -c "python train.py"
            with suppress(ValueError):
                yield from _arguments(list(shlex.shlex(word, posix=True, punctuation_chars=True)))
        elif equals:
            yield name.lower(), value
        elif word.startswith("@"):
            yield "@", word[1:]
        elif not word.startswith("-"):
            yield option, word
        option = word.lower() if word.startswith("-") and not equals else "-o" if word in (">", ">>", "tee") else ""


def _is_program(path: str) -> bool:
    """Some file systems show every file as executable, so the first bytes decide."""
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
    return False


class SourceWatch:
    """Compares files with what they held when the program loaded them. Any thread may call it."""

    def __init__(self, digests: Mapping[str, str], outputs: Iterable[str], on_reloaded: Callable[[str], None]) -> None:
        """`digests` and `outputs` are from earlier runs. `on_reloaded` is told when an edited file is loaded."""
        self._digests, self._outputs, self._on_reloaded = dict(digests), set(outputs), on_reloaded
        self._loaded: dict[str, FileVersion | None] = {}  # by the present start of the program
        self._edited: set[str] = set()
        self._lock = threading.Lock()

    def restart(self, named: Iterable[str]) -> None:
        with self._lock:
            self._loaded, self._edited = {}, set()
        for path in named:
            if version_of(path):
                self.note_loaded(path)
            else:
                self.note_written(path)  # a file that does not exist yet is an output

    def note_loaded(self, path: str) -> None:
        version, digest = version_of(path), _digest(path)
        with self._lock:
            if not digest or path in self._loaded or path in self._outputs:
                return
            earlier = self._digests.get(path, digest)
            self._loaded[path], self._digests[path] = version, digest
        if earlier != digest:
            self._on_reloaded(path)

    def note_written(self, path: str) -> None:
        with self._lock:
            self._outputs.add(path)

    def check(self) -> None:
        """Reads only the files whose version has changed. An edit that has been undone no longer counts."""
        with self._lock:
            loaded = [(path, version) for path, version in self._loaded.items() if path not in self._outputs]
        for path, seen in loaded:
            if (version := version_of(path)) != seen:
                digest = _digest(path)
                with self._lock:
                    self._loaded[path] = version
                    (self._edited.discard if digest == self._digests[path] else self._edited.add)(path)

    def edited(self) -> list[str]:
        with self._lock:
            return sorted(self._edited - self._outputs)

    def record(self) -> tuple[dict[str, str], list[str]]:
        with self._lock:
            return dict(self._digests), sorted(self._outputs)
