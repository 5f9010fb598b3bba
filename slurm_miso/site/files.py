"""The hooks and their settings, as files to be written."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_miso import assets
from slurm_miso.config import Config
from slurm_miso.spool.files import replace_file

_EXECUTABLES = ("prolog", "epilog", "task_prolog", "node_sync", "stand_in")
_BESIDE_SLURM_CONF = ("job_submit.lua", "cli_filter.lua")
_HOOK_SLACK_S = 100  # for the node's lock and a slow driver


@dataclass(frozen=True)
class File:
    text: str
    mode: int = 0o644


@dataclass(frozen=True)
class Site:
    config: Config
    config_path: Path
    hooks_dir: Path
    slurm_bin: Path  # hooks get no PATH from Slurm
    environment: Mapping[str, str] = field(default_factory=dict)  # more for the hooks

    def filled(self, template: Path) -> str:
        return template.read_text().replace("@HOOKS@", str(self.hooks_dir))

    def hook_files(self) -> dict[Path, File]:
        files = {name: File(self.filled(assets.HOOKS / name), 0o755) for name in _EXECUTABLES}
        files |= {name: File(self.filled(assets.HOOKS / name)) for name in ("slurm_miso.lua", *_BESIDE_SLURM_CONF)}
        files |= {"settings.sh": File(self._shell_settings()), "settings.lua": File(self._lua_settings())}
        return {self.hooks_dir / name: file for name, file in files.items()}

    def plugin_files(self, slurm_conf_dir: Path) -> dict[Path, File]:
        return {slurm_conf_dir / name: File(self.filled(assets.HOOKS / name)) for name in _BESIDE_SLURM_CONF}

    def slurm_lines(self) -> str:
        return self.filled(assets.ETC / "slurm.conf")

    def _shell_settings(self) -> str:
        exported = {
            "PATH": f"{self.slurm_bin}:/usr/bin:/bin",
            "SLURM_MISO_CONF": str(self.config_path),
            **self.environment,
        }
        node_dir = '"$SLURMD_NODENAME"'.join(map(shlex.quote, self.config.node_dir.split("%n")))
        lines = [
            "# Written by slurm-miso for the hooks beside it.",
            *(f"export {name}={shlex.quote(value)}" for name, value in exported.items()),
            f"python={shlex.quote(sys.executable)}",
            f"node_dir={node_dir}",
            f"hook_timeout_s={round(self.config.destroy_timeout_s) + _HOOK_SLACK_S}",
            'note() { logger -t slurm-miso -- "${0##*/}${SLURM_JOB_ID:+ of job $SLURM_JOB_ID}: $1" 2>/dev/null; }',
        ]
        return "\n".join(lines) + "\n"

    def _lua_settings(self) -> str:
        sizes = json.dumps(str(self.config.sizes_path), ensure_ascii=False)
        return f"-- Written by slurm-miso.\nreturn {{ sizes = {sizes}, daemon_uid = {os.geteuid()} }}\n"


def write_files(files: Mapping[Path, File]) -> None:
    for path, file in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, file.text.encode(), mode=file.mode)
