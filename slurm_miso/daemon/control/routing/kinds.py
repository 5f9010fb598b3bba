"""Keeps the evidence about each user's kinds of job in that user's history."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from slurm_miso.daemon.control.results import Results, amend_ledger
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.history import Evidence, History, HistoryEntry
from slurm_miso.model.watched import WatchedRun
from slurm_miso.policies.routing.evidence import with_failure, with_run

_NAME_CHARACTERS = 24
_NO_EVIDENCE = Evidence()


def evidence_of(history: History, uid: int, digest: str) -> Evidence:
    entry = history.get(f"{uid}/{digest}")
    return entry.evidence if entry else _NO_EVIDENCE


def users_with_evidence(history: History) -> set[int]:
    return {entry.uid for entry in history.values() if entry.evidence.watched}


def is_evidence(run: WatchedRun) -> bool:
    """A slice that the job asked for itself says nothing of what routing may do."""
    return bool(run.job_kind.digest and (run.routed_kind or not run.profile))


def with_runs(evidence: Evidence, runs: Iterable[WatchedRun]) -> Evidence:
    for run in runs:
        evidence = replace(with_run(evidence, run), script=run.script or evidence.script)
    return evidence


def with_failures(history: History, jobs: Iterable[SlurmJob]) -> History:
    entries = dict(history)
    for job in jobs:
        key = f"{job.uid}/{job.ticket.similar_digest}"
        if entry := entries.get(key):
            entries[key] = replace(entry, evidence=with_failure(entry.evidence, job.id))
    return entries


def learn(tick: Tick) -> Results:
    runs = [run for run in tick.input.watched_runs if is_evidence(run)]
    if not runs:
        return
    history = dict(tick.ledger.history)
    for run in runs:
        digest = run.job_kind.digest
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", run.name[:_NAME_CHARACTERS])  # as in a ticket
        entry = history.get(f"{run.uid}/{digest}") or HistoryEntry(run.uid, digest, name, tick.now_s, tick.now_s)
        history[f"{run.uid}/{digest}"] = replace(entry, used_s=tick.now_s, evidence=with_runs(entry.evidence, [run]))
    yield amend_ledger(history=history)
