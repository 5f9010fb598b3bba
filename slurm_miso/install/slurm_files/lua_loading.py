"""How the Lua files beside slurm.conf load ours, and how that is undone."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from slurm_miso.slurm.conf_files import ConfFile

_ADDED, _DORMANT = " -- added by slurm-miso", "--not in use before slurm-miso: "
_CLI_CALLBACKS = ("slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit")


def script_path(slurm_conf: Path, name: str) -> Path:
    """Where Slurm looks for the site's script. From 25.11, a setting can move cli_filter.lua."""
    moved = re.search(r"(?i)\bcli_filter_lua_path=([^,]+)", ConfFile(slurm_conf).value("CliFilterParameters"))
    return Path(moved[1]) if moved and name == "cli_filter.lua" else slurm_conf.with_name(name)


def load_statement(ours: Path) -> str:
    """srun runs cli_filter.lua on every node, even one without slurm-miso, and fails if a callback is missing."""
    if ours.name != "cli_filter.lua":
        return f'dofile("{ours}")'
    names = ", ".join(f'"{name}"' for name in _CLI_CALLBACKS)
    default = "_G[name] = _G[name] or function() return slurm.SUCCESS end"
    return f'if not pcall(dofile, "{ours}") then for _, name in ipairs({{{names}}}) do {default} end end'


def loading(lua: str, ours: Path, *, is_in_use: bool) -> str:
    """A script that Slurm was not running is commented out, so that turning the plugin on does not activate it."""
    lines = [line for line in _lines(lua) if _ADDED not in line]
    if not is_in_use:
        lines = [_DORMANT + line.removeprefix(_DORMANT) for line in lines]
    if any(str(ours) in line and not line.lstrip().startswith("--") for line in lines):
        return "".join(lines)
    return with_last_statement("".join(lines), load_statement(ours))


def without_our_lua(lua: str) -> str:
    return "".join(line.removeprefix(_DORMANT) for line in _lines(lua) if _ADDED not in line)


def has_own_code(lua: str) -> bool:
    return any(line.strip() and _ADDED not in line and not line.lstrip().startswith("--") for line in _lines(lua))


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def with_last_statement(lua: str, statement: str) -> str:
    """Append a statement, but before a final `return`: Lua allows nothing after one, and Slurm's example has one."""
    line = f"{statement}{_ADDED}\n"
    code = re.sub(r"(?s)--\[(=*)\[.*?\]\1\]|--[^\n]*", lambda comment: re.sub(r".", " ", comment[0]), lua)
    if final := re.search(r"(?m)^[ \t]*return\b(?![\s\S]*\bend\b)", code):
        return lua[: final.start()] + line + lua[final.start() :]
    if lua and not lua.endswith("\n"):
        lua += "\n"
    return lua + line


def force_reload(slurm_conf: Path) -> None:
    """slurmctld reloads job_submit.lua, and so our Lua, only when that file's time has advanced by a whole second."""
    script = slurm_conf.with_name("job_submit.lua")
    with suppress(FileNotFoundError):
        modified_s = max(time.time(), script.stat().st_mtime + 1)
        os.utime(script, (modified_s, modified_s))
