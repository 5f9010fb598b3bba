"""The policies that ship with slurm-miso. They are declared in the same way as a third party's."""

from collections.abc import Collection

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Rules
from slurm_miso.policies.adaptive import Adaptive
from slurm_miso.policies.baselines.fixed import Static, cut
from slurm_miso.policies.baselines.miso import Miso
from slurm_miso.policies.baselines.mps import MpsPacking
from slurm_miso.policies.definition import PolicyDefinition, SimulationOptions, whole_gpu_only

_PAPER_PROFILING_S = 30.0
_BASELINE = SimulationOptions(paper_rules=True, default_memory=False)


def _static_sizes(model: GpuModel, rules: Rules) -> Collection[int]:
    return [profile.compute for profile, _ in cut(model, rules.static_layout)]


_WHOLE = PolicyDefinition(lambda *_: Static(None), whole_gpu_only, simulation=_BASELINE)

BUILT_IN = {
    "adaptive": PolicyDefinition(Adaptive),
    "miso": PolicyDefinition(
        lambda rules, speeds: Miso(rules, speeds, measures=True),
        uses_mps=True,
        simulation=SimulationOptions(
            lambda rules, speeds: Miso(rules, speeds, _PAPER_PROFILING_S), speeds="predicted", paper_rules=True
        ),
    ),
    "mps": PolicyDefinition(
        lambda *_: MpsPacking(),
        whole_gpu_only,
        uses_mps=True,
        simulation=SimulationOptions(
            lambda *_: MpsPacking(respects_memory=False), paper_rules=True, default_memory=False
        ),
    ),
    "static": PolicyDefinition(lambda rules, _: Static(rules.static_layout), _static_sizes, simulation=_BASELINE),
    "static-up": PolicyDefinition(
        lambda rules, _: Static(rules.static_layout, moves_up=True), _static_sizes, simulation=_BASELINE
    ),
    "whole": _WHOLE,
    "full": _WHOLE,
    "oracle": PolicyDefinition(
        Miso, simulator_only=True, simulation=SimulationOptions(speeds="true", paper_rules=True, free_restarts=True)
    ),
}
