"""Makes, reads back and destroys each profile at each of its places, by the code that the hooks run."""

import os
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Place, Profile
from slurm_miso.node.slices import Slices, opened
from slurm_miso.nvidia import driver

_JOB = "doctor"  # on record like any job's, so that `node sync` clears what an interrupted trial leaves
_NOBODY = 65534
_MEMORY_TOLERANCE = 0.05


@dataclass
class Trial:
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
    trials: list[Trial] = field(default_factory=list)


@dataclass(frozen=True)
class HardwareReport:
    """It holds no name of a host or a user, and no serial number."""

    versions: dict[str, str]
    fenced: bool
    gpus: list[GpuTrials]

    @property
    def passed(self) -> bool:
        trials = [trial for gpu in self.gpus for trial in gpu.trials]
        return bool(trials) and not any(trial.problem for trial in trials)


def try_hardware(config: Config, node: str, indexes: list[int]) -> HardwareReport:
    """Stops after the first idle GPU of each model."""
    gpus: list[GpuTrials] = []
    for index in indexes:
        with opened(config, node) as slices:
            tried = GpuTrials(index, slices.gpus[index].model if index in slices.gpus else None)
            tried.not_tried = _obstacle(slices, index)
        if any(other.model == tried.model and not other.not_tried for other in gpus):
            continue
        gpus.append(tried)
        if tried.model and not tried.not_tried:
            _try_gpu(config, node, tried, tried.model)
    versions = {name: version(name) for name in ("slurm-miso", "nvidia-ml-py")} | {"kernel": platform.release()}
    with suppress(driver.DriverError):
        versions["driver"] = driver.version()
    return HardwareReport(versions, config.fence, gpus)


def _obstacle(slices: Slices, index: int) -> str:
    return slices.problems.get(index) or ("it has slices on it" if slices.gpus[index].instances() else "")


def _try_gpu(config: Config, node: str, tried: GpuTrials, model: GpuModel) -> None:
    for profile, start in ((size, slot) for size in model.profiles for slot in size.starts):
        # The node's lock is held for one slice at a time: a job that arrives waits for no more, and then wins.
        with opened(config, node) as slices:
            if obstacle := _obstacle(slices, tried.index):
                tried.not_tried = f"the rest, since {obstacle}"
                return
            tried.trials.append(_try_slice(slices, Place(node, tried.index, profile.name, start), profile))


def _try_slice(slices: Slices, place: Place, profile: Profile) -> Trial:
    trial, began_s = Trial(place.profile, place.start), time.monotonic()
    try:
        device = slices.create(_JOB, 0, _JOB, os.geteuid() or _NOBODY, place)
        trial.create_s = round(time.monotonic() - began_s, 3)
        trial.memory_mib = driver.total_mib(device.uuid)
        if abs(trial.memory_mib / profile.memory_mib - 1) > _MEMORY_TOLERANCE:
            trial.problem = f"it has {trial.memory_mib} MiB, and its profile says {profile.memory_mib}"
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
