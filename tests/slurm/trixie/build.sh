#!/bin/sh
# build.sh ROOT: makes a Debian 13 in the directory ROOT, with its Slurm 24.11, slurmdbd and a pyslurm that matches.
set -eu
root=$1
here=$(dirname "$(realpath "$0")")
# shellcheck disable=SC2016 # apt expands it
mirror=${MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)}
[ -n "$mirror" ] || { echo "apt knows no Debian mirror here: name one with MIRROR=" >&2; exit 1; }

if [ ! -e "$root/packages.done" ]; then
    rm -rf --one-file-system "$root"
    mkdir -p "$root"
    unshare --mount debootstrap --variant=minbase trixie "$root" "$mirror" >/dev/null
    printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d" # packages start no daemon
    chmod +x "$root/usr/sbin/policy-rc.d"
    cp /etc/hosts "$root/etc/"
    DEBIAN_FRONTEND=noninteractive "$here/enter.sh" "$root" apt-get install -y -qq --no-install-recommends \
        slurmctld slurmd slurm-client slurmdbd slurm-wlm-mysql-plugin mariadb-server munge libslurm-dev \
        python3-venv python3-dev gcc libc6-dev libslurm-dev >/dev/null
    chroot "$root" apt-get clean
    touch "$root/packages.done"
fi
# With Debian 13's MariaDB client library (11.8.9), slurmdbd is refused its first query. This machine's serves.
cp -L "/usr/lib/$(gcc -dumpmachine)/libmariadb.so.3" "$root/usr/local/lib/"
chroot "$root" ldconfig
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/" # this machine may trust an authority of its own
"$here/enter.sh" "$root" sh -e "$here/pyslurm.sh"
