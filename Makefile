PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The release that CI runs on. Set TORCH to use another, such as a CUDA build.
TORCH ?= torch==2.13.0

.PHONY: demo test lint docs benchmark

demo: $(VENV)/demo.installed
	$(BIN)/python scripts/demo.py

test: $(VENV)/dev.installed
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal --simulated-cuda

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev.installed
	$(BIN)/mkdocs build

benchmark: $(VENV)/benchmark.installed
	$(BIN)/python scripts/benchmark_exact.py

$(VENV)/%.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
