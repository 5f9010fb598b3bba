"""The files of a sandbox, all under one directory."""

import getpass
import json
import os
import random
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.config import Config, load_config
from slurm_miso.errors import MisoError
from slurm_miso.install import install, plugin
from slurm_miso.install.changes import File, apply_all, changes_to
from slurm_miso.install.gpus import inventory
from slurm_miso.sandbox import database
from slurm_miso.sandbox.database import Database
from slurm_miso.sandbox.emulator import Emulator

_PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "mungekey": "munge",
    "gcc": "gcc libc6-dev",
}
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_SHORT_TIMERS = {
    "tick_s": 0.3,
    "poll_s": 0.2,
    "measure_s": 1.5,
    "restart_cost_s": 3,
    "save_timeout_s": 20,
    "start_timeout_s": 15,
    "destroy_timeout_s": 2,
    "retry_s": 3,
    "horizon_s": 30,
}
_SAFE_WHEN_EMULATED = {"require_constrain_devices": False, "pool_ampere": True}


@dataclass(frozen=True)
class Shape:
    """The options of a sandbox: its nodes, its GPUs and the services that it runs."""

    nodes: int = 1
    gpus: int = 1
    models: tuple[str, ...] = (catalogue.DEFAULT_MODEL,)  # given to the GPUs in turn
    daemon: bool = True
    accounting: bool = False  # with slurmdbd
    plain: bool = False  # slurm-miso is not installed
    settings: Mapping[str, object] = field(default_factory=dict)  # for slurm-miso.toml
    slurm_lines: tuple[str, ...] = ()
    pool: bool = False  # the GPUs start as Slurm's `gpu`, out of MIG mode; otherwise they are all dedicated
    dedicated: int = 0  # with `pool`: how many of each node's last GPUs are dedicated instead
    watch: bool = False  # each node runs `node watch`
    route: bool = False  # in all partitions; it implies `watch`

    @property
    def pooled(self) -> range:
        """The indexes of each node's pooled GPUs."""
        return range(self.gpus - self.dedicated if self.pool else 0)

    def minor_of(self, index: int) -> int:
        """As the emulator numbers the device files."""
        return index if self.pool else self.gpus - 1 - index

    def models_of(self) -> dict[str, list[str]]:
        turn = range(self.nodes * self.gpus)
        models = [self.models[number % len(self.models)] for number in turn]
        return {f"n{node + 1}": models[node * self.gpus :][: self.gpus] for node in range(self.nodes)}


def program(name: str) -> str:
    found = shutil.which(name, path=f"{os.environ.get('PATH', '')}:{_SYSTEM_PATH}")
    if not found:
        needed = _PACKAGES if name in _PACKAGES else _PACKAGES | database.PACKAGES
        packages = " ".join(dict.fromkeys([*needed.values(), "slurm-wlm-basic-plugins", "libslurm-dev"]))
        raise MisoError(
            f"the sandbox needs {name}, from the package {needed[name].split()[0]}. "
            f"To get all that it needs: sudo apt-get install --no-install-recommends {packages}"
        )
    return found


