"""Keys of the configuration that are well formed, but ask for what these GPUs do not have."""

from collections.abc import Iterator, Mapping

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.sizes import floor_of
from slurm_miso.policies.adaptive.lending import kept_slices
from slurm_miso.policies.fixed import cut


def misfits(config: Config, gpus: Mapping[GpuId, GpuModel]) -> Iterator[str]:
    """`gpus` are the listed ones that have been reported."""
    models = sorted(set(gpus.values()), key=lambda model: model.name)
    for model in models if config.policy.startswith("static") else ():
        try:
            cut(model, config.static_layout)
        except MisoError as error:
            yield f"static_layout = {list(config.static_layout)}: {error}"
    if not models or len(gpus) < len(config.managed_gpus()):
        return  # the others may have it
    if len(kept_slices(tuple(gpus.items()), config.kept_sizes)) < len(config.kept_sizes):
        sizes = ", ".join(map(str, sorted({profile.compute for model in models for profile in model.profiles})))
        yield f"kept_sizes = {list(config.kept_sizes)}: the listed GPUs cannot hold them all. Their sizes are {sizes}."
    if not any(map(floor_of(config.default_memory.lower(), frozenset(models)).smallest, models)):
        yield f'default_memory = {config.default_memory!r}: no listed GPU has that much. The most is "100%".'
