#!/bin/sh
# stage.sh ROOT LIBDIR PLUGIN_DIR: lays out under ROOT the files of the deb or the RPM. Run it at the top of the source.
# LIBDIR/slurm-miso gets a Python environment with every library, so a machine needs no pip and no compiler.
set -eu
root=$1 home=$2/slurm-miso plugin=$3/spank_slurm_miso.so
python=$(realpath "$(command -v "${PYTHON:-python3}")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

mkdir -p "$root${plugin%/*}" "$root/usr/bin" "$root/usr/share/bash-completion/completions"
gcc -shared -fPIC -O2 -s -I"${SLURM_INCLUDE:-/usr/include}" -Wl,-z,relro -o "$root$plugin" prolog_epilog/spank.c

"$python" -m venv "$work/pip"
"$python" -m venv --without-pip "$root$home"
rm -rf "$root$home"/bin/[Aa]ctivate* "$root$home/include" "$root$home/.gitignore"
sed -i '/^command/d' "$root$home/pyvenv.cfg"
libraries=$("$root$home/bin/python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# shellcheck disable=SC2086 # several requirements may be given
(set -f && "$work/pip/bin/pip" install --quiet --no-compile --target "$libraries" ${REQUIREMENTS:-.[plots]})
rm -rf "${libraries:?}/bin" "${libraries:?}/share" "$libraries"/*.dist-info/direct_url.json
find "$libraries" -type d \( -name tests -o -name include \) -prune -exec rm -rf {} +
find "$libraries" -name '*.a' -delete
ln -sr "$root$plugin" "$libraries/slurm_miso/shipped/prolog_epilog/"
# A package manager may change the files' times, so the bytecode is checked by its hash.
"$python" -m compileall -qq -f -s "$root" -p / --invalidation-mode checked-hash "$libraries"

cat >"$root/usr/bin/slurm-miso" <<END
#!/bin/sh
exec $home/bin/python -I -m slurm_miso "\$@"
END
chmod 755 "$root/usr/bin/slurm-miso"
staged="$root$home/bin/python"
"$staged" -IB -m slurm_miso completion bash >"$root/usr/share/bash-completion/completions/slurm-miso"
"$staged" -IB -m slurm_miso.cli.manual --man "$root/usr/share/man/man1" --markdown "$work/commands.md"
gzip -9n "$root"/usr/share/man/man1/*.1
