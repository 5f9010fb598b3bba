"""Writes the site's rules into the files that the Lua plugins read at each submission."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.daemon.control.slurm_rules import start_estimates
from slurm_miso.model.cluster import Cluster, PerGpu
from slurm_miso.model.sizes import floor_of
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.spool.files import replace_file
from slurm_miso.spool.layout import Spool

_DAY_S = 86400


def publish_gpu_defaults(config: Config, defaults: Mapping[str, PerGpu]) -> None:
    lines = (f"{partition} {it.cpus} {it.ram_mib}\n" for partition, it in sorted(defaults.items()))
    _keep(Path(config.state_dir) / "gpu_defaults", "".join(lines))


def publish_next_starts(config: Config, snapshot: Snapshot) -> None:
    """For --test-only: when a new job would start, by its `mig` count. Sizes that are free now are left out.

    `node` stands for a job that takes a whole node, which leaves no room for a lease.
    """
    lenders = snapshot.pool.lenders if snapshot.pool else ()
    models = frozenset({gpu.model for gpu in snapshot.gpus} | {lender.model for lender in lenders})
    requests = {str(it.compute): str(it.compute) for model in models for it in model.profiles}
    floors = {name: floor_of(it, models) for name, it in (requests | {"any": config.default_memory.lower()}).items()}
    never_s = (snapshot.now_s // _DAY_S + 365) * _DAY_S  # Slurm also takes a job with no limit to last a year
    starts_s = start_estimates.for_new_jobs(config, snapshot, floors) if models else {}
    if not config.gpus:
        starts_s["node"] = math.inf
    later = ((name, min(at_s, never_s)) for name, at_s in sorted(starts_s.items()) if at_s > snapshot.now_s)
    _keep(
        Path(config.state_dir) / "next_starts", "".join(f"{name} {60 * math.ceil(at_s / 60)}\n" for name, at_s in later)
    )


class RoutingRules:
    """For routing.lua on the controller, and in the spool for cli_filter.lua on the other machines."""

    def __init__(self, config: Config, spool: Spool) -> None:
        self._config, self._spool = config, spool
        self._published: str | None = None

    def publish(self, cluster: Cluster) -> None:
        text = "".join(f"{line}\n" for line in routing_lines(self._config, cluster)) if self._config.routes else ""
        if text != self._published:
            _keep(Path(self._config.state_dir) / "routing", text)
            with self._spool.as_service():
                _keep(self._spool.root / "routing", text)
            self._published = text


def routing_lines(config: Config, cluster: Cluster) -> Iterator[str]:
    """What decides whether a static MIG name is served with a slice."""
    scope = {"partition": config.route_partitions, "qos": config.route_qos, "account": config.route_accounts}
    yield from (f"{kind} {name.lower()}" for kind, names in scope.items() for name in names)
    for kind, names in _facts_of_nodes(config, cluster).items():
        yield from (f"{kind} {name}" for name in sorted(names))


def _facts_of_nodes(config: Config, cluster: Cluster) -> dict[str, set[str]]:
    ours = set(config.managed.nodes)
    managed = [node for node in cluster.nodes.values() if node.name in ours]
    others = [node for node in cluster.nodes.values() if node.name not in ours and node.gpus]
    served = {name for node in managed for name in node.partitions}
    return {
        "served": served,
        "all_managed": served - {name for node in others for name in node.partitions},
        "type": {name.lower() for node in managed for name in node.gpu_types},
        "offered": {name.lower() for node in (*managed, *others) for name in node.gpu_types},
    }


def _keep(path: Path, text: str) -> None:
    """The file exists only while it has something to say."""
    if not text:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_text() != text:
        replace_file(path, text.encode())
