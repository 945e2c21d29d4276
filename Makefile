# The lab makes namespaces, which takes root. Only the built programs get it, never cargo.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TEST_VARIABLES := VSUP_BEHIND_NAT,VSUP_FAULTS,VSUP_LAB_SECONDS,VSUP_SEED,VSUP_SEEDS
RUNNER := $(if $(SUDO),--config 'target."cfg(unix)".runner = "sudo --preserve-env=$(TEST_VARIABLES)"')
SCRIPTS = $(shell grep -rlE '^\#!/bin/(ba)?sh' .ci benches fuzz packaging tests config)
# The last release, which the long tests upgrade from.
RELEASED = a30d62f60de6e7263dee4af93c308ecd1bfcf976
RELEASED_DIR = $${CARGO_TARGET_DIR:-target}/tmp/released
PROVIDER_DIR = $${CARGO_TARGET_DIR:-target}/tmp/provider
DEBUG_DIR = $${CARGO_TARGET_DIR:-target}/debug
HOST_ARCH := $(shell dpkg --print-architecture 2>/dev/null)
ARCH = $(HOST_ARCH)
# With the examples, the dependencies get the same features as in `make test`, and are not built twice.
BUILD_ALL = cargo build --locked --workspace --bins --examples
# Each commit draws its own pairs of faults, and a rerun of one commit draws the same.
export VSUP_SEED ?= $(shell printf %d 0x$$(git rev-parse --short=12 HEAD 2>/dev/null || echo 1))

.PHONY: build deb demo demo-console test test-long test-api test-faults test-seeds fuzz test-vm test-vm-boot test-vm-join test-vm-arm64 test-vm-busybox test-vm-long test-vm-changes test-vm-links test-vm-trixie bench lint

build:
	cargo build --release --locked

