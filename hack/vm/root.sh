#!/usr/bin/env bash
# Assembles the guest's file tree from Debian packages, shaped like CoreOS.
#
#   root.sh OUT [TOOLS]    writes OUT/root, and the bootloader's disk OUT/grub.img
#
# The file TOOLS/packages, if there is one, lists Debian packages to add.
#
# Every file costs time under software emulation, so whatever a node can boot without is left out.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
out=$(realpath --canonicalize-missing "$1")
root=$out/root

packages=(systemd systemd-sysv udev dbus kmod mount ostree ostree-boot passwd busybox grub-pc-bin)
tools=${2:-}
if [ -f "$tools/packages" ]; then mapfile -t -O ${#packages[@]} packages <"$tools/packages"; fi
modules=(virtio_pci virtio_blk virtio_net virtio_console overlay)

install_packages() {
  # The kernel is only unpacked, as installing it would bring an initramfs generator along.
  # shellcheck disable=SC2016 # mmdebstrap expands the hook.
  mmdebstrap --quiet --mode=root --variant=essential --include="${packages[*]}" \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --customize-hook='export APT_CONFIG=$MMDEBSTRAP_APT_CONFIG && cd "$1/boot" &&
      apt-get -qq download "$(apt-cache depends linux-image-cloud-amd64 | sed -n "s/^ *Depends: //p")"' \
    trixie "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
}

install_kernel() {
  local unpacked=$root/tmp/kernel
  dpkg-deb --extract "$root"/boot/linux-image-*.deb "$unpacked"
  version=$(basename "$unpacked"/usr/lib/modules/*)
  ln -s usr/lib "$unpacked/lib"
  chroot "$root" depmod --basedir /tmp/kernel "$version"

  local from=$unpacked/usr/lib/modules/$version to=$root/usr/lib/modules/$version
  mkdir -p "$to"
  chroot "$root" modprobe --dirname /tmp/kernel --set-version "$version" --show-depends --all "${modules[@]}" |
    awk '$1 == "insmod" { print $2 }' | sort -u |
    while read -r module; do xz --decompress --stdout "$root$module" >"$to/$(basename "$module" .xz)"; done
  cp "$from"/modules.{builtin,builtin.modinfo,order} "$to"
  cp "$unpacked/boot/vmlinuz-$version" "$to/vmlinuz"
  chroot "$root" depmod "$version"
}

make_initramfs() {
  local tree=$out/initramfs programs=(/usr/bin/busybox /usr/lib/ostree/ostree-prepare-root) file
  mkdir -p "$tree"/{dev,proc,run,sys,sysroot,usr/lib64}
  ln -s usr/{bin,lib,lib64} "$tree"
  for file in "${programs[@]}" $(chroot "$root" ldd "${programs[@]}" | grep -o '/lib[^ ]*\.so[^ ]*' | sort -u); do
    install -D "$root$file" "$tree$file"
  done
  (cd "$root" && cp --parents usr/lib/ostree/prepare-root.conf "usr/lib/modules/$version"/{*.ko,modules.dep} "$tree")
  install "$here/init" "$tree/init"
  (cd "$tree" && find . | cpio --quiet --create --format=newc) >"$root/usr/lib/modules/$version/initramfs.img"
  rm -r "$tree"
}

# GRUB has a disk to itself, because putting it on the root disk would need a loop device.
make_bootloader() {
  cp "$here/grub.cfg" "$root/tmp"
  chroot "$root" grub-mkimage --format=i386-pc --prefix=/ --config=/tmp/grub.cfg --output=/tmp/core.img \
    biosdisk ext2 search normal syslinuxcfg linux linux16 test
  cat "$root/usr/lib/grub/i386-pc/boot.img" "$root/tmp/core.img" >"$out/grub.img"
  truncate --size=1M "$out/grub.img"
}

configure() {
  cp -r "$here/overlay/." "$root"
  chroot "$root" useradd --uid 1000 --home-dir /var/home/core --no-create-home --shell /bin/bash core
  systemctl --quiet --root="$root" enable systemd-networkd.service kubelet.service lab-shell.socket
  systemctl --quiet --root="$root" mask getty.target systemd-firstboot.service ldconfig.service \
    systemd-journal-catalog-update.service
  rm -rf "$root"/etc/systemd/system/timers.target.wants
  # What the packages' installer copied from this machine.
  echo '10.0.2.2 localhost' >"$root/etc/hosts"
  echo guest >"$root/etc/hostname"
  echo 'nameserver 10.0.2.3' >"$root/etc/resolv.conf"
}

trim() {
  (cd "$root" && rm -rf etc/{apt,dpkg,grub.d} usr/{bin,sbin}/grub-* usr/bin/perl* \
    usr/lib/{grub,udev/hwdb.d,udev/hwdb.bin,systemd/catalog} usr/lib/*/{gconv,perl-base} \
    usr/share/{bash-completion,doc,grub,info,lintian,locale,man,perl5,zoneinfo,zsh})
}

link_into_var() {
  (
    cd "$root"
    rm -rf ./{boot,dev,home,media,mnt,opt,root,run,srv,tmp,usr/local,var}
    mkdir boot dev run sysroot var
    mkdir --mode=1777 tmp
    ln -s var/{home,mnt,opt,srv} sysroot/ostree .
    ln -s var/roothome root
    ln -s ../var/usrlocal usr/local
  )
}

mkdir -p "$out"
install_packages
configure
install_kernel
make_initramfs
make_bootloader
trim
link_into_var
