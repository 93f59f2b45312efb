PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := pytest -q --numprocesses 2 --dist loadgroup

.PHONY: demo test test-cuda bench gpu

demo: $(READY)
	$(BIN)/python recipes/quickstart.py

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not cuda"
	$(MAKE) test-cuda

# On the GPU, or else on the simulated one.
test-cuda: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tests/simulated_gpu --as-fallback -m $(PYTEST) -m cuda -rs

bench: $(READY)
	$(BIN)/python -m benchmarks.footprint --quick

# With the packages that $(PYTHON) has, so that it needs no network.
gpu:
	$(PYTHON) -m benchmarks.gpu $(PARTS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