class Layout:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.emulator = Emulator(directory / "gpus")
        self.database = Database(directory)
        self.slurm_conf = directory / "slurm.conf"
        self.config_path = directory / "slurm-miso.toml"
        self.munge_socket = directory / "munge.sock"
        self.logs = directory / "log"
        self.restart_request = directory / "restart"  # the manager removes this file when Slurm has restarted
        self.restart_failure = directory / "restart.failed"

    def config(self) -> Config:
        return load_config(self.config_path)

    def variables(self) -> dict[str, str]:
        """The environment variables that point a shell at this sandbox."""
        emulated = self.emulator.environment()
        libraries = filter(None, (emulated["LD_LIBRARY_PATH"], os.environ.get("LD_LIBRARY_PATH")))
        return {
            "SLURM_CONF": str(self.slurm_conf),
            "SLURM_MISO_CONF": str(self.config_path),
            "SLURM_MISO_PREFIX": str(self.directory),
            "SLURM_MISO_NODE": "n1",  # the node whose GPUs a shell sees
            "SLURM_MISO_SANDBOX": str(self.directory),
            "PATH": f"{self.directory / 'bin'}:{os.environ.get('PATH', _SYSTEM_PATH)}",
            **emulated,
            "LD_LIBRARY_PATH": ":".join(libraries),
        }

    def environment(self) -> dict[str, str]:
        """This process's environment without a real cluster's variables, in case the sandbox is started from a job."""
        foreign = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SINFO_", "CUDA_VISIBLE_DEVICES")
        return {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | self.variables()

    def create(self, shape: Shape) -> None:
        """Write the files of an ordinary Slurm cluster, then apply `slurm-miso install --edit-slurm` to it."""
        needed = _PACKAGES | database.PACKAGES if shape.accounting else _PACKAGES
        for name in needed:
            program(name)
        plugin.check_build_tools(Path(program("sbatch")).parent)
        self.directory.chmod(0o755)
        for folder in ("log", "slurmctld", *(f"slurmd/{node}" for node in shape.models_of())):
            (self.directory / folder).mkdir(parents=True)
        self.config_path.write_text(self._toml(shape))
        self.config()  # reports a bad setting before the slow steps
        # Without cgroups, CUDA_VISIBLE_DEVICES names a whole-GPU job's own cards only if the files are in order.
        self.emulator.create(shape.models_of(), minors_in_order=shape.pool)
        dbd_port, sql_port, *ports = _free_ports(3 + shape.nodes)
        accounting = Database.slurm_lines(self.munge_socket, dbd_port) if shape.accounting else []
        python = shlex.quote(sys.executable)
        files = {
            self.slurm_conf: File(self._slurm_conf(shape, ports, accounting)),
            self.directory / "cgroup.conf": File("CgroupPlugin=disabled\n" if _has_cgroup_switch() else ""),
            self.directory / "bin/python": File(f'#!/bin/sh\nexec {python} "$@"\n', 0o755),
            self.directory / "bin/slurm-miso": File(f'#!/bin/sh\nexec {python} -I -m slurm_miso "$@"\n', 0o755),
            **(self.database.files(self.munge_socket, dbd_port, sql_port) if shape.accounting else {}),
        }
        apply_all(changes_to(files))
        for node in shape.models_of():
            for index in range(shape.gpus):
                # Slurm only needs a character device of that name.
                self._device(shape, node, index).symlink_to(os.devnull)
        if shape.pool:
            self._offer_whole_gpus(shape)
        (self.directory / "bin/nvidia-cuda-mps-control").symlink_to(self.emulator.mps_control)
        if not shape.plain:
            self._install(shape)
        with self.slurm_conf.open("a") as conf:  # appended last, so that they override earlier lines
            conf.writelines(f"{line}\n" for line in shape.slurm_lines)

    def _offer_whole_gpus(self, shape: Shape) -> None:
        lines = []
        for node in shape.models_of():
            for index in range(shape.gpus):
                lines.append(f"NodeName={node} Name=gpu File={self._device(shape, node, index)}\n")
                if shape.plain or index in shape.pooled:
                    self.emulator.set_mig_mode(node, index, current=False, pending=False)
        self.slurm_conf.with_name("gres.conf").write_text("".join(lines))

    def _device(self, shape: Shape, node: str, index: int) -> Path:
        return self.emulator.directory / node / f"root/dev/nvidia{shape.minor_of(index)}"

    def _inventory(self, shape: Shape, node: str) -> inventory.Inventory:
        """What `install` would find on the node."""
        cards = []
        for index, name in enumerate(shape.models_of()[node]):
            slices = catalogue.gpu_model(name).whole.compute
            card = inventory.Card(
                index=index,
                minor=shape.minor_of(index),
                name=name,
                mig=index not in shape.pooled,
                slices=slices,
                device=str(self._device(shape, node, index)),
                tokens=inventory.tokens_of(self.config_path, index, slices, shape.gpus),
            )
            cards.append(card)
        return tuple(cards)

    def _install(self, shape: Shape) -> None:
        request = install.InstallRequest(
            self.config_path,
            self.directory,
            slurm_conf=self.slurm_conf,
            hook_environment=self.emulator.environment(),
            inventories={node: self._inventory(shape, node) for node in shape.models_of()},
        )
        installation = install.plan(request)
        installation.write_own_files()
        installation.edit_slurm()

    def _toml(self, shape: Shape) -> str:
        paths = {
            "spool": str(self.directory / "spool"),
            "state_dir": str(self.directory / "state"),
            "node_dir": str(self.directory / "node/%n"),
            "driver_root": self.emulator.driver_root,
            "mps_control": str(self.emulator.mps_control),
            "metrics_address": "",
            "watch_metrics_address": "",
        }
        routing = {"route_partitions": ["*"]} if shape.route else {}
        settings = {**paths, **_SHORT_TIMERS, **_SAFE_WHEN_EMULATED, **routing, **shape.settings}
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        for table, indexes in (("pool", shape.pooled), ("gpus", range(len(shape.pooled), shape.gpus))):
            lines += [f"[{table}]", f'"n[1-{shape.nodes}]" = {list(indexes)}'] if indexes else []
        return "\n".join([*lines, ""])

    def _slurm_conf(self, shape: Shape, ports: list[int], accounting: list[str]) -> str:
        user, here = getpass.getuser(), self.directory
        controller_port, *node_ports = ports
        lines = [
            *("ClusterName=sandbox", "SlurmctldHost=localhost(127.0.0.1)", f"SlurmctldPort={controller_port}"),
            *(f"SlurmUser={user}", f"SlurmdUser={user}", f"AuthInfo=socket={self.munge_socket}"),
            "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny",
            *(f"StateSaveLocation={here}/slurmctld", f"SlurmdSpoolDir={here}/slurmd/%n"),
            *(f"SlurmctldPidFile={here}/slurmctld.pid", f"SlurmdPidFile={here}/slurmd-%n.pid"),
            *(f"SlurmctldLogFile={self.logs}/slurmctld.log", f"SlurmdLogFile={self.logs}/slurmd-%n.log"),
            *("ProctrackType=proctrack/linuxproc", "TaskPlugin=task/none", "MpiDefault=none", "MailProg=/bin/true"),
            *("SelectType=select/cons_tres", "SelectTypeParameters=CR_Core_Memory", "DefMemPerCPU=100"),
            *("SlurmdParameters=config_overrides", "ReturnToService=2", "KillWait=5", "MinJobAge=3600"),
            *("MaxArraySize=10001", "MaxJobCount=50000"),
        ]
        if shape.pool or shape.route:
            lines.append("GresTypes=gpu")
        lines += accounting
        if shape.accounting and shape.pool:
            lines.append("AccountingStorageTRES=gres/gpu")
        gres = f" Gres=gpu:{shape.gpus}" if shape.pool else ""
        for node, port in zip(shape.models_of(), node_ports, strict=True):
            address = f"NodeHostname={node} NodeAddr=127.0.0.1 Port={port}"
            lines.append(f"NodeName={node} {address} CPUs=64 RealMemory=256000{gres}")
        billing = " TRESBillingWeights=GRES/mig=1" if shape.accounting and not shape.plain else ""
        lines.append(f"PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP{billing}")
        return "\n".join(lines) + "\n"


def _has_cgroup_switch() -> bool:
    """From 23.11, slurmd needs systemd unless cgroups are disabled. Older releases reject that setting."""
    return inventory.slurmd_release() >= (23, 11)


def _free_ports(count: int) -> list[int]:
    """Pick ports below the ephemeral range, so that no outgoing connection takes one before Slurm binds it."""
    ports: list[int] = []
    with ExitStack() as stack:
        while len(ports) < count:
            probe = stack.enter_context(socket.socket())
            with suppress(OSError):
                probe.bind(("127.0.0.1", random.SystemRandom().randrange(10000, 32000)))
                ports.append(probe.getsockname()[1])
    return ports
