"""Finds out whether slurmd runs our hooks. If it does not, a MIG job would start on this node without its slice."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.model.messages import HookState

PLUGIN_NAME = "spank_slurm_miso.so"
PLUGSTACK_NAME = "plugstack.conf"  # in the hooks' directory: the line that loads the plugin


def hook_state(hooks: Path, slurm_settings: Callable[[], Mapping[str, str]]) -> HookState | None:
    """Returns None if that depends on the controller, and the controller does not answer."""
    plugin = (hooks / PLUGIN_NAME).resolve()
    # Each step loads the plugin again, so it must still be on disk.
    if plugin.exists() and (hooks / PLUGSTACK_NAME).exists() and _is_loaded_in_slurmd(plugin):
        return HookState.PLUGIN
    try:
        keys = {key.partition("[")[0] for key, value in slurm_settings().items() if value.startswith(f"{hooks}/")}
    except MisoError:
        return None
    return HookState.SLURM_CONF if keys >= {"Prolog", "Epilog", "TaskProlog"} else HookState.MISSING


def _is_loaded_in_slurmd(plugin: Path) -> bool:
    """slurmd loads the plugin as it starts, unless the plugin was built for another release of Slurm."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # the process has ended, or is another user's
            is_slurmd = (process / "comm").read_bytes() == b"slurmd\n"
            if is_slurmd and bytes(plugin) in (process / "maps").read_bytes():
                return True
    return False
