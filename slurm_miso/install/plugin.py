"""Installs and removes the SPANK plugin, which runs the hooks on the nodes that have managed GPUs."""

import shutil
import subprocess
from pathlib import Path

from slurm_miso import assets
from slurm_miso.errors import MisoError
from slurm_miso.install.manifest import Manifest
from slurm_miso.node.plugin import PLUGIN_NAME
from slurm_miso.slurm.conf_files import ConfFile

SYNC_TIMER = "slurm-miso-sync.timer"


def include_line(hooks: Path) -> str:
    """A pattern that matches nothing is not an error, so a machine without the plugin loads and prints nothing."""
    return f"include {hooks}/plugstack*.conf"


def plugstack_path(slurm_conf: Path) -> Path:
    return slurm_conf.parent / (ConfFile(slurm_conf).value("PlugStackConfig") or "plugstack.conf")


def with_include(plugstack: str, hooks: Path) -> str:
    """Our line goes first, so that a task gets its slice before a plugin such as pyxis starts its container."""
    line = include_line(hooks)
    return plugstack if line in plugstack else f"{line} # added by slurm-miso\n{plugstack}"


def include_dir(slurm_bin: Path) -> Path:
    return slurm_bin.resolve().parent / "include"


def packaged() -> Path | None:
    """The deb and the RPM bring a compiled plugin. With the wheel, each node compiles its own."""
    link = assets.HOOKS / PLUGIN_NAME
    return link.resolve() if link.exists() else None


def check_build_tools(slurm_bin: Path) -> None:
    if packaged():
        return
    if not shutil.which("gcc", path=f"{slurm_bin}:/usr/bin:/bin"):
        missing = "there is no /usr/bin/gcc. Install gcc and the C library's headers"
    elif not any((folder / "slurm/spank.h").exists() for folder in (include_dir(slurm_bin), Path("/usr/include"))):
        missing = f"there is no {include_dir(slurm_bin)}/slurm/spank.h. Install libslurm-dev, or slurm-devel"
    else:
        return
    raise MisoError(f"a node with managed GPUs needs a SPANK plugin compiled for its Slurm, but {missing}.")


def build(hooks: Path) -> None:
    done = subprocess.run([hooks / "build_plugin"], env={}, capture_output=True, text=True)
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
        raise MisoError(f"the SPANK plugin does not compile: {cause}. To see more, run {hooks / 'build_plugin'}.")


def remove(hooks: Path) -> None:
    """This is safe under a running slurmd, which looks for the plugin afresh for each prolog, step and epilog."""
    (hooks / PLUGIN_NAME).unlink(missing_ok=True)


def start_timer(manifest: Manifest) -> None:
    """Also makes systemd read the addition to slurmd.service."""
    if manifest.prefix != "/" or not Path("/run/systemd/system").is_dir():
        return
    for arguments in (["daemon-reload"], ["start", SYNC_TIMER]):
        done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
        if done.returncode:
            raise MisoError(f"`systemctl {' '.join(arguments)}` failed: {done.stderr.strip()}")
