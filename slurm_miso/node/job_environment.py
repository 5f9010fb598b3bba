"""The file of variables that the prolog writes for a job. TaskProlog, a shell script run as the user, prints it."""

from collections.abc import Mapping
from pathlib import Path

from slurm_miso.spool.files import replace_file


def write(node_dir: Path, slurm_id: str, variables: Mapping[str, object]) -> None:
    lines = "".join(f"export {name}={value}\n" for name, value in variables.items())
    replace_file(node_dir / f"{slurm_id}.env", lines.encode())


def remove(node_dir: Path, slurm_id: str) -> None:
    (node_dir / f"{slurm_id}.env").unlink(missing_ok=True)
