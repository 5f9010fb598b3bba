"""Takes slurm-miso's entries out of Slurm's files, and keeps whatever the site has changed since.

Each marked line is cleaned as it stands now. Only if the result says the same as the line that it replaced is that
line restored, with its own spacing and comment.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from slurm_miso.model import hostlist
from slurm_miso.slurm.conf_files import (
    ADDED,
    REPLACED,
    TAKEN,
    ConfFile,
    code_for,
    code_of,
    entries_of,
    logical_lines,
    pairs_of,
    with_value,
)
from slurm_miso.slurm.gres_syntax import counts_of, file_list, files_of, minor_in, split_entry, with_counts

TOOK = " # took "  # starts a comment that names what we took out of the line: GPUs, their files, or AutoDetect
UNDETECTED = " # in place of AutoDetect"  # ends a line of gres.conf that is ours as a whole
# Everything that any release has put in slurm.conf. An entry that the site has since given another value is the site's.
_OUR_ENTRIES = {
    "grestypes": ("mig",),
    "licenses": ("mig_slice:1",),
    "jobsubmitplugins": ("lua",),
    "clifilterplugins": ("lua",),
    "schedulerparameters": ("batch_sched_delay=0", "sched_min_interval=100000", "default_queue_depth=100000"),
    "prologflags": ("alloc",),
    "accountingstoragetres": ("gres/mig",),
    "healthcheckinterval": ("60",),
    "jobrequeue": ("1",),
    "jobfileappend": ("1",),
}
HOOK_KEYS = ("Prolog", "Epilog", "TaskProlog", "HealthCheckProgram")  # the first release named our hooks in these
_OUR_COMMENTS = re.compile(rf"{TOOK}\S+|{UNDETECTED}|{ADDED}")


def without_our_edits(path: Path, hooks: Path) -> ConfFile:
    """slurm.conf or gres.conf, and the files that it includes, as the site alone would have them."""
    conf = ConfFile(path)
    defaults = [it.pairs.get("gres", "") for it in conf.node_lines() if it.pairs["nodename"].upper() == "DEFAULT"]
    return ConfFile(path, {file: _undo(text, hooks, defaults) for file, text in conf.texts().items()})


def entry_name(entry: str) -> str:
    """What identifies an entry of a list, however it is spelt: `job_submit/lua` is `lua`."""
    return re.split(r"[=:]", re.sub(r"^(job_submit|cli_filter)/", "", entry.lower()))[0]


def _undo(text: str, hooks: Path, default_gres: Sequence[str]) -> str:
    pieces: list[str] = []
    originals: dict[int, str] = {}
    for is_replaced, run in groupby(logical_lines(text), lambda piece: piece.startswith(REPLACED)):
        for piece in logical_lines("".join(it.removeprefix(REPLACED) for it in run)):
            if is_replaced:
                originals[len(pieces)] = piece
            pieces.append("" if is_replaced else piece)

    successors: dict[int, list[int]] = {position: [] for position in originals}
    for position, source in _sources(pieces, {at: code_of(it) for at, it in originals.items()}).items():
        original = "" if source is None else code_of(originals[source])
        pieces[position] = _cleaned(pieces[position], original, hooks, default_gres)
        if source is not None:
            successors[source].append(position)

    for source, positions in successors.items():
        if _say_the_same([code_of(pieces[it]) for it in positions], code_of(originals[source])):
            own_comments = [pieces[it][pieces[it].index("#") :] for it in positions if "#" in pieces[it]]
            for position in positions:
                pieces[position] = ""
            pieces[positions[0]] = originals[source] + "".join(own_comments)
        elif positions and "#" in (original := originals[source]):
            pieces[source] = original[original.index("#") :]  # the site's comment on the line that we replaced
    return "".join(pieces)


def _sources(pieces: Sequence[str], originals: Mapping[int, str]) -> dict[int, int | None]:
    """The position of each line that we wrote, with that of the line that it replaced, if any."""
    sources: dict[int, int | None] = {}
    for position, piece in enumerate(pieces):
        if ADDED in piece and (code := _code(piece)):
            nearest_first = sorted(originals, key=lambda it: (it > position, abs(it - position)))
            renamed = position - 1 if "nodename" in pairs_of(code) and position - 1 in originals else None
            source = next((it for it in nearest_first if _stands_for(code, originals[it])), renamed)
            sources[position] = None if _is_wholly_ours(piece) else source
    for source in sorted(originals.keys() - set(sources.values())):  # the site may have edited the marker away
        later = (it for it in range(source, len(pieces)) if it not in sources)
        if found := next((it for it in later if _stands_for(_code(pieces[it]), originals[source])), None):
            sources[found] = source
    return sources


def _code(piece: str) -> str:
    return code_of(piece.removeprefix(TAKEN))


def _is_wholly_ours(piece: str) -> bool:
    pairs = pairs_of(_code(piece))
    return UNDETECTED in piece or (pairs.get("name") == "mig" and "multiplefiles" in pairs)


def _nodes(pairs: dict[str, str]) -> set[str]:
    with suppress(ValueError):
        return set(hostlist.expand(pairs.get("nodename", "")))
    return set()


def _stands_for(code: str, original: str) -> bool:
    new, old = pairs_of(code), pairs_of(original)
    if "nodename" in old:
        return bool(_nodes(new) & _nodes(old)) and new.get("name") == old.get("name")
    if "name" in old:
        return new.get("name") == old["name"]
    return "nodename" not in new and bool(new.keys() & old.keys())


def _cleaned(piece: str, original: str, hooks: Path, default_gres: Sequence[str]) -> str:
    code, old = _code(piece), pairs_of(original)
    pairs, took = pairs_of(code), "".join(re.findall(rf"{TOOK}(?!AutoDetect)(\S+)", piece))
    if f"{TOOK}AutoDetect" in piece:
        code = with_value(code, "AutoDetect", old.get("autodetect", "nvml"))
    if _is_wholly_ours(piece) or (pairs.get("name") == "mig" and not original):
        code = ""
    elif "name" in pairs:
        code = _with_files_back(code, took, old)
    elif "nodename" in pairs:
        code = _with_gpus_back(code, took, old.get("gres"), default_gres)
    else:
        for key, value in pairs.items():
            if (own := _own_value(key, value, old.get(key, ""), hooks)) != value:
                code = with_value(code, key, own)
    comment = re.search(r"#.*", _OUR_COMMENTS.sub(" #", piece.removeprefix(TAKEN)))
    remark = comment[0].lstrip("# \t").rstrip() if comment else ""
    text = f"{code} # {remark}".lstrip() if remark else code
    return text and f"{text}\n"


def _own_value(key: str, value: str, before: str, hooks: Path) -> str:
    if key in map(str.lower, HOOK_KEYS):
        return before if Path(value).parent == hooks else value
    ours = _OUR_ENTRIES.get(key, ())
    if ours and ours[0].isdecimal():
        return before if value in ours else value
    earlier = {entry_name(entry): entry for entry in entries_of(before)}
    kept = (earlier.get(entry_name(entry), "") if entry.lower() in ours else entry for entry in entries_of(value))
    return ",".join(filter(None, kept)) if ours else value


def _with_gpus_back(code: str, took: str, before: str | None, default_gres: Sequence[str]) -> str:
    def meaning(gres: str) -> list[tuple[str, str, int]]:
        return sorted(map(split_entry, entries_of(gres)))

    gres = pairs_of(code).get("gres", "")
    gpus = Counter(counts_of(gres, "gpu")) + Counter(counts_of(took, "gpu"))
    own = with_counts(with_counts(gres, "gpu", gpus), "mig", counts_of(before or "", "mig"))
    if before is None and meaning(own) in map(meaning, default_gres):
        own = ""  # the line inherited it from NodeName=DEFAULT
    elif before and meaning(own) == meaning(before):
        own = before
    return code if own == gres else with_value(code, "Gres", own)


def _with_files_back(code: str, took: str, old: dict[str, str]) -> str:
    pairs = pairs_of(code)
    if took:
        files = sorted({*files_of(pairs.get("file", "")), *files_of(took)}, key=lambda file: minor_in(file) or 0)
        is_as_before = sorted(files) == sorted(files_of(old.get("file", "")))
        code = with_value(code, "File", old["file"] if is_as_before else file_list(files))
        if "count" in pairs:
            code = with_value(code, "Count", str(len(files)))
    if 0 < len(entries_of(pairs.get("links", ""))) < len(entries_of(old.get("links", ""))):
        code = with_value(code, "Links", old["links"])
    return code


def _say_the_same(codes: Sequence[str], original: str) -> bool:
    """Whether these lines together mean what the original does. We may have split it by node."""
    old = pairs_of(original)
    if "nodename" not in old:
        return bool(codes) and all(pairs_of(with_value(code, "NodeName", "")) == old for code in codes)
    with suppress(ValueError):
        by_node = {node: pairs_of(code_for(code, [node])) for code in codes for node in _nodes(pairs_of(code))}
        return by_node == {node: pairs_of(code_for(original, [node])) for node in _nodes(old)}
    return False
