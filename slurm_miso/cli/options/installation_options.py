"""Options of the administrator's commands: which installation, which node and which GPUs."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from slurm_miso.cli.options import together
from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.manifest import CONFIG_NAME

ABSOLUTE_PATH = click.Path(path_type=Path, resolve_path=True)

node_option = click.option(
    "--node",
    envvar=["SLURMD_NODENAME", "SLURM_MISO_NODE"],
    default=lambda: socket.gethostname().partition(".")[0],
    help="This node's name in Slurm.  [default: SLURM_MISO_NODE, or the short host name]",
)
location_options = together(
    click.option(
        "--prefix", type=ABSOLUTE_PATH, help="Treat this directory as the root.  [default: SLURM_MISO_PREFIX, or /]"
    ),
    click.option(
        "--config",
        "config_path",
        type=ABSOLUTE_PATH,
        help="The configuration file. The hooks are installed beside it.  "
        f"[default: SLURM_MISO_CONF, or PREFIX/{CONFIG_NAME}]",
    ),
)


@contextmanager
def explain_permission_errors() -> Iterator[None]:
    """Turn a PermissionError into advice. Root is not required up front: in a sandbox, the files' owner is enough."""
    try:
        yield
    except PermissionError as error:
        if not os.geteuid():
            raise
        raise MisoError(f"this command is for an operator who can write {error.filename}. Run it as root.") from error


def locate(prefix: Path | None, config_path: Path | None) -> tuple[Path | None, Path]:
    """Find the prefix and the configuration. With --prefix the environment is ignored: it may name another install."""
    if not prefix:
        named = (os.environ.get(name) for name in ("SLURM_MISO_PREFIX", "SLURM_MISO_CONF"))
        prefix, inherited = (Path(name).absolute() if name else None for name in named)
        config_path = config_path or inherited
    return prefix, config_path or (prefix or Path("/")) / CONFIG_NAME


def listed_gpus(config: Config, config_path: Path, node: str, chosen: Sequence[int] = ()) -> list[int]:
    listed = config.managed.indexes_on(node)
    if not listed:
        raise MisoError(f"{config_path} lists no GPU of {node}. If Slurm has another name for this node, give --node.")
    for index in sorted(set(chosen) - set(listed)):
        raise MisoError(f"{config_path} does not list GPU {index} of {node}. slurm-miso only touches listed GPUs.")
    return sorted(set(chosen)) or listed
