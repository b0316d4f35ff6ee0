#!/usr/bin/env bash
# Prints what a restore must bring back on the guest. A pending deployment counts as the host's own.
set -euo pipefail

deployment=$(ostree admin --print-current-dir)

echo '# The commit, or that beneath the layered packages'
commit=$(basename "${deployment%.*}")
if grep -q '^\[packages\]' "$deployment.origin"; then
    commit=$(ostree rev-parse "$commit^")
fi
if grep -q '^container-image-reference=' "$deployment.origin"; then
    # An image that is imported again has the same tree, but its commit may have other metadata.
    ostree show --print-metadata-key=ostree.manifest-digest "$commit"
    ostree ls --dironly --checksum "$commit" /
else
    echo "$commit"
fi

echo '# The origin'
grep . "$deployment.origin" | sort

echo '# The kernel arguments'
tr ' ' '\n' </proc/cmdline | grep -v -e '^ostree=' -e '^BOOT_IMAGE='

echo '# The bootloader'
ls /boot/grub2
cat /boot/grub2/custom.cfg 2>/dev/null || true

echo '# The files'
find /etc /var/home /var/opt /var/usrlocal | sort
sha256sum /etc/ssl/certs/ca-certificates.crt
