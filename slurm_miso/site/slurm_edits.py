"""Merges the settings that slurm-miso needs, listed in `etc/slurm.conf`, into the site's Slurm configuration."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from slurm_miso import assets
from slurm_miso.errors import MisoError
from slurm_miso.model import hostlist
from slurm_miso.site import plugin
from slurm_miso.site.changes import File, read_file
from slurm_miso.site.files import FORMER_SETTINGS, HOOK_OF, JOINED, LUA_OF
from slurm_miso.site.lua_loading import load_statement
from slurm_miso.site.slurm_files import ConfFile, Line, as_files, with_last_statement, with_value, without_edits

_LISTS = ("GresTypes", "Licenses", "SchedulerParameters", "PrologFlags", "AccountingStorageTRES", *LUA_OF)
_QUEUE_DEPTH = "default_queue_depth"


@dataclass
class Edits:
    files: dict[Path, File | None] = field(default_factory=dict)  # the contents after editing
    site_hooks: dict[str, str] = field(default_factory=dict)  # the site's existing hooks, by key of slurm.conf
    manual_steps: list[str] = field(default_factory=list)


def edits_for(slurm_conf: Path, hooks: Path, counts: Mapping[str, int], without_plugin: Sequence[str] = ()) -> Edits:
    """`counts` gives each managed node's compute slices. Our earlier edits are undone first, then made again."""
    edits = Edits()
    conf = ConfFile(slurm_conf, without_our_edits=True)
    gres = ConfFile(slurm_conf.with_name("gres.conf"), without_our_edits=True)
    texts = {slurm_conf.with_name(name): _lua(conf, key, slurm_conf, hooks, edits) for key, name in LUA_OF.items()}
    _count_slices(conf, gres, counts, edits)
    plugstack = plugin.plugstack_path(slurm_conf)
    texts[plugstack] = plugin.with_include(_own_text(plugstack), hooks)
    keeps_hook_keys = bool(without_plugin) and ConfFile(slurm_conf).value("Prolog").startswith(f"{hooks}/")
    if keeps_hook_keys:
        edits.manual_steps.append(plugin.migration_step(without_plugin))
    _merge_settings(conf, hooks, edits, FORMER_SETTINGS if keeps_hook_keys else {})
    edits.files = as_files(texts | gres.texts() | conf.texts())  # slurm.conf goes last: it refers to the others
    return edits


def without_our_edits(slurm_conf: Path) -> dict[Path, File | None]:
    """slurm.conf comes first, so that Slurm is never told to load a file that has gone."""
    texts = ConfFile(slurm_conf, without_our_edits=True).texts()
    texts |= ConfFile(slurm_conf.with_name("gres.conf"), without_our_edits=True).texts()
    others = [*map(slurm_conf.with_name, LUA_OF.values()), plugin.plugstack_path(slurm_conf)]
    return as_files(texts | {path: _own_text(path) for path in others})


def _own_text(path: Path) -> str:
    return without_edits((read_file(path) or File("")).text)


def _lua(conf: ConfFile, key: str, slurm_conf: Path, hooks: Path, edits: Edits) -> str:
    path, ours = slurm_conf.with_name(LUA_OF[key]), hooks / LUA_OF[key]
    text = _own_text(path)
    if text and "lua" not in conf.value(key) and str(ours) not in text:
        edits.manual_steps.append(f"{path} is not in use now, but {key}=lua will activate it. Check what it does.")
    return text if str(ours) in text else with_last_statement(text, load_statement(ours))


def _merge_settings(conf: ConfFile, hooks: Path, edits: Edits, former: Mapping[str, str]) -> None:
    wanted = dict(line.code.split("=", 1) for line in ConfFile(assets.ETC / "slurm.conf").lines) | dict(former)
    if "slurmdbd" in conf.value("AccountingStorageType"):
        wanted["AccountingStorageTRES"] = "gres/mig"
    for key, ours in wanted.items():
        line, theirs = conf.line_with(key), conf.value(key)
        if key in HOOK_OF:
            value = _hook(key, theirs, hooks, edits)
        elif key in _LISTS:
            value = _merged_list(theirs, ours)
        else:  # keep the site's value, which `doctor` checks, unless it disables the health check that nodes need
            value = ours if not theirs or (key, theirs) == ("HealthCheckInterval", "0") else theirs
        if not line:
            conf.add(f"{key}={value}")
        elif value != theirs:
            line.replace(with_value(line.code, key, value))


