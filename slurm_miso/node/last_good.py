"""A slip in the configuration must not leave a node unable to cut or remove slices."""

from contextlib import suppress
from pathlib import Path

from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.spool.files import read_message, write_message


def config_in_force(path: Path, node_dir: Path) -> Config:
    copy, last_good = node_dir / "config.json", None
    with suppress(MisoError):
        last_good = read_message(copy, Config, max_bytes=1 << 20)
    try:
        config = load_config(path)
    except MisoError as error:
        if not last_good:
            raise
        print(f"using the last good configuration: {error}")
        return last_good
    if config != last_good:
        with suppress(OSError):
            node_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            write_message(copy, config)
    return config
