PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.plain
	$(BIN)/jaxreg compare

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto -m slow

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.plain: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.%: $(VENV)/.plain
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
