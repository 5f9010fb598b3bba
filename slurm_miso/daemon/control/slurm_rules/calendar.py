"""Until when the site's reservations let a job use each node."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from slurm_miso.model.cluster import Cluster, SlurmJob, SlurmNode
from slurm_miso.model.reservation import Reservation


class Window(NamedTuple):
    closes_s: float = math.inf  # Slurm starts the job only if its time limit ends by then
    ends_s: float = math.inf  # the end of the job's own reservation, at which Slurm ends the job
    cause: str = ""  # the reservation that sets `closes_s`


class Calendar:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ahead = [it for it in cluster.reservations if it.nodes and it.end_s > cluster.now_s]
        self._by_name = {it.name: it for it in self._ahead}
        self._on_node: defaultdict[str, list[Reservation]] = defaultdict(list)
        for reservation in self._ahead:
            for name in reservation.nodes:
                self._on_node[name].append(reservation)
        self._has_magnets = any("MAGNETIC" in it.flags for it in self._ahead)
        self._has_cores = any(it.cores for it in self._ahead)
        self._grouped: dict[object, dict[Window, frozenset[str]]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._ahead

    def windows(self, job: SlurmJob, nodes: frozenset[str]) -> dict[Window, frozenset[str]]:
        """The nodes, grouped by the job's window on them. Jobs to which the same reservations apply share an answer."""
        key = nodes, job.reservation, self._has_magnets and (job.uid, job.account), self._has_cores and job.cpus
        key_with_size = key, self._has_cores and job.exclusive
        if key_with_size not in self._grouped:
            groups = defaultdict(set)
            for name in nodes:
                groups[self.window(job, name)].add(name)
            self._grouped[key_with_size] = {window: frozenset(names) for window, names in groups.items()}
        return self._grouped[key_with_size]

    def window(self, job: SlurmJob, name: str) -> Window:
        node = self._cluster.nodes.get(name)
        return max(self._ways_in(job, node)) if node and self._ahead else Window()

    def _ways_in(self, job: SlurmJob, node: SlurmNode) -> Iterator[Window]:
        """A job uses a node from inside one of its reservations, or from outside all of them."""
        here, own = self._on_node.get(node.name, []), self._by_name.get(job.reservation)
        is_bound = own is not None and own.flags.isdisjoint(("FLEX", "ANY_NODES"))
        if own and is_bound:
            yield Window(-math.inf, cause=own.name)
        else:
            yield _until_first([it for it in here if _leaves_too_little(it, job, node)])
        for inside in here:
            if (inside is own and own.active) or (not job.reservation and inside.attracts(job.uid, job.account)):
                window = _until_first([it for it in here if it is not inside and _overrides(it, inside)])
                yield window if "FLEX" in inside.flags else window._replace(ends_s=inside.end_s)


def _until_first(reservations: Collection[Reservation]) -> Window:
    first = min(reservations, key=lambda it: it.start_s, default=None)
    return Window(first.start_s, cause=first.name) if first else Window()


def _leaves_too_little(reservation: Reservation, job: SlurmJob, node: SlurmNode) -> bool:
    cores = reservation.cores.get(node.name)
    return cores is None or job.exclusive or job.cpus > node.cpus - cores * node.threads


def _overrides(other: Reservation, own: Reservation) -> bool:
    """Whether another reservation takes nodes from the job's own, as a maintenance does."""
    is_stronger = "MAINT" in own.flags or ("OVERLAP" in own.flags and "MAINT" not in other.flags)
    return not is_stronger and not other.cores
