"""The disk that all machines boot from: a site that runs Slurm and has never seen slurm-miso."""

import shutil
import subprocess
from pathlib import Path

from slurm_miso.sandbox.emulator import Emulator, build_library

ADDRESSES = {"head": "10.0.0.1", "cpu1": "10.0.0.2", "gpu1": "10.0.0.3", "gpu2": "10.0.0.4"}
SWITCH = "cpu1"  # each other machine has a cable to this one, which is also the NFS server
GPUS = {"gpu1": ["A100-40GB"] * 3, "gpu2": ["H100-80GB"] * 3}
USERS = {"alice": 2001, "bob": 2002}
EMULATED_GPUS = "/var/lib/emulated-gpus"
_SERVICES = "systemd-networkd munge slurmctld slurmd nfs-server emulated-gpus site-mounts test-agent"


def make_image(root, directory):
    """`root` is the directory that build.sh has made. The files of tests/vm/site are copied over it."""
    shutil.copytree(Path(__file__).with_name("site"), root, dirs_exist_ok=True)
    hosts = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (root / "etc/hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
    (root / "etc/hostname").unlink(missing_ok=True)  # the kernel's command line names each machine
    for name, address in ADDRESSES.items():
        interface = "switch" if name == SWITCH else "vec0"
        network = f"[Match]\nHost={name}\nName={interface}\n[Network]\nAddress={address}/24\nLinkLocalAddressing=no\n"
        (root / f"etc/systemd/network/{name}.network").write_text(network)
    _add_gpus(root)
    users = (f"id {name} || useradd -u {uid} -md /srv/home/{name} {name}" for name, uid in USERS.items())
    script = [
        "mkdir -p /srv/home /srv/shared/slurm-miso /shared",
        *users,
        "sed -i s,/srv/home,/home, /etc/passwd",
        "chown slurm:slurm /srv/shared/slurm-miso",
        "[ -e /etc/munge/munge.key ] || runuser -u munge -- mungekey",
        f"systemctl enable {_SERVICES}",
        "systemctl mask apt-daily.timer apt-daily-upgrade.timer serial-getty@ttyS0 getty@tty1",
        "ldconfig && systemd-sysusers && touch /etc/.updated /var/.updated",  # or each boot would do these
    ]
    subprocess.run(["chroot", root, "sh", "-ec", "\n".join(script)], check=True, capture_output=True)
    disk = directory / "disk"
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, disk, "4G"], check=True, stdout=subprocess.DEVNULL)


def _add_gpus(root):
    emulator = Emulator(root / EMULATED_GPUS.lstrip("/"))
    shutil.rmtree(emulator.directory, ignore_errors=True)
    emulator.create(GPUS)
    (emulator.directory / "default").unlink()  # each machine picks its own as it boots
    for node, models in GPUS.items():
        for index in range(len(models)):
            emulator.set_mig_mode(node, index, current=False, pending=False)
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        options = f'-DSYSTEM_DIRECTORY="{EMULATED_GPUS}"', f"-Wl,-soname,{library}"
        build_library(source, root / "usr/local/lib" / library, *options)
