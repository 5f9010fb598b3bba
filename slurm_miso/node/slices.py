"""Brings a node's slices into line with its records. Where the two disagree on what exists, the hardware wins."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import Place, slot_mask
from slurm_miso.model.messages import GpuReport, NodeReport, SliceReport, SliceState
from slurm_miso.node.records import Contents, Record, Records, boot_id
from slurm_miso.nvidia import driver, fence
from slurm_miso.nvidia.driver import Device, DriverError, Instance

if TYPE_CHECKING:
    from slurm_miso.nvidia.mps import Mps

_HOLDERS = "A monitoring agent such as DCGM, an MPS server or a process left by the job is likely holding it."


class Slices:
    """One node's slices, for the length of one `opened` block."""

    def __init__(self, config: Config, node: str, records: Records, contents: Contents) -> None:
        self.contents = contents
        self.gpus: dict[int, driver.Gpu] = {}
        self.problems: dict[int, str] = {}
        self._config, self._node, self._records = config, node, records

    def forget_vanished(self) -> None:
        boot = boot_id()
        self.contents.slices = [record for record in self.contents.slices if record.boot_id == boot]
        for record in list(self.contents.slices):
            if record.gpu in self.gpus and not self._instance_of(record):
                self._forget(record)

    def _instance_of(self, record: Record) -> Instance | None:
        gpu = self.gpus[record.gpu]
        return next(filter(record.describes, gpu.instances()), None) if gpu.uuid == record.gpu_uuid else None

    def _forget(self, record: Record) -> None:
        if record.shared_by is not None:
            self._mps(record, record.shared_by).stop()
        if record.device and self._config.fence:
            fence.take_back(record.device, self._config.driver_root_of(self._node))
        self.contents.slices.remove(record)

    def mps_directory(self, gpu: int, start: int) -> Path:
        return self._config.node_dir_of(self._node) / "mps" / f"{gpu}.{start}"

    def _mps(self, record: Record, uid: int) -> "Mps":
        from slurm_miso.nvidia.mps import Mps  # most hooks never need it, and each import delays the node

        return Mps(self._config.mps_control, self.mps_directory(record.gpu, record.start), uid)

    def _tell_the_site(self, command: tuple[str, ...], record: Record) -> None:
        if command:
            from slurm_miso.node import site_commands  # as above

            site_commands.run(command, record)

    def _sharers(self, record: Record) -> list[Record]:
        """The live records of other jobs on the same shared slice."""
        shared = (it for it in self.contents.slices if it.shared_by is not None and it.shared_by == record.shared_by)
        return [it for it in shared if it is not record and it.is_the_slice_of(record) and it.device and not it.ended]

    def create(self, job_id: str, run: int, slurm_id: str, uid: int, place: Place) -> Device:
        if (self._node, place.gpu) not in self._config.managed_gpus():
            raise MisoError(f"the configuration of {self._node} does not list GPU {place.gpu}")
        if place.gpu in self.problems:
            raise MisoError(self.problems[place.gpu])
        gpu = self.gpus[place.gpu]
        profile = gpu.model.profile(place.profile)
        if not profile:
            raise MisoError(f"GPU {place.gpu} has no profile {place.profile}")
        for record in self.contents.slices:
            if record.job_id == job_id and record.run == run and record.device and not record.ended:
                return record.device
            record.ended |= record.job_id == job_id  # an earlier run's, or half made
        self.destroy_ended()
        record = Record(job_id, run, slurm_id, boot_id(), place.gpu, gpu.uuid, place.profile, place.start)
        record.shared_by = uid if place.shared else None
        for host in self._sharers(record):
            self.contents.slices.append(replace(host, job_id=job_id, run=run, slurm_id=slurm_id))
            assert host.device
            return host.device
        for other in gpu.instances():
            # Checked before the intent is written, or a foreign slice of this shape would pass for ours.
            if slot_mask(other.start, other.slots) & profile.mask(place.start):
                raise MisoError(f"a {other.profile} slice at slot {other.start} of GPU {place.gpu} is in the way")

        self.contents.slices.append(record)
        self._records.write(self.contents)
        try:
            instance = gpu.create_instance(profile, place.start)
            record.instance_id = instance.id
            record.device = gpu.fill(instance)
            if self._config.fence:
                self._records.write(self.contents)
                fence.give_to(uid, record.device, self._config.driver_root_of(self._node))
        except MisoError:
            record.ended = True
            self.destroy_ended()
            raise
        self._tell_the_site(self._config.after_create, record)
        if place.shared:
            try:
                self._mps(record, uid).start(record.device.uuid)
            except MisoError as error:
                print(f"{error}; the jobs share the slice without it, and no rate of theirs is believed")
        return record.device

    def destroy_ended(self) -> None:
        """One try each. A slice that will not go stays on record, and is reported as stuck."""
        for record in [record for record in self.contents.slices if record.ended and record.gpu in self.gpus]:
            self._records.write(self.contents)
            if self._sharers(record):
                self.contents.slices.remove(record)
                continue
            try:
                if instance := self._instance_of(record):
                    if record.shared_by is not None:
                        self._mps(record, record.shared_by).stop()
                    if not record.note:  # a stuck slice is tried four times a second
                        self._tell_the_site(self._config.before_destroy, record)
                    self.gpus[record.gpu].destroy(instance)
                self._forget(record)
            except MisoError as error:
                record.note = f"{error}. {_HOLDERS}" if isinstance(error, driver.InUse) else str(error)

    def report(self) -> NodeReport:
        self.contents.sequence += 1
        managed = [gpu for node, gpu in self._config.managed_gpus() if node == self._node]
        gpus = tuple(map(self._report_gpu, managed))
        return NodeReport(self._node, self.contents.sequence, gpus, tuple(self.contents.failures))

    def _report_gpu(self, index: int) -> GpuReport:
        if index in self.problems:
            return GpuReport(index, None, problem=self.problems[index])
        try:
            slices = tuple(self._report_slice(index, instance) for instance in self.gpus[index].instances())
        except DriverError as error:
            return GpuReport(index, None, problem=str(error))
        return GpuReport(index, self.gpus[index].model, slices)

    def _report_slice(self, gpu: int, instance: Instance) -> SliceReport:
        shape = instance.profile, instance.start, instance.slots
        for record in self.contents.slices:
            if record.gpu == gpu and record.describes(instance):
                state = SliceState.STUCK if record.ended else SliceState.READY
                sharers = tuple(other.job_id for other in self._sharers(record))
                return SliceReport(*shape, state, record.job_id, record.run, record.note, sharers)
        return SliceReport(*shape, SliceState.FOREIGN)


@contextmanager
def opened(config: Config, node: str) -> Iterator[Slices]:
    """Takes the node's lock and opens its GPUs. One that cannot be opened leaves the others usable."""
    records = Records(config.node_dir_of(node))
    with records.editing() as contents, ExitStack() as stack:
        slices = Slices(config, node, records, contents)
        # A GPU that was taken off the list may still hold a slice of ours.
        indexes = {gpu for name, gpu in config.managed_gpus() if name == node} | {r.gpu for r in contents.slices}
        for index in sorted(indexes):
            try:
                stack.enter_context(driver.session())
                gpu = driver.Gpu(index)
                gpu.instances()
                slices.gpus[index] = gpu
            except DriverError as error:
                slices.problems[index] = str(error)
        slices.forget_vanished()
        yield slices