def _hook(key: str, theirs: str, hooks: Path, edits: Edits) -> str:
    if not theirs:
        return str(hooks / HOOK_OF[key])
    if Path(theirs).parent != hooks:
        edits.site_hooks[key] = theirs
        return str(hooks / (JOINED + HOOK_OF[key]))
    if Path(theirs).name.startswith(JOINED) and not Path(theirs).exists():
        raise MisoError(
            f"slurm.conf has {key}={theirs}, but that file is missing, and the site's original {key} is not recorded. "
            "Copy that file from a machine that has it, and run this again."
        )
    return theirs


def _merged_list(theirs: str, ours: str) -> str:
    def name(entry: str) -> str:
        return re.split(r"[=:]", entry)[0].lower()

    entries = [entry for entry in theirs.split(",") if entry]
    for entry in ours.split(","):
        same = next((it for it in entries if name(it) == name(entry)), None)
        if same is None:
            entries.append(entry)
        elif name(entry) == _QUEUE_DEPTH and _number(same) < _number(entry):
            entries[entries.index(same)] = entry
    return ",".join(entries)


def _number(entry: str) -> int:
    return int("".join(filter(str.isdecimal, entry)) or 0)


def nodes_of(line: Line) -> tuple[str, ...]:
    try:
        return hostlist.expand(line.pairs.get("nodename", ""))
    except ValueError as error:
        raise MisoError(f"{line}: {error}.") from error


def _count_slices(conf: ConfFile, gres: ConfFile, counts: Mapping[str, int], edits: Edits) -> None:
    default_gres, unseen = "", set(counts)
    for line in conf.node_lines():
        theirs = line.pairs.get("gres", default_gres)
        if line.pairs["nodename"].upper() == "DEFAULT":
            default_gres = theirs
        elif listed := [node for node in nodes_of(line) if node in counts]:
            unseen -= set(listed)
            if not re.search(r"(^|,)mig\b", theirs):
                _add_gres(line, theirs, counts, edits)
            if re.search(r"(^|,)gpu\b", theirs):
                edits.manual_steps.append(
                    f"Make sure that Gres={theirs} of {','.join(listed)}, and gres.conf, exclude the managed GPUs."
                )
    edits.manual_steps += (f"Give {node} Gres=mig:{counts[node]} on its line in slurm.conf." for node in sorted(unseen))

    counted = [line for line in gres.lines if line.pairs.get("name") == "mig"]
    if all("nodename" in line.pairs for line in counted):
        missing = sorted(counts.keys() - {node for line in counted for node in nodes_of(line)}, key=counts.__getitem__)
        for count, nodes in groupby(missing, counts.__getitem__):
            gres.add(f"NodeName={','.join(sorted(nodes))} Name=mig Count={count} Flags=CountOnly")


def _add_gres(line: Line, theirs: str, counts: Mapping[str, int], edits: Edits) -> None:
    """Add Gres=mig:N to a NodeName line. If its nodes need different counts, split it, keeping their order."""
    runs = [(count, list(nodes)) for count, nodes in groupby(nodes_of(line), counts.get)]
    per_node = (line.pairs.get(key, "") for key in ("nodeaddr", "nodehostname", "bcastaddr", "port"))
    if len(runs) > 1 and any(re.search(r"[\[,]", value) for value in per_node):
        split = (f"Give {','.join(nodes)} a line of its own, with Gres=mig:{count}" for count, nodes in runs if count)
        edits.manual_steps += (f"{what}: {line} also lists other nodes and their addresses." for what in split)
        return
    codes = []
    for count, nodes in runs:
        code = with_value(line.code, "NodeName", ",".join(nodes)) if len(runs) > 1 else line.code
        codes.append(with_value(code, "Gres", f"{theirs},mig:{count}".lstrip(",")) if count else code)
    line.replace(*codes)
