"""Inference replicas: RUNNING while they serve, then PROTECT (idle but not lent), then SLEEP (loaded but lendable)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_PROTECT_S, _PER_HIT_S, _MAX_PROTECT_S = 30, 15, 120


@dataclass(slots=True, eq=False)
class Replica:
    service: str
    node: int
    hits: int = 0
    sleeps_at_s: float = math.inf  # infinity while it is running

    @property
    def is_running(self) -> bool:
        return self.sleeps_at_s == math.inf


class Replicas:
    def __init__(self, nodes: int, protect_scale: float) -> None:
        self._scale = protect_scale
        self.awake: list[list[Replica]] = [[] for _ in range(nodes)]
        self.asleep: list[list[Replica]] = [[] for _ in range(nodes)]

    def protected(self) -> Iterator[Replica]:
        return (it for on_node in self.awake for it in on_node if not it.is_running)

    def start(self, service: str, node: int) -> Replica:
        self.awake[node].append(Replica(service, node))
        return self.awake[node][-1]

    def finish(self, replica: Replica, now_s: float) -> None:
        if self._scale:
            replica.sleeps_at_s = now_s + self._scale * min(_PROTECT_S + _PER_HIT_S * replica.hits, _MAX_PROTECT_S)
        else:
            self.awake[replica.node].remove(replica)

    def age(self, now_s: float) -> None:
        for replica in [it for it in self.protected() if it.sleeps_at_s <= now_s]:
            replica.hits = 0
            self.awake[replica.node].remove(replica)
            self.asleep[replica.node].append(replica)

    def reuse(self, service: str) -> Replica | None:
        """Reuses the service's idle replica with the most hits, if it has one."""
        idle = [*self.protected(), *(it for on_node in self.asleep for it in on_node)]
        replica = max((it for it in idle if it.service == service), key=lambda it: it.hits, default=None)
        if not replica:
            return None
        if replica in self.asleep[replica.node]:
            self.asleep[replica.node].remove(replica)
            self.awake[replica.node].append(replica)
        else:
            replica.hits += 1
        replica.sleeps_at_s = math.inf
        return replica

    def evict_beyond(self, free: Sequence[int]) -> None:
        """A sleeping replica stays only while its node has a free GPU."""
        for on_node, room in zip(self.asleep, free, strict=True):
            del on_node[room:]
