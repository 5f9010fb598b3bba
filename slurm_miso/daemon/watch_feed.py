"""Brings the watchers' records to the daemon."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import Cluster
from slurm_miso.model.watched import SILENT_S, WatchedRun
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_LEAST_NODES_PER_TICK, _MOST_TICKS_PER_ROUND = 16, 30
_ROUND_S = 60
_EARLIER_S = 7 * 86400


class WatchFeed:
    """Reads the nodes in turn, and at once those that a routed job has just left: how it ended decides the next."""

    def __init__(self, spool: Spool, warn: Callable[[str], None]) -> None:
        self._store, self._warn = WatchedRuns(spool), warn
        self._seen: dict[str, frozenset[WatchedRun]] = {}
        self._written_s: dict[str, float] = {}
        self._undelivered: set[WatchedRun] = set()
        self._routed: set[tuple[str, str]] = set()  # job ids and nodes
        self._turns: deque[str] = deque()
        self._has_begun, self._round_s = False, float("-inf")

    def watched_nodes(self, now_s: float) -> frozenset[str]:
        return frozenset(node for node, at_s in self._written_s.items() if at_s > now_s - SILENT_S)

    def new_runs(self, config: Config, cluster: Cluster, *, knows_nothing: bool) -> tuple[WatchedRun, ...]:
        """The same runs come again until `acknowledge` is called. A site that has only watched so far starts ahead."""
        if not config.routes:
            self._read_heartbeats(cluster)
            return ()
        if knows_nothing and not self._has_begun:
            self._read_earlier()
        before, self._has_begun = self._routed, True
        self._routed = {(job.id, job.place.node) for job in cluster.jobs if job.ticket.own and job.place}
        for node in {node for _, node in before - self._routed} | self._next_in_turn(cluster):
            self._read(node)
        return tuple(sorted(self._undelivered, key=lambda run: run.ended_s))

    @property
    def heartbeats_s(self) -> Mapping[str, float]:
        """When each node's watcher last wrote, if it ever has."""
        return dict(self._written_s)

    def _read_heartbeats(self, cluster: Cluster) -> None:
        """Without routing, only the metrics need the watchers, so a round of the nodes is made once a minute."""
        if self._turns or cluster.now_s > self._round_s + _ROUND_S:
            self._round_s = cluster.now_s
            for node in self._next_in_turn(cluster):
                with suppress(MisoError):  # its heartbeat then grows old
                    if latest := self._store.read_latest(node):
                        self._written_s[node] = latest.written_s

    def acknowledge(self) -> None:
        self._undelivered.clear()

    def _next_in_turn(self, cluster: Cluster) -> set[str]:
        if not self._turns:
            self._turns.extend(name for name, node in cluster.nodes.items() if node.gpus)
        count = max(_LEAST_NODES_PER_TICK, len(cluster.nodes) // _MOST_TICKS_PER_ROUND)
        return {self._turns.popleft() for _ in range(min(count, len(self._turns)))}

    def _read(self, node: str) -> None:
        try:
            latest = self._store.read_latest(node)
        except MisoError as error:
            self._warn(f"ignored: {error}")
            return
        if latest:
            runs = frozenset((*latest.running, *latest.ended))
            self._undelivered |= runs - self._seen.get(node, frozenset())
            self._seen[node], self._written_s[node] = runs, latest.written_s

    def _read_earlier(self) -> None:
        try:
            self._undelivered.update(self._store.read_all(time.time() - _EARLIER_S))
        except (MisoError, OSError) as error:
            self._warn(f"cannot read the watched jobs: {error}")
