#!/usr/bin/env bash
# Installs the guest's Debian packages in a new directory, and leaves the kernel's package in its /boot.
#
#   packages.sh DIRECTORY [TOOLS]    TOOLS/packages lists further packages
set -euo pipefail

directory=$1
tools=${2:-}

packages=(
  systemd systemd-sysv udev dbus kmod mount passwd busybox ca-certificates
  ostree ostree-boot bubblewrap grub-pc-bin
  containerd runc containernetworking-plugins
  selinux-policy-default selinux-utils policycoreutils
  auditd chrony openssh-server procps sudo
)
if [ -n "$tools" ]; then
  mapfile -t -O ${#packages[@]} packages <"$tools/packages"
  # rpm-ostree runs these to layer a package.
  if [ -e "$tools/usr/bin/rpm-ostree" ]; then
    packages+=(rpm fuse3)
  fi
fi

# The kernel is not installed, as that would bring an initramfs generator along.
# shellcheck disable=SC2016 # mmdebstrap expands the hook.
mmdebstrap --quiet --mode=root --variant=essential --include="${packages[*]}" \
  --dpkgopt=force-unsafe-io \
  --dpkgopt='path-exclude=/usr/share/doc/*' \
  --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt='path-exclude=/usr/share/man/*' \
  --customize-hook='export APT_CONFIG=$MMDEBSTRAP_APT_CONFIG && cd "$1/boot" &&
    apt-get -qq -o APT::Sandbox::User=root download \
      "$(apt-cache depends linux-image-cloud-amd64 | sed -n "s/^ *Depends: //p")"' \
  trixie "$directory" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
