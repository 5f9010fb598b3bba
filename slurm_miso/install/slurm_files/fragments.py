"""For a site that keeps Slurm's files under configuration management, where an edit of ours would be overwritten.

The lines that we add go into two files of our own, which the site's files include. A line of the site's own that must
change is only shown, because Slurm has no way to add to a list or to a node from another file.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from slurm_miso.install.changes import File, FileChange
from slurm_miso.slurm.conf_files import ConfFile, code_of, fragment_of, logical_lines

_HEADER = "# Written by slurm-miso. `slurm-miso install` rewrites this file.\n"


def paths(slurm_conf: Path) -> list[Path]:
    return [fragment_of(slurm_conf), fragment_of(slurm_conf.with_name("gres.conf"))]


def are_used(slurm_conf: Path) -> bool:
    return fragment_of(slurm_conf).exists()


def including_its_fragment(conf: ConfFile) -> ConfFile:
    fragment, texts = fragment_of(conf.path), conf.texts()
    if fragment not in texts:
        own = texts[conf.path]
        line_end = "\n" if own and not own.endswith("\n") else ""
        texts[conf.path] = f"{own}{line_end}Include {fragment.name}\n"
    return ConfFile(conf.path, texts | {fragment: _HEADER})


def without_fragments(slurm_conf: Path, texts: Mapping[Path, str]) -> dict[Path, str]:
    names = "|".join(re.escape(path.name) for path in paths(slurm_conf))
    include = re.compile(rf"(?im)^[ \t]*include[ \t]+\S*({names})\b.*\n?")
    return {path: include.sub("", text) for path, text in texts.items()} | dict.fromkeys(paths(slurm_conf), "")


def is_ours(slurm_conf: Path, path: Path, present: File | None) -> bool:
    """A fragment, or a file that the site does not have, such as a job_submit.lua that only loads ours."""
    if path in paths(slurm_conf):
        return True
    if path in (slurm_conf, slurm_conf.with_name("gres.conf")):
        return False
    return not present or all("added by slurm-miso" in line for line in present.text.splitlines())


def split(slurm_conf: Path, changes: Iterable[FileChange]) -> tuple[list[FileChange], list[FileChange]]:
    """The changes that we may make, and those that the site must make. Its comments are its own affair."""
    ours, sites = [], []
    for change in changes:
        if is_ours(slurm_conf, change.path, change.before):
            ours.append(change)
        elif _statements(change.before) != _statements(change.after):
            sites.append(change)
    return ours, sites


def _statements(file: File | None) -> list[str]:
    return sorted(filter(None, map(code_of, logical_lines(file.text if file else ""))))
