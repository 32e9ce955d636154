CARGO_TARGET_DIR ?= target
SEEDS ?= 20
PROFILE ?= release
# rustup has put this folder's bin/ on the PATH.
PREFIX ?= $(or $(CARGO_HOME),$(HOME)/.cargo)

BIN = $(CARGO_TARGET_DIR)/$(PROFILE)
# With PROFILE=debug the harness shares the tests' build.
HARNESS = $(if $(filter debug,$(PROFILE)),debug-build,build)

SCENARIOS = $(addprefix test-,failover promotion imports handoff sink sqlite archive relay access damage)
MYSQL_SCENARIOS ?= failover handoff sink relay promotion history schema
MYSQL_SEEDS ?= 2

.PHONY: build dist promise test test-postgres $(SCENARIOS) test-planted test-no-faults
.PHONY: bench test-ddl test-long test-chart test-kubernetes soak fuzz lint lint-rust debug-build demo setup setup-clients
.PHONY: sdks test-members test-planted-member test-packages install test-manual test-upgrade test-mysql test-hosts

# Apart, so that no feature that the harness turns on can reach `watchd`.
build: setup
	cargo build --release --locked -p watchd
	cargo build --release --locked -p watchd-jepsen
	scripts/check-no-faults "$(CARGO_TARGET_DIR)/release/watchd" "$(CARGO_TARGET_DIR)/release/watchd-jepsen"

install:
	@scripts/setup --no-tests
	scripts/install "$(PREFIX)"

dist:
	scripts/dist

# Adds new flags, routes, metrics, chart values and messages to compatibility/. It removes nothing.
promise: setup
	scripts/check-protocol --record
	WATCHD_RECORD_SURFACE=1 cargo test --workspace --locked --test cluster compatibility::surface

test: sdks
	cargo test --workspace --locked

# The slowest tests. The one that needs two servers is `test-postgres`'s.
test-long: sdks
	cargo test --workspace --locked --test cluster -- --ignored --skip a_release_that_loses_changes_is_refused \
	  --skip compatibility::upgrade

# A rolling upgrade from the last release, which it builds from git.
test-upgrade: setup
	release=$$(scripts/build-commit 488446c) && \
	  WATCHD_RELEASE_BIN=$$release cargo test --workspace --locked --test cluster -- --ignored compatibility::upgrade

test-chart: debug-build
	deploy/test/secrets/run "$(CARGO_TARGET_DIR)/debug/watchd"

# On a cluster of its own, or with CONTEXT=NAME on yours: see docs/testing.md.
test-kubernetes: setup
	deploy/test/kubernetes

test-postgres: sdks
	scripts/test-postgres $(VERSIONS)

$(SCENARIOS): test-%: $(HARNESS)
	scripts/pass-seeds $(SEEDS) "$(BIN)/watchd-jepsen" run $* --seconds 25

# Each member on a host of its own, whose link loses LOSS percent of its packets. It needs root.
test-hosts: $(HARNESS)
	for scenario in handoff failover; do \
	  scripts/pass-seeds $(SEEDS) scripts/with-hosts $(or $(LOSS),1) "$(BIN)/watchd-jepsen" run $$scenario --seconds 25 || exit; \
	done

# Random DDL for MINUTES, from SEED or a random one, on the PostgreSQL in WATCHD_PG_BIN if that is set.
test-ddl: $(HARNESS)
	"$(BIN)/watchd-jepsen" ddl --minutes $(or $(MINUTES),10) $(if $(SEED),--seed $(SEED))

# The scenarios, a planted bug and random DDL on MySQL, for each of VERSIONS.
test-mysql: $(HARNESS)
	for version in $(or $(VERSIONS),8.4 9.6); do \
	  export WATCHD_MYSQL_VERSION=$$version; \
	  for scenario in $(MYSQL_SCENARIOS); do \
	    scripts/pass-seeds $(MYSQL_SEEDS) "$(BIN)/watchd-jepsen" run $$scenario --source mysql --seconds 25 || exit; \
	  done; \
	  scripts/test-planted "$(BIN)/watchd-jepsen" loose-snapshot || exit; \
	  "$(BIN)/watchd-jepsen" ddl --source mysql --minutes $(or $(MINUTES),5) $(if $(SEED),--seed $(SEED)) || exit; \
	done

# Every bug, or those in PLANTS.
test-planted: $(HARNESS)
	scripts/test-planted "$(BIN)/watchd-jepsen" $(PLANTS)

# A cache group with a member in each language.
test-members: sdks $(HARNESS)
	scripts/client-tools scripts/test-members "$(BIN)/watchd-jepsen" $(SEEDS)

test-planted-member: sdks $(HARNESS)
	scripts/client-tools scripts/test-members "$(BIN)/watchd-jepsen" planted

# The Python and Node packages as users install them.
test-packages: debug-build
	scripts/client-tools scripts/test-packages "$(CARGO_TARGET_DIR)/debug/watchd"

# The manual's links, and the samples of every page or of those in PAGES.
test-manual: sdks
	scripts/client-tools python -B cli/tests/manual/run.py "$(CARGO_TARGET_DIR)/debug/watchd" $(PAGES)

# What `build` checks, in a debug build. The other packages let it share the tests' dependencies.
test-no-faults: debug-build
	cargo build --locked --workspace --exclude watchd-jepsen --features watchd-sdk/testing
	scripts/check-no-faults "$(CARGO_TARGET_DIR)/debug/watchd" "$(CARGO_TARGET_DIR)/debug/watchd-jepsen"

# Every benchmark, or those in BENCHMARKS. It fails if one misses its floor: see docs/performance.md.
bench: build
	scripts/setup etcd
	cargo build --release --locked -p watchd-python -p watchd-nodejs
	scripts/client-tools scripts/build-sdks "$(CARGO_TARGET_DIR)/release"
	scripts/client-tools scripts/with-debezium \
	  "$(CARGO_TARGET_DIR)/release/watchd-jepsen" bench $(BENCHMARKS) --out "$(CARGO_TARGET_DIR)/bench"

soak: $(HARNESS)
	"$(BIN)/watchd-jepsen" simulate --seeds 10000
	"$(BIN)/watchd-jepsen" soak --minutes $(or $(MINUTES),45)

# Every fuzz target, or those in TARGETS, for MINUTES each.
fuzz:
	scripts/fuzz $(or $(MINUTES),10) $(TARGETS)

lint-rust: setup
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

lint: lint-rust
	shellcheck --external-sources scripts/* .ci/run
	scripts/client-tools scripts/lint-clients
	deploy/test/lint

debug-build: setup
	cargo build --workspace --locked --lib --bins --examples

sdks: setup-clients debug-build
	scripts/client-tools scripts/build-sdks "$(CARGO_TARGET_DIR)/debug"

demo: debug-build
	"$(CARGO_TARGET_DIR)/debug/examples/demo"

setup:
	@scripts/setup

setup-clients:
	@scripts/setup $(if $(WATCHD_CHROMIUM),,chromium)
	@scripts/client-tools
	@scripts/with-kafka
	@for version in 16 18; do scripts/postgres-bin $$version >/dev/null || exit; done
	@for version in 8.4 9.6; do scripts/mysql-bin $$version >/dev/null || exit; done
