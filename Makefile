PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test gpu results setup

# Settings go in ARGS, for example: make train ARGS="preset=smoke"
train: setup
	$(BIN)/llarp train $(ARGS)

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

# The GPU tests, then the benchmark at the paper's size. Random weights, so nothing is downloaded.
BENCH_7B := preset=gpu policy.language=random:7b policy.vision=random:vit_base_patch16_224 \
	policy.head=flat policy.adapter_width=4096 ppo.num_envs=128 ppo.micro_batch_tokens=4096
gpu: setup
	$(BIN)/pytest tests/learner/test_gpu.py
	$(BIN)/llarp bench train $(BENCH_7B) device=cuda out=runs/bench-7b.json $(ARGS)
	$(BIN)/llarp bench train $(BENCH_7B) device=cuda compile=true out=runs/bench-7b-compiled.json $(ARGS)

# The tables and curves of docs/results.md, from the files in docs/results.
results: setup
	$(BIN)/python docs/results/make_page.py

setup: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("llarp needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
