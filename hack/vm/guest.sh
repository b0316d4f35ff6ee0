#!/usr/bin/env bash
# Makes the guest for a set of host tools, unless it is up to date, and prints its directory.
#
#   guest.sh [TOOLS]
#
# TOOLS/usr is laid over the guest, and TOOLS/packages lists the Debian packages that it needs.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
tools=${1:+$(realpath "$1")}
out=$(realpath --canonicalize-missing "$here/../../target/vm/$(basename "${tools:-ostree}")")

# Prints one hash of the files at or beneath the given paths.
fingerprint() {
  find -H "$@" -type f -print0 | sort --zero-terminated | xargs --null sha256sum | sha256sum
}

is_current() {
  [ -f "$out/$1.stamp" ] && [ "$(cat "$out/$1.stamp")" = "$2" ]
}

mkdir -p "$out"

packages=$(fingerprint "$here/packages.sh" ${tools:+"$tools/packages"})
if ! is_current packages "$packages"; then
  echo "Fetching the guest's packages" >&2
  rm -rf "$out"/{packages,packages.stamp,disk.stamp}
  "$here/packages.sh" "$out/packages" "$tools" >&2
  echo "$packages" >"$out/packages.stamp"
fi

disk=$(fingerprint "$here" "$(command -v kubelet)" ${tools:+"$tools"})
if ! is_current disk "$disk"; then
  echo "Assembling the guest" >&2
  rm -rf "$out"/{root,image,root.img,grub.img,disk.stamp}
  "$here/root.sh" "$out" "$tools" >&2
  "$here/disk.sh" "$out" >&2
  echo "$disk" >"$out/disk.stamp"
fi

echo "$out"
