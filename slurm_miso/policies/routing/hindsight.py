"""Replays the watcher's records in order, to tell what routing would have done with each job that had a whole GPU.

Nobody knows how fast such a job would have been on a slice, so it is taken to be as slow as its use of the GPU allows.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from msgspec import Struct
from msgspec.structs import replace

from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.history import Evidence
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.evidence import WATCH_S, with_run
from slurm_miso.policies.routing.kept import kept
from slurm_miso.policies.routing.proved import WATCHED_JOBS, WHICH_JOBS_COUNT, Proof, proved
from slurm_miso.policies.routing.refusal import Refusal, Rule
from slurm_miso.policies.routing.repeatable import repeatable
from slurm_miso.policies.routing.router import Grant, Router
from slurm_miso.policies.routing.useful import Host, useful
from slurm_miso.policies.speed import fit
from slurm_miso.policies.speed.estimator import Prior

# For a record to reach the daemon, and a lease to reach the queue. A job that starts sooner than this has not waited.
_DELAY_S = 5.0
_HEARTBEAT_S = 60.0  # how often a node reports its running jobs
_NO_MIG = Refusal(Rule.PROVED, "its GPU cannot be cut")
_NOT_READ = Refusal(Rule.PROVED, "its record does not say what it asked for")
_TOO_NEW = Refusal(
    Rule.PROVED, f"each started before {WATCHED_JOBS} jobs of its kind had been watched", WHICH_JOBS_COUNT
)
_UNTRIED = Refusal(
    Rule.FAST_ENOUGH,
    "its kind keeps a GPU so busy that only a trial can show its speed on a slice",
    "Routing makes such trials, so it may free more than is counted here.",
)


class Sliced(Struct, frozen=True):
    """Routing would have started the job on a slice."""

    size: Profile
    sm_share: float
    is_trial: bool
    is_rerun: bool  # it would have been run again on a whole GPU
    freed_s: float  # of a GPU; below 0 for a job that is run again, and for a trial that may be very slow


Outcome = Sliced | Refusal


def outcomes(runs: Sequence[WatchedRun], max_slowdown: float, prior: Prior) -> dict[WatchedRun, Outcome]:
    """For each run that had a whole GPU. Only these runs' own waits show that the site had a queue."""
    router, queue = Router(max_slowdown, prior), _Queue(runs)
    kinds = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.began_s):
        if run.routed_kind or not run.profile:
            kinds[run.uid, run.job_kind.digest].append(run)
    return {run: outcome for own in kinds.values() for run, outcome in _KindReplay(router, queue).replay(own)}


class _Queue:
    def __init__(self, runs: Sequence[WatchedRun]) -> None:
        waits = [(run.submitted_s, run.began_s) for run in runs if run.submitted_s is not None and _has_waited(run)]
        self._joined_s = sorted(submitted_s + _DELAY_S for submitted_s, _ in waits)
        self._left_s = sorted(began_s for _, began_s in waits)

    def wanted_gpus(self, run: WatchedRun) -> int:
        """As the job starts, with its own. Jobs that start along with it have a GPU already."""
        if not _has_waited(run):
            return 0
        others = bisect_right(self._joined_s, run.began_s) - bisect_right(self._left_s, run.began_s + 1)
        return 1 + max(0, others)


def _has_waited(run: WatchedRun) -> bool:
    return run.submitted_s is not None and not run.is_partial and run.began_s - run.submitted_s > _DELAY_S


def _candidate(run: WatchedRun) -> Candidate:
    array, is_task, _ = run.job_id.partition("_")
    return Candidate(run.job_kind.numbers, array if is_task else "", run.limit_s, run.max_time_s)


