"""Which job should be where. Every policy is a pure `plan(snapshot, memory)`, in the daemon and the simulator alike."""

from collections.abc import Callable

from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.model.plan import Policy, Rules
from slurm_miso.policies.adaptive import Adaptive
from slurm_miso.policies.admission import ByLoad
from slurm_miso.policies.fixed import Static
from slurm_miso.policies.miso import Miso
from slurm_miso.policies.mps import Mps
from slurm_miso.policies.profiled import Profiled
from slurm_miso.speed.estimator import Speeds

_LIVE: dict[str, Callable[[Rules, Speeds], Policy]] = {
    "adaptive": Adaptive,
    "miso": lambda rules, speeds: Profiled(Miso(rules, speeds)),
    "mps": lambda *_: Mps(),
    "static": lambda rules, _: Static(rules.static_layout),
    "static-up": lambda rules, _: Static(rules.static_layout, moves_up=True),
    "whole": lambda *_: Static(None),
    "full": lambda *_: Static(None),
}
_SIMULATED_ONLY: dict[str, Callable[[Rules, Speeds], Policy]] = {"oracle": Miso}
NAMES = (*_LIVE, *_SIMULATED_ONLY)


def require_known(typed: str) -> str:
    if typed.lower() not in NAMES:
        raise unknown_choice("policy", typed, NAMES)
    return typed.lower()


def require_live(typed: str) -> str:
    if typed.lower() in _SIMULATED_ONLY:
        raise MisoError(f"the policy {typed} runs only in the simulator. On a cluster choose: {', '.join(_LIVE)}.")
    if typed.lower() not in _LIVE:
        raise unknown_choice("policy", typed, _LIVE)
    return typed.lower()


def make_policy(name: str, rules: Rules, speeds: Speeds) -> Policy:
    return behind_admission((_LIVE | _SIMULATED_ONLY)[require_known(name)](rules, speeds), rules)


def behind_admission(policy: Policy, rules: Rules) -> Policy:
    return ByLoad(rules, policy) if rules.max_load else policy
