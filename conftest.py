"""Set-up shared by the tests and the examples in docstrings."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import pytest

import jaxopt_lite as jl


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, jl=jl, math=math)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code() -> Iterator[None]:
    """Hundreds of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