deb: target/xterm/xterm.js
	@packaging/install-tools deb
	@[ $(ARCH) = $(HOST_ARCH) ] || packaging/install-tools cross-$(ARCH)
	rm -rf target/manual target/deb/*$(ARCH).* target/deb/unpacked
	$(BUILD_ALL)
	$(DEBUG_DIR)/examples/manual target/manual
	binary=$$(packaging/build-static $(ARCH)) && packaging/build-deb "$$binary" target/deb && \
		packaging/build-deb --branch "$$binary" target/deb && packaging/build-tarball "$$binary" target/deb
	lintian --fail-on error target/deb/*_$(ARCH).deb
	dpkg-deb --extract target/deb/vsup_*_$(ARCH).deb target/deb/unpacked
	$(DEBUG_DIR)/examples/links target/deb/unpacked/usr/share/doc/vsup

demo:
	@packaging/install-tools demo
	$(BUILD_ALL)
	@$(SUDO) tests/demo/run "$(DEBUG_DIR)/vsup"

demo-console: target/xterm/xterm.js
	@packaging/install-tools demo
	$(BUILD_ALL)
	@$(SUDO) tests/demo/console "$(DEBUG_DIR)/vsup" $(PORT)

# Most tests wait for timers or for the network, so more of them run at once than there are cores.
test: provider target/xterm/xterm.js
	@packaging/install-tools test
	@echo VSUP_SEED=$(VSUP_SEED)
	cargo test --locked --workspace --no-fail-fast $(RUNNER) -- --test-threads 8 $(ONLY)

# The OpenID Connect provider of the sign-in tests.
.PHONY: provider
provider:
	@packaging/install-tools npm
	@packaging/npm-install tests/provider $(PROVIDER_DIR)
	@ln -sf "$$(command -v node)" $(PROVIDER_DIR)/node

# The console's terminal emulator.
target/xterm/xterm.js: packaging/xterm/package-lock.json
	@packaging/install-tools npm
	packaging/install-xterm target/xterm

# The tests with this in their names have a limit that holds only while nothing else runs.
TIMED = on_all_within_a_second

test-long:
	@packaging/install-tools test
	rm -rf $(RELEASED_DIR)/src && mkdir -p $(RELEASED_DIR)
	git archive $(RELEASED) | tar -x -C $(RELEASED_DIR)
	grep -q '^\[workspace]' $(RELEASED_DIR)/Cargo.toml || echo '[workspace]' >>$(RELEASED_DIR)/Cargo.toml
	cd $(RELEASED_DIR) && cargo build --locked --target-dir target
	$(MAKE) test ONLY='--ignored --skip one_image:: --skip broken_systems:: --skip no_systemd:: --skip $(TIMED)'
	cargo test --locked --workspace --test lab $(RUNNER) -- --ignored --test-threads 1 $(TIMED)

# A client generated from the OpenAPI document, and schemathesis. Both are among the long tests too.
test-api: api-tools
	@packaging/install-tools test
	@echo VSUP_SEED=$(VSUP_SEED)
	cargo test --locked --test lab $(RUNNER) -- --ignored --nocapture api::

test-long: api-tools

.PHONY: api-tools
api-tools:
	@packaging/install-tools api
	python3 -m venv $${CARGO_TARGET_DIR:-target}/tmp/api-tools
	$${CARGO_TARGET_DIR:-target}/tmp/api-tools/bin/pip install --quiet -r tests/api/requirements.txt

# Each fault alone, and each pair. FAULTS=a,b runs one case.
test-faults:
	VSUP_FAULTS=$(or $(FAULTS),all) $(MAKE) test ONLY='faults::a_shell --nocapture'

test-seeds:
	VSUP_SEEDS=$(or $(SEEDS),0..1000000) cargo test --locked --profile search --package vsup-policy \
		--package vsup-controller --package vsup-fuzz -- \
		every_seed_keeps under_seeded_faults a_power_cut_on_either_side

fuzz:
	@packaging/install-tools lint
	fuzz/run $(or $(SECONDS),600) $(ONLY)

test-vm: deb
	@packaging/install-tools vm
	$(SUDO) tests/vm/build-image target/vm/image$(SUITE:%=-%) $(SUITE)
	tests/vm/run target/deb/vsup_*_amd64.deb target/vm/image$(SUITE:%=-%) $(STORIES)

# Three machines boot one image and join, and one is approved in a browser.
test-vm-join: deb
	@packaging/install-tools vm
	@packaging/install-tools disks
	$(SUDO) tests/vm/build-image target/vm/image
	VSUP_LAB_SECONDS=1500 $(MAKE) test ONLY='--ignored one_image::three'

# An arm64 machine, whose strongSwan is the plain charon, joins from an image and is rescued.
test-vm-arm64:
	$(MAKE) deb ARCH=arm64
	@packaging/install-tools small-vm
	@packaging/install-tools disks
	$(SUDO) tests/vm/build-arm-image target/vm/arm-image
	VSUP_LAB_SECONDS=1500 $(MAKE) test ONLY='--ignored one_image::an_arm64'

# A machine with only a kernel, BusyBox, strongSwan, OpenSSH and vsup, under each of two inits.
test-vm-busybox: deb
	@packaging/install-tools small-vm
	@packaging/install-tools test
	$(SUDO) tests/vm/build-busybox-image target/vm/busybox-image
	VSUP_LAB_SECONDS=900 $(MAKE) test ONLY='--ignored no_systemd::'

# An appliance with a broken system, at an open site and then behind NAT with no UDP.
test-vm-boot: deb
	@packaging/install-tools vm
	@packaging/install-tools disks
	@packaging/install-tools test
	$(SUDO) tests/vm/build-boot-image target/vm/boot-image
	for nat in 0 1; do VSUP_BEHIND_NAT=$$nat VSUP_LAB_SECONDS=3600 cargo test --locked --workspace --test lab \
		$(RUNNER) -- --ignored --nocapture broken_systems::$(ONLY) || exit; done

test-vm-long:
	$(MAKE) test-vm STORIES=long

test-vm-changes:
	$(MAKE) test-vm STORIES=changes

# PPPoE and Wi-Fi, which need the generic kernel. ONLY=name runs the stories whose names contain it.
test-vm-links: deb
	@packaging/install-tools vm
	$(SUDO) tests/vm/build-image --links target/vm/links-image
	tests/vm/run target/deb/vsup_*_amd64.deb target/vm/links-image links $(ONLY)

# Debian 13, which has strongSwan 6.
test-vm-trixie:
	$(MAKE) test-vm STORIES=long SUITE=trixie

# The benchmark only waits and reads clocks, so it needs no optimised build of its own.
bench:
	@packaging/install-tools bench
	binary=$$(packaging/build-static) && cargo bench --locked --profile dev --bench peers \
		--config 'target."cfg(unix)".runner = "$(SUDO) benches/run"' \
		-- "$$binary" "$${CARGO_TARGET_DIR:-target}/bench" $(ONLY)

lint:
	@packaging/install-tools lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo check --locked --workspace --all-targets --all-features
	packaging/check-dependencies
	shellcheck $(SCRIPTS)
	NODE_PATH=/usr/share/nodejs eslint --format unix crates/controller/src/web/assets tests/provider
