"""Refuses to put a GPU into MIG mode while Slurm could hand it to a whole-GPU job, which could not use it."""

import re
from functools import cached_property
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.gpus import inventory
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.install.gres.live_nodes import LiveNodes
from slurm_miso.install.manifest import read_manifest
from slurm_miso.model.cluster import mig_type_of
from slurm_miso.nvidia import driver
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.gres_syntax import counts_of, minor_in

_NO_SLURM = re.compile("configuration source|is not on the PATH")


class GpuGuard:
    def __init__(self, config: Config, config_path: Path, node: str) -> None:
        self._config, self._node, self._manifest = config, node, read_manifest(config_path)

    @cached_property
    def _live(self) -> LiveNodes:
        return LiveNodes(SlurmCommands())

    def require_withdrawn(self, index: int) -> None:
        """For a GPU that is to stay in MIG mode."""
        if self._live.error:
            # At boot the controller may be down, and Hopper has lost the mode that it was given before.
            if any(card.mig and card.index == index for card in inventory.read_inventory(self._config, self._node)):
                return
            raise self._cannot_tell(index)
        if not self._is_withdrawn(index):
            raise MisoError(
                f"Slurm may still give GPU {index} to whole-GPU jobs, so it stays out of MIG mode. "
                "Run `slurm-miso install --edit-slurm` on the controller, copy Slurm's files here, and restart Slurm."
            )

    def require_out_of_reach(self, index: int) -> None:
        """For a test that puts the mode back, it is enough that the node is drained and runs no GPU job."""
        if self._live.error:
            if self._manifest or not _NO_SLURM.search(self._live.error):
                raise self._cannot_tell(index)
            return
        if (self._node, index) in self._config.dedicated and self._is_withdrawn(index):
            return
        if self._node not in self._live.nodes or not self._live.nodes[self._node].is_drained:
            raise MisoError(
                f"Slurm could give GPU {index} to a job during the test. "
                f"First run `scontrol update NodeName={self._node} State=DRAIN Reason=test`."
            )
        if jobs := self._live.holders(self._node, ["gpu"]):
            raise MisoError(
                f"job {', '.join(jobs)} may be using GPU {index}. Run this again when {self._node} is idle."
            )

    def _cannot_tell(self, index: int) -> MisoError:
        return MisoError(f"cannot tell whether Slurm still gives GPU {index} to jobs, since {self._live.error}")

    def _is_withdrawn(self, index: int) -> bool:
        """From `gpu`, both in the running controller and in this machine's files."""
        gres = self._live.nodes[self._node].gres if self._node in self._live.nodes else ""
        if mig_type_of(index) not in counts_of(gres, "mig"):
            return False
        slurm_conf = Path(self._manifest.slurm_conf if self._manifest else "")
        if not slurm_conf.is_file():
            return True
        with driver.session():
            minor = driver.minor_of(index)
        listed = GresFiles.read(slurm_conf).gpu_files(self._node)
        # A GPU that is leaving the pool has its type already, and is a `gpu` until Slurm restarts.
        return minor not in map(minor_in, listed) and sum(counts_of(gres, "gpu").values()) <= len(listed)
