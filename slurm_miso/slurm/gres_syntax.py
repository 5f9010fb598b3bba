"""The notation of a node's `Gres=` in slurm.conf, and of `File=` in gres.conf."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from slurm_miso.errors import MisoError
from slurm_miso.model import hostlist
from slurm_miso.slurm.conf_files import entries_of

_SLASH = "_slash_"  # a list of files has the syntax of a list of nodes, apart from this character


def split_entry(entry: str) -> tuple[str, str, int]:
    """The name, type and count of an entry such as `gpu:a100:4(S:0-1)`, `gres/mig=3` or `gpu`."""
    name, *rest = re.split("[:=]", re.sub(r"\(.*|^gres[:/]", "", entry))
    count = int(rest.pop()) if rest and rest[-1].isdecimal() else 1
    return name.lower(), rest[0] if rest else "", count


def counts_of(gres: str, name: str) -> dict[str, int]:
    """How many of that GRES there are, by type. The type of an untyped entry is the empty string."""
    counts: Counter[str] = Counter()
    for found, kind, count in map(split_entry, entries_of(gres)):
        if found == name:
            counts[kind] += count
    return dict(+counts)


def with_counts(gres: str, name: str, counts: Mapping[str, int]) -> str:
    """`gres` with these counts of one GRES. Entries keep their order, and those that stay the same their spelling."""
    left, entries = dict(counts), []
    for entry in entries_of(gres):
        found, kind, count = split_entry(entry)
        wanted = left.pop(kind, 0) if found == name else count
        if wanted == count or wanted > 0:
            entries.append(entry if wanted == count else entry_for(name, kind, wanted))
    return ",".join([*entries, *(entry_for(name, kind, count) for kind, count in left.items() if count > 0)])


def entry_for(name: str, kind: str, count: int) -> str:
    return f"{name}:{kind}:{count}" if kind else f"{name}:{count}"


def files_of(value: str) -> list[str]:
    try:
        return [name.replace(_SLASH, "/") for name in hostlist.expand(value.replace("/", _SLASH))]
    except ValueError as error:
        raise MisoError(f"cannot read File={value} in gres.conf. Write it as in /dev/nvidia[0-3].") from error


def file_list(files: Sequence[str]) -> str:
    """The files in Slurm's short notation, such as /dev/nvidia[0,2,3]."""
    stems = {file.rstrip("0123456789") for file in files}
    if len(files) < 2 or len(stems) > 1:
        return ",".join(files)
    stem = stems.pop()
    return f"{stem}[{','.join(file.removeprefix(stem) for file in files)}]"


def minor_in(file: str) -> int | None:
    number = re.search(r"nvidia(\d+)$", file)
    return int(number[1]) if number else None
