PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The folder with arrayfire/counters.csv and traces/. What needs it is skipped if it is missing.
DATA ?= ../shared
STAND_IN := LD_LIBRARY_PATH=$(CURDIR)/target/fake-cuda$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python

.PHONY: help demo test lint format bench wheel develop
.PRECIOUS: $(VENV)/.has-%

help: ## List these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F':.*## ' '{printf "  %-18s%s\n", $$1, $$2}'

demo: develop $(VENV)/.has-demo ## Train a JAX model on batches from the pool, then time install()
	$(BIN)/python examples/train_mnist.py
	$(BIN)/python examples/install_speedup.py

test: develop fake-cuda $(VENV)/.has-test $(VENV)/.has-demo ## Run the Rust and Python tests
	$(STAND_IN) cargo test --locked --quiet -p dlpool-core -p dlpool-backends
	$(STAND_IN) $(BIN)/pytest --data=$(DATA)

lint: develop $(VENV)/.has-lint ## Run rustfmt, clippy, ruff, mypy and stubtest
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest dlpool._core --mypy-config-file pyproject.toml \
		--allowlist tests/stubtest.txt --ignore-unused-allowlist

format: $(VENV)/.has-lint ## Format all code
	cargo fmt --all
	$(BIN)/ruff format

bench: develop $(VENV)/.has-bench ## Time dlpool beside its peers
	cargo bench --locked --quiet -p dlpool-backends --bench warm
	$(BIN)/python benches/alloc.py
	$(BIN)/python benches/opencl.py
	$(BIN)/python benches/feed.py
	$(BIN)/python benches/traces.py $(DATA)/traces
	$(BIN)/python benches/install.py

wheel: $(VENV)/.has-build ## Build the abi3 wheel in dist/
	$(BIN)/maturin build --locked --release --out dist

develop: $(VENV)/.has-build ## Build dlpool in release mode and install it in .venv
	VIRTUAL_ENV=$(CURDIR)/$(VENV) $(BIN)/maturin develop --locked --release --quiet > /dev/null

$(VENV)/.has-pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.has-pip
	$(BIN)/pip install --quiet --group $*
	@touch $@

include rust/fake-cuda/rules.mk scripts/rules.mk
