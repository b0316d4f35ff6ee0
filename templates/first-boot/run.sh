#!/bin/sh
# Takes laminate out of its own image, and has it move this machine to the pool's.
# The kubelet starts only when this script ends.
#
# The file `environment` sets LAMINATE_IMAGE and POOL_IMAGE. The others here may be absent.
set -eu

directory=/var/lib/laminate-first-boot
needs_reboot=10
longest_pause=300

download() {
    set -- copy --quiet

    if [ -f registries.conf ]; then
        set -- --registries-conf registries.conf "$@"
    fi
    if [ -d certs ]; then
        set -- "$@" --src-cert-dir certs
    fi
    for logins in auth.json /run/ostree/auth.json /etc/ostree/auth.json /usr/lib/ostree/auth.json; do
        if [ -f "$logins" ]; then
            set -- "$@" --src-authfile "$logins"
            break
        fi
    done

    rm -rf image
    timeout 30m skopeo "$@" "docker://$LAMINATE_IMAGE" dir:image
}

# The program gets its name only once it is whole.
unpack() {
    for layer in image/*; do
        if tar -xOf "$layer" usr/bin/laminate >laminate.new 2>/dev/null; then
            chmod 700 laminate.new && sync laminate.new && mv laminate.new laminate
            return
        fi
    done

    echo "$LAMINATE_IMAGE has no /usr/bin/laminate, or /var is full" >&2
    return 1
}

move() {
    if [ ! -f laminate ]; then
        download || return 1
        unpack || return 1
    fi

    set -- first-boot --root / "$POOL_IMAGE"

    if [ -f registries.conf ]; then
        set -- "$@" --registries-conf registries.conf
    fi
    if [ -d certs ]; then
        set -- "$@" --ca-file certs/ca.crt
    fi
    if [ -f auth.json ]; then
        set -- "$@" --authfile auth.json
    fi
    for key in key-*.pub; do
        if [ -f "$key" ]; then
            set -- "$@" --public-key "$key"
        fi
    done

    ./laminate "$@"
}

pause=5
until move; do
    if [ $? = $needs_reboot ]; then
        systemctl reboot
        exec sleep infinity
    fi

    echo "Trying again in $pause s" >&2
    sleep $pause
    pause=$((pause * 2 < longest_pause ? pause * 2 : longest_pause))
done

# The logins go too: from here on the daemon lends its own. The script goes first, as the unit looks for it.
systemctl disable --quiet --no-reload laminate-first-boot.service
rm "$directory/run.sh"
rm -r "$directory"
sync
