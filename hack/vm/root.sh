#!/usr/bin/env bash
# Shapes Debian's packages into the guest's file tree, laid out like CoreOS.
#
#   root.sh OUT [TOOLS]    reads OUT/packages; writes OUT/root, and the bootloader's disk OUT/grub.img
#
# Every file costs time under software emulation, so whatever a node can boot without is left out.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
out=$1
tools=${2:-}
root=$out/root

modules=(virtio_pci virtio_blk virtio_net overlay veth bridge)
# Nothing loads these but the step `rules`.
modules+=(br_netfilter dummy nbd)

add_tools() {
  cp -a --remove-destination "$tools/usr" "$root"
  chroot "$root" systemd-sysusers 2>/dev/null
}

configure() {
  cp -r "$here/overlay/." "$root"
  chroot "$root" useradd --uid 1000 --home-dir /var/home/core --no-create-home --shell /bin/bash core
  systemctl --quiet --root="$root" enable systemd-networkd.service containerd.service kubelet.service lab-shell.socket
  systemctl --quiet --root="$root" mask getty.target systemd-firstboot.service ldconfig.service \
    systemd-journal-catalog-update.service selinux-autorelabel-mark.service systemd-hwdb-update.service \
    modprobe@.service systemd-pstore.service systemd-binfmt.service systemd-network-generator.service
  rm -rf "$root"/etc/systemd/system/timers.target.wants

  # Only the step `rules` needs these, and starts them. The lab has no time server.
  systemctl --quiet --root="$root" disable auditd.service audit-rules.service chrony.service ssh.service
  sed -i '/^pool /d' "$root/etc/chrony/chrony.conf"

  # What the packages' installer copied from this machine.
  echo '127.0.0.1 localhost' >"$root/etc/hosts"
  echo guest >"$root/etc/hostname"
  echo '# The lab has no name server.' >"$root/etc/resolv.conf"
}

# update-ca-certificates starts several programs for each certificate.
keep_one_authority() {
  echo mozilla/ISRG_Root_X1.crt >"$root/etc/ca-certificates.conf"
  find "$root/usr/share/ca-certificates" -type f ! -name ISRG_Root_X1.crt -delete
  chroot "$root" update-ca-certificates --fresh >/dev/null
}

build_policy() {
  cp "$here/selinux/lab.cil" "$root/tmp"
  chroot "$root" semodule --noreload --install /tmp/lab.cil
  cat "$here/selinux/equivalences" >>"$root/etc/selinux/default/contexts/files/file_contexts.subs_dist"
  install "$here/selinux/semodule" "$root/usr/sbin/semodule"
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
  chroot "$root" grub-mkimage --format=i386-pc --prefix='(hd1)/boot/grub2' --output=/tmp/core.img \
    biosdisk ext2 normal configfile syslinuxcfg linux linux16 loadenv test echo serial terminal
  cat "$root/usr/lib/grub/i386-pc/boot.img" "$root/tmp/core.img" >"$out/grub.img"
  truncate --size=1M "$out/grub.img"
}

trim() {
  (
    cd "$root"
    rm -rf etc/{apt,dpkg,grub.d,init.d} usr/{bin,sbin}/grub-* usr/bin/{perl*,ctr,containerd-{stress,shim,shim-runc-v1}}
    rm -rf usr/lib/{grub,udev/hwdb.d,udev/hwdb.bin,systemd/catalog} usr/lib/*/{gconv,perl-base}
    rm -rf usr/share/{bash-completion,doc,grub,info,lintian,locale,man,perl5,selinux,zoneinfo,zsh}
    find usr/lib/cni -type f ! -name bridge ! -name host-local ! -name loopback -delete
  )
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

cp -a "$out/packages" "$root"
if [ -n "$tools" ]; then
  add_tools
fi
configure
keep_one_authority
build_policy
install_kernel
make_initramfs
make_bootloader
trim
link_into_var
