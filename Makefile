PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# `test-versions` runs one test in this many.
SAMPLE ?= 1
WORKERS ?= auto
# Each worker has a core, so BLAS's own threads would only wait for one.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS)
# Many tests start Python, which would otherwise compile every module each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example test test-core test-quick test-versions test-oldest lint docs bench packages

example: $(VENV)/.examples
	$(BIN)/python examples/fit_real_data.py

test: $(VENV)/.test $(VENV)/.frameworks $(VENV)/.zig
	$(PYTEST)

# Without the bridges and Zig, which are large downloads.
test-core: $(VENV)/.test
	$(PYTEST) --ignore tests/bridges

# For use between commits: all but the slowest files.
ENGINE = bridges stress testing/test_backends.py test_package.py test_real_jobs.py \
	test_workloads.py test_distributed.py dispatch/test_installed.py arrays/test_views.py \
	operators/test_nans.py traces/test_kinks.py overdubbing/capture/test_hooks.py \
	overdubbing/capture/test_library.py program/regions/test_running.py \
	program/regions/test_budget.py program/engines/native/test_toolchain.py \
	program/engines/native/test_compilers.py
SLOW = $(ENGINE) rules/test_table.py rules/scipy rules/special test_cases.py traces/test_ties.py \
	overdubbing/capture operators/test_vmap.py custom/test_mutation.py program/engines
test-quick: $(VENV)/.test
	$(PYTEST) $(addprefix --ignore tests/,$(SLOW))

# For other versions of Python, NumPy and SciPy: without the slow tests of the engine's own logic.
test-versions: $(VENV)/.test
	$(PYTEST) $(addprefix --ignore tests/,$(ENGINE)) --one-in $(SAMPLE)

# The lower bounds in pyproject.toml, in an environment of their own. PYTHON must be 3.11 or 3.12.
test-oldest:
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/.oldest test-versions

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/evals.py
	$(BIN)/python benchmarks/threads.py
	$(BIN)/python benchmarks/loops.py
	$(BIN)/python benchmarks/batches.py
	$(BIN)/python benchmarks/kinetics.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/compilers.py
	$(BIN)/python benchmarks/element_loops.py
	$(BIN)/python benchmarks/modes.py
	$(BIN)/python benchmarks/overdub_cost.py
	$(BIN)/python benchmarks/bridges_jax.py
	$(BIN)/python benchmarks/bridges_torch.py
	$(BIN)/python benchmarks/importing.py

# Calls into published packages, in an environment of their own. PYTHON must be 3.12 or later.
packages:
	$(PYTHON) -m venv $(VENV)-packages
	$(VENV)-packages/bin/python -m pip install --quiet -r benchmarks/packages/requirements.txt --editable .
	$(VENV)-packages/bin/python benchmarks/packages/run.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
