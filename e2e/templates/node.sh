#!/usr/bin/env bash
# Runs containerd and a kubelet in namespaces of their own, until this process group is killed.
# Usage: node.sh DIR, in the node's network namespace. DIR holds the node's settings and sysroot.
set -euo pipefail
dir=$1

if [ $$ != 1 ]; then
    # The kubelet sees only a cgroup subtree that was made for it. The janitor removes it.
    grep -E ' cgroup2? ' /proc/mounts >"$dir/hierarchies"
    while read -r _ point _; do
        own=$(dirname "$(grep -lx $$ "$point/cgroup.procs" || find "$point" -name cgroup.procs -exec grep -lx $$ {} + | head -n 1)")
        group=$own/$(basename "$(dirname "$(dirname "$dir")")")-$(basename "$dir")
        mkdir -p "$group" && echo "$group" >>"$dir/../../cgroups"
        if [ -e "$own/cpuset.mems" ]; then
            cat "$own/cpuset.cpus" >"$group/cpuset.cpus" && cat "$own/cpuset.mems" >"$group/cpuset.mems"
        fi
        echo $$ >"$group/cgroup.procs"
    done <"$dir/hierarchies"
    exec unshare --mount --pid --fork --kill-child --mount-proc --uts --ipc --cgroup "$0" "$dir"
fi

hostname "$(basename "$dir")"
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r _ point kind options _; do
    mkdir -p "$point" && mount -t "$kind" -o "$options" cgroup "$point"
done <"$dir/hierarchies"

mkdir -p "$dir"/{lib,log,masks,sbin,sbin-work}
mount -t tmpfs tmpfs /run
mount --bind "$dir/lib" /var/lib
mount --bind "$dir/log" /var/log
ln -sfn "$dir/root/var/lib/laminate" /var/lib/laminate
# The daemon's `ostree` and `systemctl` are found here first, so the real ones never meet this machine's root.
mount -t overlay -o "lowerdir=/usr/sbin,upperdir=$dir/sbin,workdir=$dir/sbin-work" overlay /usr/sbin
[ -x /usr/sbin/ostree ] && [ -x /usr/sbin/systemctl ]

# A kubelet would set these for the whole machine.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    mask=$dir/masks/$(basename "${setting%=*}")
    echo "${setting#*=}" >"$mask" && mount --bind "$mask" "/proc/sys/${setting%=*}"
done
mount --bind "$dir/root/proc/sys/kernel/random/boot_id" /proc/sys/kernel/random/boot_id
mount --make-rshared /

containerd --config "$dir/containerd.toml" &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
kubelet --config "$dir/kubelet.json" --kubeconfig "$dir/kubeconfig" --node-ip "$(cat "$dir/address")" &
wait
