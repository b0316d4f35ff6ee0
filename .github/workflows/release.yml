# Publishes the binaries, the image and the chart of a tag such as v0.2.0.
#
# It needs the variable REGISTRY, as HOST/PATH, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      ARCHITECTURES: arm64
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2

      - name: Check that the tag is the version
        run: |
          grep --quiet --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          echo "IMAGE=$REGISTRY/laminate:${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"

      - name: Build the binaries
        run: |
          sudo apt-get update
          sudo apt-get install --yes gcc-aarch64-linux-gnu
          rustup target add aarch64-unknown-linux-gnu
          make dist

      - name: Push the image and the chart
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          make image chart CHARTS="oci://$REGISTRY/charts"

      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --generate-notes target/dist/laminate-* target/dist/SHA256SUMS
