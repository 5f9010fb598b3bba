"""Finds keys of the configuration that are well formed, but that the installed policies or the GPUs cannot satisfy."""

from collections.abc import Iterator, Mapping

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.sizes import floor_of
from slurm_miso.policies.adaptive.kept_slices import kept_slices
from slurm_miso.policies.registry import installed_names, offered_sizes, require_live


def config_problems(config: Config, gpus: Mapping[GpuId, GpuModel], daemon_policy: str = "") -> Iterator[str]:
    """`gpus` are the managed GPUs that have been reported. `daemon_policy` is the policy that the daemon runs now."""
    models = sorted(set(gpus.values()), key=lambda model: model.name)
    # A compute node does not need a third party's package. If the daemon runs the policy, its name is right.
    if config.policy != daemon_policy or config.policy in installed_names():
        yield from _policy_problems(config, models)
    if not models or len(gpus) < len(config.managed):
        return  # a GPU that has not been reported may be able to satisfy the other keys
    if len(kept_slices(tuple(gpus.items()), config.kept_sizes)) < len(config.kept_sizes):
        sizes = ", ".join(map(str, sorted({profile.compute for model in models for profile in model.profiles})))
        yield f"kept_sizes = {list(config.kept_sizes)}: the listed GPUs cannot hold them all. Their sizes are {sizes}."
    if not any(map(floor_of(config.default_memory.lower(), frozenset(models)).smallest, models)):
        yield f'default_memory = {config.default_memory!r}: no listed GPU has that much. The most is "100%".'


def _policy_problems(config: Config, models: list[GpuModel]) -> Iterator[str]:
    try:
        require_live(config.policy)
        for model in models:
            offered_sizes(config, model)
    except MisoError as error:
        yield str(error)
