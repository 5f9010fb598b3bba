#!/bin/sh
# build.sh ROOT: makes a Debian testing in the directory ROOT, with systemd, NFS and the newest Slurm that Debian has.
# It runs in a chroot at full speed, so that the virtual machines, which may be emulated, only have to boot.
set -eu
root=$1
enter=$(dirname "$(realpath "$0")")/../slurm/trixie/enter.sh
# shellcheck disable=SC2016 # apt expands it
mirror=${MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)}
[ -n "$mirror" ] || { echo "apt knows no Debian mirror here: name one with MIRROR=" >&2; exit 1; }

rm -rf --one-file-system "$root"
mkdir -p "$root"
unshare --mount debootstrap --variant=minbase forky "$root" "$mirror" sid >/dev/null
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d" # packages start no daemon
chmod +x "$root/usr/sbin/policy-rc.d"
echo 'Acquire::Check-Valid-Until "false";' >"$root/etc/apt/apt.conf.d/old-index" # a mirror's index can be past its date
mkdir -p "$root/etc/initramfs-tools/conf.d"
echo MODULES=list >"$root/etc/initramfs-tools/conf.d/small"
cp /etc/hosts "$root/etc/"
DEBIAN_FRONTEND=noninteractive "$enter" "$root" apt-get install -y -qq --no-install-recommends \
    systemd systemd-sysv udev dbus kmod procps iproute2 linux-image-cloud-amd64 initramfs-tools qemu-guest-agent \
    nfs-kernel-server slurmctld slurmd slurm-client libslurm-dev munge python3-venv gcc libc6-dev \
    ca-certificates >/dev/null
printf '%s\n' virtio_pci virtio_blk ext4 >>"$root/etc/initramfs-tools/modules"
"$enter" "$root" update-initramfs -u >/dev/null
chroot "$root" apt-get clean
rm "$root/usr/sbin/policy-rc.d"
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/" # this machine may trust an authority of its own
"$enter" "$root" python3 -m venv /opt/slurm-miso
# Only the dependencies stay. The tests install slurm-miso itself, from its wheel.
"$enter" "$root" sh -ec \
    '/opt/slurm-miso/bin/pip install -q . && /opt/slurm-miso/bin/pip uninstall -qy slurm-miso'
