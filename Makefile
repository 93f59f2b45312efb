PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test bench gpu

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

gpu: $(READY)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA device. Run this on a machine with one.')"
	$(BIN)/pytest -q -m cuda
	set -e; for name in footprint side_by_side scaling accuracy plans report_accuracy; do \
		$(BIN)/python -m benchmarks.$$name --device cuda --out benchmarks/results/cuda; done

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
