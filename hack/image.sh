#!/usr/bin/env bash
# Writes laminate's container image as the OCI layout target/image, for every architecture in
# target/dist, and pushes it if a reference is given. It holds the binary and CA roots, and no more.
#
#   image.sh [REFERENCE]
#
# DIST and LAYOUT name other directories in place of those two.
set -euo pipefail
cd "$(dirname "$0")/.."
dist=${DIST:-target/dist}
layout=${LAYOUT:-target/image}
rm -rf "$layout"
mkdir -p "$layout/blobs/sha256"
type=application/vnd.oci.image

# Stores standard input, and prints the fields of its descriptor.
store() {
    cat >"$layout/blob"
    local hash size
    hash=$(sha256sum "$layout/blob" | cut -d' ' -f1) size=$(stat -c %s "$layout/blob")
    mv "$layout/blob" "$layout/blobs/sha256/$hash"
    printf '"mediaType":"%s","digest":"sha256:%s","size":%s' "$type.$1" "$hash" "$size"
}

images=()
for binary in "$dist"/*/laminate; do
    architecture=$(basename "$(dirname "$binary")") tree=$layout/tree
    install -D "$binary" "$tree/usr/bin/laminate"
    mkdir -p "$tree/etc/ssl/certs"
    # Mozilla's roots alone where they can be told from those that this machine's owner has added.
    cat /usr/share/ca-certificates/mozilla/*.crt >"$tree/etc/ssl/certs/ca-certificates.crt" 2>/dev/null ||
        cp /etc/ssl/certs/ca-certificates.crt "$tree/etc/ssl/certs/"
    tar --create --file "$tree.tar" --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=go=u-w -C "$tree" etc usr
    platform="\"os\":\"linux\",\"architecture\":\"$architecture\""
    config=$(printf '{%s,"config":{"User":"65532","Entrypoint":["/usr/bin/laminate"]},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
        "$platform" "$(sha256sum "$tree.tar" | cut -d' ' -f1)" | store config.v1+json)
    layer=$(gzip --no-name <"$tree.tar" | store layer.v1.tar+gzip)
    manifest=$(printf '{"schemaVersion":2,"mediaType":"%s","config":{%s},"layers":[{%s}]}' "$type.manifest.v1+json" "$config" "$layer" | store manifest.v1+json)
    images+=("{$manifest,\"platform\":{$platform}}")
    rm -r "$tree" "$tree.tar"
done

index='{"schemaVersion":2,"mediaType":"'$type'.index.v1+json","manifests":['
echo "$index{$(IFS=, && printf '%s%s]}' "$index" "${images[*]}" | store index.v1+json)}]}" >"$layout/index.json"
echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
echo "Wrote $layout ($(du -sh "$layout" | cut -f1))" >&2
[ -z "${1:-}" ] || crane push "$layout" "$1"
