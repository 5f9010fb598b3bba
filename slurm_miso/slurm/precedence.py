"""Reads the partitions' tiers, and the rules of preemption by partition or by QOS."""

import logging
import re
import time
from collections.abc import Mapping, Sequence

from slurm_miso.errors import MisoError
from slurm_miso.model.precedence import PartitionRank, Precedence, QosRank
from slurm_miso.slurm.accounting import read_partitions
from slurm_miso.slurm.listings import parse_duration
from slurm_miso.slurm.shell import Shell

_QOS_FIELDS = ("Name", "Preempt", "PreemptMode", "Priority", "GraceTime", "PreemptExemptTime")
_KEPT_S = 10
_DATABASE_TIMEOUT_S = 10
_REFRESH_INTERVAL_FACTOR = 30  # so that a hung database takes only a small part of the daemon's time
log = logging.getLogger(__name__)


def preempts_by_qos(settings: Mapping[str, str]) -> bool:
    return settings.get("PreemptType") == "preempt/qos"


def parse_precedence(
    settings: Mapping[str, str], partitions: Sequence[Mapping[str, str]], qos_listing: str = ""
) -> Precedence:
    by_partition = settings.get("PreemptType") == "preempt/partition_prio"
    top_tier = max((int(it["PriorityTier"]) for it in partitions), default=0)
    ranks = {}
    for it in partitions:
        mode = _mode(it["PreemptMode"]) if by_partition and int(it["PriorityTier"]) < top_tier else ""
        ranks[it["PartitionName"]] = PartitionRank(int(it["PriorityTier"]), mode, int(it["GraceTime"]))
    exempt_s = parse_duration(settings.get("PreemptExemptTime", "")) or 0
    if not preempts_by_qos(settings):
        return Precedence("partition" if by_partition else "", ranks, exempt_s=exempt_s)
    return Precedence("qos", ranks, _qos_ranks(qos_listing, settings.get("PreemptMode", "")), exempt_s)


def _qos_ranks(listing: str, cluster_mode: str) -> dict[str, QosRank]:
    rows = [row for line in listing.splitlines() if len(row := line.split("|")) == len(_QOS_FIELDS)]
    named = {victim for row in rows for victim in row[1].split(",")}
    return {
        name: QosRank(
            frozenset(filter(None, victims.split(","))),
            _mode(cluster_mode if mode in ("", "cluster") else mode) if name in named else "",
            int(priority or 0),
            parse_duration(grace) or 0,
            parse_duration(exempt),
        )
        for name, victims, mode, priority, grace, exempt in rows
    }


def _mode(text: str) -> str:
    found = re.search("requeue|cancel|suspend", text.lower())
    return found[0] if found else ""


class PrecedenceReader:
    def __init__(self, shell: Shell) -> None:
        self._shell, self._precedence, self._qos_listing = shell, Precedence(), ""
        self._stale_s = float("-inf")

    def read(self, settings: Mapping[str, str], *, anew: bool = False) -> Precedence:
        if anew or time.monotonic() > self._stale_s:
            self._refresh(settings)
        return self._precedence

    def _refresh(self, settings: Mapping[str, str]) -> None:
        began_s, partitions = time.monotonic(), read_partitions(self._shell)
        if preempts_by_qos(settings):
            show = "sacctmgr", "--noheader", "--parsable2", "show", "qos", f"format={','.join(_QOS_FIELDS)}"
            try:
                self._qos_listing = self._shell.run(*show, timeout_s=_DATABASE_TIMEOUT_S)
            except MisoError as error:
                log.warning("keeping the QOS rules of preemption as they were last read: %s", error)
        self._precedence = parse_precedence(settings, partitions, self._qos_listing)
        self._stale_s = time.monotonic() + max(_KEPT_S, _REFRESH_INTERVAL_FACTOR * (time.monotonic() - began_s))
