"""Turns MIG mode on and off. Only `slurm-miso node enable-mig` and `disable-mig` do; the hooks never change it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import mig_type_of
from slurm_miso.node.records import RecordFile
from slurm_miso.nvidia import driver
from slurm_miso.site import inventory
from slurm_miso.site.gres_layout import GresFiles
from slurm_miso.site.live_nodes import LiveNodes
from slurm_miso.site.manifest import Manifest, read_manifest
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.gres_syntax import counts_of, minor_in

_RESET_ADVICE = "Reset it with `nvidia-smi -i {index} --gpu-reset`, or reboot. Then run this again."


@dataclass(frozen=True)
class Outcome:
    is_done: bool
    text: str


class MigModes:
    def __init__(self, config: Config, config_path: Path, node: str) -> None:
        self._config, self._config_path, self._node = config, config_path, node
        self._manifest = read_manifest(config_path) or Manifest()
        slurm_conf = Path(self._manifest.slurm_conf)
        self._gpu_files = list(GresFiles.read(slurm_conf).gpu_files(node)) if slurm_conf.is_file() else []
        self._live: LiveNodes | None = None

    def enable(self, indexes: list[int]) -> list[Outcome]:
        return self._switch(self._enable, indexes)

    def disable(self, indexes: list[int]) -> list[Outcome]:
        return self._switch(self._disable, indexes)

    def _switch(self, switch: Callable[[int], str], indexes: list[int]) -> list[Outcome]:
        """If one GPU fails, the others are still tried. The controller's `install` then learns the new modes."""
        outcomes = []
        for index in indexes:
            try:
                outcomes.append(Outcome(True, switch(index)))
            except MisoError as error:
                outcomes.append(Outcome(False, str(error)))
        try:
            cards = inventory.survey(self._config, self._config_path, self._node, self._manifest)
            inventory.publish(self._config, self._node, cards)
        except MisoError as error:
            outcomes.append(Outcome(False, str(error)))
        return outcomes

    def _enable(self, index: int) -> str:
        with driver.session():
            is_on, minor, gpu_count = driver.mig_mode(index)[0], driver.minor_of(index), len(driver.names())
        if not is_on:
            self._require_withdrawn(index, minor, gpu_count)
        with RecordFile(self._config.node_dir_of(self._node)).editing():  # the lock keeps hooks off the driver
            with driver.session():
                changed = driver.turn_mig_on(index)
            with driver.session():  # the switch may have reset the GPU
                if not any(driver.mig_mode(index)):
                    raise MisoError(
                        f"the driver accepted the change, but GPU {index} still has MIG off. "
                        f"See what `nvidia-smi -i {index} -mig 1` and the kernel's log say."
                    )
                driver.MigGpu(index)
        return f"GPU {index} {'now has' if changed else 'already has'} MIG on."

    def _require_withdrawn(self, index: int, minor: int, gpu_count: int) -> None:
        """A whole-GPU job must never be given a GPU that is in MIG mode."""
        live = self._live = self._live or LiveNodes(SlurmCommands())
        if live.error:
            # At boot the controller may be down, and Hopper has lost the mode that it was given before.
            if any(card.mig and card.index == index for card in inventory.read_inventory(self._config, self._node)):
                return
            raise MisoError(f"cannot tell whether Slurm still gives GPU {index} to jobs, since {live.error}")
        gres = live.nodes[self._node].gres if self._node in live.nodes else ""
        types, offered = counts_of(gres, "mig").keys() - {""}, sum(counts_of(gres, "gpu").values())
        has_room = offered + len(self._config.managed.indexes_on(self._node)) <= gpu_count
        if not (mig_type_of(index) in types if types else has_room) or minor in map(minor_in, self._gpu_files):
            raise MisoError(
                f"Slurm may still give GPU {index} to whole-GPU jobs, so it stays out of MIG mode. "
                "Run `slurm-miso install --edit-slurm` on the controller, copy Slurm's files here, and restart Slurm."
            )

    def _disable(self, index: int) -> str:
        with RecordFile(self._config.node_dir_of(self._node)).editing():
            with driver.session():
                if driver.mig_mode(index)[0] and (slices := driver.MigGpu(index).instances()):
                    raise MisoError(
                        f"GPU {index} still has slices: {', '.join(it.profile for it in slices)}. "
                        f"Run `slurm-miso drain {self._node}:{index}`, and try again when their jobs have ended."
                    )
                changed = driver.turn_mig_off(index)
            with driver.session():
                if any(driver.mig_mode(index)):
                    raise MisoError(f"GPU {index} still has MIG on. {_RESET_ADVICE.format(index=index)}")
        return f"GPU {index} {'now has' if changed else 'already has'} MIG off."
