"""Finds a policy by name, among the built-in ones and the entry points of installed packages."""

from functools import cache
from importlib.metadata import entry_points

from slurm_miso.config import Config
from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Policy, Rules
from slurm_miso.policies.admission import LoadAdmission
from slurm_miso.policies.borrowing import PoolPlanner
from slurm_miso.policies.builtin import BUILT_IN
from slurm_miso.policies.definition import PolicyDefinition, every_size
from slurm_miso.policies.order import InOrder
from slurm_miso.policies.speed.estimator import Speeds
from slurm_miso.policies.validation import describe_exception

ENTRY_POINT_GROUP = "slurm_miso.policies"


def installed_names() -> list[str]:
    """Lists the policies without importing any third party's code."""
    return list(dict.fromkeys([*BUILT_IN, *sorted(it.name.lower() for it in entry_points(group=ENTRY_POINT_GROUP))]))


@cache
def definition_of(name: str) -> PolicyDefinition:
    """A package is imported only when its policy is named, and it cannot replace a built-in policy."""
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    found = {it.value: it for it in entry_points(group=ENTRY_POINT_GROUP) if it.name.lower() == name.lower()}
    if not found:
        raise _unknown_policy(name, installed_names())
    if len(found) > 1:
        raise MisoError(
            f"several packages define the policy {name}: {', '.join(sorted(found))}. Uninstall all but one."
        )
    (entry_point,) = found.values()
    try:
        definition = entry_point.load()
    except Exception as error:  # a third party's code may raise anything
        raise MisoError(f"cannot load the policy {name} ({entry_point.value}): {describe_exception(error)}") from error
    if not isinstance(definition, PolicyDefinition):
        raise MisoError(f"cannot load the policy {name}: {entry_point.value} is not a PolicyDefinition.")
    return definition


def _unknown_policy(typed: str, choices: list[str]) -> MisoError:
    unknown = unknown_choice("policy", typed, choices)
    return MisoError(f"{unknown} A policy from another package must be installed on this machine.")


def require_known(typed: str) -> str:
    definition_of(typed)
    return typed.lower()


def require_live(typed: str) -> str:
    """The name of a policy that the daemon can run."""
    live = [name for name in installed_names() if not (name in BUILT_IN and BUILT_IN[name].simulator_only)]
    if typed.lower() not in (*live, *BUILT_IN):
        raise _unknown_policy(typed, live)
    if definition_of(typed).simulator_only:
        choices = ", ".join(name for name in live if name != typed.lower())
        raise MisoError(f"the policy {typed} runs only in the simulator. On a cluster choose: {choices}.")
    return typed.lower()


def make_policy(name: str, rules: Rules, speeds: Speeds, *, simulated: bool = False) -> Policy:
    definition = definition_of(name)
    build = (simulated and definition.simulation.build) or definition.build
    try:
        in_order = InOrder(rules, build(rules, speeds), definition.sizes)
        return PoolPlanner(rules, behind_admission(in_order, rules), definition.sizes_taken)
    except Exception as error:  # a third party's code may raise anything
        raise MisoError(f"cannot start the policy {name}: {describe_exception(error)}") from error


def behind_admission(policy: Policy, rules: Rules) -> Policy:
    return LoadAdmission(rules, policy) if rules.max_load else policy


def offered_sizes(config: Config, model: GpuModel) -> frozenset[int]:
    """The compute sizes that the configured policy can give a job as a slice of its own."""
    return _offered_sizes(config.policy, config.rules, model)


def sizes_taken(config: Config, model: GpuModel) -> frozenset[int]:
    """See `PolicyDefinition.sizes_taken`."""
    if definition_of(config.policy).uses_mps:
        return frozenset(every_size(model, config.rules))
    return offered_sizes(config, model)


@cache
def _offered_sizes(name: str, rules: Rules, model: GpuModel) -> frozenset[int]:
    definition = definition_of(name)
    try:
        return frozenset(definition.sizes(model, rules))
    except MisoError:
        raise
    except Exception as error:  # a third party's code may raise anything
        raise MisoError(f"the policy {name} cannot list its sizes: {describe_exception(error)}") from error
