"""Set-up shared by the tests and the examples in docstrings."""

import math
import os
import sys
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

# Nearly all of the tests' time is compilation, and this older code generator halves it.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", action="store_true", help="of each slow test, run only the cases that it keeps")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def kept(item: pytest.Item) -> bool:
        slow, case = item.get_closest_marker("slow"), item.name.partition("[")[2].removesuffix("]")
        return slow is None or any(fnmatchcase(case, pattern) for pattern in slow.kwargs.get("keep", ()))

    if config.getoption("--sample"):
        config.hook.pytest_deselected(items=[item for item in items if not kept(item)])
        items[:] = filter(kept, items)


@pytest.fixture(autouse=True)
def _compile_quickly(request: pytest.FixtureRequest) -> None:
    """Only the tests on real data run long enough to repay an optimising compiler."""
    jax.config.update("jax_disable_most_optimizations", request.node.get_closest_marker("skipif") is None)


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
