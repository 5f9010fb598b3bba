"""Borrows a GPU when its lease starts, and gives it back as it was. Like the other hooks, each step can be repeated."""

import os
import time
from collections.abc import Sequence

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.lease import LeaseState
from slurm_miso.node import hooks, refusals
from slurm_miso.node.leases import lease_markers
from slurm_miso.node.records import LeaseRecord, RecordFile, boot_id
from slurm_miso.node.slices import Slices, open_slices
from slurm_miso.nvidia import driver, mode_switch, whole_card

_INTERRUPTED = "the lease's prolog did not finish"


def borrow(config: Config, node: str, job_id: str, gpus: Sequence[driver.WholeGpu]) -> None:
    """Turn MIG mode on for the GPU that Slurm gave the lease, and report whether it can be used."""
    records, gpu = RecordFile(config.node_dir_of(node)), gpus[0]
    refusals.update(config, node, os.environ.get("SLURM_CONF"))
    with records.editing() as contents:
        lease = LeaseRecord(job_id, boot_id(), gpu.uuid, LeaseState.UNUSABLE, _INTERRUPTED)
        if (earlier := contents.leases.get(gpu.index)) and earlier.gpu_uuid == gpu.uuid:
            lease.was_in_mig_mode = earlier.was_in_mig_mode  # the GPU has not been restored since
            lease.whole_card = earlier.whole_card
        contents.leases[gpu.index] = lease
        lease_markers.update(config.node_dir_of(node), contents)
        try:
            if len(gpus) > 1:
                raise MisoError(f"Slurm gave the lease {len(gpus)} GPUs, not one. Is its partition exclusive?")
            if (node, gpu.index) not in config.pooled:
                raise MisoError(f"Slurm gave the lease GPU {gpu.index}, which is not listed under [pool]")
            if refusal := contents.refusals.get(gpu.index):
                raise MisoError(refusal)
            if lease.was_in_mig_mode is None:
                with driver.session():
                    lease.whole_card = whole_card.read(gpu.index)
                    lease.was_in_mig_mode = driver.mig_mode(gpu.index)[0]
            records.write(contents, durably=True)  # an A100 keeps its mode through a loss of power
            _turn_on(gpu)
            lease.state, lease.note = LeaseState.READY, ""
        except MisoError as error:
            lease.note = str(error)
            if problem := _restore_mode(lease):
                lease.state, lease.note = LeaseState.STUCK, f"{error} Then {problem}"
    with open_slices(config, node) as slices:
        slices.retry_faulty_gpus()
        hooks.publish(config, slices)
    if lease.note:
        raise MisoError(lease.note)


def _turn_on(gpu: driver.WholeGpu) -> None:
    try:
        mode_switch.switch(gpu.index, on=True)
    except mode_switch.NeedsReset as error:
        raise MisoError(f"{error} Stop that client, or dedicate the GPU by moving it from [pool] to [gpus].") from error
    with driver.session():
        minor = driver.MigGpu(gpu.index).minor
    if minor != gpu.minor:
        raise MisoError(f"in MIG mode GPU {gpu.index} is /dev/nvidia{minor}, which is not the file in gres.conf.")


def give_back(config: Config, node: str, job_id: str) -> str:
    """Try once to restore the lease's GPU. Returns what still keeps it, or an empty string if it is Slurm's again."""
    with open_slices(config, node) as slices:
        index = next((at for at, it in slices.contents.leases.items() if it.job_id == job_id), None)
        if index is None:
            return ""
        slices.destroy_ended()
        lease = slices.contents.leases[index]
        if obstacle := _note_remaining_slices(slices, index, lease):
            hooks.without_spool_errors(lambda: hooks.publish(config, slices))
            return obstacle
    # The lease is no longer READY, so no slice is cut while the lock is released. No driver session may be open here.
    with RecordFile(config.node_dir_of(node)).editing() as contents:
        if (same := contents.leases.get(index)) and same.job_id == job_id:
            if obstacle := _restore_mode(same):
                same.state, same.note = LeaseState.STUCK, obstacle
            elif obstacle := _missing_connections(same):
                _await_connections(same, obstacle)
            else:
                del contents.leases[index]
    with open_slices(config, node) as slices:
        hooks.without_spool_errors(lambda: hooks.publish(config, slices))
    return obstacle


def _note_remaining_slices(slices: Slices, index: int, lease: LeaseRecord) -> str:
    """Marks the lease as RETURNING or STUCK, and returns why its slices are still there, if they are."""
    left = [it for it in slices.contents.slices if it.gpu == index and lease.was_in_mig_mode is not None]
    if running := [it.job_id for it in left if not it.ended]:
        lease.state, lease.note = LeaseState.RETURNING, ""
        return f"GPU {index} still runs job {', '.join(running)}"
    if left:
        cause = left[0].note or slices.problems.get(index, "")
        lease.state, lease.note = LeaseState.STUCK, f"the slice of job {left[0].job_id} cannot be destroyed: {cause}"
        return lease.note
    if lease.state is not LeaseState.STUCK:
        lease.state, lease.note = LeaseState.RETURNING, ""
    return ""


def _restore_mode(lease: LeaseRecord) -> str:
    """Returns why that failed, if it did. The GPU is found by its UUID, since a reboot can change its index."""
    if lease.was_in_mig_mode is None:
        return ""
    try:
        with driver.session():
            index = driver.index_of(lease.gpu_uuid)
        if index is not None:  # otherwise the card has been taken out
            mode_switch.switch(index, on=lease.was_in_mig_mode)
            _restore_accounting(index, lease)
    except MisoError as error:
        return str(error)
    return ""


def _restore_accounting(index: int, lease: LeaseRecord) -> None:
    """No job needs it, so a failure does not keep the GPU."""
    try:
        with driver.session():
            whole_card.restore_accounting(index, lease.whole_card)
    except MisoError as error:
        print(error)


def _missing_connections(lease: LeaseRecord) -> str:
    """A reboot trains the links afresh, so what is down after one is not the lease's doing."""
    if lease.was_in_mig_mode is None or lease.boot_id != boot_id():
        return ""
    try:
        with driver.session():
            index = driver.index_of(lease.gpu_uuid)
            return "" if index is None else whole_card.missing_connections(index, lease.whole_card)
    except MisoError as error:
        return str(error)


def _await_connections(lease: LeaseRecord, missing: str) -> None:
    lease.mode_restored_s = lease.mode_restored_s or time.monotonic()
    if time.monotonic() - lease.mode_restored_s < whole_card.LINKS_WAIT_S:
        lease.state, lease.note = LeaseState.RETURNING, ""
    else:
        lease.state, lease.note = LeaseState.STUCK, f"{missing}. Is nvidia-fabricmanager running?"
