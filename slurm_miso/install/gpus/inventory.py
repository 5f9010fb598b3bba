"""What a node tells the controller's `install` about its GPUs, and the placeholder devices that gres.conf needs.

Slurm wants a file of its own for each unit of a GRES that names files. So each compute slice is written as the GPU's
device file together with a token: a character device that no driver serves.
"""

import os
import re
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from slurm_miso import catalogue
from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.changes import make_directory
from slurm_miso.install.manifest import Manifest
from slurm_miso.model.geometry import GpuModel
from slurm_miso.nvidia import driver
from slurm_miso.nvidia.driver import Reset
from slurm_miso.slurm.backend import release_of
from slurm_miso.slurm.conf_files import ConfFile, nodes_of
from slurm_miso.slurm.gres_syntax import files_of, minor_in
from slurm_miso.slurm.shell import Shell
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.spool.layout import Spool

_LOCAL_MAJORS = (*range(60, 64), *range(120, 128))  # Linux gives these to no driver of its own
_MINORS_PER_GPU = 8
_MAX_BYTES = 1 << 16


class Card(Struct, frozen=True):
    index: int
    minor: int
    name: str
    mig: bool  # MIG mode is on, or will be after a reset
    slices: int  # compute slices; 0 if the GPU does not support MIG
    device: str = ""  # empty if the driver has not made the GPU's device file
    tokens: tuple[str, ...] = ()  # one for each compute slice of a managed GPU that has a device file
    reset: Reset = Reset.NOT_NEEDED


Inventory = tuple[Card, ...]  # all of a node's GPUs, by index


def tokens_dir(config_path: Path) -> Path:
    """Beside the configuration, because slurmd needs the tokens after a reboot, when /dev has been emptied."""
    return config_path.with_name("tokens")


def tokens_of(config_path: Path, index: int, slices: int, managed_gpus: int = 1) -> tuple[str, ...]:
    """Slurm 22.05 never forgets a GRES type that a job has asked for, and starts the job only while one of that type
    is free. A spare token lets a job start on one GPU although the GPU that it came from is full.
    """
    needs_spare = managed_gpus > 1 and slurmd_release() < (23, 2)
    count = slices + 1 if needs_spare else slices
    return tuple(str(tokens_dir(config_path) / f"slice{index * _MINORS_PER_GPU + it}") for it in range(count))


@cache
def slurmd_release() -> tuple[int, ...]:
    """Slurm's other commands give their version only where they find a configuration."""
    return release_of(Shell({"PATH": f"{os.environ.get('PATH', '')}:/usr/sbin"}).run("slurmd", "-V"))


def survey(config: Config, config_path: Path, node: str, manifest: Manifest) -> Inventory:
    """Nothing is changed. A GPU's device file is the one in gres.conf with its minor number, or else the driver's."""
    lines = ConfFile(Path(manifest.slurm_conf).with_name("gres.conf")).lines if manifest.slurm_conf else []
    listed = (
        it.pairs.get("file") or it.pairs.get("multiplefiles", "") for it in lines if node in (nodes_of(it) or [node])
    )
    named = {minor_in(file): Path(file) for value in listed for file in files_of(value)}
    cards = []
    with driver.session():
        for index, name in enumerate(driver.names()):
            minor, (is_on, will_be_on) = driver.minor_of(index), driver.mig_mode(index)
            is_managed = (node, index) in config.managed
            model = driver.MigGpu(index).model if is_on and is_managed else _expected_model(index, manifest)
            paths = named.get(minor), config.driver_root_of(node) / f"dev/nvidia{minor}"
            device = next((str(path) for path in paths if path and path.is_char_device()), "")
            slices = model.whole.compute if driver.supports_mig(index) else 0
            tokens = (
                tokens_of(config_path, index, slices, len(config.managed.indexes_on(node)))
                if device and is_managed
                else ()
            )
            cards.append(Card(index, minor, name, is_on or will_be_on, slices, device, tokens, driver.reset_of(index)))
    return tuple(cards)


def _expected_model(index: int, manifest: Manifest) -> GpuModel:
    """With MIG off the driver lists no profile."""
    gpu = driver.whole_gpu(index)
    if catalogue.family_of(gpu.name) and driver.supports_mig(index):
        return catalogue.likely_model(gpu.name, driver.total_mib(gpu.uuid))
    return catalogue.gpu_model(manifest.gpu_model)


def missing_tokens(inventory: Inventory) -> list[Path]:
    return [path for card in inventory for path in map(Path, card.tokens) if not path.is_char_device()]


def unpublished(config: Config, node: str, inventory: Inventory) -> list[Path]:
    """What `publish` has yet to write. A pooled GPU's mode comes and goes with its leases, so it does not count."""

    def lasting(cards: Inventory) -> list[Card]:
        return [replace(card, mig=False) if (node, card.index) in config.pooled else card for card in cards]

    is_current = lasting(read_inventory(config, node)) == lasting(inventory)
    return missing_tokens(inventory) + ([] if is_current else [_path(config, node)])


def publish(config: Config, node: str, inventory: Inventory) -> None:
    """The tokens are made first, so that the controller never names one that does not exist."""
    for card in inventory:
        for token in missing_tokens((card,)):
            _make_token(token, card)
    try:
        with Spool(Path(config.spool)).as_service():
            write_message(_path(config, node), inventory)
    except OSError as error:
        raise MisoError(
            f"cannot write to the spool {config.spool}: {error.strerror}. Install on the controller first."
        ) from error


def _make_token(path: Path, card: Card) -> None:
    make_directory(path.parent)
    if Path(card.device).resolve() == Path(os.devnull):  # an emulated GPU, whose sandbox may run without root
        path.symlink_to(os.devnull)
    else:
        os.mknod(path, stat.S_IFCHR | 0o400, os.makedev(_unused_major(), int(path.name.removeprefix("slice"))))


def remove_tokens(config_path: Path) -> None:
    for token in tokens_dir(config_path).glob("slice*"):
        token.unlink()
    with suppress(OSError):
        tokens_dir(config_path).rmdir()


def withdraw(config: Config, node: str) -> None:
    """A later installation must not name tokens that have been removed."""
    with suppress(MisoError, OSError), Spool(Path(config.spool)).as_service():
        _path(config, node).unlink()


def read_inventory(config: Config, node: str) -> Inventory:
    """Empty if the node has not published one."""
    with suppress(MisoError):
        return read_message(_path(config, node), Inventory, max_bytes=_MAX_BYTES) or ()
    return ()


def _path(config: Config, node: str) -> Path:
    return Path(config.spool, "nodes", f"{node}.gpus")


def _unused_major() -> int:
    characters = Path("/proc/devices").read_text().partition("Block devices")[0]
    used: set[int] = set(map(int, re.findall(r"(?m)^ *(\d+) ", characters)))
    for major in _LOCAL_MAJORS:
        if major not in used:
            return int(major)
    raise MisoError("every device number that Linux leaves for local use has a driver, so no token can be made.")
