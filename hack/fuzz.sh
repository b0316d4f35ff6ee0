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

mkdir -p fuzz/corpus/{machine_configs,butane,unit_file,layer_facts} fuzz/artifacts
cp ../shared/corpus/machineconfigs/* fuzz/corpus/machine_configs 2>/dev/null || true
cp fuzz/seeds/*.bu ../shared/corpus/butane/*.{bu,ign} fuzz/corpus/butane 2>/dev/null || true
printf 'a@.service\n[Install]\nWantedBy=b-%%i.target \\\n c.target\nAlias=d@.service\nAlso=e.timer\nDefaultInstance=f\n' >fuzz/corpus/unit_file/seed
tar --create --file fuzz/corpus/layer_facts/seed -C e2e/base etc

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
