"""What a policy declares about itself, so that no other code has to recognise it by name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from slurm_miso.model.geometry import GpuModel, Place
from slurm_miso.model.plan import Policy, Rules
from slurm_miso.policies.speed.estimator import Speeds

PolicyFactory = Callable[[Rules, Speeds], Policy]
SizesOf = Callable[[GpuModel, Rules], Collection[int]]


def every_size(model: GpuModel, rules: Rules) -> Collection[int]:
    return [profile.compute for profile in model.profiles]


def whole_gpu_only(model: GpuModel, rules: Rules) -> Collection[int]:
    return [model.whole.compute]


@dataclass(frozen=True)
class SimulationOptions:
    """Ways in which the simulator may depart from a real cluster, to reproduce a paper. The defaults depart in none."""

    build: PolicyFactory | None = None  # a variant of the policy that only the simulator can run
    # "true" gives the policy each job's real curve. "predicted" does too, but `--prediction-noise` applies to it.
    speeds: Literal["estimated", "true", "predicted"] = "estimated"
    # As in MISO's simulator: no rates are measured, a job can be moved while it restarts, restarts have no cap,
    # and jobs under MPS never run out of memory.
    paper_rules: bool = False
    free_restarts: bool = False
    default_memory: bool = True  # whether a pinned job's floor includes the site's `default_memory`


@dataclass(frozen=True)
class PolicyDefinition:
    """The object that an entry point of the group `slurm_miso.policies` names."""

    build: PolicyFactory
    # The compute sizes that the policy can give a job as a slice of its own. It raises MisoError if the site's
    # settings do not suit the GPU model.
    sizes: SizesOf = every_size
    uses_mps: bool = False  # whether it may put several jobs on one slice
    simulator_only: bool = False
    simulation: SimulationOptions = SimulationOptions()

    @property
    def sizes_taken(self) -> SizesOf:
        """The sizes by which to count the room that waiting jobs need. Under MPS a job can take a part of its slice."""
        return every_size if self.uses_mps else self.sizes

    def supports(self, place: Place) -> bool:
        """Whether the policy can plan around a job in this place, which an earlier policy may have given it."""
        return self.uses_mps or not place.shared
