PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-all gpu wheels results setup

# Settings go in ARGS, for example: make train ARGS="preset=smoke"
train: setup
	$(BIN)/llarp train $(ARGS)

# Lint, types and the tests. Only test-all has those that kill jobs, build the wheel or download models.
test: MARKED = not slow
test test-all: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m "$(MARKED)" $(ARGS)

# Tests, benchmarks, a profile and a short run on a GPU. It needs no network and no `make setup`: without .venv it takes
# $(PYTHON), and whatever that lacks from wheels/. ARGS=--rehearse tries it on a CPU.
OUT ?= runs/gpu
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu:
	extra=$$(mktemp -d) && for wheel in $(wildcard wheels/*.whl); do $(GPU_PYTHON) -m zipfile -e $$wheel $$extra; done && \
	PYTHONPATH=$$extra $(GPU_PYTHON) benchmarks/gpu.py $(OUT) $(ARGS)

# What an image with torch and transformers usually lacks, to take along to a card with no network.
WHEELS ?= gymnasium farama-notifications trimesh
wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --dest wheels $(WHEELS)

# The tables and curves of docs/results.md, from the files in docs/results.
results: setup
	$(BIN)/python docs/results/make_page.py

setup: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("llarp needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
