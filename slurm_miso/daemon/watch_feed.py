"""Brings the nodes' records of routed jobs to the daemon."""

import time
from collections.abc import Callable, Mapping

from slurm_miso.config import Config
from slurm_miso.daemon.control.routing.evidence import usual_use
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import Cluster
from slurm_miso.model.watched import WatchedRun
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_ALL_NODES_S = 30
_USE_REFRESH_S = 86400
_USE_PERIOD_S = 30 * 86400


class WatchFeed:
    """Reads only the nodes that have had a routed job since the last tick, and all of them now and then."""

    def __init__(self, spool: Spool, warn: Callable[[str], None]) -> None:
        self._store, self._warn = WatchedRuns(spool), warn
        self._latest: dict[str, frozenset[WatchedRun]] = {}
        self._undelivered: set[WatchedRun] = set()
        self._busy_nodes: set[str] = set()
        self._all_read_s = self._use_read_s = float("-inf")
        self.usual_use: Mapping[tuple[int, str], float] = {}

    @property
    def nodes(self) -> frozenset[str]:
        """Those that have ever been watched."""
        return frozenset(self._latest)

    def new_runs(self, config: Config, cluster: Cluster) -> tuple[WatchedRun, ...]:
        """The same runs come again until `acknowledge` is called."""
        routed = [job for job in cluster.jobs if job.ticket.asked_for_whole_gpu]
        nodes, now_s = self._busy_nodes, time.monotonic()
        self._busy_nodes = {job.ticket.assignment.place.node for job in routed if job.ticket.assignment}
        if routed and now_s > self._all_read_s + _ALL_NODES_S:
            nodes, self._all_read_s = set(config.managed.nodes), now_s
        if routed and now_s > self._use_read_s + _USE_REFRESH_S:
            self._use_read_s = now_s
            self._read_use()
        for node in nodes | self._busy_nodes:
            self._read(node)
        return tuple(sorted(self._undelivered, key=lambda run: run.ended_s))

    def acknowledge(self) -> None:
        self._undelivered.clear()

    def _read(self, node: str) -> None:
        try:
            latest = self._store.read_latest(node)
        except MisoError as error:
            self._warn(f"ignored: {error}")
            return
        if latest:
            self._undelivered |= set(latest.ended) - self._latest.get(node, frozenset())
            self._latest[node] = frozenset(latest.ended)

    def _read_use(self) -> None:
        try:
            self.usual_use = usual_use(self._store.read_all(time.time() - _USE_PERIOD_S))
        except (MisoError, OSError) as error:
            self._warn(f"cannot read the watched jobs: {error}")
