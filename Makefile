PYTHON ?= python3
# Cargo's profile. `dev` builds in half the time, and keeps its assertions.
PROFILE ?= release
VENV := .venv
SOURCES := pyproject.toml Cargo.toml Cargo.lock $(shell find crates python -name '*.rs' -o -name '*.toml' -o -name '*.py')

HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m 1 -o '^GPU')
# NVIDIA's libraries are a large download, so they are installed only beside a GPU.
EXTRAS := $(if $(HAS_GPU),[cuda13])
DEVICES ?= cpu sim $(if $(HAS_GPU),cuda)

.PHONY: demo test install wheel clean

demo: install
	JAX_PLATFORMS=ferrox $(VENV)/bin/python examples/train_transformer.py

# With one profile, the Rust tests reuse what was built for the package.
test: install $(VENV)/test-tools
	cargo test --profile $(PROFILE) --workspace
	for device in $(DEVICES); do FERROX_DEVICE=$$device $(VENV)/bin/python -m pytest -n auto --maxprocesses 8 || exit; done
	FERROX_DEVICE_COUNT=4 $(VENV)/bin/python -m pytest -n auto --maxprocesses 8 tests/test_devices.py tests/test_sharding.py

install: $(VENV)/installed

# Zig links against an old C library, so that the wheel runs on distributions as old as RHEL 8.
wheel: $(VENV)/ready
	$(VENV)/bin/python -m pip install --quiet --group wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" maturin build --release --zig --compatibility manylinux_2_28 --out dist

clean:
	rm -rf $(VENV) target

$(VENV)/ready:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ferrox needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --upgrade 'pip>=25.1'
	@touch $@

$(VENV)/installed: $(VENV)/ready $(SOURCES)
	@echo 'Building Ferrox. The first build takes a few minutes.'
	MATURIN_PEP517_ARGS='--profile $(PROFILE)' $(VENV)/bin/python -m pip install '.$(EXTRAS)'
	@touch $@

$(VENV)/test-tools: $(VENV)/ready pyproject.toml | $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --group test
	@touch $@
