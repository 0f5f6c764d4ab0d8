# The tests need onnxruntime, which has no build for Python 3.15.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# pip compiles bytecode on one core. Some packages ship invalid source files, which pip also ignores.
INSTALL := $(BIN)/pip install -q --no-compile -e
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib src || true

.PHONY: demo test lint pytest bench

demo: .venv/base
	$(BIN)/gatework demo

test: .venv/dev
	$(MAKE) -j 2 lint pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two processes whose OpenMP threads spin while they wait would starve each other.
pytest:
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

bench: .venv/bench
	$(BIN)/python -m benchmarks.layers $(ARGS)

.venv/base: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(INSTALL) .
	$(COMPILE)
	touch $@

.venv/dev .venv/bench: .venv/base
	$(INSTALL) ".[$(@F)]"
	$(COMPILE)
	touch $@
