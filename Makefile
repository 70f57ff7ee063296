PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest test-flower test-gpu lint wheel-check bench reference

demo: .venv/.base
	$(BIN)/declearn-torchdata demo --study

test: .venv/.dev
	$(BIN)/pytest -n 2

test-lowest: .venv-lowest/.ready
	.venv-lowest/bin/pytest -n 2 $(ARGS)

test-flower: .venv-flower/.ready
	.venv-flower/bin/pytest tests/test_flower.py

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu -rs $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/.base
	$(BIN)/python docs/build_reference.py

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

# What pyproject.toml names is at its lower bound. The tools of the tests are at their newest.
.venv-lowest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv dp-accounting hypothesis lifelines openpyxl polars \
		psutil pytest-timeout pytest-xdist statsmodels
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
		--compile-bytecode --editable '.[excel,plot,stats,volumes]'
	touch $@

# Flower holds several of our dependencies at older versions, so it gets a venv of its own.
.venv-flower/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install --quiet torch==2.13.0
	.venv-flower/bin/pip install --quiet --editable '.[flower]' hypothesis pytest pytest-timeout
	touch $@
