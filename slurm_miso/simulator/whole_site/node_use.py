"""The CPUs and RAM of a simulated site's nodes. Jobs on whole GPUs and jobs on slices draw on the same ones."""

import math
from collections.abc import Hashable
from typing import NamedTuple


class Resources(NamedTuple):
    """On one node."""

    cpus: int = 0
    ram_mib: int = 0

    def holds(self, needs: "Resources") -> bool:
        return needs.cpus <= self.cpus and needs.ram_mib <= self.ram_mib

    def plus(self, other: "Resources") -> "Resources":
        return Resources(self.cpus + other.cpus, self.ram_mib + other.ram_mib)

    def minus(self, other: "Resources") -> "Resources":
        return Resources(self.cpus - other.cpus, self.ram_mib - other.ram_mib)


NOTHING = Resources()


class NodeUse:
    def __init__(self, nodes: int, size: Resources) -> None:
        self.free = [size] * nodes
        self._held: list[dict[Hashable, tuple[float, Resources]]] = [{} for _ in range(nodes)]

    def hold(self, node: int, holder: Hashable, needs: Resources, until_s: float) -> None:
        if needs != NOTHING:
            self._held[node][holder] = until_s, needs
            self.free[node] = self.free[node].minus(needs)

    def release(self, node: int, holder: Hashable) -> None:
        if holder in self._held[node]:
            _, needs = self._held[node].pop(holder)
            self.free[node] = self.free[node].plus(needs)

    def ready_s(self, node: int, needs: Resources) -> float:
        """When the node will have so much free, by its jobs' time limits."""
        free, at_s = self.free[node], -math.inf
        for until_s, held in sorted(self._held[node].values()):
            if free.holds(needs):
                break
            free, at_s = free.plus(held), until_s
        return at_s

    def free_by(self, node: int, at_s: float) -> Resources:
        free = self.free[node]
        for until_s, held in self._held[node].values():
            if until_s <= at_s:
                free = free.plus(held)
        return free
