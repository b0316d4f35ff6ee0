#!/bin/sh
# Changes /boot, which CoreOS mounts read-only. Run it in a mount namespace of its own.
# Usage: edit-boot.sh install SOURCE TARGET | remove TARGET | grub2-editenv ARGUMENT...
set -eu

# Where /boot is no mount of its own, it is writable already.
mount -o remount,rw /boot 2>/dev/null || true

case $1 in
install)
    cp "$2" "$3.new"
    sync "$3.new"
    mv "$3.new" "$3"
    sync "${3%/*}"
    ;;
remove)
    rm -f "$2"
    sync "${2%/*}"
    ;;
*) "$@" ;;
esac
