"""The site's tiers and its rules of preemption: which job Slurm serves first, and which may stop another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class PartitionRank:
    tier: int = 1
    preempt_mode: str = ""  # "requeue", "cancel" or "suspend" if a partition of a higher tier may preempt its jobs


@dataclass(frozen=True, slots=True)
class QosRank:
    preempts: frozenset[str] = frozenset()
    preempt_mode: str = ""  # as for a partition; empty unless another QOS names this one in its Preempt list


@dataclass(frozen=True)
class Precedence:
    preempts_by: Literal["", "partition", "qos"] = ""
    partitions: Mapping[str, PartitionRank] = field(default_factory=dict)
    qos: Mapping[str, QosRank] = field(default_factory=dict)  # read only under preempt/qos

    def tier(self, partitions: tuple[str, ...]) -> int:
        return max((self.partitions[name].tier for name in partitions if name in self.partitions), default=0)

    def preempt_mode(self, partitions: tuple[str, ...], qos: str) -> str:
        """What Slurm does to such a job if it is preempted. Empty if no job can preempt it."""
        if self.preempts_by == "qos":
            return self.qos.get(qos, QosRank()).preempt_mode
        return max((self.partitions[name].preempt_mode for name in partitions if name in self.partitions), default="")
