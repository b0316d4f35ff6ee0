#!/bin/sh
# Waits for its standard input to close, which happens however its parent ends. Then ends the
# process groups named in DIR/groups, undoes what they mounted, and removes DIR.
# Usage: janitor.sh DIR
set -u
dir=${1:?}
trap '' HUP INT TERM
cat >/dev/null

for entry in "$dir"/groups/*; do
    [ -e "$entry" ] && kill -s KILL -- "-${entry##*/}"
done

# A dying process can hold a cgroup or write a file for a moment longer.
retry() {
    for _ in $(seq 100); do
        "$@" && return
        sleep 0.1
    done
}

remove_cgroup() {
    [ ! -d "$1" ] || find "$1" -depth -type d -exec rmdir {} +
}

remove_files() {
    awk -v dir="$dir/" 'index($2, dir) == 1 { print $2 }' /proc/mounts | sort -r | xargs -r umount --lazy
    # ostree makes its deployments immutable.
    rm -rf --one-file-system "$dir" || { chattr -R -f -i "$dir"; false; }
}

if [ -f "$dir/cgroups" ]; then
    while read -r cgroup; do retry remove_cgroup "$cgroup"; done <"$dir/cgroups"
fi
if [ -n "${LAB_KEEP_LOGS:-}" ]; then
    mkdir -p "$LAB_KEEP_LOGS" && cp -R "$dir/logs" "$LAB_KEEP_LOGS/${dir##*/}"
fi
retry remove_files
