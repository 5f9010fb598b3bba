#!/bin/sh
# Slurm's hooks and the services run the package's Python, so it stays until they are gone.
# dpkg says "remove" and RPM says 0. Both say something else for an upgrade.
case $1 in remove | 0) ;; *) exit 0 ;; esac
if [ -e /etc/slurm-miso/installed.json ]; then
    echo "This machine still uses slurm-miso. Run 'slurm-miso uninstall' first." >&2
    exit 1
fi
