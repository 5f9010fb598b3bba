"""Explains a write that the isolation has refused, from the error that the program printed."""

import errno
import os
import re
import shlex
from pathlib import Path

from slurm_miso.wrapper.isolation.places import nearest_directory

_RENAMED = os.strerror(errno.EXDEV)
_REFUSED = (os.strerror(errno.EROFS), os.strerror(errno.EOVERFLOW), _RENAMED)
_QUOTED_PATH = re.compile(r"""(?<!\w)['"\u2018]([^'"\u2019]+)['"\u2019]""")
_BARE_PATH = re.compile(r"(?:^|\s)([^\s:]+): (?:" + "|".join(_REFUSED) + ")")


def refused_write(errors: str) -> str:
    """The last such write, and its remedy. Empty if `errors` mentions none."""
    lines = [line for line in errors.splitlines() if any(text in line for text in _REFUSED)]
    if not lines:
        return ""
    match = _QUOTED_PATH.search(lines[-1]) or _BARE_PATH.search(lines[-1])
    if not match:
        return "the program could not write to a protected directory. Name that directory with --isolate DIR."
    path = Path(os.path.realpath(match[1]))
    if _RENAMED in lines[-1]:
        return (
            f"the program could not move {path}, because your files are protected. To rename a directory that "
            "already exists in the working directory, add --copy. To move files elsewhere, use shutil.move or mv."
        )
    directory = shlex.quote(str(nearest_directory(path.parent)))
    return f"the program could not write {path}, because your files are protected. Add --isolate {directory}."
