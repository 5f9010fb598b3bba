"""The input of one tick, and the decisions made from it so far."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.daemon.control.leases.pool_facts import PoolFacts
from slurm_miso.daemon.control.slurm_rules.calendar import Calendar
from slurm_miso.model.actions import Action
from slurm_miso.model.cluster import Cluster, SlurmJob
from slurm_miso.model.controls import Controls
from slurm_miso.model.geometry import GpuId, GpuModel, Place, gpu_key
from slurm_miso.model.history import Forgotten, Peak
from slurm_miso.model.ledger import JobRecord, Ledger
from slurm_miso.model.messages import GpuReport, HookState, NodeReport, Order, Report, Verb
from slurm_miso.model.pool_listing import PoolListing
from slurm_miso.model.snapshot import LENGTHS_KEPT, Floor, Job
from slurm_miso.model.watched import WatchedRun

_blank_record = lru_cache(maxsize=1 << 15)(JobRecord)  # most waiting jobs have no record of their own


@dataclass(frozen=True)
class TickInput:
    cluster: Cluster
    nodes: Mapping[str, NodeReport] = field(default_factory=dict)
    reports: Mapping[str, Report] = field(default_factory=dict)
    orders: Mapping[str, Order] = field(default_factory=dict)  # the orders that are in the spool now
    controls: Controls = field(default_factory=Controls)
    forgotten: Mapping[int, Forgotten] = field(default_factory=dict)  # by user
    # For each job that the last tick edited: the message with which Slurm refused, or "" if it accepted.
    edit_results: Mapping[str, str] = field(default_factory=dict)
    pool: PoolListing = field(default_factory=PoolListing)
    lease_refusals: Mapping[str, str] = field(default_factory=dict)  # Slurm's messages in the last tick, by scope
    watched_runs: tuple[WatchedRun, ...] = ()  # the routed runs that have ended since the last tick
    watched_nodes: frozenset[str] = frozenset()
    usual_use: Mapping[tuple[int, str], float] = field(default_factory=dict)  # see `evidence.usual_use`
    # For each job with a `JobRecord.command` that has just completed, the peaks of its stages; none if it has failed.
    final_peaks: Mapping[str, tuple[Peak, ...]] = field(default_factory=dict)


class RoutedSize(NamedTuple):
    floor: Floor
    reason: str


class Tick:
    """A scratch copy of the ledger. The steps of `reconcile` edit this copy, and never their inputs."""

    def __init__(self, observed: TickInput, ledger: Ledger, config: Config) -> None:
        self.input, self.config, self.now_s = observed, config, observed.cluster.now_s
        self.jobs = {job.id: job for job in observed.cluster.jobs}
        self.records = {
            job_id: record
            for job_id, record in ledger.jobs.items()
            if job_id in self.jobs and self.jobs[job_id].ticket.since == record.since
        }
        self.history = dict(ledger.history)
        ended_s = (it.served_s for job_id, it in ledger.jobs.items() if job_id not in self.records and it.served_s)
        self.lengths_s = (*ledger.lengths_s, *ended_s)[-LENGTHS_KEPT:]
        self.moves = list(ledger.moves)
        self.last_move = ledger.last_move
        self.gpu_backoff = {gpu: until_s for gpu, until_s in ledger.resting.items() if until_s > self.now_s}
        self.gpu_failures = dict(ledger.gpu_failures)
        self.pool = PoolFacts(config.pooled, observed.pool, observed.nodes.values(), ledger, self.now_s)
        self.actions: list[Action] = []
        self.events: list[tuple[SlurmJob, str]] = []
        self.reasons: dict[str, str] = {}
        self.routed_sizes: dict[str, RoutedSize] = {}  # for each waiting job whose `gpu:1` was routed
        self.qos_depths: Counter[str] = Counter()  # see `Job.qos_depth`
        self.calendar = Calendar(observed.cluster)
        self.immovable: dict[str, str] = {}  # running jobs that could save, and why no plan may move them
        self.releasable: list[Job] = []  # in exact order: jobs that Slurm holds back, and may release at any moment
        has_ended = any(it.run is not None for job_id, it in ledger.jobs.items() if job_id not in self.records)
        self.last_end_s = self.now_s if has_ended else ledger.last_end_s

    def record(self, job: SlurmJob) -> JobRecord:
        return self.records.get(job.id) or _blank_record(job.ticket.since)

    def amend(self, job: SlurmJob, **changes: Any) -> None:
        self.records[job.id] = replace(self.record(job), **changes)

    def report(self, job: SlurmJob) -> Report | None:
        """The report of the job's current run.

        Reports from earlier runs, or from an older job with the same id, are ignored.
        """
        report = self.input.reports.get(job.id)
        return report if report and report.run == job.run and report.since in (0, job.ticket.since) else None

    def restarts(self, job: SlurmJob) -> int:
        """Slurm's count, less the runs that never began because their slice could not be made."""
        record = self.records.get(job.id)
        return max(0, job.run - record.failed_starts) if record else job.run

    def needs_ticket_in_comment(self, node: str) -> bool:
        report = self.input.nodes.get(node)
        return not (report and report.reads_ticket_copies)

    def log_event(self, job: SlurmJob, text: str) -> None:
        self.events.append((job, text))

    def new_move_id(self) -> int:
        """Ids follow the clock, so that they keep increasing even if the ledger is lost."""
        self.last_move = max(self.last_move + 1, int(self.now_s * 1000))
        return self.last_move

    def order(self, job: SlurmJob, move: int, verb: Verb, reason: str, wait_s: float = 0.0) -> None:
        self.amend(job, order=Order(job.run, move, verb, reason, wait_s, job.ticket.since))

    @cached_property
    def gpus(self) -> dict[GpuId, GpuReport]:
        """The managed GPUs that their nodes have reported."""
        reported = {(node.node, gpu.index): gpu for node in self.input.nodes.values() for gpu in node.gpus}
        return {gpu_id: reported[gpu_id] for gpu_id in self.config.managed if gpu_id in reported}

    @cached_property
    def models_on(self) -> dict[str, set[GpuModel]]:
        found: dict[str, set[GpuModel]] = {}
        for (node, _), gpu in self.gpus.items():
            if gpu.model:
                found.setdefault(node, set()).add(gpu.model)
        return found

    @cached_property
    def models(self) -> frozenset[GpuModel]:
        return frozenset().union(*self.models_on.values())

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
        is_set_aside = gpu_key(gpu_id) in self.gpu_backoff or gpu_key(gpu_id) in self.input.controls.drained
        has_hooks = gpu and self.input.nodes[gpu_id[0]].hooks is not HookState.MISSING
        return bool(node and node.usable and gpu and gpu.model and not gpu.fault and has_hooks and not is_set_aside)

    def model_of(self, place: Place | None) -> GpuModel | None:
        """The model of the place's GPU, or None if that GPU is unusable or has no such profile."""
        gpu = self.gpus.get(place.gpu_id) if place else None
        return gpu.model if place and gpu and gpu.model and gpu.model.profile(place.profile) else None

    def slots(self, place: Place) -> int:
        model = self.model_of(place)
        return place.slots(model) if model else 0
