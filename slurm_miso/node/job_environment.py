"""The file of variables that the prolog writes for a job. TaskProlog, a shell script run as the user, prints it."""

from collections.abc import Mapping
from pathlib import Path

from slurm_miso.spool.files import replace_file


def write(node_dir: Path, slurm_id: str, variables: Mapping[str, object]) -> None:
    lines = "".join(f"export {name}={value}\n" for name, value in variables.items())
    replace_file(node_dir / f"{slurm_id}.env", lines.encode())


def read(node_dir: Path, slurm_id: str) -> dict[str, str]:
    """Empty if the job has no slice."""
    try:
        lines = (node_dir / f"{slurm_id}.env").read_text().splitlines()
    except FileNotFoundError:
        return {}
    return {name: value for name, _, value in (line.removeprefix("export ").partition("=") for line in lines)}


def remove(node_dir: Path, slurm_id: str) -> None:
    (node_dir / f"{slurm_id}.env").unlink(missing_ok=True)
