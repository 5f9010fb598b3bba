"""The site's tiers and its rules of preemption: which job Slurm serves first, and which may stop another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

EVICTING = ("requeue", "cancel")  # the modes of preemption that free a GPU; a suspended job keeps its own


class RankedJob(Protocol):
    @property
    def partitions(self) -> tuple[str, ...]: ...
    @property
    def qos(self) -> str: ...
    @property
    def used_s(self) -> int: ...


class JobClass(NamedTuple):
    """Stands for all running jobs of a partition and a QOS, however long they have run."""

    partitions: tuple[str, ...]
    qos: str
    used_s: int = 2**31


@dataclass(frozen=True, slots=True)
class PartitionRank:
    tier: int = 1
    preempt_mode: str = ""  # "requeue", "cancel" or "suspend" if a partition of a higher tier may preempt its jobs
    grace_s: int = 0


@dataclass(frozen=True, slots=True)
class QosRank:
    preempts: frozenset[str] = frozenset()
    preempt_mode: str = ""  # as for a partition; empty unless another QOS names this one in its Preempt list
    priority: int = 0
    grace_s: int = 0
    exempt_s: int | None = None  # its PreemptExemptTime, which overrides the cluster's


@dataclass(frozen=True)
class Precedence:
    preempts_by: Literal["", "partition", "qos"] = ""
    partitions: Mapping[str, PartitionRank] = field(default_factory=dict)
    qos: Mapping[str, QosRank] = field(default_factory=dict)  # read only under preempt/qos
    exempt_s: int = 0  # how long a job runs before it may be preempted

    def tier(self, partitions: tuple[str, ...]) -> int:
        return max((self.partitions[name].tier for name in partitions if name in self.partitions), default=0)

    def preempt_mode(self, partitions: tuple[str, ...], qos: str) -> str:
        """What Slurm does to such a job if it is preempted. Empty if no job can preempt it."""
        if self.preempts_by == "qos":
            return self.qos.get(qos, QosRank()).preempt_mode
        return max((self.partitions[name].preempt_mode for name in partitions if name in self.partitions), default="")

    def preempts_any(self, job: RankedJob) -> bool:
        if self.preempts_by == "qos":
            return bool(self._qos_of(job).preempts)
        tier = self.tier(job.partitions)
        return any(it.preempt_mode and it.tier < tier for it in self.partitions.values())

    def may_preempt(self, partitions: tuple[str, ...], qos: str, victim: RankedJob) -> bool:
        own_exempt_s = self._qos_of(victim).exempt_s
        if victim.used_s < (self.exempt_s if own_exempt_s is None else own_exempt_s):
            return False
        if self.preempts_by == "qos":
            return victim.qos in self.qos.get(qos, QosRank()).preempts
        return self.preempts_by == "partition" and self.tier(partitions) > self.tier(victim.partitions)

    def preemptors(self, job: RankedJob) -> set[str]:
        """The partitions, or the QOS, whose jobs may take this job's GPU."""
        if self.preempt_mode(job.partitions, job.qos) not in EVICTING:
            return set()
        if self.preempts_by == "qos":
            return {name for name, rank in self.qos.items() if job.qos in rank.preempts}
        return {name for name, rank in self.partitions.items() if rank.tier > self.tier(job.partitions)}

    def treats_alike(self, qos: str, other: str) -> bool:
        """Whether neither QOS has any part in preemption."""
        ranks = self.qos.get(qos, QosRank()), self.qos.get(other, QosRank())
        return not any(rank.preempts or rank.preempt_mode for rank in ranks)

    def worth(self, job: RankedJob) -> int:
        """Slurm preempts the jobs of least worth first."""
        return self._qos_of(job).priority if self.preempts_by == "qos" else self.tier(job.partitions)

    def grace_s(self, job: RankedJob) -> int:
        if self.preempts_by == "qos":
            return self._qos_of(job).grace_s
        return max((self.partitions[name].grace_s for name in job.partitions if name in self.partitions), default=0)

    def _qos_of(self, job: RankedJob) -> QosRank:
        return self.qos.get(job.qos, QosRank())
