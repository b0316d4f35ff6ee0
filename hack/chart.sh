#!/usr/bin/env bash
# Packages the Helm chart in target/dist, and pushes it if a repository is given.
#
#   chart.sh [IMAGE] [oci://HOST/PATH]    IMAGE becomes the default of the value `image`
#
# DIST names another directory in place of target/dist.
set -euo pipefail
cd "$(dirname "$0")/.."

image=${1:-}
repository=${2:-}
dist=${DIST:-target/dist}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r manifests/helm/laminate "$work"

if [ -n "$image" ]; then
  IMAGE=$image awk '/^image:/ { $0 = "image: \"" ENVIRON["IMAGE"] "\"" } 1' \
    manifests/helm/laminate/values.yaml >"$work/laminate/values.yaml"
fi

helm lint --strict "$work/laminate"
helm package "$work/laminate" --destination "$work"
install -D --mode=644 --target-directory "$dist" "$work"/laminate-*.tgz

if [ -n "$repository" ]; then
  # As everywhere in laminate, a registry on loopback may be plain HTTP.
  [[ $repository =~ ^oci://(localhost|127\.0\.0\.1)[:/] ]] && is_plain=true || is_plain=false
  helm push --plain-http="$is_plain" "$work"/laminate-*.tgz "$repository"
fi
