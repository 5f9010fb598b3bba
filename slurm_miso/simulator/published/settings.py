"""The cluster and the constants that a whole-GPU system is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_miso.simulator.traces.clusters import ClusterSpec
from slurm_miso.simulator.traces.scaling import Scaling


@dataclass(frozen=True)
class SystemSettings:
    cluster: ClusterSpec
    seed: int = 0
    tracked: range | None = None  # the numbers of the jobs that are scored; None means all
    # Tiresias
    distribution: tuple[int, ...] = ()  # samples of jobs' GPU-seconds; if empty, Tiresias's own are used
    exact_demotion: bool = False
    # Blox
    round_s: float = 300.0
    # DeepBoot; Blox's optimus uses the scalings too
    scalings: Mapping[str, Scaling] = field(default_factory=dict)
    restart_s: float = 30.0
    fast_restart_s: float | None = None  # None turns fast elasticity off
    cold_start_s: float = 5.0
    protect_scale: float = 1.0  # 0 removes an idle replica at once
