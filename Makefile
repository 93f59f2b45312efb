PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
OLDEST ?= build/oldest-torch
WORKERS ?= 2
PYTEST := pytest -q --numprocesses $(WORKERS) --dist loadgroup
ON_CPU := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1
# On the GPU, or else on the simulated one.
ON_GPU := OMP_NUM_THREADS=1 $(BIN)/python tests/simulated_gpu --as-fallback -m
TORCH_FLOOR := $(shell sed -n 's/^dependencies = .*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)

.PHONY: demo lint quick test test-long test-cuda test-oldest bench gpu

demo: $(READY)
	$(BIN)/python recipes/quickstart.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For use while working. tests/quick.py says which tests it runs.
quick: lint
	$(ON_CPU) $(BIN)/$(PYTEST) -m "not cuda and not long" --quick --durations 3 $(ARGS)

test: lint
	$(ON_CPU) $(BIN)/$(PYTEST) -m "not cuda and not long" $(ARGS)
	$(MAKE) test-cuda

# The recipes, benchmarks and further cases that `test` leaves out for their time.
test-long: $(READY)
	$(ON_CPU) $(BIN)/$(PYTEST) -m "not cuda and long"
	$(ON_GPU) $(PYTEST) -m "cuda and long" -rs

test-cuda: $(READY)
	$(ON_GPU) $(PYTEST) -m "cuda and not long" -rs $(ARGS)

# On the oldest supported torch, in an environment of its own. ARGS go to pytest, as in ARGS=--quick.
test-oldest: $(OLDEST)/.installed
	$(ON_CPU) PYTHONPATH="$(CURDIR)" $(OLDEST)/bin/$(PYTEST) -m "not cuda" $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.footprint --quick

# With the packages that $(PYTHON) has, so that it needs no network.
gpu:
	$(PYTHON) -m benchmarks.gpu $(PARTS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

# pip finds the torchvision that goes with this torch. It cannot tell that torchao needs a later one, and
# transformers imports torchao wherever it is installed. So it is removed, and its tests are skipped.
$(OLDEST)/.installed: pyproject.toml
	$(if $(TORCH_FLOOR),,$(error The dependencies in pyproject.toml give no "torch>=VERSION"))
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-compile --editable ".[dev]" "torch==$(TORCH_FLOOR)"
	$(OLDEST)/bin/pip uninstall --quiet --yes torchao
	touch $@
