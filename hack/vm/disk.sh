#!/usr/bin/env bash
# Makes the guest's tree into a base image, and installs it on a disk with the guest's own tools.
#
#   disk.sh OUT    reads OUT/root; writes the OCI layout OUT/image, and the disk OUT/root.img
#
# ostree freezes the file system that it deploys to, so the sysroot is a tmpfs that only this script sees.
set -euo pipefail

if [ $$ != 1 ]; then
  exec unshare --mount --pid --fork --kill-child --net "$0" "$@"
fi

here=$(cd "$(dirname "$0")" && pwd)
out=$1
installer=$out/installer
sysroot=$installer/target

# Where the lab pushes the image.
base=10.77.0.1:5000/os:base
arguments=(root=LABEL=root rw console=ttyS0 quiet panic=5 security=selinux)
# These spare the emulator work. It can reuse what it has translated only while code stays at one address.
arguments+=(mitigations=off init_on_alloc=0 cryptomgr.notests nokaslr norandmaps)

inside() {
  chroot "$installer" env -i PATH=/usr/sbin:/usr/bin "$@"
}

make_image() {
  local buildah=(buildah --root "$installer/storage" --runroot "$installer/storage-run" --storage-driver vfs)
  local container
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" "$out/root" /
  "${buildah[@]}" config --label containers.bootc=1 --label ostree.bootable=true \
    --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "$container"
  "${buildah[@]}" commit --quiet --disable-compression=false "$container" "oci:$out/image" >/dev/null
}

make_installer() {
  cp -a "$out/root/." "$installer"
  cp -a "$out/image" "$installer/image"
  mkdir -p "$installer"/{proc,sys,target,var/tmp}
  mount -t proc proc "$installer/proc"
  mount --rbind /dev "$installer/dev"
}

make_sysroot() {
  inside ostree admin init-fs --modern /target
  inside ostree config --repo=/target/ostree/repo set sysroot.bootloader syslinux
  inside ostree admin os-init --sysroot=/target lab

  # GRUB takes its menu from this file, which ostree rewrites and does not make. Without a timeout there is no menu.
  mkdir "$sysroot"/boot/{grub2,loader.0,syslinux}
  echo 'TIMEOUT 10' >"$sysroot/boot/loader.0/syslinux.cfg"
  ln -s loader.0 "$sysroot/boot/loader"
  ln -s ../loader/syslinux.cfg "$sysroot/boot/syslinux/syslinux.cfg"
  cp "$here"/{grub.cfg,custom.cfg} "$sysroot/boot/grub2"
}

deploy_commit() {
  cp -a "$out/root" "$installer/tree"
  mv "$installer/tree/etc" "$installer/tree/usr/etc"
  inside ostree commit --repo=/target/ostree/repo --branch=lab/stable --selinux-policy=/ /tree
  inside ostree admin deploy --sysroot=/target --os=lab "${arguments[@]/#/--karg-append=}" lab/stable
}

# The arguments are the command that handles container images.
deploy_image() {
  inside "$@" image deploy --sysroot=/target --stateroot=lab "${arguments[@]/#/--karg=}" \
    --imgref=ostree-unverified-image:oci:/image --target-imgref="ostree-unverified-registry:$base"
}

fill_var() {
  local var=$sysroot/ostree/deploy/lab/var
  # The kubelet lies outside the image, as k3s does, so that no import has to read it.
  install -D "$(command -v kubelet)" "$var/usrlocal/bin/kubelet"
  # Without this, the first boot's journal is lost.
  mkdir -p "$var/log/journal"
}

# Labels DIRECTORY of the installer as if ROOT were /.
label() {
  local policy=("$installer"/etc/selinux/default/policy/policy.*)
  inside setfiles -F -m -c "${policy[0]#"$installer"}" -r "$1" \
    /etc/selinux/default/contexts/files/file_contexts "$2"
}

label_what_no_commit_holds() {
  local deployment
  deployment=$(inside ostree admin --sysroot=/target --print-current-dir)
  label "$deployment" "$deployment/etc"
  label /target/ostree/deploy/lab /target/ostree/deploy/lab/var
  label /target /target/boot
}

mkdir -p "$installer"
mount -t tmpfs -o mode=755 installer "$installer"
make_image
make_installer
make_sysroot
if [ -x "$installer/usr/bin/rpm-ostree" ]; then
  deploy_image ostree container
elif [ -x "$installer/usr/bin/bootc" ]; then
  deploy_image bootc internals ostree-container
else
  deploy_commit
fi
fill_var
label_what_no_commit_holds
mkfs.ext4 -q -L root -E lazy_itable_init=0 -d "$sysroot" "$out/root.img" 8G
