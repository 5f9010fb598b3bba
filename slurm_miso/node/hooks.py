"""The prolog, the epilog and `node sync`. Each is idempotent: it is safe to run twice, or again after a crash."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import HookState, NodeReport, SliceFailure
from slurm_miso.model.ticket import LOG_OPENED_BY_US, Ticket
from slurm_miso.node import job_environment, job_logs, sharing
from slurm_miso.node.records import RecordFile
from slurm_miso.node.slices import NotLeased, Slices, open_slices
from slurm_miso.node.time_limit import write_within
from slurm_miso.spool.layout import Spool

_FAILURES_KEPT = 16
_DESTROY_RETRY_S = 0.25
_SPOOL_WAIT_S = 5.0
_MARKERS_KEPT_S = 3600  # far longer than slurmd remembers a job


class JobRun(Struct, frozen=True):
    """One start of a job. `number` is Slurm's restart count."""

    job_id: str
    slurm_id: str
    number: int
    uid: int
    ticket: Ticket


def prolog(config: Config, node: str, run: JobRun, refusal: str = "") -> None:
    """Create the job's slice. Raises MisoError if that fails, or if there is a `refusal`."""
    place = run.ticket.place_in(run.number)
    node_dir = config.node_dir_of(node)
    with open_slices(config, node) as slices:
        slices.contents.without_script = [it for it in slices.contents.without_script if it[0] != run.job_id]
        job_environment.remove(node_dir, run.slurm_id)
        job_logs.mark(node_dir, run.slurm_id, truncates=run.ticket.log == LOG_OPENED_BY_US and run.number == 0)
        try:
            if refusal:
                raise MisoError(refusal)
            if not place or place.node != node:
                raise MisoError("Slurm started the job although the daemon had not admitted it here")
            if refusal := slices.contents.refusals.get(place.gpu, ""):
                raise MisoError(refusal)
            device = slices.create(run.job_id, run.number, run.slurm_id, run.uid, place)
            job_environment.write(node_dir, run.slurm_id, _environment(config, slices, run, place, device.uuid))
        except MisoError as error:
            faulty_gpu = place.gpu if place and not refusal and not isinstance(error, NotLeased) else None
            failure = SliceFailure(run.job_id, run.number, faulty_gpu, str(error))
            slices.contents.failures = [*slices.contents.failures, failure][-_FAILURES_KEPT:]
            slices.retry_faulty_gpus()  # a passing fault should not keep the GPU idle until the next `node sync`
            raise
        finally:
            without_spool_errors(lambda: publish(config, slices))
    prepare = partial(_prepare_job_dir, Spool(Path(config.spool)), node_dir, run)
    without_spool_errors(lambda: write_within(_SPOOL_WAIT_S, prepare, config.spool))


def _prepare_job_dir(spool: Spool, node_dir: Path, run: JobRun) -> None:
    """If the spool does not answer, a restarted job keeps its log."""
    spool.create_job_dir(run.uid, run.job_id, run.ticket.since, run.number)
    if run.number and not job_logs.carry_on(spool, run.uid, run.job_id):
        job_logs.mark(node_dir, run.slurm_id, truncates=run.ticket.log == LOG_OPENED_BY_US)


def _environment(config: Config, slices: Slices, run: JobRun, place: Place, uuid: str) -> dict[str, object]:
    model = slices.gpus[place.gpu].model
    return {
        **slices.mps.client_environment(place, model),
        "CUDA_VISIBLE_DEVICES": uuid,
        "NVIDIA_VISIBLE_DEVICES": uuid,  # for container runtimes
        "SLURM_MISO_PROFILE": place.profile,
        "SLURM_MISO_MEMORY_MIB": place.billed_profile(model).memory_mib,
        "SLURM_MISO_BELOW_REQUEST": int(run.ticket.below_request),
        "SLURM_MISO_SM_SHARE": round(sharing.sm_share(place, model), 4),
        "SLURM_MISO_JOB": run.job_id,
        "SLURM_MISO_RUN": run.number,
        "SLURM_MISO_RUN_ID": f"{run.job_id}-{run.ticket.since}",
        "SLURM_MISO_SINCE": run.ticket.since,
        "SLURM_MISO_SPOOL": config.spool,
        "SLURM_MISO_POLL_S": config.poll_s,
        "SLURM_MISO_LOG_MODE": run.ticket.log,
        **_as_routed(run, uuid),
    }


