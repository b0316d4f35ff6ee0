# docs/development.md describes each target.

export PATH := $(CURDIR)/target/tools/bin:$(PATH)
LAB := target/debug/lab
RELEASE := LAMINATE_BIN=target/release/laminate
SCRIPTS = $(shell grep -rlE '^\#!.*sh$$' .ci hack templates e2e/templates)

.PHONY: demo test check lab lab-down lab-tools release manifests

demo: lab-tools
	cargo build --locked --workspace
	$(LAB) demo

test: check
	cargo build --locked --workspace
	cargo test --locked --workspace

check:
	hack/tools.sh lab test
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo check --locked
	test -z "$$(cargo tree --locked --invert ring 2>/dev/null)"

lab: lab-tools release
	$(RELEASE) $(LAB) up

lab-down:
	test ! -x $(LAB) || $(LAB) down

lab-tools:
	hack/tools.sh lab

release:
	cargo build --locked --release
	cargo build --locked --package laminate-e2e

manifests:
	UPDATE_MANIFESTS=1 cargo test --locked --workspace --lib the_generated_manifests
