#!/usr/bin/env bash
# Runs every fuzz target for SECONDS, side by side. It needs only stable Rust, as it uses no sanitizer.
#
#   fuzz.sh SECONDS
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=$1

# The workspace's versions, and its target directory: only laminate itself is instrumented and built again.
cp Cargo.lock fuzz/
coverage=(-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares -Copt-level=1 -Cdebug-assertions=on)
wrapper=$PWD/target/fuzz-rustc
mkdir -p target
# shellcheck disable=SC2016 # The wrapper expands these.
printf '#!/bin/sh\n[ "${CARGO_CRATE_NAME:-}" != laminate ] || set -- "$@" %s\nexec "$@"\n' "${coverage[*]}" >"$wrapper"
chmod +x "$wrapper"
RUSTC_WRAPPER=$wrapper cargo build --manifest-path fuzz/Cargo.toml --target-dir target

mkdir -p fuzz/corpus/{machine_configs,butane,unit_file,layer_facts,rpm_header,dpkg_status} fuzz/artifacts
cp ../shared/corpus/machineconfigs/* fuzz/corpus/machine_configs 2>/dev/null || true
cp fuzz/seeds/*.bu ../shared/corpus/butane/*.{bu,ign} fuzz/corpus/butane 2>/dev/null || true
printf 'a@.service\n[Install]\nWantedBy=b-%%i.target \\\n c.target\nAlias=d@.service\nAlso=e.timer\nDefaultInstance=f\n' >fuzz/corpus/unit_file/seed
tar --create --file fuzz/corpus/layer_facts/seed -C e2e/base etc
printf 'Package: a\nStatus: install ok installed\nVersion: %s\nSource: b (1)\n\n' 1:2~a-3 1:2+b1 >fuzz/corpus/dpkg_status/seed
# Three entries, for the name, the version and the release, and then their 9 bytes of text.
printf '\0\0\0\3\0\0\0\11\0\0\3\350\0\0\0\6\0\0\0\0\0\0\0\1\0\0\3\351\0\0\0\6\0\0\0\2\0\0\0\1\0\0\3\352\0\0\0\6\0\0\0\7\0\0\0\1a\0%s\0b\0' \
    '1~a2' '1^b3' >fuzz/corpus/rpm_header/seed

jobs=()
for source in fuzz/targets/*.rs; do
    name=$(basename "$source" .rs)
    mkdir -p "fuzz/corpus/$name"
    "target/debug/$name" "fuzz/corpus/$name" -max_total_time="$seconds" -max_len=12000 -artifact_prefix="fuzz/artifacts/$name-" \
        2>"fuzz/artifacts/$name.log" &
    jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
tail -n 1 fuzz/artifacts/*.log
exit "$status"
