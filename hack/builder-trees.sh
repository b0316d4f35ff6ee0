#!/usr/bin/env bash
# Makes, from this machine's and Debian's packages, what `make e2e-cluster` builds with:
#
#   OUT/builder.tar   a layer with buildah
#   OUT/dnf.tar       a layer with dnf and rpm
#   OUT/repository    a package repository with one RPM
set -euo pipefail
mkdir -p "$1"
out=$(cd "$1" && pwd)
pack() { tar --create --file "$out/$1.tar" -C "$out/$1" . && rm -r "${out:?}/$1"; }

rm -rf "$out"/{builder,dnf,rpm,repository}
mkdir -p "$out"/builder/usr/{bin,lib/podman,lib64} "$out/repository"
buildah=$(readlink -f "$(command -v buildah)")
netavark=$(find /usr/lib/podman /usr/libexec/podman -name netavark 2>/dev/null | head -n 1 || true)
cp "$buildah" "$out/builder/usr/bin/buildah"
cp "$netavark" "$out/builder/usr/lib/podman"
ldd "$buildah" "$netavark" | grep -o '/[^ :]*\.so[^ :]*' | sort -u | xargs cp --dereference --remove-destination -t "$out/builder/usr/lib"
ln -s usr/lib "$out/builder/lib64"
pack builder

mmdebstrap --quiet --mode=root --variant=extract --include=dnf,rpm trixie "$out/dnf" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
(
    cd "$out/dnf"
    find . -mindepth 1 -maxdepth 1 ! -name usr -exec rm -rf {} +
    rm -rf usr/local usr/share/{doc,info,locale,man,zoneinfo} usr/lib/*/gconv usr/lib/systemd usr/lib/tmpfiles.d
    ln -s usr/lib64 lib64
    mkdir -p etc/dnf/vars etc/rpm
    echo 1 >etc/dnf/vars/releasever
    echo '%_dbpath /usr/share/rpm' >etc/rpm/macros
)
pack dnf

rpmbuild --quiet -bb --define "_topdir $out/rpm" --define "_rpmdir $out/repository" "$(dirname "$0")/../e2e/templates/greeting.spec"
createrepo_c --quiet "$out/repository"
