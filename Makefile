# docs/development.md describes each target.

export PATH := $(CURDIR)/target/tools/bin:$(PATH)
LAB := target/debug/lab
RELEASE := LAMINATE_BIN=target/dist/laminate
SCRIPTS = $(shell grep -rlE '^#!.*sh$$' .ci hack templates e2e/templates)
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

ARCHITECTURES ?=
IMAGE ?=
SEED ?= 1
FAULTS ?= 204
FUZZ_SECONDS ?= 600
TOOLS ?=
GROUPS ?=

.PHONY: demo test check lab lab-down debug release dist image manifests e2e-cluster e2e-vm bench chaos fuzz

demo: debug
	$(LAB) demo

test: check
	cargo build --locked --workspace
	cargo test --locked --workspace

check:
	hack/tools.sh lab test
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo check --locked --workspace
	test -z "$$(cargo tree --locked --invert ring 2>/dev/null)"

lab: release
	$(RELEASE) $(LAB) up

lab-down:
	test ! -x $(LAB) || $(LAB) down

debug:
	hack/tools.sh lab
	cargo build --locked --workspace

release:
	hack/tools.sh lab
	hack/release.sh
	for architecture in $(ARCHITECTURES); do hack/release.sh $$architecture || exit; done
	cargo build --locked --package laminate-e2e

dist: release
	cd target/dist && for binary in */laminate; do ln -f $$binary laminate-$(VERSION)-linux-$${binary%/*}; done
	cd target/dist && sha256sum laminate-$(VERSION)-linux-* > SHA256SUMS

image: release
	hack/image.sh $(IMAGE)

manifests:
	UPDATE_MANIFESTS=1 cargo test --locked --workspace --lib the_generated_manifests

e2e-cluster: image
	hack/tools.sh cluster
	test -d target/cluster/repository/repodata || hack/builder-trees.sh target/cluster
	$(RELEASE) $(LAB) cluster target/cluster

e2e-vm: release
	hack/tools.sh vm
ifdef DISK
	$(RELEASE) $(LAB) coreos $(DISK) $(or $(BASE),quay.io/fedora/fedora-coreos:stable)
else
	test -L target/vm/root/home || { rm -rf target/vm && hack/vm/root.sh target/vm $(TOOLS); }
	$(RELEASE) $(LAB) vm target/vm $(TOOLS)
endif

bench: release
	$(RELEASE) $(LAB) bench $(GROUPS)

chaos: release
	$(RELEASE) $(LAB) chaos $(SEED) $(FAULTS)

fuzz:
	hack/fuzz.sh $(FUZZ_SECONDS)
