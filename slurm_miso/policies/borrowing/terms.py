"""Decides when each running lease should end."""

import math

from slurm_miso.model.geometry import GpuId
from slurm_miso.model.pool import LeaseChange
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.borrowing.holdings import FAR_S, ROUNDING_S
from slurm_miso.policies.borrowing.offer import Answer
from slurm_miso.policies.queue import rank_and_age, run_limit_s


def review(answer: Answer) -> tuple[tuple[LeaseChange, ...], float | None]:
    """The changes to make now, and the time by which the leases must be looked at again."""
    holdings, changes, review_s = answer.holdings, [], math.inf
    wished = {wish.place.gpu_id for wish in answer.wishes.values() if wish.place}
    residents, notice_s = answer.residents, holdings.pool.notice_s
    # A lease that ends in this span is neither due for an extension nor too long.
    settled_from_s = holdings.now_s + (holdings.term_s + notice_s) / 2
    settled_to_s = holdings.now_s + holdings.term_s
    may_need_longer = holdings.with_pinned_jobs | {place.gpu_id for place in answer.targets.values() if place}
    for gpu_id, lease in holdings.leases.items():
        if jobs := residents.get(gpu_id):
            is_settled = settled_from_s <= lease.until_s <= settled_to_s and gpu_id not in may_need_longer
            change = None if is_settled else _new_end(answer, gpu_id, jobs)
            until_s = change.until_s if change and change.until_s else lease.until_s
            notice_at_s = until_s - notice_s
            # An extension is due well before the notice, so that one slow tick does not lose a lease.
            early_s = notice_at_s - holdings.least_stay_s / 2
            review_s = min(review_s, early_s if early_s > holdings.now_s else max(notice_at_s, holdings.now_s + 1e-3))
        else:
            change = None if gpu_id in wished else _give_back(answer, gpu_id)
        if change:
            changes.append(change)
    return tuple(changes), review_s if review_s < math.inf else None


def _give_back(answer: Answer, gpu_id: GpuId) -> LeaseChange | None:
    gpu, earmark = answer.holdings.gpus[gpu_id], answer.offer.forecast.earmarks.get(gpu_id)
    if (not gpu.open or gpu.blocked) and gpu_id not in answer.offer.vacated:
        # The policy could not use it yet, because its last slices are still being removed.
        waiting = answer.holdings.queue
        if any(gpu_id not in answer.offer.barred_gpus(job) and answer.holdings.smallest(job) for job in waiting[:64]):
            return None
    return LeaseChange(
        gpu_id, None, f"whole-GPU job {earmark.job.id} is waiting for it" if earmark else "no job needs it"
    )


def _new_end(answer: Answer, gpu_id: GpuId, jobs: list[Job]) -> LeaseChange | None:
    holdings, earmark = answer.holdings, answer.offer.forecast.earmarks.get(gpu_id)
    now_s, notice_s, until_s = holdings.now_s, holdings.pool.notice_s, holdings.leases[gpu_id].until_s
    term_end_s, is_due = now_s + holdings.term_s, until_s - notice_s < now_s + (holdings.term_s - notice_s) / 2
    ends_s = {job.id: _end_s(answer, job) + notice_s for job in jobs if _is_pinned(answer, job)}
    known_s = {job_id: end_s for job_id, end_s in ends_s.items() if end_s < math.inf}
    last = max(known_s, key=known_s.__getitem__, default="")
    needed_s = known_s.get(last, now_s)

    options = []
    if needed_s > until_s:
        options.append((needed_s, f"job {last} cannot be moved, and may run until then"))
    backfilled_s = _backfilled_until_s(answer, gpu_id, jobs)
    if backfilled_s > until_s + ROUNDING_S:
        options.append((backfilled_s, "a job on it ends before any job that is ahead of it could start"))
    if is_due and len(known_s) < len(ends_s):
        options.append((term_end_s, "a job on it cannot be moved, and has no time limit"))
    if is_due and len(ends_s) < len(jobs):
        if not earmark or min(map(rank_and_age, jobs)) <= earmark.rank or earmark.at_s >= term_end_s + ROUNDING_S:
            options.append((term_end_s, "its jobs are still running, and no job ahead of them is delayed"))
        elif earmark.at_s >= until_s + 2 * ROUNDING_S:
            options.append((earmark.at_s - ROUNDING_S, f"whole-GPU job {earmark.job.id} cannot start before then"))
    if not options and until_s - notice_s <= now_s + 1e-6:
        options.append((now_s + notice_s + ROUNDING_S, "a job on it cannot save yet"))
    if options:
        return LeaseChange(gpu_id, *max(options))
    enough_s = max(needed_s, backfilled_s, term_end_s)
    if until_s > enough_s + 3 * ROUNDING_S:
        return LeaseChange(gpu_id, enough_s, "its jobs no longer need so long a lease")
    return None


def _backfilled_until_s(answer: Answer, gpu_id: GpuId, jobs: list[Job]) -> float:
    """A pinned job that fits before a waiting whole-GPU job keeps its GPU to its end. So does a resizable one."""
    holdings, earmark = answer.holdings, answer.offer.forecast.earmarks.get(gpu_id)
    if not earmark:
        return holdings.now_s
    latest_s = min(max(earmark.soonest_s, holdings.leases[gpu_id].until_s + ROUNDING_S), FAR_S)
    behind = (job for job in jobs if rank_and_age(job) > earmark.rank and not _is_pinned(answer, job))
    ends_s = (_end_s(answer, job) + holdings.pool.notice_s for job in behind)
    return max((end_s for end_s in ends_s if end_s <= latest_s), default=holdings.now_s)


def _is_pinned(answer: Answer, job: Job) -> bool:
    return answer.holdings.would_be_pinned(job) if job.id in answer.targets else answer.holdings.is_pinned(job)


def _end_s(answer: Answer, job: Job) -> float:
    if place := answer.targets.get(job.id):
        model = answer.holdings.gpus[place.gpu_id].model
        return answer.holdings.now_s + run_limit_s(job, model.share(place.guaranteed_profile(model))) + ROUNDING_S
    return math.inf if job.ends_by_s is None else job.ends_by_s
