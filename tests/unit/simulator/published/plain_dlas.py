"""DLAS word for word, with plain lists: slow, and what the product's heaps must agree with."""

import math
from dataclasses import dataclass

LIMITS = 3250, 7200


@dataclass(eq=False)
class Job:
    submit: int
    gpus: int
    left: int
    e: int = 0
    w: int = 0
    level: int = 0
    is_running: bool = False
    end: int = 0
    preemptions: int = 0
    promotions: int = 0


def plain_dlas(trace, gpus, by_gpus=True, promotion=0, index=None):
    jobs = [Job(*it) for it in trace]
    coming, active, queues, now, wake = list(jobs), [], ([], [], []), 0, math.inf

    def move(job, level):
        queues[job.level].remove(job)
        queues[level].append(job)
        job.level = level

    def weight(job):
        return job.gpus if by_gpus else 1

    while coming or active:
        then = min([wake, *(job.submit for job in coming[:1]), *(now + job.left for job in active if job.is_running)])
        elapsed, now = then - now, then
        for job in list(active):
            if job.is_running:
                job.left, job.e = job.left - elapsed, job.e + elapsed
            elif job.e:
                job.w += elapsed
            if not job.left:
                job.end = now
                active.remove(job)
                queues[job.level].remove(job)
        while coming and coming[0].submit == now:
            active.append(coming.pop(0))
            queues[0].append(active[-1])

        for job in active:
            if job.is_running and job.level < 2 and job.e * weight(job) >= LIMITS[job.level]:
                move(job, job.level + 1)
            elif promotion and not job.is_running and job.level and job.w >= math.floor(job.e * promotion):
                move(job, 0)
                job.e, job.w, job.promotions = 0, 0, job.promotions + 1
        free = gpus
        for queue in queues:
            if index:
                queue.sort(key=lambda job: (-index(job.e * job.gpus), job.submit))
            for job in queue:
                fits = job.gpus <= free
                free -= job.gpus * fits
                job.preemptions += job.is_running and not fits
                job.is_running = fits
            queue.sort(key=lambda job: not job.is_running)
        delays = [(LIMITS[it.level] - it.e) // weight(it) for it in active if it.is_running and it.level < 2]
        delays += [math.floor(it.e * promotion - it.w) for it in active if promotion and not it.is_running and it.level]
        wake = now + min((delay for delay in delays if delay > 0), default=math.inf)
    return [(job.end, job.preemptions, job.promotions) for job in jobs]
