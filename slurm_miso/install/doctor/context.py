"""The cluster state that the checks read. Each item is fetched once, when a check first needs it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.manifest import hooks_dir, read_manifest
from slurm_miso.install.watch_only import only_watches
from slurm_miso.model.geometry import GpuId
from slurm_miso.model.messages import GpuReport
from slurm_miso.nvidia import driver
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.layout import Spool


class CheckContext:
    def __init__(self, config: Config, config_path: Path, node: str) -> None:
        self.config, self.config_path, self.node = config, config_path, node
        self.hooks, self.spool, self.slurm = hooks_dir(config_path), Spool(Path(config.spool)), SlurmCommands()
        self.nodes = config.managed.nodes
        self.local_gpus = config.managed.indexes_on(node)

    @cached_property
    def controller_error(self) -> str:
        """Why slurmctld cannot be reached, if so. Cached, because each failed attempt takes ten seconds."""
        try:
            self.slurm.settings()
        except MisoError as error:
            return str(error)
        return ""

    @cached_property
    def settings(self) -> Mapping[str, str]:
        """The settings of the running controller, which may differ from what slurm.conf says now."""
        if self.controller_error:
            raise MisoError("the controller does not answer")
        return {key: "" if value == "(null)" else value for key, value in self.slurm.settings().items()}

    def show(self, what: str) -> list[dict[str, str]]:
        return self.slurm.shell.show(what) if self.settings else []

    @cached_property
    def gres_of(self) -> dict[str, str]:
        return {node["NodeName"]: node.get("Gres", "") for node in self.show("nodes")}

    @cached_property
    def slurm_conf(self) -> Path:
        manifest = read_manifest(self.config_path)
        named = os.environ.get("SLURM_CONF") or (manifest and manifest.slurm_conf)
        return Path(named if named and Path(named).exists() else self.settings["SLURM_CONF"])

    @property
    def only_watches(self) -> bool:
        if self.config.managed:
            return False
        try:
            return only_watches(self.config, self.slurm_conf)
        except (MisoError, OSError):  # the checks say why slurm.conf cannot be read
            return True

    @cached_property
    def reported(self) -> dict[GpuId, GpuReport]:
        return self.spool.read_gpus(self.config.managed)

    @cached_property
    def local_minors(self) -> dict[int, int]:
        """The number in each local GPU's /dev/nvidiaN, which need not be its index."""
        minors = {}
        for index in self.local_gpus:
            with suppress(driver.DriverError), driver.session():
                minors[index] = driver.minor_of(index)
        return minors
