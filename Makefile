PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Python 3.11 gets JAX 0.10, and later ones the newest JAX. This is a Python of the kind that PYTHON is not.
OTHER_PYTHON ?= $(shell bash .ci/other-python $(PYTHON) "$(CURDIR)/.venv-python")
QUICK := $(addprefix jaxopt_lite/,_api _core _solvers/lbfgs.py risk/_fit.py svm/_fit.py)
TESTS := --sample

.PHONY: demo test test-all test-other-jax quick benchmarks

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal $(TESTS)
	@$(MAKE) --no-print-directory test-other-jax

test-all:
	@$(MAKE) --no-print-directory test TESTS= QUICK=jaxopt_lite

test-other-jax:
	@other="$(OTHER_PYTHON)"; \
	if [ -n "$$other" ]; then $(MAKE) --no-print-directory quick PYTHON="$$other" VENV=$(VENV)-other; \
	else echo "WARNING: no second Python was found, so the other line of JAX was NOT tested. Set OTHER_PYTHON."; fi

quick: $(VENV)/.quick
	@$(BIN)/python -c 'import jax, sys; print("Quick tests on JAX", jax.__version__, "and Python", sys.version.split()[0])'
	$(BIN)/pytest -n 2 $(QUICK)

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(or $(SUITE),smooth) $(if $(DATA),--data $(DATA))

# One stamp file for each extra that has been installed.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