def _as_routed(run: JobRun, uuid: str) -> dict[str, object]:
    """The job id tells a routed job from one that it has submitted, which inherits these variables."""
    variables: dict[str, object] = {}
    if run.ticket.routed:
        variables |= {"SLURM_MISO_ROUTED_JOB": run.slurm_id, "SLURM_GPUS_ON_NODE": 1, "SLURM_JOB_GPUS": uuid}
    if own := run.ticket.own:
        variables |= {"SLURM_MISO_ROUTED": run.ticket.similar_digest, "SLURM_MISO_SHRUNK": 1}
        variables["SLURM_MISO_ASKED_LIMIT_S"] = own.limit_s or ""
    return variables


def epilog(config: Config, node: str, slurm_id: str) -> None:
    """Destroy every slice of the job. None belongs to a later run: Slurm starts that only after the epilog returns."""
    deadline = time.monotonic() + config.destroy_timeout_s
    while True:
        with open_slices(config, node) as slices:
            for record in slices.contents.slices:
                record.ended |= record.slurm_id == slurm_id
            slices.destroy_ended()
            left = [record for record in slices.contents.slices if record.slurm_id == slurm_id]
            if not left or time.monotonic() >= deadline:
                job_environment.remove(config.node_dir_of(node), slurm_id)
                publish(config, slices)
                break
        time.sleep(_DESTROY_RETRY_S)  # the node's lock and the driver session are released while we wait
    for record in left:
        raise MisoError(f"the slice of job {record.job_id} is stuck, and `node sync` will retry: {record.note}")


def sync(config: Config, node: str, live_runs: Callable[[], set[tuple[str, int]]], hook_state: HookState) -> NodeReport:
    """Publish the node's GPUs and slices, and destroy the slices that we created for jobs that have ended."""
    # Read the records before asking Slurm, so that a slice created in between is not mistaken for a leftover.
    known = {(record.job_id, record.run) for record in RecordFile(config.node_dir_of(node)).read().slices}
    try:
        over = known - live_runs() if known else set()
    except MisoError as error:
        print(f"cannot ask Slurm which jobs are running, so their slices are kept: {error}")
        over = set()
    with open_slices(config, node) as slices:
        slices.contents.hooks = hook_state
        for record in slices.contents.slices:
            record.ended |= (record.job_id, record.run) in over
        in_use = {record.slurm_id for record in slices.contents.slices if not record.ended}
        for leftover in config.node_dir_of(node).glob("*.env"):
            if leftover.stem not in in_use:
                leftover.unlink()
        _remove_old_markers(config.node_dir_of(node))
        slices.destroy_ended()
        slices.retry_faulty_gpus()
        return publish(config, slices)


def _remove_old_markers(node_dir: Path) -> None:
    """The shell hooks leave these for a job's next start on the node, which most jobs never have."""
    for marker in (*node_dir.glob("*.needs_prolog"), *node_dir.glob("*.truncate")):
        with suppress(FileNotFoundError):
            if marker.stat().st_mtime < time.time() - _MARKERS_KEPT_S:
                marker.unlink()


def publish(config: Config, slices: Slices) -> NodeReport:
    report = slices.report()
    write_within(_SPOOL_WAIT_S, lambda: Spool(Path(config.spool)).write_node(report), config.spool)
    return report


def without_spool_errors(write: Callable[[], object]) -> None:
    """Log the error and carry on: an unreachable spool must not stop a job from running."""
    try:
        write()
    except (MisoError, OSError) as error:
        print(error)
