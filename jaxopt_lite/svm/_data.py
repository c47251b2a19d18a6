"""Checking and converting training data."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from .._data import checks, pytrees, sparse, tables
from .._data.centring import centre
from .._data.sparse import Sparse
from ..kernels import Kernel, Linear, Precomputed, _Function


class Data(NamedTuple):
    """A training set with its settings. Regression has two variables a row: for a fit below ``y``, then above."""

    X: Any
    y: Array
    weights: Array
    C: Any
    kernel: Kernel
    epsilon: Any = None  # None for classification
    tight: bool = False  # whether to solve as tightly as for a derivative

    @property
    def classes(self) -> Array | None:
        return jnp.stack([jnp.min(self.y), jnp.max(self.y)]) if self.epsilon is None else None

    @property
    def signs(self) -> Array:
        """The ±1 of each variable."""
        if self.epsilon is None:
            return jnp.where(self.y == jnp.max(self.y), 1, -1).astype(self.X.dtype)
        return jnp.repeat(jnp.array([1, -1], self.X.dtype), len(self.y))

    @property
    def linear(self) -> Array:
        """The linear term of the negated dual. NaN if traced data, which could not be refused, is unsound."""
        weighed, signs = self.weights > 0, self.signs
        sound = jnp.all(self.weights >= 0) & jnp.any(weighed) & (self.C > 0)
        if self.epsilon is None:
            negative, positive = self.y == jnp.min(self.y), signs > 0
            sound &= jnp.all(negative ^ positive) & jnp.any(negative & weighed) & jnp.any(positive & weighed)
            linear = -jnp.ones_like(signs)
        else:
            sound &= (self.epsilon >= 0) & (jnp.inf > self.C)
            linear = self.epsilon - signs * jnp.tile(self.y, 2)
        return linear + jnp.where(sound, 0, jnp.nan).astype(signs.dtype)

    @property
    def upper(self) -> Array:
        """The bound on each variable."""
        soft = jnp.isfinite(self.C)  # inf·0 must appear neither here nor in the derivative
        upper = jnp.where(soft | (self.weights == 0), jnp.where(soft, self.C, 0) * self.weights, jnp.inf)
        return upper if self.epsilon is None else jnp.tile(upper, 2)

    def centred(self) -> "Centred":
        """The data with the origins of ``X`` and ``y`` moved where that changes only the intercept, to keep digits."""
        moves_rows = isinstance(self.kernel, Linear) and not isinstance(self.X, Sparse)
        origin = centre(jnp.asarray(self.X), self.weights) if moves_rows else None
        level = 0 if self.epsilon is None else centre(jnp.asarray(self.y), self.weights)
        return Centred(self._replace(X=self.X if origin is None else self.X - origin, y=self.y - level), origin, level)


class Centred(NamedTuple):
    data: Data
    origin: Array | None  # that was taken off X
    level: Any  # that was taken off y


def rows(X: Any, keep_sparse: bool) -> Any:
    """A table as a matrix of floats."""
    if scipy.sparse.issparse(X) and not keep_sparse:
        checks.room_for("A kernel other than Linear", X.shape, X.dtype, "Use Linear, or fewer features.")
        X = X.toarray()
    return sparse.as_pytree(tables.features(X))


def checked(X: Any, y: Any, sample_weight: Any, C: Any, kernel: Any, epsilon: Any = None) -> Data:
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a kernel object, such as jl.kernels.RBF(0.1), or a function, but got {kernel!r}."
        )
    kernel = kernel._as_defined() if isinstance(kernel, Kernel) else _Function(kernel)
    X = rows(X, keep_sparse=isinstance(kernel, Linear))
    if isinstance(kernel, Precomputed) and X.shape[0] != X.shape[1]:
        raise ValueError(f"With Precomputed, X must be the square kernel matrix, but has shape {X.shape}.")
    y, weights = tables.targets(y, len(X)), tables.weights(sample_weight, len(X))
    if epsilon is None:
        tables.two_classes(y, weights, "The SVM", "Fit one pair at a time.")
        C = checks.scalar("C", C, lambda c: c > 0, "positive (math.inf for a hard margin)")
    else:
        y, C = y.astype(X.dtype), checks.positive("C", C)
        epsilon = checks.scalar("epsilon", epsilon, lambda e: (e >= 0) & (e < np.inf), "finite and at least 0")
    return Data(X, y, *pytrees.settings((weights, C, kernel, epsilon), X.dtype))
