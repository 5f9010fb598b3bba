"""A node whose two GPUs are in the pool, and the daemon's ticks on it."""

from dataclasses import replace

from slurm_miso.config import Config
from slurm_miso.daemon.control.reconcile import reconcile
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import Cluster
from slurm_miso.model.lease import LeaseReport, LeaseState
from slurm_miso.model.messages import GpuReport, NodeReport
from slurm_miso.model.plan import Change, Plan
from slurm_miso.model.pool import LeaseRequest
from slurm_miso.model.pool_listing import Lease, LeaseScope, LeaseStage, PoolListing
from tests.unit.daemon.control.scene import A100, NODE, Scene

SCOPE = LeaseScope(("p",))


class PoolScene(Scene):
    def __init__(self):
        super().__init__()
        self.config, self.node = Config("/spool", pool={"n": [0, 1]}), replace(NODE, gpus=2, ram_mib=10**5)
        self.leases, self.lease_reports, self.gpu_jobs, self.refusals = {}, {}, (), {}
        self.requests, self.lease_changes, self.router, self.models = (), (), None, [A100, A100]

    def plan(self, snapshot, memory):
        self.snapshot, self.seen = snapshot, {job.id: job for job in snapshot.jobs}
        changes = tuple(Change(job_id, place, "why") for job_id, place in self.wanted)
        return Plan(changes, lease_requests=self.requests, lease_changes=self.lease_changes)

    def want_leases(self, *job_ids, limit_s=3600, **facts):
        self.requests = tuple(LeaseRequest(job_id, limit_s, f"job {job_id} waits", **facts) for job_id in job_ids)

    def lease(self, lease_id, gpu=None, state=LeaseState.READY, note="", **facts):
        """It waits, unless it has a GPU."""
        running = {} if gpu is None else {"stage": LeaseStage.RUNNING, "node": "n", "start_s": 1000}
        usual = {"stage": LeaseStage.WAITING, "scope": SCOPE.digest, "limit_s": 3600, "submitted_s": 1000}
        self.leases[lease_id] = Lease(lease_id, **{"partitions": ("p",), **usual, **running, **facts})
        if gpu is not None and state:
            self.lease_reports[gpu] = LeaseReport(lease_id, state, note)

    def tick(self, *wanted, after_s=0.1):
        """Returns the actions, without the notes that squeue shows."""
        self.wanted, self.now_s = wanted, self.now_s + after_s
        used = sum(it.stage is LeaseStage.RUNNING for it in self.leases.values())
        used += sum(it.gpus_per_node for it in self.gpu_jobs if it.is_running)
        nodes = {"n": replace(self.node, used_gpus=used)}
        cluster = Cluster(self.now_s, tuple(self.jobs.values()), nodes, self.max_time_s, 10**9, **self.cluster_facts)
        gpus = tuple(
            GpuReport(gpu, model, tuple(self.slices.values()) if gpu == 0 else (), lease=self.lease_reports.get(gpu))
            for gpu, model in enumerate(self.models)
        )
        observed = TickInput(
            cluster,
            nodes={"n": NodeReport("n", 1, gpus, hooks=self.hooks)},
            reports=dict(self.reports),
            controls=self.controls,
            pool=PoolListing(tuple(self.leases.values()), self.gpu_jobs),
            lease_refusals=self.refusals,
            **self.input_facts,
        )
        self.decision, self.refusals = reconcile(observed, self.ledger, self.config, self, self.router), {}
        self.ledger = self.decision.ledger
        return [it for it in self.decision.actions if not (isinstance(it, Update) and it.verb == "waits")]

    def kinds(self, *wanted, **options):
        return [type(action).__name__ for action in self.tick(*wanted, **options)]

    @property
    def problems(self):
        return " ".join(it.text for it in self.decision.problems)
