"""Adds each job's measurements to its owner's history, and looks jobs up in that history."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from slurm_miso.daemon.control.learning.measurements import restart_cost_s
from slurm_miso.daemon.control.results import Results, amend, amend_ledger
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.history import Command, HistoryEntry, MemoryUse, Peak
from slurm_miso.model.ledger import JobRecord, Knowledge
from slurm_miso.model.messages import memory_needed_mib
from slurm_miso.policies.speed import similar_jobs

_FOOTPRINTS_KEPT = 64
# A job that needs less than this part of its old memory has changed, so its old failure is dropped.
_SHRUNK_FRACTION = 0.7
_UNKNOWN = MemoryUse()
_Entries = dict[str, HistoryEntry]


def of(tick: Tick, job: SlurmJob) -> HistoryEntry | None:
    return tick.ledger.history.get(_key(job, tick.record(job).knowledge)) if tick.ledger.history else None


def footprint(tick: Tick, job: SlurmJob) -> MemoryUse:
    entry = of(tick, job)
    return entry.footprints.get(_exact_key(job), _UNKNOWN) if entry and entry.footprints else _UNKNOWN


def proved_mib(tick: Tick, job: SlurmJob) -> int:
    """The memory in which the very same command has run to its end, or 0."""
    entry = tick.ledger.history.get(f"{job.uid}/{job.ticket.similar_digest}")
    return entry.footprints.get(_exact_key(job), _UNKNOWN).proved_mib if entry else 0


def update(tick: Tick, before: Mapping[str, JobRecord]) -> Results:
    """`before` has the records of the last tick."""
    entries = dict(tick.ledger.history)
    _add_totals(tick, entries, before)
    if tick.config.history_per_user:
        for job_id, record in tick.ledger.jobs.items():
            job = tick.jobs[job_id]
            if job.ticket.similar_digest and _has_news(record.knowledge, before.get(job_id)):
                key = _key(job, record.knowledge)
                entries[key] = _with_measurements(tick, entries.get(key), job, record.knowledge)
                if key != record.history_key:
                    yield amend(job, history_key=key)
            if job.ticket.programs and not record.command and not job.ticket.routed and tick.report(job):
                yield amend(job, command=Command(job.uid, job.ticket.similar_digest, job.ticket.name, _exact_key(job)))
    for job_id, peaks in tick.input.final_peaks.items():
        ended = before.get(job_id)
        if ended and ended.command:
            _add_proof(tick, entries, ended.command, _whole_need_mib(ended, peaks))
    _drop(tick, entries, has_grown=len(entries) > len(tick.ledger.history) or bool(tick.input.watched_runs))
    yield amend_ledger(history=entries)


def _add_totals(tick: Tick, entries: _Entries, before: Mapping[str, JobRecord]) -> None:
    for job_id, old in before.items():
        new = tick.ledger.jobs.get(job_id)
        has_ended = not new or new.knowledge.stage != old.knowledge.stage
        if has_ended and old.knowledge.batches and (entry := entries.get(old.history_key)):
            totals = (*entry.totals, old.knowledge.total or old.knowledge.batches)
            entries[old.history_key] = replace(entry, totals=totals[-similar_jobs.TOTALS_KEPT :])


def _has_news(known: Knowledge, before: JobRecord | None) -> bool:
    earlier = before.knowledge if before else Knowledge()
    return known is not earlier and _remembered_fields(known) != _remembered_fields(earlier)


def _whole_need_mib(ended: JobRecord, peaks: Sequence[Peak]) -> int:
    """0 unless the allocator's peak of every stage is known. The driver's samples can miss a peak."""
    if ended.has_refused_restarts:  # the next such job could not recover, and some of its programs may go unmeasured
        return 0
    if not peaks or not all(it.peak_mib and it.peak_is_exact for it in peaks):
        return 0
    needs_mib = memory_needed_mib(max(it.peak_mib or 0 for it in peaks), is_exact=True)
    return max(needs_mib, ended.knowledge.needs_mib or 0, ended.knowledge.failed_mib + 1)


def _add_proof(tick: Tick, entries: _Entries, command: Command, needs_mib: int) -> None:
    """A need of 0 takes the proof back. It never falls otherwise: a later job may have found most of its work done."""
    key = f"{command.uid}/{command.similar_digest}"
    if not needs_mib and key not in entries:
        return
    entry = entries.get(key)
    entry = entry or HistoryEntry(command.uid, command.similar_digest, command.name, tick.now_s, tick.now_s)
    footprints = dict(entry.footprints)
    old = footprints.pop(command.exact_key, _UNKNOWN)
    most_mib = max((model.whole.memory_mib for model in tick.models), default=0)
    proved = min(max(needs_mib, old.proved_mib), most_mib) if needs_mib else 0
    footprints[command.exact_key] = replace(old, proved_mib=proved)
    entries[key] = replace(entry, used_s=tick.now_s, footprints=dict(list(footprints.items())[-_FOOTPRINTS_KEPT:]))


def _key(job: SlurmJob, known: Knowledge) -> str:
    return f"{job.uid}/{_id(job, known)}"


def _id(job: SlurmJob, known: Knowledge) -> str:
    """A pending job has not reported a stage yet, so the first stage is identified by the job's digest alone."""
    return f"{job.ticket.similar_digest}:{known.stage}" if known.follows else job.ticket.similar_digest


