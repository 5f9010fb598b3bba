"""installed.json, which records a machine's install options and files for later runs of `install` and `uninstall`."""

import hashlib
from pathlib import Path

import msgspec
from msgspec import Struct, field

from slurm_miso import catalogue
from slurm_miso.errors import MisoError
from slurm_miso.install.changes import File, read_file

CONFIG_NAME = "etc/slurm-miso/slurm-miso.toml"
ROLES = ("controller", "node", "login")


class Manifest(Struct, frozen=True):
    prefix: str = "/"
    roles: tuple[str, ...] = ("controller", "node")
    slurm_conf: str = ""
    gpu_model: str = catalogue.DEFAULT_MODEL  # assumed for GPUs that we do not recognise while MIG is off
    hook_environment: dict[str, str] = field(default_factory=dict)
    version: str = ""
    files: dict[str, str] = field(default_factory=dict)  # the digest of each file, as we wrote it

    def is_ours(self, path: Path, file: File) -> bool:
        return self.files.get(str(path)) == digest(file)

    def as_file(self) -> File:
        return File(msgspec.json.format(msgspec.json.encode(self)).decode() + "\n")


def digest(file: File) -> str:
    return hashlib.sha256(file.text.encode(errors="surrogateescape")).hexdigest()


def manifest_path(config_path: Path) -> Path:
    return config_path.with_name("installed.json")


def hooks_dir(config_path: Path) -> Path:
    return config_path.with_name("hooks")


def uninstall_marker(config_path: Path) -> Path:
    """The file that `uninstall` creates when it starts. While it exists, job_submit.lua rejects MIG jobs."""
    return hooks_dir(config_path) / "closed"


def read_manifest(config_path: Path) -> Manifest | None:
    path = manifest_path(config_path)
    file = read_file(path)
    try:
        return msgspec.json.decode(file.text, type=Manifest) if file else None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise MisoError(f"{path} is damaged. Remove it, and run `slurm-miso install` again.") from error
