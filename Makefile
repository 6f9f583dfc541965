PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test check docs benchmark

demo: $(VENV)/.with-plot
	$(BIN)/python examples/demo.py

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

check: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.with-dev
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.with-benchmark
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
