"""What a job may be given: its floor, its nodes, and whether it may be resized."""

from collections.abc import Iterable

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.daemon.control.learning import history
from slurm_miso.daemon.control.learning.measurements import restart_cost_s
from slurm_miso.daemon.control.planning import budget, gpu_memory
from slurm_miso.daemon.control.planning.view import RoutedSizes
from slurm_miso.daemon.control.slurm_rules import limits, node_choice
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, SlurmNode
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.sizes import floor_of
from slurm_miso.model.snapshot import Floor
from slurm_miso.model.ticket import CALIBRATION
from slurm_miso.policies.registry import offered_sizes


def floor(tick: Tick, job: SlurmJob, routed_sizes: RoutedSizes) -> Floor:
    if job.ticket.routed:
        return _routed_floor(tick, job, routed_sizes)
    least = _minimum(tick, job)
    if job.ticket.name == CALIBRATION:
        return _exactly(tick, least, least.compute)
    return _operator_floor(tick, job, least) or least


def _routed_floor(tick: Tick, job: SlurmJob, routed_sizes: RoutedSizes) -> Floor:
    """A static name gets exactly its size, as it did before. An operator cannot size a routed job."""
    failed_mib = tick.record(job).knowledge.failed_mib
    asked = floor_of(job.ticket.request, tick.models)
    if not job.ticket.asked_for_whole_gpu:
        asked = _exactly(tick, asked, asked.compute)
    elif job.id in routed_sizes:
        asked = routed_sizes[job.id].floor
    elif job.waiting:  # an earlier release has taken its `gpu` away, and the largest slice stands in for it
        asked = Floor(sm_share=1.0)
    if failed_mib:
        asked = replace(asked, memory_mib=max(asked.memory_mib, failed_mib + 1))
    return limits.capped(tick, job, asked)


def has_operator_size(tick: Tick, job: SlurmJob) -> bool:
    return _operator_floor(tick, job, _minimum(tick, job)) is not None


def _operator_floor(tick: Tick, job: SlurmJob, least: Floor) -> Floor | None:
    """The floor set by `slurm-miso resize`.

    A size that cannot be given is ignored, or the job would never run again.
    """
    hold = tick.input.controls.hold_on(job)
    if not (hold and hold.compute):
        return None
    held = _exactly(tick, least, hold.compute)
    return (
        None if why_size_is_unavailable(tick.config, tick.models, job, max(held.compute, held.most_compute)) else held
    )


def _exactly(tick: Tick, least: Floor, compute: int) -> Floor:
    """A floor that allows one size. That is a larger one if the job must have more memory."""
    held = replace(least, compute=max(compute, least.compute))
    sizes = (profile.compute for model in tick.models if (profile := held.smallest(model)))
    return replace(held, most_compute=min(sizes, default=held.most_compute))


def why_size_is_unavailable(config: Config, models: Iterable[GpuModel], job: SlurmJob, compute: int) -> str:
    """Returns an empty string if the job could have a slice of this size."""
    if job.most_compute is not None and compute > job.most_compute:
        return f"the job's QOS or association allows gres/mig={job.most_compute}"
    sizes = sorted({size for model in models for size in offered_sizes(config, model)})
    return "" if compute in sizes else f"the policy {config.policy} cuts only {', '.join(f'{it}g' for it in sizes)}"


def _minimum(tick: Tick, job: SlurmJob) -> Floor:
    asked = gpu_memory.floor(tick, job, may_restart=not why_not_requeueable(tick, job))
    cap_s = budget.max_time_s(job, tick.input.cluster.max_time_s)
    if cap_s and (sm_share := budget.least_sm_share(job, time_left_s(tick, job), cap_s)):
        asked = replace(asked, sm_share=sm_share)
    return limits.capped(tick, job, asked)


def restart_s(tick: Tick, job: SlurmJob) -> float:
    known, earlier = tick.record(job).knowledge, history.of(tick, job)
    return restart_cost_s(known, (earlier and earlier.restart_s) or tick.config.restart_cost_s)


def time_left_s(tick: Tick, job: SlurmJob) -> float | None:
    return budget.left_s(job, tick.record(job), restart_s(tick, job))


def why_slurm_would_not_requeue(job: SlurmJob) -> str:
    if not job.batch:
        return "the job is interactive"
    return "" if job.requeue else "the job cannot be requeued (--no-requeue)"


def why_not_requeueable(tick: Tick, job: SlurmJob) -> str:
    """Returns an empty string if the daemon may requeue the job once it has parked."""
    report = tick.report(job)
    if reason := why_slurm_would_not_requeue(job):
        return reason
    if job.ticket.rebuilt:
        return "the job's ticket was lost, so slurm-miso cannot tell whether a requeue would truncate its log"
    if job.ticket.log == "truncate" or not (job.ticket.log or tick.input.cluster.logs_append):
        return "a requeue would truncate the job's log (submit it with --open-mode=append)"
    return report.pinned_because if report and not report.may_restart else ""


def pinned_because(tick: Tick, job: SlurmJob) -> str:
    """Returns an empty string if the job is resizable. `max_restarts` is checked separately."""
    if job.ticket.routed:
        return "the job asked for `gpu`, not for `mig`"
    report = tick.report(job)
    if reason := why_not_requeueable(tick, job) or (report and report.pinned_because):
        return reason
    if (save_s := tick.record(job).knowledge.save_s or 0.0) > tick.config.save_timeout_s:
        return f"the job's last save took {save_s:.0f} s, and the site allows {tick.config.save_timeout_s:g} s"
    if (hold := tick.input.controls.hold_on(job)) and not hold.compute:
        return "an operator has pinned the job"
    if not (job.ticket.wrapped or tick.record(job).could_save or (report and report.can_save)):
        return (
            "the program has not declared a way to save a checkpoint"
            if report
            else "the job does not run under `slurm-miso run`"
        )
    return ""


def why_out_of_restarts(tick: Tick, job: SlurmJob) -> str:
    """Such a job is not moved again. Unlike a pinned job, it may make its last start on more than its floor."""
    cap = tick.config.max_restarts
    return f"the job has had the {cap} restarts that the site allows" if tick.restarts(job) >= cap else ""


class Eligibility:
    """The nodes that Slurm would let a job use, but for reservations. Most jobs are alike, so answers are cached."""

    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        self._nodes = [node for name, node in tick.input.cluster.nodes.items() if name in tick.models_on]
        self._cache: dict[object, frozenset[str] | None] = {}

    def nodes(self, job: SlurmJob) -> frozenset[str] | None:
        """Returns None if the job may use every node."""
        until_s = self._tick.record(job).avoided_nodes
        avoided = tuple(name for name in until_s if until_s[name] > self._tick.now_s) if until_s else ()
        key = job.partitions, job.excluded, job.constraint, job.ticket.nodelist, job.ticket.card, avoided
        if key not in self._cache:
            names = frozenset(node.name for node in self._nodes if _allows(job, node) and node.name not in avoided)
            self._cache[key] = None if len(names) == len(self._tick.models_on) else names
        return self._cache[key]


def _allows(job: SlurmJob, node: SlurmNode) -> bool:
    return (
        node.name not in job.excluded
        and job.ticket.nodelist in ("", node.name)
        and node_choice.suits(node, job.partitions, job.constraint, job.ticket.card)
    )
