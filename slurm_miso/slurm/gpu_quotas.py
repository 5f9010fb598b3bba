"""Finds the limits on `gres/gpu` that bind MIG jobs, and what other jobs have used of them."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

from slurm_miso.model.cluster import Cluster, GpuQuota, SlurmJob, State
from slurm_miso.slurm import listings
from slurm_miso.slurm.limits import GPU, AccountingLimits, GpuLimits
from slurm_miso.slurm.shell import Shell

_FIELDS = ("JobID", *listings.HOLDER_FIELDS, "Partition", "tres-alloc")
_GPUS_HELD = re.compile(rf"(?:^|,)({GPU}(?::[^=,]+)?)=(\d+)")
_STATIC_TYPE = re.compile(r"\S*\dg\.\d+gb of ")


def with_gpu_quotas(cluster: Cluster, limits: AccountingLimits, shell: Shell) -> Cluster:
    """Slurm is asked for its whole-GPU jobs only if such a limit exists."""
    on_gpus = cache(limits.on_gpus)

    def limits_of(job: SlurmJob) -> GpuLimits:
        return limits_for(job.user, job.account, job.qos, job.partitions, job.ticket.routed)

    @cache
    def limits_for(user: str, account: str, qos: str, partitions: tuple[str, ...], routed: str) -> GpuLimits:
        """A routed job is bound by every limit that bound its request, including one on the type that it named."""
        names = [GPU, f"{GPU}:{routed}"] if routed not in ("", "gpu") else [GPU]
        found = [on_gpus(user, account, qos, partitions, name, mig_overrides=not routed) for name in names]
        totals = {name: gpus for it in found for name, gpus in it.totals.items()}
        return GpuLimits(totals, frozenset().union(*(it.charged_to for it in found)))

    totals = {name: gpus for job in cluster.jobs for name, gpus in limits_of(job).totals.items()}
    if not totals:
        return cluster
    whole: defaultdict[str, dict[str, int]] = defaultdict(dict)
    options = "--noheader", "--all", "--noconvert", "--states=running,configuring,suspended"
    for row in listings.rows_of(shell.run("squeue", *options, f"--Format={listings.format_of(_FIELDS)}"), _FIELDS):
        for tres, gpus in _GPUS_HELD.findall(row["tres-alloc"].lower()):
            for name in on_gpus(row["UserName"], row["Account"], row["QOS"], (row["Partition"],), tres).charged_to:
                whole[name][row["JobID"]] = int(gpus)
    sliced = defaultdict(list)
    for job in (job for job in cluster.jobs if job.state is not State.PENDING):
        for name in limits_of(job).charged_to - limits_of(job).totals.keys():
            sliced[name].append(job.id)
    return replace(
        cluster,
        jobs=tuple(replace(job, gpu_quotas=tuple(limits_of(job).totals)) for job in cluster.jobs),
        gpu_quotas={
            name: GpuQuota(gpus, whole[name], tuple(sliced[name]), bool(_STATIC_TYPE.match(name)))
            for name, gpus in totals.items()
        },
    )
