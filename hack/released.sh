#!/usr/bin/env bash
# Prints the path of the released binary, which `make e2e-upgrade` upgrades from. Builds it if it is missing.
#
#   released.sh source DIR    only puts its source in DIR
set -euo pipefail
cd "$(dirname "$0")/.."

commit=041488a
dir=$PWD/target/released/$commit

unpack_source() {
    if ! git cat-file -e "$commit^{commit}"; then
        echo "this clone lacks commit $commit; run \`git fetch --unshallow\`, or set RELEASED_BIN" >&2
        exit 1
    fi

    mkdir -p "$1"
    git archive "$commit" | tar -x -C "$1"
}

if [ "${1:-}" = source ]; then
    unpack_source "$2"
    exit
fi

if [ ! -x "$dir/laminate" ]; then
    rm -rf "$dir/source"
    unpack_source "$dir/source"

    # In a target directory of its own, so that it does not replace the binary under test.
    cargo build --locked --manifest-path "$dir/source/Cargo.toml" --target-dir "$dir/build" --bin laminate >&2
    mv "$dir/build/debug/laminate" "$dir/laminate"
    rm -rf "$dir/source" "$dir/build"
fi
echo "$dir/laminate"
