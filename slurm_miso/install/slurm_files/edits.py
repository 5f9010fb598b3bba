"""Merges the settings that slurm-miso needs, listed in `etc/slurm.conf`, into the site's Slurm configuration."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_miso import assets
from slurm_miso.install import plugin
from slurm_miso.install.changes import File, as_files, read_file
from slurm_miso.install.files import LUA_OF
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.install.slurm_files.lua_loading import has_own_code, loading, script_path, without_our_lua
from slurm_miso.install.slurm_files.undo import entry_name
from slurm_miso.slurm.conf_files import ADDED, ConfFile, code_of, entries_of, logical_lines
from slurm_miso.slurm.gres_syntax import counts_of

_QUEUE_DEPTH = "default_queue_depth"
_TRES = "AccountingStorageTRES"


@dataclass
class Edits:
    files: dict[Path, File | None] = field(default_factory=dict)  # the contents after editing
    manual_steps: list[str] = field(default_factory=list)


def edits_for(slurm_conf: Path, hooks: Path, base: Mapping[Path, str]) -> Edits:
    """`base` is the site's own slurm.conf and gres.conf, with no edits of ours but those to the nodes' GRES."""
    edits, present, conf = Edits(), ConfFile(slurm_conf), ConfFile(slurm_conf, base)
    texts = {}
    for key, name in LUA_OF.items():
        path, is_in_use = script_path(slurm_conf, name), _runs_lua(present, key)
        texts[path] = loading(_text_of(path), hooks / name, is_in_use=is_in_use)
        if has_own_code(_text_of(path)) and not is_in_use:
            edits.manual_steps.append(f"Slurm was not running {path}, so its code is commented out until `uninstall`.")
    plugstack = plugin.plugstack_path(slurm_conf)
    texts[plugstack] = plugin.with_include(_without_our_lines(plugstack), hooks)
    if _codes(texts[plugstack]) == _codes(_text_of(plugstack)):
        texts[plugstack] = _text_of(plugstack)  # a comment may stand above our line
    _merge_settings(conf)
    if present.value("JobFileAppend") == "1":
        _set(conf, "JobFileAppend", conf.value("JobFileAppend") or "1")  # if it is ours, waiting jobs' logs rely on it
    for path, text in (dict(base) | conf.texts()).items():  # slurm.conf goes last: it refers to the others
        texts[path] = _unless_only_moved(_text_of(path), text)
    edits.files = as_files(texts)
    return edits


def _codes(text: str) -> list[str]:
    return list(filter(None, map(code_of, logical_lines(text))))


def _unless_only_moved(present: str, wanted: str) -> str:
    """Our lines are added last. If the site has since added its own below them, that is no reason to restart Slurm."""

    def with_ours_last(text: str) -> list[str]:
        return sorted(filter(None, text.splitlines()), key=lambda line: ADDED in line)

    return present if with_ours_last(present) == with_ours_last(wanted) else wanted


def reverts_for(slurm_conf: Path, base: Mapping[Path, str]) -> Edits:
    """slurm.conf comes first, so that Slurm is never told to load a file that has gone."""
    edits, files = Edits(), GresFiles.read(slurm_conf, base)
    if any(counts_of(gres, "mig") for gres in files.gres_of.values()):
        _set(files.conf, "GresTypes", _merged_list(files.conf.value("GresTypes"), "mig"))
    if weights := _weights_of_slices(files.conf):
        _set(files.conf, _TRES, _merged_list(files.conf.value(_TRES), "gres/mig"))
        edits.manual_steps.append(
            f"gres/mig stays in {_TRES}, because Slurm would not start without it while {' and '.join(weights)} names "
            "it. You may delete them together."
        )
    texts = files.conf.texts() | files.gres.texts()
    texts |= {path: text for path, text in base.items() if path not in texts}  # no longer included
    for key, name in LUA_OF.items():
        path = script_path(slurm_conf, name)
        texts[path] = without_our_lua(_text_of(path))
        if has_own_code(_text_of(path)) and _runs_lua(ConfFile(slurm_conf), key) and not _runs_lua(files.conf, key):
            edits.manual_steps.append(f"Slurm no longer runs your code in {path}. To keep it running, set {key}=lua.")
    plugstack = plugin.plugstack_path(slurm_conf)
    edits.files = as_files(texts | {plugstack: _without_our_lines(plugstack)})
    return edits


def _weights_of_slices(conf: ConfFile) -> list[str]:
    """The settings in which the site has given slices a weight."""
    keys = ("TRESBillingWeights", "PriorityWeightTRES")
    named = r"(?i)(^|,)gres/mig[=:]"
    return [key for key in keys if any(re.search(named, line.pairs.get(key.lower(), "")) for line in conf.lines)]


def _text_of(path: Path) -> str:
    return (read_file(path) or File("")).text


def _without_our_lines(path: Path) -> str:
    return "".join(line for line in logical_lines(_text_of(path)) if ADDED not in line)


def _runs_lua(conf: ConfFile, key: str) -> bool:
    return "lua" in map(entry_name, entries_of(conf.value(key)))


def _merge_settings(conf: ConfFile) -> None:
    """Each of our settings is a list."""
    wanted = dict(line.code.split("=", 1) for line in ConfFile(assets.ETC / "slurm.conf").lines)
    if "slurmdbd" in conf.value("AccountingStorageType").lower():
        wanted[_TRES] = "gres/mig"
    for key, ours in wanted.items():
        _set(conf, key, _merged_list(conf.value(key), ours))


def _set(conf: ConfFile, key: str, value: str) -> None:
    if not (line := conf.line_with(key)):
        conf.add(f"{key}={value}")
    elif value != conf.value(key):
        line.set(key, value)


def _merged_list(theirs: str, ours: str) -> str:
    entries = entries_of(theirs)
    for entry in ours.split(","):
        same = next((it for it in entries if entry_name(it) == entry_name(entry)), None)
        if same is None:
            entries.append(entry)
        elif entry_name(entry) == _QUEUE_DEPTH and _number(same) < _number(entry):
            entries[entries.index(same)] = entry
    return ",".join(entries)


def _number(entry: str) -> int:
    return int("".join(filter(str.isdecimal, entry)) or 0)
