"""Creates and destroys a node's slices. If the records and the driver disagree on what exists, the driver is right."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Place, slot_mask
from slurm_miso.model.lease import LeaseReport, LeaseState
from slurm_miso.model.messages import GpuReport, NodeReport, SliceReport, SliceState
from slurm_miso.node import sharing
from slurm_miso.node.leases import lease_markers
from slurm_miso.node.records import Fault, NodeRecords, RecordFile, SliceRecord, boot_id
from slurm_miso.nvidia import device_access, driver
from slurm_miso.nvidia.driver import Device, DriverError, Instance

_TRIAL = "trial"  # in place of a job id
_LIKELY_HOLDERS = "A monitoring agent such as DCGM, an MPS server or a process left by the job is likely holding it."


class NotLeased(MisoError):
    """The GPU is Slurm's, or is about to be. That is no fault of the GPU."""


class Slices:
    """One node's slices, valid only inside an `open_slices` block."""

    def __init__(self, config: Config, node: str, records: RecordFile, contents: NodeRecords) -> None:
        self.contents = contents
        self.gpus: dict[int, driver.MigGpu] = {}
        self.out_of_mig_mode: dict[int, GpuModel] = {}  # only the pool's GPUs, for which that is normal
        self.problems: dict[int, str] = {}
        self.mps = sharing.MpsDaemons(config, node)
        self._config, self._node, self._records = config, node, records

    def open_gpu(self, index: int) -> None:
        """Needs a driver session that lasts as long as this object."""
        is_pooled = (self._node, index) in self._config.pooled
        if is_pooled and not driver.mig_mode(index)[0]:
            self.out_of_mig_mode[index] = self._expected_model(index)
            return
        gpu = driver.MigGpu(index)
        gpu.instances()
        self.gpus[index] = gpu
        if is_pooled:
            self.contents.pool_models[gpu.uuid] = gpu.model

    def _expected_model(self, index: int) -> GpuModel:
        gpu = driver.whole_gpu(index)
        if gpu.uuid in self.contents.pool_models:
            return self.contents.pool_models[gpu.uuid]
        if not driver.supports_mig(index):
            raise DriverError(f"GPU {index} does not support MIG. Remove it from [pool].")
        from slurm_miso import catalogue  # imported late, because every import slows the hooks

        return catalogue.likely_model(gpu.name, driver.total_mib(gpu.uuid))

    def _may_cut(self, index: int) -> bool:
        """A pooled GPU is cut only under a lease."""
        if lease := self.contents.leases.get(index):
            is_ready = lease.state is LeaseState.READY and lease.boot_id == boot_id()
            if is_ready or lease.was_in_mig_mode is not None:
                return is_ready
        return (self._node, index) not in self._config.pooled

    def forget_vanished(self) -> None:
        """Drop the records of slices that no longer exist, for example after a reboot."""
        boot = boot_id()
        self.contents.slices = [record for record in self.contents.slices if record.boot_id == boot]
        for record in list(self.contents.slices):
            if record.gpu in self.out_of_mig_mode or (record.gpu in self.gpus and not self._instance_of(record)):
                self._forget(record)

    def _instance_of(self, record: SliceRecord) -> Instance | None:
        gpu = self.gpus[record.gpu]
        return next(filter(record.describes, gpu.instances()), None) if gpu.uuid == record.gpu_uuid else None

    def _forget(self, record: SliceRecord) -> None:
        self.mps.stop(record)
        if record.device and self._config.fence:
            device_access.revoke(record.device, self._config.driver_root_of(self._node))
        self.contents.slices.remove(record)

    def _run_site_command(self, command: tuple[str, ...], record: SliceRecord) -> None:
        if command:
            from slurm_miso.node import site_commands  # imported late, because every import slows the hooks

            site_commands.run(command, record)

    def _sharers(self, record: SliceRecord) -> list[SliceRecord]:
        """The records of the other running jobs that share this record's slice."""
        others = (it for it in self.contents.slices if it is not record and it.device and not it.ended)
        return [other for other in others if sharing.are_sharing(record, other)]

    def create(self, job_id: str, run: int, slurm_id: str, uid: int, place: Place) -> Device:
        if (self._node, place.gpu) not in self._config.managed:
            raise MisoError(f"the configuration of {self._node} does not list GPU {place.gpu}")
        if place.gpu in self.problems:
            raise MisoError(self.problems[place.gpu])
        for record in self.contents.slices:
            if record.job_id == job_id and record.run == run and record.device and not record.ended:
                return record.device
            record.ended |= record.job_id == job_id  # left by an earlier run, or by an interrupted prolog
        self.destroy_ended()
        if not self._may_cut(place.gpu):
            raise NotLeased(f"GPU {place.gpu} of {self._node} is no longer borrowed from Slurm")
        if place.gpu in self.out_of_mig_mode:
            raise MisoError(f"someone has turned MIG off for GPU {place.gpu} while it is borrowed")
        gpu = self.gpus[place.gpu]
        profile = gpu.model.profile(place.profile)
        if not profile:
            raise MisoError(f"GPU {place.gpu} has no profile {place.profile}")
        if lease := self.contents.leases.get(place.gpu):
            lease.slices_cut += 1
        record = SliceRecord(job_id, run, slurm_id, boot_id(), place.gpu, gpu.uuid, place.profile, place.start)
        record.shared_by = sharing.sharing_user(place, uid)
        for host in self._sharers(record):
            self.contents.slices.append(replace(host, job_id=job_id, run=run, slurm_id=slurm_id))
            assert host.device
            return host.device
        for other in gpu.instances():
            # Check before writing the record, or someone else's slice of the same profile would be mistaken for ours.
            if slot_mask(other.start, other.slots) & profile.mask(place.start):
                raise MisoError(f"a {other.profile} slice at slot {other.start} of GPU {place.gpu} is in the way")

        self.contents.slices.append(record)
        self._records.write(self.contents)
        try:
            instance = gpu.create_instance(profile, place.start)
            record.instance_id = instance.id
            record.device = gpu.create_compute_instance(instance)
            device_access.offer_monitor(self._config.driver_root_of(self._node))
            if self._config.fence:
                self._records.write(self.contents)
                device_access.grant(uid, record.device, self._config.driver_root_of(self._node))
        except MisoError as error:
            self.contents.faults[place.gpu] = Fault(place.profile, place.start, str(error))
            record.ended = True
            self.destroy_ended()
            raise
        self._run_site_command(self._config.after_create, record)
        self.mps.start(record, record.device.uuid)
        return record.device

    def retry_faulty_gpus(self) -> None:
        """Makes and destroys a trial slice on each GPU that has failed, so that no job is risked to find out."""
        for index, fault in list(self.contents.faults.items()):
            with suppress(MisoError):  # `create` has recorded the new fault
                if index in self.gpus and self._may_cut(index) and (place := self._trial_place(index, fault)):
                    self.create(_TRIAL, self.contents.sequence, _TRIAL, os.geteuid(), place)
                    del self.contents.faults[index]
            self.destroy_slices_of(_TRIAL)

    def _trial_place(self, index: int, fault: Fault) -> Place | None:
        """The place that failed, or else the largest that is free."""
        gpu = self.gpus[index]
        taken = sum(slot_mask(it.start, it.slots) for it in gpu.instances())
        free = [(it.name, at) for it in reversed(gpu.model.profiles) for at in it.starts if not it.mask(at) & taken]
        free.sort(key=lambda it: it != (fault.profile, fault.start))
        if not free:
            return None
        profile, start = free[0]
        return Place(self._node, index, profile, start)

    def destroy_slices_of(self, job_id: str) -> None:
        for record in self.contents.slices:
            record.ended |= record.job_id == job_id
        self.destroy_ended()

    def destroy_ended(self) -> None:
        """Try once to destroy each ended slice. If that fails, the slice keeps its record and is reported as stuck."""
        for record in [record for record in self.contents.slices if record.ended and record.gpu in self.gpus]:
            self._records.write(self.contents)
            if self._sharers(record):
                self.contents.slices.remove(record)
                continue
            try:
                if instance := self._instance_of(record):
                    self.mps.stop(record)
                    if not record.note:  # only on the first attempt: a stuck slice is retried four times a second
                        self._run_site_command(self._config.before_destroy, record)
                    self.gpus[record.gpu].destroy(instance)
                self._forget(record)
            except MisoError as error:
                record.note = f"{error}. {_LIKELY_HOLDERS}" if isinstance(error, driver.InUse) else str(error)

    def report(self) -> NodeReport:
        self.contents.sequence += 1
        indexes = sorted({*self._config.managed.indexes_on(self._node), *self.contents.leases})
        gpus = tuple(self._with_refusal(replace(self._report_gpu(it), lease=self._report_lease(it))) for it in indexes)
        kept = self.contents
        lost = tuple((job_id, run) for job_id, run, is_confirmed in kept.without_script if is_confirmed)
        return NodeReport(self._node, kept.sequence, gpus, tuple(kept.failures), kept.hooks, lost)

    def _with_refusal(self, report: GpuReport) -> GpuReport:
        refusal = self.contents.refusals.get(report.index)
        return replace(report, problem=report.problem or refusal, is_refused=True) if refusal else report

    def _report_lease(self, index: int) -> LeaseReport | None:
        lease = self.contents.leases.get(index)
        if not lease:
            return None
        if lease.state is LeaseState.READY and not self._may_cut(index):  # the node has rebooted
            return LeaseReport(lease.job_id, LeaseState.RETURNING)
        if lease.state is LeaseState.READY and index in self.out_of_mig_mode:
            return LeaseReport(lease.job_id, LeaseState.UNUSABLE, f"someone has turned MIG off for GPU {index}")
        return LeaseReport(lease.job_id, lease.state, lease.note)

    def _report_gpu(self, index: int) -> GpuReport:
        if index in self.problems:
            return GpuReport(index, None, problem=self.problems[index])
        if index not in self.gpus:
            return GpuReport(index, self.out_of_mig_mode.get(index))
        try:
            slices = tuple(self._report_slice(index, instance) for instance in self.gpus[index].instances())
        except DriverError as error:
            return GpuReport(index, None, problem=str(error))
        if not self._may_cut(index) and index not in self.contents.leases:
            problem = (
                f"GPU {index} is in MIG mode without a lease, so a whole-GPU job cannot use it. "
                f"Run `slurm-miso node disable-mig --gpu {index}`."
            )
            return GpuReport(index, self.gpus[index].model, slices, problem)
        fault = self.contents.faults.get(index)
        return GpuReport(index, self.gpus[index].model, slices, fault=fault.reason if fault else "")

    def _report_slice(self, gpu: int, instance: Instance) -> SliceReport:
        profile, start, slots = instance.profile, instance.start, instance.slots
        for record in self.contents.slices:
            if record.gpu == gpu and record.describes(instance):
                state = SliceState.STUCK if record.ended else SliceState.READY
                sharers = tuple(other.job_id for other in self._sharers(record))
                return SliceReport(profile, start, slots, state, record.job_id, record.run, record.note, sharers)
        return SliceReport(profile, start, slots, SliceState.FOREIGN)


@contextmanager
def open_slices(config: Config, node: str) -> Iterator[Slices]:
    """Take the node's lock and open its GPUs. If one GPU cannot be opened, the others remain usable."""
    records = RecordFile(config.node_dir_of(node))
    with records.editing() as contents, ExitStack() as stack:
        slices = Slices(config, node, records, contents)
        # A GPU that was removed from the configuration may still hold one of our slices.
        indexes = {*config.managed.indexes_on(node), *(record.gpu for record in contents.slices)}
        for index in sorted(indexes):
            try:
                stack.enter_context(driver.session())
                slices.open_gpu(index)
            except DriverError as error:
                slices.problems[index] = str(error)
        slices.forget_vanished()
        try:
            yield slices
        finally:
            lease_markers.update(config.node_dir_of(node), contents)
