#!/bin/sh
# enter.sh ROOT COMMAND...: runs the command in ROOT, at this checkout. No mount or process of it outlives it.
set -eu
root=$(realpath "$1")
checkout=$(realpath "$(dirname "$0")/../../..")
shift
mkdir -p "$root$checkout"
# shellcheck disable=SC2016 # the inner shell expands them
exec unshare --mount --pid --fork --kill-child sh -ec '
    root=$1 checkout=$2
    shift 2
    mount -t proc proc "$root/proc"
    mount --rbind /dev "$root/dev"
    mount --rbind /sys "$root/sys"
    mount --bind "$checkout" "$root$checkout"
    chroot "$root" env --chdir="$checkout" PATH=/venv/bin:/usr/sbin:/usr/bin "$@"' - "$root" "$checkout" "$@"
