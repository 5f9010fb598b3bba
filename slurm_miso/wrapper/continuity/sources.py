"""Finds the inputs that a command line names. For a program that is not Python, we know of no others."""

import fnmatch
import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_OUTPUT_OPTION = re.compile(
    r"(^-o|\b(out|output|log|logs|save|ckpt|checkpoint|resume|state|results?|metrics|report|history))"
    r"([-_.]?(file|path|json|to))?$"
)
_SYSTEM_PROGRAMS = ("/usr/bin/", "/bin/")  # each node has its own
FileVersion = tuple[int, int, int, int]


def version_of(path: str) -> FileVersion | None:
    """Changes whenever the file is written or replaced. None if there is no such regular file."""
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        if stat.S_ISREG(status.st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def named_in(command: Sequence[str], saved_file: str | None = None) -> list[str]:
    """The absolute paths that the command line may name, apart from those of outputs. Some may not exist."""
    program = shutil.which(command[0]) or ""
    found = [program] if program and not program.startswith(_SYSTEM_PROGRAMS) else []
    for option, value in _arguments(command[1:]):
        is_output = _OUTPUT_OPTION.search(option.replace("_", "-")) or fnmatch.fnmatch(value, saved_file or "")
        if value.isprintable() and not is_output and not value.startswith(("/dev/", "/proc/")):
            found.append(value)
    return [os.path.abspath(path) for path in found]  # noqa: PTH100 - resolving would hide a change to a link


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
