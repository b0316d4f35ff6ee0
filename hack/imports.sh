#!/usr/bin/env bash
# Holds the direction of imports. A module may use only those that src/lib.rs lists in a later
# paragraph, and from `plan` down none may use async, the network or the clock.
set -euo pipefail
cd "$(dirname "$0")/.."

impure='\basync\b|\.await\b|\b(tokio|reqwest|hyper|futures)::|kube::(Api|Client)\b|Tcp(Stream|Listener)|std::thread'
impure+='|(Timestamp|Instant|SystemTime|Zoned)::now\b'

status=0
complain() {
    echo "imports.sh: $1" >&2
    status=1
}

# One line for each paragraph of `mod` lines, from the top layer down.
mapfile -t layers < <(sed '/^#\[cfg/,$d' src/lib.rs | awk -v RS= '{
    for (word = 1; word < NF; word++) if ($word == "mod") printf "%s ", $(word + 1)
    print ""
}' | tr -d ';' | sed '/^$/d')

above=()
is_pure=false
for layer in "${layers[@]}"; do
    read -ra modules <<<"$layer"
    above+=("${modules[@]}")

    for module in "${modules[@]}"; do
        for other in "${above[@]}"; do
            if [ "$other" != "$module" ] && grep -rnE "crate::$other\b" "src/$module"; then
                complain "$module may not use $other"
            fi
        done

        [ "$module" != plan ] || is_pure=true
        if $is_pure && grep -rnE --include='*.rs' "^[^/]*($impure)" "src/$module"; then
            complain "$module may not use async, the network or the clock"
        fi
    done
done

# Either form would hide a module's name from the search above.
if grep -rnE 'use crate::(\{|\*)' src; then
    complain "write one use line for each module"
fi

$is_pure || complain "src/lib.rs does not list plan"
exit "$status"
