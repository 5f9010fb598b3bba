"""Prometheus metrics. docs/operating.md lists them."""

import math
import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server
from prometheus_client.core import GaugeMetricFamily

from slurm_miso.config import Config
from slurm_miso.daemon.control.learning.measurements import restart_cost_s
from slurm_miso.daemon.control.reconcile import Decision
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.errors import MisoError
from slurm_miso.model.actions import SendInstruction, SubmitLease
from slurm_miso.model.cluster import State
from slurm_miso.model.daemon_status import LeaseStatus
from slurm_miso.model.geometry import GpuModel, gpu_key
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.managed import ManagedGpus
from slurm_miso.model.messages import GpuReport, HookState, SliceState, Verb
from slurm_miso.model.privacy import Privacy
from slurm_miso.model.watched import SILENT_S

_PREFIX = "slurm_miso"
_WAIT_BUCKETS_S = (2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86400)
_TICK_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_LONGEST_TICK_S = 60  # what happened in a longer gap is not known
_NAMING_JOBS = (f"{_PREFIX}_job_slice", f"{_PREFIX}_lease_end_timestamp_seconds")
_ONE_IF_WELL = ("gpu_usable", "hooks_loaded", "gres_offered", "watcher_alive")


class Metrics:
    """Counters are updated at each tick.

    Gauges are computed from the last tick's input when Prometheus scrapes them.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.watchers: Mapping[str, float] = {}  # when each last wrote, by node
        self._config = Config("")
        self._observed: TickInput | None = None
        self._ledger = Ledger()
        self._leases: tuple[LeaseStatus, ...] = ()
        self._waits = self._histogram(
            "wait_seconds", "Time from a job's submission to its first start.", _WAIT_BUCKETS_S
        )
        self._ticks = self._histogram("tick_seconds", "The time that a tick takes.", _TICK_BUCKETS_S)
        self.failed_ticks = self._counter("failed_ticks", "Ticks that did not finish.")
        self._refused = self._counter("refused_plans", "Plans that failed validation, or where the policy raised.")
        self._moves = self._counter("moves", "Moves that asked a running job to save.")
        self._called_off = self._counter("saves_called_off", "Jobs that were asked to save but were not moved.")
        self._restarts = self._counter("restarts", "Restarts of MIG jobs.")
        self._restart_s = self._counter("restart_seconds", "Time lost to restarts, from each job's measured cost.")
        self._submitted_leases = self._counter("lease_submissions", "Leases that the daemon has tried to submit.")
        self._lost = self._counter("lost_jobs", "Runs that Slurm showed as running, and that had no process.")
        self._slice_s = self._counter("job_seconds", "Time for which jobs ran on slices, summed over the jobs.")
        self._routed_s = self._counter("routed_job_seconds", "The part of it for jobs that had asked for a whole GPU.")
        self._gpu_s = self._counter("gpu_seconds", "Time for which GPUs were borrowed or dedicated, summed over them.")
        self._last_tick = Gauge(
            f"{_PREFIX}_last_tick_timestamp_seconds", "When the last tick ended.", registry=self.registry
        )
        self.registry.register(self)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(f"{_PREFIX}_{name}", text, registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"{_PREFIX}_{name}", text, buckets=buckets, registry=self.registry)

    def serve(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        try:
            start_http_server(int(port), host.strip("[]"), self.registry)
        except OSError as error:
            raise MisoError(f"no metrics: cannot listen on {address}: {error.strerror}.") from error

    def note(self, observed: TickInput, before: Ledger, decision: Decision, config: Config) -> None:
        if last := self._observed:
            self._note_gain(last, min(max(0.0, observed.cluster.now_s - last.cluster.now_s), _LONGEST_TICK_S))
            self._lost.inc(len(_lost_runs(observed) - _lost_runs(last)))
        self._observed, self._ledger, self._leases, self._config = observed, decision.ledger, decision.leases, config
        self._submitted_leases.inc(sum(isinstance(it, SubmitLease) for it in decision.actions))
        self._ticks.observe(time.time() - observed.cluster.now_s)
        self._last_tick.set_to_current_time()
        self._refused.inc(bool(decision.refusal))
        instructions = [
            it.instruction for it in decision.actions if isinstance(it, SendInstruction) and not it.is_repeat
        ]
        self._moves.inc(len({instruction.move for instruction in instructions if instruction.verb is Verb.SAVE}))
        self._called_off.inc(sum(instruction.verb is Verb.STAY for instruction in instructions))
        for job_id, record in decision.ledger.jobs.items():
            earlier = before.jobs.get(job_id)
            if earlier and earlier.run is None and record.run is not None:
                self._waits.observe(observed.cluster.now_s - record.since)
            elif earlier and earlier.run != record.run:
                self._restarts.inc()
                self._restart_s.inc(restart_cost_s(record.knowledge, config.restart_cost_s))

    def _note_gain(self, last: TickInput, elapsed_s: float) -> None:
        running = [job for job in last.cluster.jobs if job.state is State.RUNNING]
        self._slice_s.inc(elapsed_s * len(running))
        self._routed_s.inc(elapsed_s * sum(bool(job.ticket.own) for job in running))
        self._gpu_s.inc(elapsed_s * (len(self._config.dedicated) + sum(it.state != "waiting" for it in self._leases)))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if observed := self._observed:
            gpus = [(node.node, gpu) for node in observed.nodes.values() for gpu in node.gpus]
            families = (
                *_of_jobs(observed),
                *_of_gpus(gpus, self._config.pooled),
                *_of_failures(gpus, self._ledger),
                *_of_leases(gpus, self._leases, self._ledger, observed.cluster.now_s),
                *_of_drift(observed, self._config, self.watchers),
            )
            yield from (_for_anyone(family, observed.cluster.privacy) for family in families)


def _for_anyone(family: GaugeMetricFamily, privacy: Privacy) -> GaugeMetricFamily:
    """Any user of this machine can read the port. Where nodes are hidden, a gauge has only its worst value."""
    if family.name in _NAMING_JOBS and (privacy.hides_jobs or privacy.hides_nodes):
        family.samples = []
    elif privacy.hides_nodes and any("node" in it.labels for it in family.samples):
        is_count = family.name.endswith(("slices", "free_compute"))
        merge = min if family.name.endswith(_ONE_IF_WELL) else sum if is_count else max
        family.samples = [family.samples[0]._replace(labels={}, value=merge(it.value for it in family.samples))]
    return family


def _lost_runs(observed: TickInput) -> set[tuple[str, int]]:
    return {run for node in observed.nodes.values() for run in node.lost}


def _of_drift(observed: TickInput, config: Config, watchers: Mapping[str, float]) -> Iterator[GaugeMetricFamily]:
    cluster, drift = observed.cluster, observed.cluster.drift
    is_shut = cluster.gate_until_s is not None and not drift.stops_jobs
    yield _gauge("gate_shut", "1 if Slurm, and slurm.conf, have the gate that MIG jobs wait at.", "", {(): is_shut})
    yield _gauge("submit_plugin_loaded", "1 if Slurm runs our job_submit.lua.", "", {(): not drift.lacks_submit_plugin})
    managed = [cluster.nodes[name] for name in config.managed.nodes if name in cluster.nodes]
    yield _gauge(
        "gres_offered", "1 if Slurm has the GRES mig there.", "node", {(it.name,): it.has_mig for it in managed}
    )
    # Nothing runs on a node that is down or powered off, and Slurm already says so.
    up = {name for name, node in cluster.nodes.items() if node.usable and not (node.asleep or node.booting)}
    loaded = {name for name, report in observed.nodes.items() if report.hooks is HookState.PLUGIN}
    hooks = {(name,): name in loaded for name in up.intersection(config.managed.nodes)}
    yield _gauge("hooks_loaded", "1 if slurmd has loaded our SPANK plugin.", "node", hooks)
    expected = watchers.keys() | set(config.pooled.nodes if config.routes else ())
    alive = {(name,): watchers.get(name, 0) > cluster.now_s - SILENT_S for name in up & expected}
    yield _gauge("watcher_alive", "1 if the node's watcher has written lately.", "node", alive)


def _gauge(name: str, text: str, labels: str, values: Mapping[Any, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"{_PREFIX}_{name}", text, labels=labels.split())
    for key, value in values.items():
        family.add_metric(list(map(str, key)), value)
    return family


def _of_jobs(observed: TickInput) -> Iterator[GaugeMetricFamily]:
    jobs = observed.cluster.jobs
    states = Tally("gated" if job.waiting else "starting" if job.state is State.PENDING else job.state for job in jobs)
    names = "gated", "starting", State.RUNNING, State.PAUSED, State.COMPLETING
    yield _gauge("jobs", "MIG jobs in each state.", "state", {(name,): states[name] for name in names})
    places = ((job, place) for job in jobs if (place := job.place))
    yield _gauge(
        "job_slice",
        "1 for the slice that each job has.",
        "job_id uid node gpu profile start",
        {(job.id, job.uid, place.node, place.gpu, place.profile, place.start): 1 for job, place in places},
    )
    since_s = (max(job.submitted_s, job.ticket.since) for job in jobs if job.waiting and not job.stopped_by)
    longest_s = observed.cluster.now_s - min(since_s, default=observed.cluster.now_s)
    yield _gauge(
        "longest_wait_seconds", "The longest current wait of a job that lacks only a slice.", "", {(): longest_s}
    )
    yield _gauge("paused", "1 while an operator has stopped moves.", "", {(): observed.controls.paused})


def _of_gpus(gpus: list[tuple[str, GpuReport]], pooled: ManagedGpus) -> Iterator[GaugeMetricFamily]:
    slices = Tally((node, gpu.index, it.profile, it.state) for node, gpu in gpus for it in gpu.slices)
    yield _gauge("slices", "Slices that exist.", "node gpu profile state", slices)
    stuck = sum(it.state is SliceState.STUCK for _, gpu in gpus for it in gpu.slices)
    yield _gauge("stuck_slices", "Slices that the driver refuses to destroy.", "", {(): stuck})
    yield _gauge(
        "gpu_usable",
        "1 if the node can use the GPU, else 0.",
        "node gpu",
        {(n, g.index): bool(g.model) for n, g in gpus},
    )
    with_slurm = {(node, gpu.index) for node, gpu in gpus if (node, gpu.index) in pooled and not gpu.lease}
    room = {
        (node, gpu.index): _free_compute(gpu, gpu.model)
        for node, gpu in gpus
        if gpu.model and (node, gpu.index) not in with_slurm
    }
    yield _gauge(
        "free_compute", "Compute slices that are not allocated.", "node gpu", {k: free for k, (free, _) in room.items()}
    )
    yield _gauge(
        "fragmentation",
        "The fraction of the free compute slices that the largest possible new slice cannot use.",
        "node gpu",
        {key: 1 - largest / free if free else 0.0 for key, (free, largest) in room.items()},
    )


def _of_failures(gpus: list[tuple[str, GpuReport]], ledger: Ledger) -> Iterator[GaugeMetricFamily]:
    resting = {(n, g.index): bool(g.fault) or gpu_key((n, g.index)) in ledger.resting for n, g in gpus}
    yield _gauge("gpu_resting", "1 while the GPU gets no job, because it failed to make a slice.", "node gpu", resting)
    counts = {it: known.count if (known := ledger.gpu_failures.get(gpu_key(it))) else 0 for it in resting}
    yield _gauge("gpu_recent_failures", "How often the GPU has lately been rested.", "node gpu", counts)
    refused = sum(bool(record.edit_refusal) for record in ledger.jobs.values())
    yield _gauge("jobs_with_refused_edits", "Jobs whose last edit Slurm refused.", "", {(): refused})


def _of_leases(
    gpus: list[tuple[str, GpuReport]], leases: tuple[LeaseStatus, ...], ledger: Ledger, now_s: float
) -> Iterator[GaugeMetricFamily]:
    states = Tally(it.state for it in leases)
    names = "waiting", "starting", "borrowed", "unusable", "returning"
    yield _gauge("leases", "Leases in each state.", "state", {(name,): states[name] for name in names})
    yield _gauge(
        "lease_end_timestamp_seconds",
        "When the lease of each borrowed GPU ends, unless it is extended or given back.",
        "node gpu lease_id state reason",
        {
            (it.node, it.gpu, it.lease_id, it.state, it.reason): it.until_s or math.inf
            for it in leases
            if it.gpu is not None
        },
    )
    stuck = sum(bool(gpu.lease and gpu.lease.state is LeaseState.STUCK) for _, gpu in gpus)
    yield _gauge("stuck_leases", "GPUs that cannot be given back to Slurm.", "", {(): stuck})
    failures = sum(bool(it.fix) and now_s < it.until_s for it in ledger.lease_setbacks.values())
    yield _gauge("borrowing_failures", "Failures to borrow that need an operator.", "", {(): failures})


def _free_compute(gpu: GpuReport, model: GpuModel) -> tuple[int, int]:
    """The free compute slices, and the compute slices of the largest profile that still fits."""
    taken = sum(found.mask for found in gpu.slices)
    used = sum(int(found.profile.partition("g")[0]) for found in gpu.slices)
    fitting = (it.compute for it in model.profiles if any(not it.mask(start) & taken for start in it.starts))
    return model.whole.compute - used, max(fitting, default=0)
