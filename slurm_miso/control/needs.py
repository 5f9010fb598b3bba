"""What a job may be given: its floor, its nodes, and whether it may be resized."""

import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from msgspec.structs import replace

from slurm_miso.control import budget
from slurm_miso.control.learning import restart_cost_s
from slurm_miso.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, SlurmNode
from slurm_miso.model.geometry import MIB_PER_GB, GpuModel
from slurm_miso.model.snapshot import Floor


def floor(tick: Tick, job: SlurmJob) -> Floor:
    record = tick.record(job)
    known = record.knowledge
    unknown = job.ticket.ask == "any" and known.needs_mib is None
    asked = _asked(tick.config.default_memory.lower() if unknown else job.ticket.ask, tick.models)
    memory_mib = max(asked.memory_mib, known.needs_mib or 0, known.failed_mib + 1 if known.failed_mib else 0)
    cap_s = budget.max_time_s(job, tick.world.cluster.max_time_s)
    sm_share = budget.least_sm_share(job, time_left_s(tick, job), cap_s) if cap_s else 0.0
    if (memory_mib, sm_share) == (asked.memory_mib, 0.0):
        return asked
    return replace(asked, memory_mib=memory_mib, sm_share=sm_share)


@lru_cache(maxsize=1024)
def _asked(ask: str, models: frozenset[GpuModel]) -> Floor:
    if ask.isdecimal():
        return Floor(compute=int(ask))
    if size := re.fullmatch(r"(\d+)(%|gb?)", ask):
        number = int(size[1])
        return Floor(memory_share=number / 100) if size[2] == "%" else Floor(math.ceil(number * MIB_PER_GB))
    if name := re.fullmatch(r"(\d+)g\.(\d+)gb", ask):
        # Names overstate memory, so the profile itself says how much was meant.
        named = [profile.memory_mib for model in models for profile in model.profiles if profile.name == ask]
        return Floor(min(named, default=math.ceil(int(name[2]) * MIB_PER_GB)), int(name[1]))
    return Floor()


def restart_s(tick: Tick, job: SlurmJob) -> float:
    return restart_cost_s(tick.record(job).knowledge, tick.config.restart_cost_s)


def time_left_s(tick: Tick, job: SlurmJob) -> float | None:
    return budget.left_s(job, tick.record(job), restart_s(tick, job))


def never_requeued_because(tick: Tick, job: SlurmJob) -> str:
    """Empty if we may requeue it once it has parked."""
    report = tick.report(job)
    if not job.batch:
        return "it is interactive"
    if not job.requeue:
        return "it cannot be requeued (--no-requeue)"
    if job.ticket.log == "truncate" or not (job.ticket.log or tick.world.cluster.logs_append):
        return "a requeue would truncate its log (submit it with --open-mode=append)"
    return report.pinned_because if report else ""


def pinned_because(tick: Tick, job: SlurmJob) -> str:
    """Empty if it is resizable, the cap on restarts aside."""
    report = tick.report(job)
    if reason := never_requeued_because(tick, job):
        return reason
    if not (job.ticket.wrapped or tick.record(job).could_save or (report and report.can_save)):
        return "its program has declared no way to save" if report else "it does not run under `slurm-miso run`"
    return ""


def at_the_cap(tick: Tick, job: SlurmJob) -> str:
    """Such a job is moved no more, but its last start is not held to its floor."""
    cap = tick.config.max_restarts
    return f"it has had the {cap} restarts that the site allows" if job.run >= cap else ""


class Eligibility:
    """The nodes that Slurm would let a job use. Most jobs ask alike, so answers are kept."""

    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        self._nodes = [node for name, node in tick.world.cluster.nodes.items() if name in tick.models_on]
        self._known: dict[object, frozenset[str] | None] = {}

    def nodes(self, job: SlurmJob) -> frozenset[str] | None:
        """None for all."""
        avoided = tuple(name for name, until_s in self._tick.record(job).avoid.items() if until_s > self._tick.now_s)
        key = job.partitions, job.excluded, job.constraint, job.reservation, job.ticket.nodelist, avoided
        if key not in self._known:
            names = frozenset(node.name for node in self._nodes if _allows(job, node) and node.name not in avoided)
            self._known[key] = None if len(names) == len(self._tick.models_on) else names
        return self._known[key]


def _allows(job: SlurmJob, node: SlurmNode) -> bool:
    return (
        not node.partitions.isdisjoint(job.partitions)
        and node.name not in job.excluded
        and job.ticket.nodelist in ("", node.name)
        and (job.reservation in node.reservations if job.reservation else not node.reservations)
        and satisfies(node.features, job.constraint)
    )


def satisfies(features: Collection[str], constraint: str) -> bool:
    """Slurm reads & and | from left to right, with brackets. On one node, a count such as *1 changes nothing."""
    tokens = re.findall(r"[&,|()\[\]]|[^&,|()\[\]]+", re.sub(r"\*\d+", "", constraint))
    return _evaluate(iter(tokens), features)


def _evaluate(tokens: Iterator[str], features: Collection[str]) -> bool:
    value, operator = True, "&"
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            operator = token
            continue
        operand = _evaluate(tokens, features) if token in ("(", "[") else token in features
        value = (value or operand) if operator == "|" else (value and operand)
    return value
