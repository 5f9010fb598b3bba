"""Restricts a slice to its job's user. The configuration key `fence` turns this on.

To open a slice, a process must be able to read two capability devices under /dev/nvidia-caps. We make the job's user
the owner and only reader of both. The driver reuses these devices for later slices, and does not check permissions
again once a device is open. So we also make sure that no other user has them open already.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.nvidia.driver import Device

_FIRST_USER_UID = 1000  # system accounts, such as that of a monitoring agent, may hold any slice


def grant(uid: int, device: Device, root: Path) -> None:
    try:
        for capability, (minor, node) in _capabilities(device, root).items():
            if not node.exists():
                node.parent.mkdir(mode=0o755, exist_ok=True)
                os.mknod(node, stat.S_IFCHR | 0o400, os.makedev(_major(root), minor))
            _stop_resets(root / "proc/driver/nvidia/capabilities" / capability.replace("/", "/mig/", 1))
            node.chmod(0o400)
            os.chown(node, uid, -1)
        for pid, holder in _other_holders(uid, [node for _, node in _capabilities(device, root).values()]):
            raise MisoError(f"process {pid} of uid {holder} could use the new slice, whose device it has open. End it.")
    except OSError as error:
        raise MisoError(f"cannot restrict the slice to its user: {error.filename}: {error.strerror}") from error


def offer_monitor(root: Path) -> None:
    """Makes the device file with which a process lists those of a GPU in MIG mode, as nvidia-modprobe would.

    Without it, PyTorch's allocator fails an assertion where it should raise OutOfMemoryError. Programs in a container
    cannot run nvidia-modprobe. The file is left to a site that has told the driver not to modify it.
    """
    with suppress(OSError, MisoError, KeyError):  # a job can run without it
        text = (root / "proc/driver/nvidia/capabilities/mig/monitor").read_text()
        settings = {name: int(value) for name, value in re.findall(r"(\w+): (\d+)", text)}
        minor, mode = settings["DeviceFileMinor"], settings["DeviceFileMode"]
        node = root / f"dev/nvidia-caps/nvidia-cap{minor}"
        if settings["DeviceFileModify"] and not node.exists():
            node.parent.mkdir(mode=0o755, exist_ok=True)
            os.mknod(node, stat.S_IFCHR, os.makedev(_major(root), minor))
            node.chmod(mode)


def revoke(device: Device, root: Path) -> None:
    """The device files remain after the slice is destroyed, and another user's slice may reuse them."""
    try:
        for _, node in _capabilities(device, root).values():
            if node.exists():
                os.chown(node, os.geteuid(), -1)
    except OSError as error:
        raise MisoError(f"cannot revoke access to the slice: {error.filename}: {error.strerror}") from error


def _other_holders(uid: int, nodes: list[Path]) -> Iterator[tuple[int, int]]:
    """Each has outlived its own job, or opened the device in the moment before it was restricted."""
    by_name = {node.name: node for node in nodes}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # the process has ended
            holder = process.stat().st_uid
            if holder < _FIRST_USER_UID or holder == uid:
                continue
            for descriptor in (process / "fd").iterdir():
                # The name is compared first, because stat would wait for a file on an unreachable server.
                with suppress(OSError):
                    if (node := by_name.get(descriptor.readlink().name)) and descriptor.samefile(node):
                        yield int(process.name), holder


def _capabilities(device: Device, root: Path) -> dict[str, tuple[int, Path]]:
    table = root / "proc/driver/nvidia-caps/mig-minors"
    minors = dict(line.split() for line in table.read_text().splitlines())
    instance = f"gpu{device.gpu_minor}/gi{device.instance_id}"
    names = (f"{instance}/access", f"{instance}/ci{device.compute_id}/access")
    if not minors.keys() >= set(names):
        raise MisoError(f"{table} does not list {instance}")
    return {name: (int(minors[name]), root / f"dev/nvidia-caps/nvidia-cap{minors[name]}") for name in names}


def _stop_resets(control: Path) -> None:
    """Without this setting, any user could run nvidia-modprobe to make the device readable by everyone again."""
    setting = "DeviceFileModify: 0"
    control.chmod(0o644)
    control.write_text(f"{setting}\n")
    if setting not in control.read_text():
        raise MisoError(f"{control} did not accept the setting {setting}")


def _major(root: Path) -> int:
    listed = re.search(r"^\s*(\d+) nvidia-caps$", (root / "proc/devices").read_text(), re.MULTILINE)
    if not listed:
        raise MisoError("/proc/devices does not list nvidia-caps")
    return int(listed[1])