def _exact_key(job: SlurmJob) -> str:
    """An array's tasks have one script, but a sweep may vary the batch size."""
    return f"{job.ticket.exact_digest}{job.id.removeprefix(job.array) if job.array else ''}"


def _remembered_fields(known: Knowledge) -> object:
    return known.rates, known.predicted, known.needs_mib, known.failed_mib, known.save_s


def _with_measurements(tick: Tick, entry: HistoryEntry | None, job: SlurmJob, known: Knowledge) -> HistoryEntry:
    entry = entry or HistoryEntry(job.uid, _id(job, known), job.ticket.name, tick.now_s, tick.now_s)
    if not similar_jobs.agree(known.rates, entry.rates):
        entry = replace(entry, predicted=(), totals=())
    footprints = dict(entry.footprints)
    if (new := _footprint(tick, known, footprints.pop(_exact_key(job), _UNKNOWN))) != _UNKNOWN:
        footprints[_exact_key(job)] = new
    return replace(
        entry,
        used_s=tick.now_s,
        rates=similar_jobs.merged(known.rates, entry.rates),
        predicted=known.predicted or entry.predicted,
        restart_s=entry.restart_s if known.save_s is None else restart_cost_s(known, tick.config.restart_cost_s),
        footprints=dict(list(footprints.items())[-_FOOTPRINTS_KEPT:]),
    )


def _footprint(tick: Tick, known: Knowledge, old: MemoryUse) -> MemoryUse:
    has_shrunk = known.needs_mib and old.needs_mib and known.needs_mib < old.needs_mib * _SHRUNK_FRACTION
    failed_mib = max(known.failed_mib, 0 if has_shrunk else old.failed_mib)
    # Remembering a failure on the largest slice would keep the job from ever running again.
    has_more = any(model.whole.memory_mib > failed_mib for model in tick.models)
    has_outgrown_proof = known.failed_mib or (known.needs_mib or 0) > old.proved_mib
    return MemoryUse(
        needs_mib=known.needs_mib or old.needs_mib,
        failed_mib=failed_mib if has_more else old.failed_mib,
        proved_mib=0 if has_outgrown_proof else old.proved_mib,
    )


def _drop(tick: Tick, entries: _Entries, *, has_grown: bool) -> None:
    oldest_s, forgotten = tick.now_s - tick.config.history_s, tick.input.forgotten
    of_user: defaultdict[int, list[str]] = defaultdict(list)
    for key, entry in list(entries.items()):
        is_forgotten = entry.uid in forgotten and (entry.id, entry.born_s) in forgotten[entry.uid]
        if is_forgotten or entry.used_s < oldest_s or not tick.config.history_per_user:
            del entries[key]
        elif has_grown:
            of_user[entry.uid].append(key)
    for keys in of_user.values():
        for key in sorted(keys, key=lambda key: -entries[key].used_s)[tick.config.history_per_user :]:
            del entries[key]
