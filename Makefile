PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint wheel-check bench

demo: .venv/.base
	$(BIN)/declearn-torchdata demo --study

test: .venv/.dev
	$(BIN)/pytest -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: .venv/.dev
	bash .ci/check-wheel

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# torch goes in first, so that no other package picks its version.
.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
