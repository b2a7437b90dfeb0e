PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: example test test-core test-oldest lint docs bench

example: $(VENV)/.examples
	$(BIN)/python examples/fit_real_data.py

test: $(VENV)/.test $(VENV)/.frameworks
	$(BIN)/python -m pytest -q -n auto

# Without the bridges, whose frameworks are a large download.
test-core: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --ignore tests/bridges

# The lower bounds in pyproject.toml, in an environment of their own.
OLDEST = numpy==2.4.0 scipy==1.17.0 typeguard==4.4.2 wrapt==2.0.0
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/python -m pip install --quiet --editable . $(OLDEST) \
		cloudpickle hypothesis mpmath pytest
	$(VENV)-oldest/bin/python -m pytest -q tests/test_decorators.py tests/test_dispatch.py \
		tests/custom tests/rules/test_coverage.py tests/test_cases.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/element_loops.py
	$(BIN)/python benchmarks/modes.py
	$(BIN)/python benchmarks/importing.py
	$(BIN)/python benchmarks/overdub_cost.py
	$(BIN)/python benchmarks/bridges_jax.py
	$(BIN)/python benchmarks/bridges_torch.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
