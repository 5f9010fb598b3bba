"""Reads the limits from slurmdbd, and adds to each job the limits that apply to it."""

import logging
import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import Cluster, State
from slurm_miso.slurm.gpu_quotas import with_gpu_quotas
from slurm_miso.slurm.limits import ASSOCIATION_FIELDS, QOS_FIELDS, AccountingLimits, parse_limits
from slurm_miso.slurm.shell import Shell

_KEPT_S = 10
_TIMEOUT_S = 10
_REFRESH_INTERVAL_FACTOR = 30  # so that a large or hung database takes only a small part of the daemon's time
_GRES_LIMIT = re.compile(r"(Assoc|QOS)?(GrpGRES|MaxGRESPer(Job|Node|User|Account))")
log = logging.getLogger(__name__)


def has_database(settings: Mapping[str, str]) -> bool:
    return "slurmdbd" in settings.get("AccountingStorageType", "")


def enforces_limits(settings: Mapping[str, str]) -> bool:
    return has_database(settings) and "limits" in settings.get("AccountingStorageEnforce", "")


def read_partitions(shell: Shell) -> list[dict[str, str]]:
    listing = shell.run("scontrol", "--all", "--oneliner", "show", "partition")
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in listing.splitlines() if "PartitionName=" in line]


def bills_slices(partitions: list[dict[str, str]]) -> bool:
    return any("gres/mig" in partition.get("TRESBillingWeights", "").lower() for partition in partitions)


def bills_only_gpus(partition: Mapping[str, str]) -> bool:
    weights = partition.get("TRESBillingWeights", "").lower()
    return "gres/gpu" in weights and "gres/mig" not in weights


def read_limits(shell: Shell, cluster_name: str, partitions: list[dict[str, str]]) -> AccountingLimits:
    def show(*what: str) -> str:
        return shell.run("sacctmgr", "--noheader", "--parsable2", "show", *what, timeout_s=_TIMEOUT_S)

    return parse_limits(
        show("qos", f"format={','.join(QOS_FIELDS)}"),
        show("associations", f"cluster={cluster_name}", f"format={','.join(ASSOCIATION_FIELDS)}"),
        {partition["PartitionName"]: partition.get("QoS", "") for partition in partitions},
    )


class Accounting:
    """While slurmdbd is unreachable, the limits that were last read still apply, as they do in slurmctld."""

    def __init__(self, shell: Shell) -> None:
        self._shell, self._limits, self._bills = shell, AccountingLimits(), False
        self._stale_s = float("-inf")
        self.unbilled_partitions: frozenset[str] = frozenset()  # as `limits` last read them

    def limits(self, settings: Mapping[str, str]) -> AccountingLimits:
        if has_database(settings) and time.monotonic() > self._stale_s:
            self._refresh(settings)
        return self._limits

    def with_limits(self, cluster: Cluster, settings: Mapping[str, str]) -> Cluster:
        if not (cluster.jobs and has_database(settings)):
            return cluster
        if time.monotonic() > self._stale_s:
            self._refresh(settings)
        cluster = replace(cluster, bills_slices=self._bills)
        if not enforces_limits(settings):
            return cluster
        return with_gpu_quotas(_with_job_limits(cluster, self._limits), self._limits, self._shell)

    def _refresh(self, settings: Mapping[str, str]) -> None:
        began_s = time.monotonic()
        try:
            partitions = read_partitions(self._shell)
            self._bills = bills_slices(partitions)
            self.unbilled_partitions = frozenset(it["PartitionName"] for it in partitions if bills_only_gpus(it))
            if enforces_limits(settings):
                self._limits = read_limits(self._shell, settings["ClusterName"], partitions)
        except MisoError as error:
            log.warning("keeping the accounting limits as they were last read: %s", error)
        self._stale_s = time.monotonic() + max(_KEPT_S, _REFRESH_INTERVAL_FACTOR * (time.monotonic() - began_s))


def _with_job_limits(cluster: Cluster, limits: AccountingLimits) -> Cluster:
    holders = [(job.user, job.account, job.qos, job.partitions) for job in cluster.jobs]
    bindings = {holder: limits.for_job(*holder) for holder in set(holders)}
    jobs = []
    used_by_unbound: Counter[str] = Counter()
    for job, holder in zip(cluster.jobs, holders, strict=True):
        it = bindings[holder]
        if job.state is not State.PENDING:
            used_by_unbound.update(dict.fromkeys(it.charged_to - it.totals.keys(), job.compute))
        # The planner enforces these limits itself, and Slurm 24.11 still reports one long after it stops applying.
        is_planned_for = it.most_compute is not None and not job.other_gres and _GRES_LIMIT.fullmatch(job.stopped_by)
        job = replace(job, stopped_by="") if is_planned_for else job
        jobs.append(replace(job, quotas=tuple(it.totals), most_compute=it.most_compute, max_wall_s=it.max_wall_s))
    quotas = {name: total - used_by_unbound[name] for it in bindings.values() for name, total in it.totals.items()}
    return replace(cluster, jobs=tuple(jobs), quotas=quotas)
