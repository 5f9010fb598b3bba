"""Builds the emulated NVML library, and writes the files that describe its GPUs. See `nvml.c`."""

import shlex
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.errors import MisoError

MAX_GPUS = 16
_INSTANCE_IDS = 15
_ARCHITECTURES = {"Ampere": 7, "Hopper": 9, "Blackwell": 10}  # as nvml.h numbers them


class Emulator:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.mps_control = directory / "nvidia-cuda-mps-control"

    @property
    def driver_root(self) -> str:
        """The value for the configuration key `driver_root`."""
        return str(self.directory / "%n" / "root")

    def environment(self) -> dict[str, str]:
        return {"EMULATED_NVML": str(self.directory), "LD_LIBRARY_PATH": str(self.directory / "lib")}

    def create(self, models_of: Mapping[str, Sequence[str]], *, minors_in_order: bool = False) -> None:
        """`models_of` gives each node's GPUs. A process outside any job sees the first node's.

        The device files are numbered backwards by default, since on real nodes too they need not follow the indexes.
        """
        build_library("nvml.c", self.directory / "lib/libnvidia-ml.so.1")
        self.mps_control.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m {__package__}.mps "$@"\n')
        self.mps_control.chmod(0o755)
        for node, models in models_of.items():
            self._create_node(self.directory / node, models, minors_in_order)
        (self.directory / "default").symlink_to(next(iter(models_of)))

    def environment_with_cuda(self) -> dict[str, str]:
        """Adds the few CUDA calls of `doctor --hardware`. Jobs do not get them, since a framework would need more."""
        build_library("cuda.c", self.directory / "cuda/libcuda.so.1")
        return self.environment() | {"LD_LIBRARY_PATH": f"{self.directory / 'lib'}:{self.directory / 'cuda'}"}

    def _create_node(self, node: Path, models: Sequence[str], minors_in_order: bool) -> None:
        for folder in ("fail", "held", "lost", "used", "root/dev/nvidia-caps", "root/proc/driver/nvidia-caps"):
            (node / folder).mkdir(parents=True)
        (node / "used").chmod(0o1777)  # jobs write their emulated memory use there
        (node / "instances").touch()
        minors = []
        for index, model in enumerate(models):
            minor = index if minors_in_order else len(models) - 1 - index
            name = catalogue.gpu_model(model).name
            (node / f"gpu{index}").write_text(_card(name, minor))
            architecture = catalogue.listings()[name]["architecture"]
            (node / f"gpu{index}.architecture").write_text(str(_ARCHITECTURES[architecture]))
            if architecture != "Ampere":  # GPM came with Hopper
                (node / f"gpu{index}.gpm").touch()
            (node / f"root/proc/driver/nvidia/capabilities/gpu{minor}/mig").mkdir(parents=True)
            for instance in range(_INSTANCE_IDS):
                first = 3 + 135 * minor + 9 * instance
                minors += [f"gpu{minor}/gi{instance}/access {first}", f"gpu{minor}/gi{instance}/ci0/access {first + 1}"]
        (node / "root/proc/driver/nvidia-caps/mig-minors").write_text("\n".join(minors) + "\n")

    def fail(self, node: str, function: str, status: int | None, *, times: int = 10**9, delay_ms: int = 0) -> None:
        """Make an NVML function return `status` and do nothing. With None it is only delayed."""
        (self.directory / node / "fail" / function).write_text(f"{-1 if status is None else status} {delay_ms} {times}")

    def hold(self, node: str, gpu: int, start: int) -> None:
        """Hold the slice at that slot open, as a monitoring agent would, so that it cannot be destroyed."""
        (self.directory / node / "held" / f"{gpu}.{start}").touch()

    def refuse_mode_change(self, node: str, gpu: int) -> None:
        (self.directory / node / "held" / f"{gpu}.refuses").touch()

    def fake_mode_change(self, node: str, gpu: int) -> None:
        """Make a change of MIG mode report success and do nothing."""
        (self.directory / node / "held" / f"{gpu}.pretends").touch()

    def block_reset(self, node: str, gpu: int) -> None:
        """Leave a change of MIG mode pending, as an A100 does while a monitoring agent keeps it from being reset."""
        (self.directory / node / "held" / f"{gpu}.reset").touch()

    def measure_slices_against_the_whole_gpu(self, node: str, gpu: int) -> None:
        (self.directory / node / "held" / f"{gpu}.gpm-of-whole").touch()

    def hide_whole_gpus_beside_a_slice(self, node: str) -> None:
        """As CUDA does before driver 570, for a process that can open the slice."""
        (self.directory / node / "held/0.hides").touch()

    def lose(self, node: str, gpu: int) -> None:
        (self.directory / node / "lost" / str(gpu)).touch()

    def heal(self, node: str) -> None:
        for folder in ("fail", "held", "lost"):
            for fault in (self.directory / node / folder).iterdir():
                fault.unlink()

    def reboot(self, node: str) -> None:
        """Remove every slice, as a reboot does."""
        (self.directory / node / "instances").write_bytes(b"")

    def turn_persistence_off(self, node: str, gpu: int) -> None:
        (self.directory / node / f"gpu{gpu}.not-persistent").touch()

    def make_numa_node(self, node: str, gpu: int, kept_mib: int) -> None:
        """As on a GH200, where the used memory includes pages that Linux has kept from earlier processes."""
        (self.directory / node / f"gpu{gpu}.numa").write_text(str(kept_mib))

    def pass_through(self, node: str, gpu: int) -> None:
        """As in a virtual machine."""
        (self.directory / node / f"gpu{gpu}.pass-through").touch()

    def connect(self, node: str, gpu: int, *, links: int, is_in_fabric: bool) -> None:
        """Sets what the driver says of the card's NVLinks. A card starts with none."""
        (self.directory / node / f"gpu{gpu}.links").write_text(str(links))
        (self.directory / node / f"gpu{gpu}.fabric").write_text(str(int(is_in_fabric)))

    def turn_accounting_on(self, node: str, gpu: int) -> None:
        (self.directory / node / f"gpu{gpu}.accounting").touch()

    def has_accounting(self, node: str, gpu: int) -> bool:
        return (self.directory / node / f"gpu{gpu}.accounting").exists()

    def mig_mode(self, node: str, gpu: int) -> tuple[bool, bool]:
        """The current mode and the pending one."""
        _, current, pending, _ = (self.directory / node / f"gpu{gpu}").read_text().split(" ", 3)
        return current == "1", pending == "1"

    def set_mig_mode(self, node: str, gpu: int, *, current: bool, pending: bool) -> None:
        card = self.directory / node / f"gpu{gpu}"
        minor, _, _, rest = card.read_text().split(" ", 3)
        card.write_text(f"{minor} {current:d} {pending:d} {rest}")


def build_library(source: str, library: Path, *options: str) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", *options, "-o", str(library), str(Path(__file__).with_name(source))]
    built = subprocess.run(command, capture_output=True, text=True)
    if built.returncode:
        raise MisoError(f"cannot build the emulated driver. Is libc6-dev installed?\n{built.stderr}")


def _card(model: str, minor: int) -> str:
    profiles = catalogue.listings()[model]["profiles"]
    memory_mib = catalogue.listings()[model].get("card_memory_mib") or max(it["memory_mib"] for it in profiles)
    lines = [f"{minor} 1 1 {memory_mib} GPU-{uuid.uuid4()} {model} (emulated)"]
    keys = ("nvml_enum", "profile_id", "compute_slices", "max_instances", "sm_count", "memory_mib", "placement_size")
    for profile in profiles:
        starts = sum(1 << start for start in profile["placement_starts"])
        lines.append(" ".join([*(str(profile[key]) for key in keys), str(starts), profile["name"]]))
    return "\n".join(lines) + "\n"
