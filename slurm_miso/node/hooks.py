"""The prolog, the epilog and `node sync`. Each can run twice, or after a crash, and reach the same state."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import NodeReport, SliceFailure
from slurm_miso.model.ticket import Ticket
from slurm_miso.node import handoff
from slurm_miso.node.records import Records
from slurm_miso.node.slices import Slices, opened
from slurm_miso.spool.layout import Spool

_FAILURES_KEPT = 16
_DESTROY_RETRY_S = 0.25


class Run(Struct, frozen=True):
    job_id: str
    slurm_id: str
    number: int
    uid: int
    ticket: Ticket


def prolog(config: Config, node: str, run: Run) -> None:
    """Raises MisoError if the job has no slice."""
    place = run.ticket.place_in(run.number)
    node_dir = config.node_dir_of(node)
    with opened(config, node) as slices:
        handoff.clear(node_dir, run.slurm_id)
        try:
            if not place or place.node != node:
                raise MisoError("Slurm started the job although the daemon had not admitted it here")
            device = slices.create(run.job_id, run.number, run.slurm_id, run.uid, place)
            handoff.export(node_dir, run.slurm_id, _environment(config, slices, run, place, device.uuid))
        except MisoError as error:
            failure = SliceFailure(run.job_id, run.number, place.gpu if place else None, str(error))
            slices.contents.failures = [*slices.contents.failures, failure][-_FAILURES_KEPT:]
            raise
        finally:
            _without_spool_errors(lambda: _publish(config, slices))
    spool = Spool(Path(config.spool))
    _without_spool_errors(lambda: spool.create_job_dir(run.uid, run.job_id, run.ticket.since, run.number))


def _environment(config: Config, slices: Slices, run: Run, place: Place, uuid: str) -> dict[str, object]:
    model = slices.gpus[place.gpu].model
    profile = model.profiles[model.size_of(place.profile)]
    memory_mib = (model.profile(place.part) or profile).memory_mib
    sharing = {
        "CUDA_MPS_PIPE_DIRECTORY": slices.mps_directory(place.gpu, place.start),
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": place.cap,
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={memory_mib}M",
        "SLURM_MISO_MPS_CONTROL": config.mps_control,
    }
    return {
        **(sharing if place.shared else {}),
        "CUDA_VISIBLE_DEVICES": uuid,
        "NVIDIA_VISIBLE_DEVICES": uuid,  # what container runtimes read
        "SLURM_MISO_PROFILE": profile.name,
        "SLURM_MISO_MEMORY_MIB": memory_mib,
        "SLURM_MISO_SM_SHARE": round(model.share(profile) * place.cap / 100, 4),
        "SLURM_MISO_JOB": run.job_id,
        "SLURM_MISO_RUN": run.number,
        "SLURM_MISO_RUN_ID": f"{run.job_id}-{run.ticket.since}",
        "SLURM_MISO_SINCE": run.ticket.since,
        "SLURM_MISO_SPOOL": config.spool,
        "SLURM_MISO_POLL_S": config.poll_s,
    }


def epilog(config: Config, node: str, slurm_id: str) -> None:
    """Slurm starts no later run of a job until its epilog has returned, so every slice under its id is over."""
    deadline = time.monotonic() + config.destroy_timeout_s
    while True:
        with opened(config, node) as slices:
            for record in slices.contents.slices:
                record.ended |= record.slurm_id == slurm_id
            slices.destroy_ended()
            left = [record for record in slices.contents.slices if record.slurm_id == slurm_id]
            if not left or time.monotonic() >= deadline:
                handoff.clear(config.node_dir_of(node), slurm_id)
                _publish(config, slices)
                break
        time.sleep(_DESTROY_RETRY_S)  # with the lock and the driver let go
    for record in left:
        raise MisoError(f"the slice of job {record.job_id} is stuck, and `node sync` will retry: {record.note}")


def sync(config: Config, node: str, live_runs: Callable[[], set[tuple[str, int]]]) -> NodeReport:
    """Publish the node's GPUs and slices, and remove ours whose jobs are gone."""
    # Read before Slurm is asked, so that a slice which is made meanwhile is not taken for a leftover.
    known = {(record.job_id, record.run) for record in Records(config.node_dir_of(node)).read().slices}
    try:
        over = known - live_runs() if known else set()
    except MisoError as error:
        print(f"leaving every slice alone: {error}")
        over = set()
    with opened(config, node) as slices:
        for record in slices.contents.slices:
            record.ended |= (record.job_id, record.run) in over
        in_use = {record.slurm_id for record in slices.contents.slices if not record.ended}
        for leftover in config.node_dir_of(node).glob("*.env"):
            if leftover.stem not in in_use:
                leftover.unlink()
        slices.destroy_ended()
        return _publish(config, slices)


def _publish(config: Config, slices: Slices) -> NodeReport:
    report = slices.report()
    try:
        Spool(Path(config.spool)).write_node(report)
    except OSError as error:
        raise MisoError(f"cannot write to the spool {config.spool}: {error.strerror}.") from error
    return report


def _without_spool_errors(write: Callable[[], object]) -> None:
    """A job that cannot reach the spool still runs."""
    try:
        write()
    except (MisoError, OSError) as error:
        print(error)
