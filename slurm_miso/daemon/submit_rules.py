"""Writes the site's rules into the files that the Lua plugins read at each submission."""

from collections.abc import Mapping
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.model.cluster import PerGpu
from slurm_miso.spool.files import replace_file


def publish_gpu_defaults(config: Config, defaults: Mapping[str, PerGpu]) -> None:
    lines = (f"{partition} {it.cpus} {it.ram_mib}\n" for partition, it in sorted(defaults.items()))
    _keep(Path(config.state_dir) / "gpu_defaults", "".join(lines))


def _keep(path: Path, text: str) -> None:
    """The file exists only while it has something to say."""
    if not text:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_text() != text:
        replace_file(path, text.encode())
