"""Linear equality constraints."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._data import checks
from .._data.arrays import as_array, like, norm, or_one
from .._jax.backend import dot
from .._jax.module import updated
from .._jax.tracing import known_value
from ._sets import _Set

_RANK_ROUNDINGS = 4  # a singular value below this·eps·√(rows + columns) times the largest is zero
_SOLVABLE_ROUNDINGS = 256  # the residual that a least-norm solution x may leave, in multiples of eps·‖x‖
# Equations are inconsistent if their residual exceeds both of these tolerances.
_FLOAT32_ERROR = 1e-5  # relative to |A|·|x|
_FLOAT64_ERROR = 1e-10  # relative to ‖x‖


class _System(NamedTuple):
    """The equations with normalised rows, so that their scaling does not decide their rank."""

    rows: Array
    target: Array
    inverse: Array  # the pseudo-inverse of the rows, or NaN if the equations have no solution

    def project(self, x: Array, target: Any) -> Array:
        for _ in range(2):  # the second pass removes the rounding error of the first
            x -= dot(self.inverse, dot(self.rows, x) - target)
        return x

    def holds(self, x: Array, rtol: Any) -> Array:
        return jnp.all(abs(dot(self.rows, x) - self.target) <= rtol * norm(x))


class Affine(_Set):
    """The set ``A @ x.ravel() == b``. Equations may be redundant, and a vector ``A`` is a single one.

    >>> print(jl.terms.Affine([[1, 1]], [3]).project(jnp.array([1.0, 0.0])).round(3))
    [2. 1.]
    """

    A: Any
    b: Any
    # Whether A was given in float32, whose eps then decides the rank.
    _single: bool = dataclasses.field(default=False, init=False, repr=False)
    _factored: _System | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        A = checks.require("Affine's A", self.A, np.isfinite, "finite")
        b = checks.require("Affine's b", self.b, np.isfinite, "finite")
        A = A[None] if np.ndim(A) == 1 else A
        if np.ndim(A) != 2 or not A.size or np.shape(b) not in ((), (1,), A.shape[:1]):
            raise ValueError(
                f"Affine needs a matrix A and one entry of b for each of its rows, but got the shapes "
                f"{np.shape(A)} and {np.shape(b)}."
            )
        checks.assign(self, A=A, b=b, _single=bool(getattr(self.A, "dtype", None) == np.float32))
        A, b = known_value(A), known_value(b)
        if A is not None and b is not None and _is_inconsistent(A.astype(float), b):
            raise ValueError("The Affine set is empty: the equations contradict each other. Drop or correct some.")

    def _check(self, x: Array) -> None:
        self._check_real(x)
        if self.A.shape[1] != x.size:
            raise ValueError(f"Affine's A needs a column for each of {x.size} variables, but has {self.A.shape[1]}.")

    def _system(self, x: Array) -> _System:
        if self._factored is not None:
            return self._factored
        self._check(x)
        A = like(x, self.A)
        eps = jnp.finfo(jnp.float32 if self._single else x.dtype).eps
        lengths = or_one(norm(lax.stop_gradient(A), axis=1))
        rows = A / lengths[:, None]
        inverse = jnp.linalg.pinv(rows, rtol=_RANK_ROUNDINGS * eps * sum(A.shape) ** 0.5)
        system = _System(rows, like(x, self.b) / lengths, inverse)
        least_norm = system.project(jnp.zeros(x.size, x.dtype), system.target)
        solvable = system.holds(least_norm, _SOLVABLE_ROUNDINGS * eps)
        return system._replace(inverse=jnp.where(solvable, inverse, jnp.nan))

    def _prepared(self, x: Array) -> "Affine":
        return updated(self, _factored=self._system(x))

    def project(self, x: Array) -> Array:
        x = as_array(x)
        system = self._system(x)
        return system.project(x.ravel(), system.target).reshape(x.shape)

    def _contains(self, x: Array, rtol: Any) -> Array:
        return self._system(x).holds(x.ravel(), rtol)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return self._system(x).project(gradient.ravel(), 0).reshape(x.shape)


def _is_inconsistent(A: np.ndarray, b: np.ndarray) -> bool:
    """Whether the equations have no solution, by more than float32 data could explain."""
    lengths = np.linalg.norm(A, axis=1)
    lengths[lengths == 0] = 1
    rows, target = A / lengths[:, None], b / lengths
    x, *_ = np.linalg.lstsq(rows, target, rcond=None)
    residuals = abs(rows @ x - target)
    magnitudes = abs(rows) @ abs(x)
    # Weighting by the residuals keeps a large equation that holds from hiding the violated ones.
    exceeds_data_error = residuals @ residuals > _FLOAT32_ERROR * residuals @ magnitudes
    exceeds_rounding = residuals.max() > _FLOAT64_ERROR * np.linalg.norm(x)
    return bool(exceeds_data_error and exceeds_rounding)
