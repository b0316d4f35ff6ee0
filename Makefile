# docs/development.md describes each target.

export PATH := $(CURDIR)/target/tools/bin:$(PATH)
LAB := target/debug/lab
RELEASE := LAMINATE_BIN=target/dist/laminate
TREES := target/cluster
SCRIPTS = $(shell grep -rlE '^#!.*sh$$' .ci hack templates e2e/templates)
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

ARCHITECTURES ?=
IMAGE ?=
CHARTS ?=
# One more than there are cores, since a lab spends much of its time waiting.
TEST_THREADS ?= $(shell echo $$(($$(nproc) + 1)))
SEED ?= 1
# Twelve of each of the 18 kinds.
FAULTS ?= 216
FUZZ_SECONDS ?= 600
TOOLS ?=
STEPS ?=
GROUPS ?=
RELEASED_BIN ?=

.PHONY: demo test check lab lab-down debug release dist image chart manifests e2e-upgrade e2e-cluster e2e-node e2e-vm bench chaos fuzz

demo: debug
	$(LAB) demo

test: check
	cargo build --locked --workspace
	cargo test --locked --workspace -- --test-threads=$(TEST_THREADS)

check:
	hack/tools.sh lab test
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	hack/imports.sh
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

chart:
	hack/tools.sh chart
	hack/chart.sh "$(IMAGE)" "$(CHARTS)"

manifests:
	UPDATE_MANIFESTS=1 cargo test --locked --workspace --lib the_generated_

e2e-upgrade: debug
	released=$(or $(RELEASED_BIN),$$(hack/released.sh)) && $(LAB) upgrade "$$released"

e2e-cluster: image $(TREES)/repository/repodata
	hack/tools.sh cluster
	$(RELEASE) $(LAB) cluster $(TREES)

$(TREES)/repository/repodata:
	hack/tools.sh lab cluster
	hack/builder-trees.sh $(TREES)

# A LAMINATE_BIN that is given goes into the image in place of a release build.
e2e-node: export LAMINATE_BIN := $(or $(LAMINATE_BIN),target/dist/laminate)
e2e-node: $(if $(LAMINATE_BIN),,release) $(TREES)/repository/repodata
	hack/tools.sh vm
	cargo build --locked --package laminate-e2e
ifdef HELD
	$(LAB) held-node $(TREES) $(HELD) $(STEPS)
else ifdef DISK
	$(LAB) coreos $(TREES) $(DISK) $(or $(BASE),quay.io/fedora/fedora-coreos:stable) $(STEPS)
else
	guest=$$(hack/vm/guest.sh $(TOOLS)) && $(LAB) node $(TREES) "$$guest" $(STEPS)
endif

e2e-vm: e2e-node

bench: release
	$(RELEASE) $(LAB) bench $(GROUPS)

chaos: release
	$(RELEASE) $(LAB) chaos $(SEED) $(FAULTS)

fuzz:
	hack/fuzz.sh $(FUZZ_SECONDS)
