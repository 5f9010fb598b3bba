"""What the steps of a tick can read: what was observed, the configuration and the ledger."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from msgspec import structs

from slurm_miso.config import Config
from slurm_miso.daemon.control.leases.pool_facts import PoolFacts
from slurm_miso.daemon.control.results import (
    JobAmendment,
    LeaseAmendment,
    LedgerAmendment,
    MoveProgress,
    NewSetback,
    Result,
)
from slurm_miso.daemon.control.slurm_rules.calendar import Calendar
from slurm_miso.model.cluster import Cluster, SlurmJob
from slurm_miso.model.controls import Controls
from slurm_miso.model.geometry import GpuId, GpuModel, Place, gpu_key
from slurm_miso.model.history import Forgotten, Peak
from slurm_miso.model.ledger import JobRecord, LeaseEntry, Ledger, Leg
from slurm_miso.model.messages import GpuReport, HookState, Instruction, NodeReport, Report
from slurm_miso.model.one_gpu_job import OneGpuQueue
from slurm_miso.model.pool_listing import PoolListing
from slurm_miso.model.snapshot import LENGTHS_KEPT
from slurm_miso.model.watched import WatchedRun

_ALL = -1  # as the owner of a lease, which serves every user
_blank_record = lru_cache(maxsize=1 << 15)(JobRecord)  # most waiting jobs have no record of their own


@dataclass(frozen=True)
class TickInput:
    cluster: Cluster
    nodes: Mapping[str, NodeReport] = field(default_factory=dict)
    reports: Mapping[str, Report] = field(default_factory=dict)
    instructions: Mapping[str, Instruction] = field(default_factory=dict)  # the instructions that are in the spool now
    controls: Controls = field(default_factory=Controls)
    forgotten: Mapping[int, Forgotten] = field(default_factory=dict)  # by user
    # For each job that the last tick edited: the message with which Slurm refused, or "" if it accepted.
    edit_results: Mapping[str, str] = field(default_factory=dict)
    pool: PoolListing = field(default_factory=PoolListing)
    lease_refusals: Mapping[str, str] = field(default_factory=dict)  # Slurm's messages in the last tick, by scope
    one_gpu: OneGpuQueue = field(default_factory=OneGpuQueue)
    watched_runs: tuple[WatchedRun, ...] = ()  # the watchers' records that are new since the last tick
    watched_nodes: frozenset[str] = frozenset()  # those whose watcher is at work
    # For each job with a `JobRecord.command` that has just completed, the peaks of its stages; none if it has failed.
    final_peaks: Mapping[str, tuple[Peak, ...]] = field(default_factory=dict)

    @property
    def may_requeue(self) -> bool:
        """Whether running jobs may be asked to make way. Without the gate they could not wait for another slice."""
        return not (self.controls.paused or self.cluster.drift.stops_jobs)

    def for_owner(self, job: SlurmJob, text: str) -> str:
        """The text without what Slurm hides from the job's owner."""
        if not self.cluster.privacy.hidden:
            return text
        return self.cluster.privacy.censored(text, lambda it: self._owners.get(it) in (job.uid, _ALL), job.reservation)

    @cached_property
    def _owners(self) -> dict[str, int]:
        return {job.id: job.uid for job in self.cluster.jobs} | {lease.id: _ALL for lease in self.pool.leases}


