"""What the tests of batch scripts share: a user's project, and the files that a job leaves in it."""

import shutil
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"
# The site's software, as far as the scripts use it.
TOOLS = {
    "module": "",
    "ml": "",
    "nvidia-smi": "echo 'GPU 0: NVIDIA A100'",
    "conda": '[ "$1" != shell.bash ] || echo \'conda() { export CONDA_DEFAULT_ENV="$2"; }\'',
    "apptainer": 'shift 3; exec "$@"',
}


def make_project(directory):
    shutil.copytree(SCRIPTS / "project", directory, dirs_exist_ok=True)
    (directory / "venv/bin").mkdir(parents=True)
    (directory / "venv/bin/activate").write_text("export VIRTUAL_ENV=$PWD/venv\n")
    return directory


def make_tools(directory, tools=TOOLS):
    directory.mkdir()
    for name, text in tools.items():
        (directory / name).write_text(f"#!/bin/sh\n{text}\n")
        (directory / name).chmod(0o755)
    return directory


def results_in(directory):
    """Every file and folder, but for logs and checkpoints."""
    found = {}
    for path in directory.rglob("*"):
        relative = path.relative_to(directory)
        if not relative.parts[0].startswith(("checkpoints", ".slurm-miso", "logs", "slurm-", "__pycache__")):
            found[str(relative)] = path.read_text() if path.is_file() else None
    return found
