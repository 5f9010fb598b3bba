"""Brings the watchers' records to the daemon."""

import time
from collections.abc import Callable

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import Cluster
from slurm_miso.model.pool_listing import PoolListing
from slurm_miso.model.watched import WatchedRun
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_ALL_NODES_S = 30
_AFTER_AN_END_S = 10  # by then the node has written the job's record
_SILENT_S = 180  # three of a watcher's heartbeats
_EARLIER_S = 7 * 86400


class WatchFeed:
    """Reads the nodes on which a job has just ended, and all of them now and then."""

    def __init__(self, spool: Spool, warn: Callable[[str], None]) -> None:
        self._store, self._warn = WatchedRuns(spool), warn
        self._seen: dict[str, frozenset[WatchedRun]] = {}
        self._written_s: dict[str, float] = {}
        self._undelivered: set[WatchedRun] = set()
        self._running: set[tuple[str, str]] = set()  # job ids and nodes
        self._read_until_s: dict[str, float] = {}
        self._all_read_s = float("-inf")

    def watched_nodes(self, now_s: float) -> frozenset[str]:
        return frozenset(node for node, at_s in self._written_s.items() if at_s > now_s - _SILENT_S)

    def new_runs(
        self, config: Config, cluster: Cluster, pool: PoolListing, *, knows_nothing: bool
    ) -> tuple[WatchedRun, ...]:
        """The same runs come again until `acknowledge` is called. A site that has only watched so far starts ahead."""
        if not config.routes:
            return ()
        if knows_nothing and self._all_read_s == float("-inf"):
            self._read_earlier()
        now_s = time.monotonic()
        before, self._running = self._running, _running(cluster, pool)
        self._read_until_s |= {node: now_s + _AFTER_AN_END_S for _, node in before - self._running}
        self._read_until_s = {node: until_s for node, until_s in self._read_until_s.items() if until_s > now_s}
        nodes = set(self._read_until_s) | (set(config.pooled.nodes) - self._written_s.keys())
        if now_s > self._all_read_s + _ALL_NODES_S:
            nodes, self._all_read_s = _nodes_with_gpus(cluster), now_s
        for node in nodes:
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
            runs = frozenset((*latest.running, *latest.ended))
            self._undelivered |= runs - self._seen.get(node, frozenset())
            self._seen[node], self._written_s[node] = runs, latest.written_s

    def _read_earlier(self) -> None:
        try:
            self._undelivered.update(self._store.read_all(time.time() - _EARLIER_S))
        except (MisoError, OSError) as error:
            self._warn(f"cannot read the watched jobs: {error}")


def _running(cluster: Cluster, pool: PoolListing) -> set[tuple[str, str]]:
    whole = {(job.id, node) for job in pool.gpu_jobs if job.is_running for node in job.nodes}
    return whole | {(job.id, job.place.node) for job in cluster.jobs if job.ticket.own and job.place}


def _nodes_with_gpus(cluster: Cluster) -> set[str]:
    return {name for name, node in cluster.nodes.items() if node.gpus}
