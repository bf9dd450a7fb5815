PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# pip leaves the modules uncompiled, which saves a minute. Python must then keep the few that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all lint digests

demo: $(READY)
	$(BIN)/cobnut sample examples/eight_schools.py --data examples/eight_schools.csv --seed 1

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m "slow and not exhaustive"

test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

digests: $(READY)
	@$(BIN)/python -m tests.digests

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt -e .
	touch $@