class _KindReplay:
    def __init__(self, router: Router, queue: _Queue) -> None:
        self._router, self._queue = router, queue
        self._evidence = Evidence()
        self._reports: list[tuple[float, int, WatchedRun]] = []  # by when the daemon has each
        self._reports_made = 0
        self._held: dict[str, str] = {}
        self._has_imagined_a_trial = False

    def replay(self, runs: Sequence[WatchedRun]) -> Iterator[tuple[WatchedRun, Outcome]]:
        for run in runs:
            self._read_reports(run.began_s)
            if run.profile:
                self._report(run)
            else:
                yield run, self._outcome(run)

    def _outcome(self, run: WatchedRun) -> Outcome:
        model = fit.model_of(run)
        if not model:
            return _NO_MIG
        decision = self._decide(run, model)
        if isinstance(decision, Refusal):
            self._report(run)
            return decision
        size, share = decision.size, model.share(decision.size)
        slowdown = fit.worst_slowdown(1.0 if run.use is None else run.use, share)
        is_rerun = self._would_fail(run, model, size)
        # It keeps its true times, since the jobs around it do.
        on_slice = replace(run, profile=size.name, use=None, work_rate=run.work_rate and run.work_rate / slowdown)
        self._report(replace(on_slice, end=RunEnd.FAILED) if is_rerun else on_slice)
        self._held[run.job_id] = size.name
        self._has_imagined_a_trial |= decision.is_trial
        taken_s = run.elapsed_s * slowdown * fit.fraction_taken(model, size)
        freed_s = -taken_s if is_rerun else run.elapsed_s - taken_s
        return Sliced(size, share, decision.is_trial, is_rerun, freed_s)

    def _decide(self, run: WatchedRun, model: GpuModel) -> Grant | Refusal:
        if run.is_batch is None:
            return _NOT_READ
        refusal = kept(run.script, run.whole_gpu_options) or repeatable(
            run.script, is_batch=run.is_batch, may_requeue=run.may_requeue, restarts=run.run
        )
        if refusal:
            return refusal
        if not (run.job_kind.digest and run.cpus and run.node_cpus and run.node_gpus):
            return _NOT_READ
        decision = self._router.decide(self._evidence, _candidate(run), model, self._held)
        if isinstance(decision, Refusal) and decision.remedy == WHICH_JOBS_COUNT:
            return _TOO_NEW  # the count was true only then
        if isinstance(decision, Refusal):
            return _UNTRIED if decision.rule is Rule.FAST_ENOUGH and self._has_imagined_a_trial else decision
        host = Host(run.node, run.node_gpus, run.node_cpus, run.node_ram_mib or 0)
        nodes = useful(run.cpus, run.ram_mib or 0, [host], self._queue.wanted_gpus(run))
        return nodes if isinstance(nodes, Refusal) else decision

    def _would_fail(self, run: WatchedRun, model: GpuModel, size: Profile) -> bool:
        """A node takes an unusual peak of over half of the slice as a sign that the program has met its memory."""
        proof = proved(self._evidence, _candidate(run), model)
        assert isinstance(proof, Proof)
        has_met_memory = run.peak_mib > max(size.memory_mib / 2, proof.peak_mib + proof.tolerance_mib)
        return has_met_memory or bool(run.needs_whole_gpu) or run.end is RunEnd.FAILED

    def _report(self, run: WatchedRun) -> None:
        reports = [(run.ended_s + _DELAY_S, run)]
        if run.elapsed_s > WATCH_S + _HEARTBEAT_S:
            early = replace(run, ended_s=run.began_s + WATCH_S + _HEARTBEAT_S, end=RunEnd.RUNNING)
            reports.append((early.ended_s, early))
        for at_s, report in reports:
            self._reports_made += 1
            heappush(self._reports, (at_s, self._reports_made, report))

    def _read_reports(self, now_s: float) -> None:
        while self._reports and self._reports[0][0] <= now_s:
            run = heappop(self._reports)[2]
            self._evidence = with_run(self._evidence, run)
            if run.end is not RunEnd.RUNNING:
                self._held.pop(run.job_id, None)
