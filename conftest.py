"""Set-up shared by the tests and the examples in docstrings."""

import gc
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

# Tests run in parallel, and BLAS threads that wait for a busy core make a factorisation tens of times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import jax.numpy as jnp
import pytest

import jaxopt_lite as jl

os.environ["MPLBACKEND"] = "agg"  # so that no test opens a window
gc.set_threshold(100_000)  # tracing makes many objects that live long, and each collection visits them again


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", action="store_true", help="of each slow test, run only the cases that it keeps")
    parser.addoption("--thinned", action="store_true", help="run those, and at least one case of every test")


def pytest_report_header() -> str:
    return f"JAX {jax.__version__}"


def pytest_configure() -> None:
    """Nearly all of the tests' time is compilation, so workers, subprocesses, later runs and clones share a cache."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.expanduser("~/.cache/jaxopt_lite-tests"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    optional_cases = defaultdict(list)  # for each slow test, the cases that it does not keep
    with_kept_cases = set()
    for item in items:
        slow, (test, _, case) = item.get_closest_marker("slow"), item.nodeid.partition("[")
        if slow and not any(fnmatchcase(case.removesuffix("]"), pattern) for pattern in slow.kwargs.get("keep", ())):
            optional_cases[test].append(item)
        else:
            with_kept_cases.add(test)

    def left_out(test: str, cases: list[pytest.Item]) -> list[pytest.Item]:
        if config.getoption("--sample"):
            return cases
        if not config.getoption("--thinned"):
            return []
        return cases if test in with_kept_cases else cases[1:]  # A test with no kept case runs its first.

    dropped = {item for test, cases in optional_cases.items() for item in left_out(test, cases)}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def _compiler(request: pytest.FixtureRequest) -> None:
    """Examples and marked tests get the compiler that users get. The others skip LLVM's passes, a third of the time."""
    is_default = isinstance(request.node, pytest.DoctestItem) or request.node.get_closest_marker("default_compiler")
    if jax.config.read("jax_disable_most_optimizations") == bool(is_default):
        jax.config.update("jax_disable_most_optimizations", not is_default)
        jax.clear_caches()  # which would otherwise serve programs from the other compiler


@pytest.fixture(autouse=True)
def _short_collections() -> None:
    """JAX's check for leaks collects garbage after each trace, so keep it to the objects that this test makes."""
    if jax.config.jax_check_tracer_leaks:
        gc.freeze()


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jl=jl, math=math)


@pytest.fixture(autouse=True)
def _close_figures() -> Iterator[None]:
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code() -> Iterator[None]:
    """Hundreds of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
    gc.unfreeze()
    gc.collect()
