#!/usr/bin/env bash
# Builds the release binary for one architecture, as target/dist/ARCH/laminate.
#
#   release.sh [amd64 | arm64 | ppc64le | s390x]
#
# It is linked statically, since each daemon copies itself to its host, whatever C library that has.
set -euo pipefail
cd "$(dirname "$0")/.."

own=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
architecture=${1:-$own}
machine=$(sed 's/amd64/x86_64/; s/arm64/aarch64/; s/ppc64le/powerpc64le/' <<<"$architecture")
target=$machine-unknown-linux-gnu
flags='-C target-feature=+crt-static'
[ "$architecture" = "$own" ] || flags+=" -C linker=$machine-linux-gnu-gcc"

RUSTFLAGS=$flags cargo build --locked --release --target "$target"
install -D "target/$target/release/laminate" "target/dist/$architecture/laminate"
[ "$architecture" != "$own" ] || ln -sf "$architecture/laminate" target/dist/laminate
