PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test bench

demo: $(READY)
	$(BIN)/python recipes/quickstart.py

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadgroup

bench: $(READY)
	$(BIN)/python -m benchmarks.footprint --quick

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
