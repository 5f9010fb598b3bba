"""`slurm-miso node enable-mig` and `disable-mig`. The hooks change the mode only of a GPU that is under a lease."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.gpus import inventory
from slurm_miso.install.gpus.gpu_guard import GpuGuard
from slurm_miso.install.manifest import Manifest, read_manifest
from slurm_miso.node.records import RecordFile
from slurm_miso.nvidia import driver

_RESET_ADVICE = "Reset it with `nvidia-smi -i {index} --gpu-reset`, or reboot. Then run this again."


@dataclass(frozen=True)
class Outcome:
    is_done: bool
    text: str


class MigModes:
    def __init__(self, config: Config, config_path: Path, node: str) -> None:
        self._config, self._config_path, self._node = config, config_path, node
        self._manifest = read_manifest(config_path) or Manifest()
        self._guard = GpuGuard(config, config_path, node)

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
        if (self._node, index) in self._config.pooled:
            raise MisoError(f"GPU {index} is in the pool, so MIG mode is on only while it is borrowed.")
        with driver.session():
            is_on = driver.mig_mode(index)[0]
        if not is_on:
            self._guard.require_withdrawn(index)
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

    def _disable(self, index: int) -> str:
        with RecordFile(self._config.node_dir_of(self._node)).editing() as contents:
            if lease := contents.leases.get(index):
                raise MisoError(f"GPU {index} is borrowed by lease {lease.job_id}, which restores its mode as it ends.")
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
