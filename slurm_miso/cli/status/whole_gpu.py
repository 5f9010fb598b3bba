"""Why a job that asked for one GPU has, or will get, a whole one. It applies the daemon's rules, as the job's owner.

So the daemon publishes nothing about such jobs, and only those who may read a job's script learn what is in it.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slurm_miso.cli.status.history import remembered
from slurm_miso.daemon.control.routing import kinds, rules
from slurm_miso.daemon.settings import Settings
from slurm_miso.model.cluster import Cluster, SlurmJob
from slurm_miso.model.history import Evidence
from slurm_miso.model.one_gpu_job import OLDEST_SLURM, OneGpuJob
from slurm_miso.model.privacy import Privacy
from slurm_miso.model.ticket import Ticket
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.policies.routing.refusal import Refusal, Rule
from slurm_miso.policies.routing.useful import Host, useful
from slurm_miso.slurm import listings, one_gpu_listing
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.listings import Row
from slurm_miso.slurm.shell import unless_forgotten
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_HARMS = {RunEnd.FAILED: "failed, or seemed to, on", RunEnd.OUT_OF_MEMORY: "met the memory of"}
_AFTER_HARM = (
    "The second run found whatever files the first had left. "
    "Its kind gets no slice until you run `slurm-miso history --forget`."
)
_NODES_HIDDEN = (
    "no slice has been chosen for it. The reason depends on the nodes, which Slurm's PrivateData hides. "
    "`slurm-miso watched` shows what holds its kind back."
)
_MANY_GPUS = 10**6
_NOBODY_SOONER = Refusal(Rule.USEFUL, "a slice would have started no job sooner")
_MAY_YET = Refusal(Rule.USEFUL, "no slice is free for it yet", "It gets one if that starts a job sooner.")
_NOT_ITS_TURN = Refusal(Rule.FAST_ENOUGH, "no slice is yet known to be fast enough, and one job at a time tries one")


@dataclass(frozen=True)
class WholeGpu:
    state: str  # Slurm's; empty if slurmctld has forgotten the job
    why: str  # it follows "since", and ends with what the owner could change
    rule: Rule | None = None


def why_whole(settings: Settings, slurm: SlurmCommands, job_id: str) -> WholeGpu | None:
    """None if the job is not known to have asked for one whole GPU."""
    config, spool = settings.config, Spool(Path(settings.config.spool))
    row = _row_of(slurm, job_id)
    if row and one_gpu_listing.gpu_type_of(row) is None:
        return None
    state, uid = (row["State"], int(row["UserID"])) if row else ("", os.getuid())
    if row and (why := _why_not_considered(settings, slurm, row)):
        return WholeGpu(state, why)
    runs = [run for run in WatchedRuns(spool).read_own(uid) if kinds.is_evidence(run) or run.job_id == job_id]
    own = [run for run in runs if run.job_id == job_id]
    if not row and not (config.routes and own and not own[-1].profile):
        return None
    if Privacy.of(slurm.settings()).hidden & {"nodes", "partitions"} and os.getuid():
        return WholeGpu(state, str(_harm_of_slice(own) or _NODES_HIDDEN))
    cluster = slurm.cluster()
    asked = slurm.one_gpu_jobs.one(row, config, cluster, slurm.settings()) if row else _as_recorded(own[-1])
    if state == "PENDING":
        evidence = _evidence_now(spool, uid, asked)
    else:
        began_s = own[-1].began_s if own else cluster.now_s - asked.job.used_s
        evidence = _evidence_before(began_s, asked, runs)
    refusal = _harm_of_slice(own) or _refusal(settings, cluster, asked, evidence, is_waiting=state == "PENDING")
    return WholeGpu(state, str(refusal), refusal.rule)


def _row_of(slurm: SlurmCommands, job_id: str) -> Row | None:
    """For a whole array, that of a task which waits, if any does."""
    rows = []
    with unless_forgotten():
        rows = one_gpu_listing.read_rows(slurm.shell, "--states=all", "--array", f"--jobs={job_id}")
    return next((row for row in rows if row["State"] == "PENDING"), rows[0]) if rows else None


def _why_not_considered(settings: Settings, slurm: SlurmCommands, row: Row) -> str:
    if not settings.config.routes:
        return "this site gives slices only to jobs that ask for them, with --gres=mig."
    if listings.release(slurm.settings()) < OLDEST_SLURM:
        return "Slurm before 23.02 cannot change the GRES of a waiting job. Ask for a slice with --gres=mig."
    if not one_gpu_listing.is_in_scope(row, settings.config):
        return "this site does not route the jobs of its partition, QOS or account. Ask for a slice with --gres=mig."
    if os.getuid() not in (0, int(row["UserID"])):
        return "no slice has been chosen for it. The reason depends on its script, so only its owner is told."
    return ""


def _as_recorded(run: WatchedRun) -> OneGpuJob:
    job = SlurmJob(
        id=run.job_id,
        ticket=Ticket("any", 0),
        uid=run.uid,
        run=run.run,
        batch=bool(run.is_batch),
        requeue=bool(run.may_requeue),
        limit_s=None if run.limit_s is None else round(run.limit_s),
        max_wall_s=None if run.max_time_s is None else round(run.max_time_s),
        cpus=run.cpus or 1,
        ram_mib=run.ram_mib or 0,
    )
    return OneGpuJob(job, run.job_kind, run.whole_gpu_options)


def _evidence_now(spool: Spool, uid: int, asked: OneGpuJob) -> Evidence:
    return next((it.evidence for it in remembered(spool, uid) if it.id == asked.kind.digest), Evidence())


def _evidence_before(began_s: float, asked: OneGpuJob, runs: Sequence[WatchedRun]) -> Evidence:
    """What the daemon knew when the job started. A later verdict on the script is of more use than none."""
    alike = sorted((run for run in runs if run.job_kind.digest == asked.kind.digest), key=lambda run: run.ended_s)
    evidence = kinds.with_runs(Evidence(), (run for run in alike if run.ended_s <= began_s))
    return replace(evidence, script=evidence.script or next((run.script for run in alike if run.script), None))


def _harm_of_slice(own: Sequence[WatchedRun]) -> Refusal | None:
    for run in own:
        if run.routed_kind and run.end in _HARMS:
            why = f"it {_HARMS[run.end]} a {run.profile} slice, and was started again from the top"
            return Refusal(Rule.REPEATABLE, why, _AFTER_HARM)
    return None


def _refusal(
    settings: Settings, cluster: Cluster, asked: OneGpuJob, evidence: Evidence, *, is_waiting: bool
) -> Refusal:
    if refusal := rules.refusal_of_request(asked, evidence):
        return refusal
    models = Spool(Path(settings.config.spool)).read_models(settings.config.pooled)
    candidate = rules.candidate_of(asked, cluster.max_time_s)
    answer = rules.grant_on_any(settings.router, evidence, candidate, list(set(models.values())), held={})
    if isinstance(answer, Refusal):
        return answer
    nodes = (node for name, node in cluster.nodes.items() if name in settings.config.pooled.nodes)
    hosts = [Host(node.name, node.gpus, node.cpus, node.ram_mib) for node in nodes]
    if isinstance(even_in_a_long_queue := useful(asked.job.cpus, asked.job.ram_mib, hosts, _MANY_GPUS), Refusal):
        return even_in_a_long_queue
    if not is_waiting:
        return _NOBODY_SOONER
    return _NOT_ITS_TURN if answer[0].is_trial else _MAY_YET
