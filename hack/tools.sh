#!/usr/bin/env bash
# Makes the programs that a lab needs available in target/tools/bin. Each is taken from PATH if it is
# there, else from the system's packages, else from conda-forge through micromamba.
#
#   tools.sh [lab] [test] [chart] [cluster] [vm]
set -euo pipefail

tools=$(cd "$(dirname "$0")/.." && pwd)/target/tools
PATH=$tools/bin:$PATH:/usr/sbin:/sbin
mkdir -p "$tools/bin"

# program:Debian package:conda-forge package
lab=(
    cc:build-essential: etcd:etcd-server:etcd docker-registry:docker-registry: ostree:ostree: openssl:openssl:
    setpriv:util-linux: systemctl:systemd: systemd-tmpfiles:systemd: static-busybox:busybox-static: netavark:netavark:
    kube-apiserver::kubernetes-server kube-controller-manager::kubernetes-server kube-scheduler::kubernetes-server
    kubectl::kubernetes-client oc::openshift-cli crane::crane buildah::buildah
    prometheus:prometheus:prometheus curl:curl:curl
)
chart=(helm::kubernetes-helm)
test=(
    shellcheck:shellcheck:shellcheck htpasswd:apache2-utils: skopeo:skopeo: cosign::cosign promtool:prometheus:
    ignition-validate:ignition: tinyproxy:tinyproxy-bin: rpmbuild:rpm: dpkg-query:dpkg:
    # One of its libraries does not load on Python 3.15.
    pyspdxtools::spdx-tools pyspdxtools::python=3.13
)
cluster=(
    containerd:containerd: runc:runc: ip:iproute2: nft:nftables: mmdebstrap:mmdebstrap: rpmbuild:rpm: createrepo_c:createrepo-c:
    cni:containernetworking-plugins: kubelet::kubernetes-node
)
vm=(qemu-system-x86_64:qemu-system-x86: cpio:cpio: xz:xz-utils: mkfs.ext4:e2fsprogs: htpasswd:apache2-utils: skopeo:skopeo:)

has() {
    case $1 in
    static-busybox) command -v busybox >/dev/null && ! ldd "$(command -v busybox)" >/dev/null 2>&1 ;;
    netavark) [ -x /usr/lib/podman/netavark ] || [ -x /usr/libexec/podman/netavark ] ;;
    cni) [ -x /usr/lib/cni/bridge ] ;;
    # Older ones lack the registry cache and the overlay storage that builds use.
    buildah) [ "$(buildah --version 2>/dev/null | sed -n 's/^buildah version 1\.\([0-9]*\).*/\1/p')" -ge 33 ] 2>/dev/null ;;
    *) command -v "$1" >/dev/null ;;
    esac
}

wanted=()
for group in "${@:-lab}"; do
    case $group in
    lab) wanted+=("${lab[@]}") ;;
    test) wanted+=("${test[@]}" "${chart[@]}") ;;
    chart) wanted+=("${chart[@]}") ;;
    cluster) wanted+=("${cluster[@]}") ;;
    vm) wanted+=("${lab[@]}" "${cluster[@]}" "${vm[@]}") ;;
    *) echo "tools.sh: $group is not lab, test, chart, cluster or vm" >&2 && exit 2 ;;
    esac
done

# Prints field N of each entry whose program is missing.
missing() {
    for entry in "${wanted[@]}"; do
        has "${entry%%:*}" || cut -d: -f"$1" <<<"$entry"
    done | sed '/^$/d' | sort -u
}

mapfile -t packages < <(missing 2)
if [ ${#packages[@]} -gt 0 ] && command -v apt-get >/dev/null; then
    echo "Installing ${packages[*]}" >&2
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
    # A source that is out of reach matters only if the install then fails.
    "${as_root[@]}" apt-get update -qq >/dev/null 2>&1 || true
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${packages[@]}" >/dev/null
fi

mapfile -t packages < <(missing 3)
if [ ${#packages[@]} -gt 0 ] && command -v micromamba >/dev/null; then
    echo "Installing ${packages[*]}" >&2
    [ -d "$tools/conda" ] && verb=install || verb=create
    micromamba "$verb" --quiet --yes --prefix "$tools/conda" --channel conda-forge "${packages[@]}" >/dev/null
    for program in $(missing 1); do
        [ ! -x "$tools/conda/bin/$program" ] || ln -sf "../conda/bin/$program" "$tools/bin/$program"
    done
    hash -r
fi

mapfile -t programs < <(missing 1)
if [ ${#programs[@]} -gt 0 ]; then
    echo "tools.sh: these are missing: ${programs[*]}. Put them on PATH, or install micromamba and run this again." >&2
    exit 1
fi
command -v cargo >/dev/null || { echo "tools.sh: install Rust 1.95 or later, with rustup" >&2 && exit 1; }
