"""The simulated daemon's side of routing. It is given requests and the watcher's records, and never a `SiteJob`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.history import Evidence
from slurm_miso.model.watched import WatchedRun
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.evidence import with_run
from slurm_miso.policies.routing.router import Grant, Router


class GpuRequest(NamedTuple):
    """A job that asks Slurm for one GPU."""

    id: str
    kind: str
    candidate: Candidate


class RoutingDesk:
    def __init__(self, model: GpuModel, router_for: Callable[[str], Router]) -> None:
        """Each job has a router of its own, whose prior leaves out the job's true curve."""
        self._model, self._router_for = model, router_for
        self._evidence: defaultdict[str, Evidence] = defaultdict(Evidence)
        self._held: defaultdict[str, dict[str, str]] = defaultdict(dict)

    def record(self, run: WatchedRun) -> None:
        kind = run.job_kind.digest
        self._evidence[kind] = with_run(self._evidence[kind], run)

    def note_start(self, job: GpuRequest, profile: str) -> None:
        self._held[job.kind][job.id] = profile

    def note_end(self, job: GpuRequest) -> None:
        del self._held[job.kind][job.id]

    def grants(self, waiting: Iterable[GpuRequest], is_useful: Callable[[str, Grant], bool]) -> dict[str, Grant]:
        """By job id. The jobs come in Slurm's order."""
        granted, with_trials = {}, dict(self._held)
        for job in waiting:
            held = with_trials.get(job.kind, {})
            grant = self._router_for(job.id).decide(self._evidence[job.kind], job.candidate, self._model, held)
            if isinstance(grant, Grant) and is_useful(job.id, grant):
                granted[job.id] = grant
                if grant.is_trial:
                    with_trials[job.kind] = {**held, job.id: grant.size.name}
        return granted
