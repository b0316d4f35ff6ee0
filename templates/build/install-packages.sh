#!/bin/sh
# Runs in the packages build, with dnf where the base has it and else with rpm-ostree.
# Usage: install-packages.sh [PACKAGE | -PACKAGE]...    A leading dash removes.
set -euf
add='' remove=''
for name; do
    case $name in
    -*) if rpm -q "${name#-}" >/dev/null; then remove="$remove ${name#-}"; fi ;;
    *) add="$add $name" ;;
    esac
done

repository=/etc/yum.repos.d/laminate-extensions.repo
if command -v dnf >/dev/null; then
    set --
    if [ -d /run/extensions ]; then
        set -- --repofrompath=laminate-extensions,/run/extensions --setopt=laminate-extensions.gpgcheck=0
    fi
    # shellcheck disable=SC2086 # Package names hold no white space.
    if [ -n "$remove" ]; then rpm --erase --nodeps $remove; fi
    # shellcheck disable=SC2086
    dnf install --assumeyes "$@" $add
    dnf clean all
elif command -v rpm-ostree >/dev/null; then
    if [ -d /run/extensions ]; then
        printf '[laminate-extensions]\nbaseurl=file:///run/extensions\ngpgcheck=0\n' >"$repository"
    fi
    set -- install
    # shellcheck disable=SC2086
    if [ -n "$remove" ]; then set -- override remove $remove; fi
    for name in $add; do set -- "$@" ${remove:+--install} "$name"; done
    rpm-ostree "$@"
    rpm-ostree cleanup --repomd
    if [ -d /run/extensions ]; then rm "$repository"; fi
else
    echo "cannot install$add: the base has neither dnf nor rpm-ostree; install them in the custom Dockerfile" >&2
    exit 1
fi