@dataclass(frozen=True)
class Tick:
    """Read-only. `after` makes the one that the next step sees."""

    input: TickInput
    config: Config
    ledger: Ledger
    now_s: float
    jobs: Mapping[str, SlurmJob]
    gpus: Mapping[GpuId, GpuReport]  # the managed GPUs that their nodes have reported
    models_on: Mapping[str, set[GpuModel]]  # by node
    models: frozenset[GpuModel]
    calendar: Calendar
    pool: PoolFacts

    @classmethod
    def start(cls, observed: TickInput, ledger: Ledger, config: Config) -> "Tick":
        jobs = {job.id: job for job in observed.cluster.jobs}
        reported = {(node.node, gpu.index): gpu for node in observed.nodes.values() for gpu in node.gpus}
        gpus = {gpu_id: reported[gpu_id] for gpu_id in config.managed if gpu_id in reported}
        models_on: dict[str, set[GpuModel]] = {}
        for (node, _), gpu in gpus.items():
            if gpu.model:
                models_on.setdefault(node, set()).add(gpu.model)
        ledger = _without_what_has_ended(ledger, observed, jobs)
        return cls(
            input=observed,
            config=config,
            ledger=ledger,
            now_s=observed.cluster.now_s,
            jobs=jobs,
            gpus=gpus,
            models_on=models_on,
            models=frozenset().union(*models_on.values()),
            calendar=Calendar(observed.cluster),
            pool=PoolFacts.join(config.pooled, observed.pool, reported, ledger, observed.cluster.now_s),
        )

    def after(self, results: Iterable[Result]) -> "Tick":
        """This tick, with the changes to the ledger that are among the results."""
        jobs, leases = dict(self.ledger.jobs), dict(self.ledger.leases)
        setbacks = dict(self.ledger.lease_setbacks)
        moves = {move.id: move for move in self.ledger.moves}
        fields: dict[str, Any] = {}
        for result in results:
            if isinstance(result, JobAmendment):
                record = jobs.get(result.job.id) or _blank_record(result.job.ticket.since)
                jobs[result.job.id] = structs.replace(record, **result.fields)
            elif isinstance(result, LeaseAmendment):
                leases[result.lease_id] = structs.replace(leases.get(result.lease_id) or LeaseEntry(), **result.fields)
            elif isinstance(result, NewSetback):
                setbacks[result.key] = result.setback
            elif isinstance(result, MoveProgress) and result.move:
                moves[result.move_id] = result.move
            elif isinstance(result, MoveProgress):
                moves.pop(result.move_id, None)
            elif isinstance(result, LedgerAmendment):
                fields.update(result.fields)
        ledger = replace(self.ledger, jobs=jobs, leases=leases, lease_setbacks=setbacks, moves=tuple(moves.values()))
        ledger = replace(ledger, **fields)
        return replace(self, ledger=ledger, pool=replace(self.pool, ledger=ledger))

    def with_jobs(self, jobs: Iterable[SlurmJob]) -> "Tick":
        return replace(self, jobs={**self.jobs, **{job.id: job for job in jobs}})

    def record(self, job: SlurmJob) -> JobRecord:
        return self.ledger.jobs.get(job.id) or _blank_record(job.ticket.since)

    def report(self, job: SlurmJob) -> Report | None:
        """The report of the job's current run.

        Reports from earlier runs, or from an older job with the same id, are ignored.
        """
        report = self.input.reports.get(job.id)
        return report if report and report.run == job.run and report.since in (0, job.ticket.since) else None

    def restarts(self, job: SlurmJob) -> int:
        """Slurm's count, less the runs that never began because their slice could not be made."""
        record = self.ledger.jobs.get(job.id)
        return max(0, job.run - record.failed_starts) if record else job.run

    @property
    def next_move_id(self) -> int:
        """Ids follow the clock, so that they keep increasing even if the ledger is lost."""
        return max(self.ledger.last_move + 1, int(self.now_s * 1000))

    @property
    def legs(self) -> list[Leg]:
        """Of all the moves that are under way."""
        return [leg for move in self.ledger.moves for leg in move.legs]

    @cached_property
    def top_gated_priority_by_array(self) -> dict[str, int]:
        """The highest priority among each array's gated tasks."""
        found: dict[str, int] = {}
        for job in self.jobs.values():
            if job.array and job.waiting:
                found[job.array] = max(job.priority, found.get(job.array, 0))
        return found

    def is_in_service(self, gpu_id: GpuId) -> bool:
        """Whether a job may be admitted to the GPU now."""
        is_ours = self.pool.is_borrowed(gpu_id) if gpu_id in self.pool.gpus else gpu_id in self.gpus
        return is_ours and self.is_in_order(gpu_id)

    def is_in_order(self, gpu_id: GpuId) -> bool:
        """Whether the GPU is in service, or would be if it were borrowed."""
        node, gpu = self.input.cluster.nodes.get(gpu_id[0]), self.gpus.get(gpu_id)
        is_set_aside = gpu_key(gpu_id) in self.ledger.resting or gpu_key(gpu_id) in self.input.controls.drained
        has_hooks = gpu and self.input.nodes[gpu_id[0]].hooks is not HookState.MISSING
        can_be_cut = gpu and gpu.model and not gpu.fault and not gpu.is_refused
        return bool(node and node.usable and node.has_mig and can_be_cut and has_hooks and not is_set_aside)

    def model_of(self, place: Place | None) -> GpuModel | None:
        """The model of the place's GPU, or None if that GPU is unusable or has no such profile."""
        gpu = self.gpus.get(place.gpu_id) if place else None
        return gpu.model if place and gpu and gpu.model and gpu.model.profile(place.profile) else None

    def slots(self, place: Place) -> int:
        model = self.model_of(place)
        return place.slots(model) if model else 0


def _without_what_has_ended(ledger: Ledger, observed: TickInput, jobs: Mapping[str, SlurmJob]) -> Ledger:
    now_s, lease_ids = observed.cluster.now_s, {lease.id for lease in observed.pool.leases}
    records, ended = {}, []
    for job_id, record in ledger.jobs.items():
        if job_id in jobs and jobs[job_id].ticket.since == record.since:
            records[job_id] = record
        else:
            ended.append(record)
    lengths_s = ledger.lengths_s + tuple(record.served_s for record in ended if record.served_s)
    return replace(
        ledger,
        jobs=records,
        lengths_s=lengths_s[-LENGTHS_KEPT:],
        resting={gpu: until_s for gpu, until_s in ledger.resting.items() if until_s > now_s},
        leases={lease_id: entry for lease_id, entry in ledger.leases.items() if lease_id in lease_ids},
        last_end_s=now_s if any(record.run is not None for record in ended) else ledger.last_end_s,
    )
