"""`doctor --hardware`: the acceptance test of a GPU. It uses the hooks' own code, and leaves the GPU as it was."""

import platform
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.doctor import driver_assumptions, work_rate
from slurm_miso.install.doctor.driver_assumptions import MEMORY_TOLERANCE, TEST_JOB, Observation
from slurm_miso.model.geometry import GpuModel, Place, Profile
from slurm_miso.node.records import RecordFile
from slurm_miso.node.slices import Slices, open_slices
from slurm_miso.nvidia import driver, whole_card
from slurm_miso.nvidia.call_times import CallTimes, timing_nvml_calls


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
    observations: list[Observation] = field(default_factory=list)
    began_in_mig_mode: bool = True


@dataclass(frozen=True)
class HardwareReport:
    """Meant to be shared, so it contains no host name, user name or serial number."""

    versions: dict[str, str]
    fenced: bool
    gpus: list[GpuTrials]
    calls: dict[str, CallTimes] = field(default_factory=dict)
    format: int = 1

    @property
    def passed(self) -> bool:
        trials = [trial for gpu in self.gpus for trial in gpu.trials]
        is_refuted = any(it.holds is False for gpu in self.gpus for it in gpu.observations)
        return bool(trials) and not is_refuted and not any(trial.problem for trial in trials)


def try_hardware(config: Config, node: str, indexes: list[int], *, may_change_mode: bool = False) -> HardwareReport:
    """Tests each GPU of `indexes` if `may_change_mode`, and otherwise the first idle GPU of each model among them.

    With `may_change_mode`, the caller has made sure that Slurm cannot give those GPUs to whole-GPU jobs.
    """
    gpus: list[GpuTrials] = []
    with timing_nvml_calls() as calls:
        for index in indexes:
            if (node, index) in config.pooled and not may_change_mode:
                reason = f"the GPU is in the pool, so it is tested only with --gpu {index}, on a drained node"
                gpus.append(GpuTrials(index, not_tried=reason))
                continue
            test = _GpuTest(replace(config, gpus={node: config.managed.indexes_on(node)}, pool={}), node, index)
            if may_change_mode:
                test.run_with_mode_changes()
            elif any(other.model == test.results.model and not other.not_tried for other in gpus):
                continue
            else:
                test.run()
            gpus.append(test.results)
    versions = {name: version(name) for name in ("slurm-miso", "nvidia-ml-py")} | {"kernel": platform.release()}
    with suppress(driver.DriverError):
        versions["driver"] = driver.version()
    return HardwareReport(versions, config.fence, gpus, calls)


class _GpuTest:
    """Takes the node's lock for one step at a time. A job that arrives waits for that step, and ends the test."""

    def __init__(self, config: Config, node: str, index: int) -> None:
        self._config, self._node, self._index = config, node, index
        self.results = GpuTrials(index)
        self._read_model()

    def _read_model(self) -> None:
        with open_slices(self._config, self._node) as slices:
            self.results.model = slices.gpus[self._index].model if self._index in slices.gpus else None
            self.results.not_tried = self._reason_to_skip(slices)

    def _reason_to_skip(self, slices: Slices) -> str:
        index = self._index
        return slices.problems.get(index) or ("the GPU has slices on it" if slices.gpus[index].instances() else "")

    def _may_go_on(self, slices: Slices, what: str) -> bool:
        if reason := self._reason_to_skip(slices):
            self.results.not_tried = f"{what}, because {reason}"
        return not reason

    def run(self) -> None:
        results = self.results
        if results.not_tried or not results.model:
            return
        results.observations.append(driver_assumptions.observe_persistence(self._index))
        for profile, start in ((size, slot) for size in results.model.profiles for slot in size.starts):
            with open_slices(self._config, self._node) as slices:
                if not self._may_go_on(slices, "the remaining profiles"):
                    return
                results.trials.append(_try_slice(slices, Place(self._node, self._index, profile.name, start), profile))
        with open_slices(self._config, self._node) as slices:
            if self._may_go_on(slices, "CUDA"):
                try:
                    results.observations += driver_assumptions.observe_a_busy_slice(
                        slices, self._node, self._index, self._config
                    )
                except MisoError as error:
                    results.observations.append(Observation("a slice can be made for CUDA", False, str(error)))
        with open_slices(self._config, self._node) as slices:
            if self._may_go_on(slices, "GPM") and (
                seen := work_rate.observe_work_rate(slices, self._node, self._index)
            ):
                results.observations.append(seen)

    def run_with_mode_changes(self) -> None:
        with driver.session():
            self.results.began_in_mig_mode = driver.mig_mode(self._index)[0]
            reset, before = driver.reset_of(self._index), whole_card.read(self._index)
        if reset is driver.Reset.IMPOSSIBLE:
            self.run()
            self.results.not_tried = "a change of MIG mode, which in a virtual machine takes a reboot on this card"
            return
        if self.results.began_in_mig_mode:
            self.run()
            if not self.results.not_tried:
                self._change_mode(on=False, and_back=True)
            return
        try:
            self._change_mode(on=True)
            self._read_model()
            self.run()
        finally:
            self._change_mode(on=False)
            with suppress(MisoError), driver.session():  # it fails if the mode is still on, which has been noted
                whole_card.restore_accounting(self._index, before)
        if before.links or before.is_in_fabric:
            self.results.observations.append(driver_assumptions.observe_connections(self._index, before))

    def _change_mode(self, *, on: bool, and_back: bool = False) -> None:
        with RecordFile(self._config.node_dir_of(self._node)).editing():
            with driver.session():
                is_on = driver.mig_mode(self._index)[0]
                is_busy = driver.process_ids(self._index) or (is_on and driver.MigGpu(self._index).instances())
            if is_busy:
                self.results.observations.append(Observation("MIG mode can be changed", False, "the GPU is in use"))
                return
            try:
                self._change_mode_if_needed(on)
            finally:  # also after Ctrl-C
                if and_back:
                    self._change_mode_if_needed(not on)

    def _change_mode_if_needed(self, on: bool) -> None:
        with driver.session():
            is_needed = driver.mig_mode(self._index)[0] != on
        if is_needed:
            self.results.observations += driver_assumptions.observe_mode_change(self._index, on=on)


def _try_slice(slices: Slices, place: Place, profile: Profile) -> SliceTrial:
    trial, began_s = SliceTrial(place.profile, place.start), time.monotonic()
    try:
        device = slices.create(TEST_JOB, 0, TEST_JOB, driver_assumptions.slice_owner(), place)
        trial.create_s = round(time.monotonic() - began_s, 3)
        trial.memory_mib = driver.total_mib(device.uuid)
        if abs(trial.memory_mib / profile.memory_mib - 1) > MEMORY_TOLERANCE:
            trial.problem = f"the slice has {trial.memory_mib} MiB, but its profile specifies {profile.memory_mib}"
    except MisoError as error:
        trial.problem = str(error)
    finally:
        began_s = time.monotonic()
        stuck = driver_assumptions.destroy_test_slices(slices)
    if stuck:
        trial.problem = " ".join(filter(None, [trial.problem, *stuck]))
    elif trial.create_s is not None:
        trial.destroy_s = round(time.monotonic() - began_s, 3)
    return trial
