# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/has-examples
	$(BIN)/python examples/digits.py

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q

lint: $(VENV)/has-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# These two variables would hold NumPy's BLAS to kernels meant for another processor.
bench: $(VENV)/has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks --turns 3

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[native,$*]"
	touch $@
