"""How the Lua files beside slurm.conf load ours."""

import os
import time
from contextlib import suppress
from pathlib import Path

_CLI_CALLBACKS = ("slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit")


def load_statement(ours: Path) -> str:
    """srun runs cli_filter.lua on every node, even one without slurm-miso, and fails if a callback is missing."""
    if ours.name != "cli_filter.lua":
        return f'dofile("{ours}")'
    names = ", ".join(f'"{name}"' for name in _CLI_CALLBACKS)
    default = "_G[name] = _G[name] or function() return slurm.SUCCESS end"
    return f'if not pcall(dofile, "{ours}") then for _, name in ipairs({{{names}}}) do {default} end end'


def force_reload(slurm_conf: Path) -> None:
    """slurmctld reloads job_submit.lua, and so our Lua, only when that file's time has advanced by a whole second."""
    script = slurm_conf.with_name("job_submit.lua")
    with suppress(FileNotFoundError):
        modified_s = max(time.time(), script.stat().st_mtime + 1)
        os.utime(script, (modified_s, modified_s))
