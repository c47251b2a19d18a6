# Python 3.11 gets JAX 0.10, and later ones the newest JAX. The tests run on the newest, and a sample on 0.10.
PYTHON ?= $(or $(shell bash .ci/find-python "$(CURDIR)/.venv-python" 3.13 3.14 3.12),python3)
OLD_PYTHON ?= $(shell bash .ci/find-python "$(CURDIR)/.venv-python" 3.11)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
# With one device, which most users have, small solves compile differently.
ON_ONE_DEVICE := JAX_NUM_CPU_DEVICES=1 $(PYTEST) -m "not several_devices"
ON_SEVERAL := $(PYTEST) -m several_devices
# The docstrings hold an example of every entry point, solver and model.
SAMPLE := --sample jaxopt_lite tests/test_jax.py tests/test_captures.py tests/test_planted.py tests/test_refusals.py tests/test_theory.py
# These touch what differs between versions of JAX.
OLD_JAX_TESTS := --sample jaxopt_lite tests/test_jax.py tests/test_captures.py tests/test_deadlock.py tests/test_one_kernel.py tests/stored

# Packages are installed without bytecode. Let Python keep what it compiles, since the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-ci test-all test-leaks test-old-jax old-jax-sample benchmarks

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(ON_ONE_DEVICE) $(SAMPLE)

test-ci: CASES := --thinned
test-ci test-all: lint
	$(ON_ONE_DEVICE) $(CASES)
	$(ON_SEVERAL) $(CASES)
	@$(MAKE) --no-print-directory test-old-jax

test-leaks: $(VENV)/.test
	JAX_CHECK_TRACER_LEAKS=1 $(ON_ONE_DEVICE) $(SAMPLE)

test-old-jax:
	@old="$(OLD_PYTHON)"; \
	if [ -z "$$old" ]; then echo "JAX 0.10 needs Python 3.11, and none was found. Set OLD_PYTHON."; exit 1; fi; \
	$(MAKE) --no-print-directory old-jax-sample PYTHON="$$old" VENV=$(VENV)-old

old-jax-sample: $(VENV)/.quick
	$(ON_ONE_DEVICE) $(OLD_JAX_TESTS)

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(or $(SUITE),smooth) $(if $(DATA),--data $(DATA))

# One stamp file for each extra that has been installed.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
