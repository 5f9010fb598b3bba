"""The node's side of MPS, which lets several jobs of one user share a slice.

Only this module asks whether a slice is shared. Its methods can be called for any slice, and do nothing for a slice
that a job has to itself.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Place
from slurm_miso.node.records import SliceRecord

if TYPE_CHECKING:
    from slurm_miso.nvidia.mps import Mps


def sharing_user(place: Place, uid: int) -> int | None:
    """The user whose jobs may share the slice, or None if it is not shared."""
    return uid if place.shared else None


def are_sharing(record: SliceRecord, other: SliceRecord) -> bool:
    return record.shared_by is not None and record.shared_by == other.shared_by and record.is_same_slice(other)


def sm_share(place: Place, model: GpuModel) -> float:
    """The fraction of the GPU's streaming multiprocessors that the job may use."""
    return model.share(place.slice_profile(model)) * _cap(place, model) / 100


def _cap(place: Place, model: GpuModel) -> int:
    """No policy may ask for an unsafe cap, but an older release's ticket can still hold one."""
    return place.cap if model.allows_mps_caps else 100


class MpsDaemons:
    """A node's MPS control daemons: one for each shared slice."""

    def __init__(self, config: Config, node: str) -> None:
        self._program, self._root = config.mps_control, config.node_dir_of(node) / "mps"

    def start(self, record: SliceRecord, device_uuid: str) -> None:
        try:
            if daemon := self._daemon_of(record):
                daemon.start(device_uuid)
        except MisoError as error:
            print(f"{error}; the jobs will share the slice without MPS, and their measured speeds will be ignored")

    def stop(self, record: SliceRecord) -> None:
        if daemon := self._daemon_of(record):
            daemon.stop()

    def client_environment(self, place: Place, model: GpuModel) -> dict[str, object]:
        """The variables that connect a job to its slice's daemon and limit its threads and memory."""
        if not place.shared:
            return {}
        return {
            "CUDA_MPS_PIPE_DIRECTORY": self._directory(place.gpu, place.start),
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": _cap(place, model),
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={place.billed_profile(model).memory_mib}M",
            "SLURM_MISO_MPS_CONTROL": self._program,
        }

    def _daemon_of(self, record: SliceRecord) -> "Mps | None":
        if record.shared_by is None:
            return None
        from slurm_miso.nvidia.mps import Mps  # imported late, because every import slows the hooks

        return Mps(self._program, self._directory(record.gpu, record.start), record.shared_by)

    def _directory(self, gpu: int, start: int) -> Path:
        return self._root / f"{gpu}.{start}"
