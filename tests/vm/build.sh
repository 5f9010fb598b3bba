#!/bin/sh
# build.sh ROOT: makes a Debian testing in the directory ROOT, with systemd, NFS and the newest Slurm that Debian has.
# Its kernel is User-Mode Linux, which needs no KVM and is many times faster than an emulated processor.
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
cp /etc/hosts "$root/etc/"
DEBIAN_FRONTEND=noninteractive "$enter" "$root" apt-get install -y -qq --no-install-recommends \
    systemd systemd-sysv udev dbus kmod procps iproute2 user-mode-linux ca-certificates \
    nfs-kernel-server slurmctld slurmd slurm-client libslurm-dev munge python3-venv gcc libc6-dev \
    slurmdbd slurm-wlm-mysql-plugin mariadb-server python3-apt >/dev/null
# With MariaDB's client library 11.8.9, slurmdbd is refused its first query. This machine's serves.
cp -L "/usr/lib/$(gcc -dumpmachine)/libmariadb.so.3" "$root/usr/local/lib/"
chroot "$root" systemctl --quiet disable mariadb slurmdbd
ln -s uml/modules "$root/usr/lib/modules"
chroot "$root" apt-get clean
rm "$root/usr/sbin/policy-rc.d"
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/" # this machine may trust an authority of its own
"$enter" "$root" python3 -m venv /opt/slurm-miso
# Only the dependencies stay. The tests install slurm-miso itself, from its wheel. The release that they upgrade needs filelock.
"$enter" "$root" sh -ec \
    '/opt/slurm-miso/bin/pip install -q . filelock && /opt/slurm-miso/bin/pip uninstall -qy slurm-miso'
