"""Reads the partitions' tiers, and the rules of preemption by partition or by QOS."""

import logging
import re
import time
from collections.abc import Mapping, Sequence

from slurm_miso.errors import MisoError
from slurm_miso.model.precedence import PartitionRank, Precedence, QosRank
from slurm_miso.slurm.accounting import read_partitions
from slurm_miso.slurm.shell import Shell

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
        tier = int(it["PriorityTier"])
        ranks[it["PartitionName"]] = PartitionRank(
            tier, _mode(it["PreemptMode"]) if by_partition and tier < top_tier else ""
        )
    if not preempts_by_qos(settings):
        return Precedence("partition" if by_partition else "", ranks)
    rows = [row for line in qos_listing.splitlines() if len(row := line.split("|")) == 3]
    preempts = {name: frozenset(filter(None, victims.split(","))) for name, victims, _ in rows}
    named = frozenset().union(*preempts.values())
    modes = {name: settings.get("PreemptMode", "") if mode in ("", "cluster") else mode for name, _, mode in rows}
    qos = {name: QosRank(preempts[name], _mode(mode) if name in named else "") for name, mode in modes.items()}
    return Precedence("qos", ranks, qos)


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
            show = "sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=Name,Preempt,PreemptMode"
            try:
                self._qos_listing = self._shell.run(*show, timeout_s=_DATABASE_TIMEOUT_S)
            except MisoError as error:
                log.warning("keeping the QOS rules of preemption as they were last read: %s", error)
        self._precedence = parse_precedence(settings, partitions, self._qos_listing)
        self._stale_s = time.monotonic() + max(_KEPT_S, _REFRESH_INTERVAL_FACTOR * (time.monotonic() - began_s))
