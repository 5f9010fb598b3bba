"""Keeps a copy of the last valid configuration, so that a node can still create and destroy slices after a bad edit."""

from contextlib import suppress
from pathlib import Path

from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.spool.files import read_message, write_message


def load_config_or_cached(path: Path, node_dir: Path) -> Config:
    copy, cached = node_dir / "config.json", None
    with suppress(MisoError):
        cached = read_message(copy, Config, max_bytes=1 << 20)
    try:
        config = load_config(path)
    except MisoError as error:
        if not cached:
            raise
        print(f"using the last good configuration: {error}")
        return cached
    if config != cached:
        with suppress(OSError):
            node_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            write_message(copy, config)
    return config
