#!/bin/sh
# build.sh deb|rpm: builds that package in OUT, for this machine's Python and Slurm. `make deb` and `make rpm` call it.
set -eu
cd "$(dirname "$0")/.."
out=$(realpath -m "${OUT:-dist}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

fail() {
    echo "slurm-miso: $1" >&2
    exit 1
}

PYTHON=$(command -v "${PYTHON:-python3}") || fail "there is no Python 3.11 or later. Name one with PYTHON=."
PYTHON=$(realpath "$PYTHON")
case $PYTHON in
    /usr/bin/*) ;;
    *) fail "$PYTHON is not the system's Python, so other machines may lack it. Name one in /usr/bin with PYTHON=." ;;
esac
SLURM_INCLUDE=${SLURM_INCLUDE:-$(dirname "$(realpath "$(command -v sbatch || echo /usr/bin/sbatch)")")/../include}
[ -e "$SLURM_INCLUDE/slurm/spank.h" ] ||
    fail "there is no $SLURM_INCLUDE/slurm/spank.h. Install Slurm's headers, or name their folder with SLURM_INCLUDE=."
export PYTHON SLURM_INCLUDE

number=$(printf '#include <slurm/slurm.h>\nSLURM_VERSION_NUMBER\n' | gcc -E -P -I"$SLURM_INCLUDE" - | tail -n 1)
slurm=$(printf 'slurm%02d%02d' $((number >> 16)) $((number >> 8 & 255)))
version=$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
release=${RELEASE:-$(TZ=UTC git log -1 --format=%cd --date=format-local:%Y%m%d%H%M 2>/dev/null || echo 1)}.$slurm

build_deb() {
    root=$work/root architecture=$(dpkg --print-architecture)
    packaging/stage.sh "$root" /usr/lib "/usr/lib/$(gcc -print-multiarch)/slurm"
    install -Dm 644 LICENSE "$root/usr/share/doc/slurm-miso/copyright"
    install -m 644 README.md CHANGELOG.md "$root/usr/share/doc/slurm-miso/"
    install -Dm 755 packaging/before-removal.sh "$root/DEBIAN/prerm"
    sed -e "s/@VERSION@/$version-$release/; s/@ARCHITECTURE@/$architecture/; s/@PYTHON@/${PYTHON##*/}/" \
        -e "s/@SIZE@/$(du -sk "$root" | cut -f1)/" packaging/control >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$out/slurm-miso_$version-${release}_$architecture.deb"
}

build_rpm() {
    tar -czf "$work/slurm-miso-$version.tar.gz" --exclude=__pycache__ --transform "s,^,slurm-miso-$version/," \
        slurm_miso etc prolog_epilog wrappers packaging pyproject.toml LICENSE README.md CHANGELOG.md
    cp packaging/before-removal.sh "$work"
    # Many sites build Slurm from source, so its headers and gcc are not looked for in RPM's database.
    rpmbuild -bb --quiet --nodeps --define "_topdir $work" --define "_sourcedir $work" --define "_rpmdir $work/built" \
        --define "miso_version $version" --define "miso_release $release" --define "miso_python ${PYTHON##*/}" \
        packaging/slurm-miso.spec
    cp -v "$work"/built/*/*.rpm "$out"
}

case ${1:-} in
    deb) build_deb ;;
    rpm) build_rpm ;;
    *) fail "say which package to build: deb or rpm." ;;
esac
