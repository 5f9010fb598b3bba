"""`doctor --hardware`: creates, checks and destroys each profile at each start slot, using the hooks' own code."""

import os
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Place, Profile
from slurm_miso.node.slices import Slices, open_slices
from slurm_miso.nvidia import driver

_JOB = "doctor"  # recorded like a real job, so that `node sync` cleans up after an interrupted test
_NOBODY = 65534
_MEMORY_TOLERANCE = 0.05


@dataclass
class SliceTrial:
    profile: str
    start: int
    create_s: float | None = None
    destroy_s: float | None = None
    memory_mib: int | None = None
    problem: str = ""


@dataclass
class GpuTrials:
    index: int
    model: GpuModel | None = None
    not_tried: str = ""
    trials: list[SliceTrial] = field(default_factory=list)


@dataclass(frozen=True)
class HardwareReport:
    """Meant to be shared, so it contains no host name, user name or serial number."""

    versions: dict[str, str]
    fenced: bool
    gpus: list[GpuTrials]

    @property
    def passed(self) -> bool:
        trials = [trial for gpu in self.gpus for trial in gpu.trials]
        return bool(trials) and not any(trial.problem for trial in trials)


def try_hardware(config: Config, node: str, indexes: list[int]) -> HardwareReport:
    """Test the first idle GPU of each model among `indexes`."""
    gpus: list[GpuTrials] = []
    for index in indexes:
        with open_slices(config, node) as slices:
            tried = GpuTrials(index, slices.gpus[index].model if index in slices.gpus else None)
            tried.not_tried = _reason_to_skip(slices, index)
        if any(other.model == tried.model and not other.not_tried for other in gpus):
            continue
        gpus.append(tried)
        if tried.model and not tried.not_tried:
            _try_gpu(config, node, tried, tried.model)
    versions = {name: version(name) for name in ("slurm-miso", "nvidia-ml-py")} | {"kernel": platform.release()}
    with suppress(driver.DriverError):
        versions["driver"] = driver.version()
    return HardwareReport(versions, config.fence, gpus)


def _reason_to_skip(slices: Slices, index: int) -> str:
    return slices.problems.get(index) or ("the GPU has slices on it" if slices.gpus[index].instances() else "")


def _try_gpu(config: Config, node: str, tried: GpuTrials, model: GpuModel) -> None:
    for profile, start in ((size, slot) for size in model.profiles for slot in size.starts):
        # Take the node's lock for one slice at a time. An arriving job waits only that long, and then ends the test.
        with open_slices(config, node) as slices:
            if reason := _reason_to_skip(slices, tried.index):
                tried.not_tried = f"the remaining profiles, because {reason}"
                return
            tried.trials.append(_try_slice(slices, Place(node, tried.index, profile.name, start), profile))


def _try_slice(slices: Slices, place: Place, profile: Profile) -> SliceTrial:
    trial, began_s = SliceTrial(place.profile, place.start), time.monotonic()
    try:
        device = slices.create(_JOB, 0, _JOB, os.geteuid() or _NOBODY, place)
        trial.create_s = round(time.monotonic() - began_s, 3)
        trial.memory_mib = driver.total_mib(device.uuid)
        if abs(trial.memory_mib / profile.memory_mib - 1) > _MEMORY_TOLERANCE:
            trial.problem = f"the slice has {trial.memory_mib} MiB, but its profile specifies {profile.memory_mib}"
    except MisoError as error:
        trial.problem = str(error)
    for record in slices.contents.slices:
        record.ended |= record.job_id == _JOB
    began_s = time.monotonic()
    slices.destroy_ended()
    if stuck := [record.note for record in slices.contents.slices if record.job_id == _JOB]:
        trial.problem = " ".join(filter(None, [trial.problem, *stuck]))
    elif trial.create_s is not None:
        trial.destroy_s = round(time.monotonic() - began_s, 3)
    return trial
