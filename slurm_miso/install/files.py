"""Generates the files that slurm-miso installs: the hooks and their settings, the command, and the systemd units."""

import json
import os
import pwd
import re
import shlex
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from slurm_miso import assets
from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install import ownership, plugin
from slurm_miso.install.changes import File
from slurm_miso.install.manifest import Manifest, hooks_dir
from slurm_miso.node.plugin import PLUGIN_NAME, PLUGSTACK_NAME

HOOKS = ("prolog", "epilog", "task_prolog", "node_sync")
LUA_OF = {"JobSubmitPlugins": "job_submit.lua", "CliFilterPlugins": "cli_filter.lua"}
GATE_LUA = ("slurm_miso.lua", "per_gpu.lua", "routing.lua", "programs.lua")  # what job_submit.lua loads
UNIT_OF = {"controller": "slurm-miso.service", "node": "slurm-miso-mig.service"}
WATCH_UNIT = "slurm-miso-watch.service"
PLUGIN_UNITS = ("slurm-miso-sync.service", plugin.SYNC_TIMER, "slurmd.service.d/slurm-miso.conf")
_SCRIPTS = ("outside_job", "return_gpu", "routed_start", "routed_exit", *HOOKS)
LEASE_OVERDUE_S = 30  # how long the epilog of a lease waits for its GPU before it drains the node instead
_HOOK_SLACK_S = 100  # extra time for a hook to wait for the node's lock and for a slow driver


@dataclass(frozen=True)
class Site:
    config: Config
    config_path: Path
    manifest: Manifest
    slurm_bin: Path  # hooks get no PATH from Slurm

    @property
    def hooks(self) -> Path:
        return hooks_dir(self.config_path)

    @cached_property
    def daemon_user(self) -> pwd.struct_passwd:
        """Only the controller is sure to have SlurmUser, and only its files name that account."""
        if "controller" not in self.manifest.roles:
            return pwd.getpwuid(os.geteuid())
        return ownership.slurm_user(Path(self.manifest.slurm_conf))

    @property
    def has_plugin(self) -> bool:
        return "node" in self.manifest.roles and bool(self.config.managed)

    def hook_files(self) -> dict[Path, File]:
        files = {name: File(self._render(assets.HOOKS / name), 0o755) for name in _SCRIPTS}
        files |= {name: File(self._render(assets.HOOKS / name)) for name in (*GATE_LUA, *LUA_OF.values())}
        files |= {"settings.sh": File(self._shell_settings()), "settings.lua": File(self._lua_settings())}
        if self.has_plugin:
            files |= self._plugin_files()
        return {self.hooks / name: file for name, file in files.items()}

    def _plugin_files(self) -> dict[str, File]:
        if re.search(r"[\s#]", self.config.node_dir):
            raise MisoError(
                f"node_dir has a space or a #, which plugstack.conf does not allow. Edit {self.config_path}."
            )
        line = f"optional {self.hooks / PLUGIN_NAME} {self.hooks} {self.config.node_dir}"
        return {
            "spank.c": File(self._render(assets.HOOKS / "spank.c")),
            "build_plugin": File(self._render(assets.HOOKS / "build_plugin"), 0o755),
            PLUGSTACK_NAME: File(f"# Written by slurm-miso. Slurm's own plugstack.conf includes this file.\n{line}\n"),
        }

    def units(self) -> dict[Path, File]:
        names = [UNIT_OF[role] for role in self.manifest.roles if role in UNIT_OF]
        if "node" in self.manifest.roles:
            names.append(WATCH_UNIT)
        if self.has_plugin:
            names += PLUGIN_UNITS
        return {unit_path(self.manifest, name): File(self._render(assets.ETC / name)) for name in names}

    def command(self) -> File:
        lines = [
            "#!/bin/sh",
            f'export SLURM_MISO_CONF="${{SLURM_MISO_CONF:-{self.config_path}}}"',
            f"export SLURM_MISO_SLURM_BIN={shlex.quote(str(self.slurm_bin))}",
            "# With -I, a module's PYTHONHOME or PYTHONPATH reaches the user's program but does not affect ours.",
            f'exec {shlex.quote(sys.executable)} -I -m slurm_miso "$@"',
        ]
        return File("\n".join(lines) + "\n", 0o755)

    def _render(self, template: Path) -> str:
        values = {
            "HOOKS": self.hooks,
            "CONFIG": self.config_path,
            "SPOOL": json.dumps(self.config.spool, ensure_ascii=False)[1:-1],  # inside a Lua string
            "PYTHON": sys.executable,
            "SLURM_BIN": self.slurm_bin,
            "SLURM_CONF": self.manifest.slurm_conf,
            "STATE_DIR": self.config.state_dir,
            "DAEMON_IDENTITY": self._daemon_identity(),
        }
        return re.sub(f"@({'|'.join(values)})@", lambda name: str(values[name[1]]), template.read_text())

    def _daemon_identity(self) -> str:
        """The lines of the daemon's unit that say as whom it starts."""
        user, spool = self.daemon_user, Path(self.config.spool)
        if user.pw_uid == 0 or self.config.lease_user not in ("", user.pw_name):
            return (
                f"# Root starts it, so that leases can have another user. It then runs as {user.pw_name}.\n"
                "CapabilityBoundingSet=CAP_SETUID CAP_SETGID CAP_DAC_OVERRIDE"
            )
        is_own = spool.exists() and spool.stat().st_uid == user.pw_uid
        return f"User={user.pw_name}\nGroup={spool.stat().st_gid if is_own else user.pw_gid}\nCapabilityBoundingSet="

    def _shell_settings(self) -> str:
        exported = {
            "PATH": f"{self.slurm_bin}:/usr/bin:/bin",
            "SLURM_MISO_CONF": str(self.config_path),
            **self.manifest.hook_environment,
        }
        node_dir = '"$SLURMD_NODENAME"'.join(map(shlex.quote, self.config.node_dir.split("%n")))
        lines = [
            "# Written by slurm-miso for the hooks beside it.",
            *(f"export {name}={shlex.quote(value)}" for name, value in exported.items()),
            f"python={shlex.quote(sys.executable)}",
            f"slurm_include={shlex.quote(str(plugin.include_dir(self.slurm_bin)))}",
            f"packaged_plugin={shlex.quote(str(plugin.packaged() or ''))}",
            f"node_dir={node_dir}",
            f"hook_timeout_s={round(self.config.destroy_timeout_s) + _HOOK_SLACK_S}",
            f"lease_overdue_s={LEASE_OVERDUE_S}",
            'note() { logger -t slurm-miso -- "${0##*/}${SLURM_JOB_ID:+ of job $SLURM_JOB_ID}: $1" 2>/dev/null; }',
        ]
        return "\n".join(lines) + "\n"

    def _lua_settings(self) -> str:
        sizes = json.dumps(str(self.config.sizes_path), ensure_ascii=False)
        return f"-- Written by slurm-miso.\nreturn {{ sizes = {sizes}, daemon_uid = {self.daemon_user.pw_uid} }}\n"


def unit_path(manifest: Manifest, name: str) -> Path:
    return Path(manifest.prefix, "etc/systemd/system", name)


def command_path(manifest: Manifest) -> Path:
    return Path(manifest.prefix, "usr/local/bin/slurm-miso")
