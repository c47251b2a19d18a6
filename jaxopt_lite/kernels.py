"""Kernels for the SVM. Any JAX function ``k(x, z)`` of two rows serves as one too."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._data import checks
from ._data.arrays import take
from ._data.centring import centre
from ._jax.backend import dot
from ._jax.control import batch_any
from ._jax.module import Module, redefines, static
from ._jax.sharding import devices
from ._jax.tracing import call_releasing_constants

__all__ = ["RBF", "Kernel", "Linear", "Polynomial", "Precomputed"]

_FEATURES_PER_PASS = 8  # one pass over a tile adds the squared differences of this many features
_MAX_CANCELLATION = {4: 8, 8: 500}  # by item size: the typical error, in eps, that RBF's expanded form may have


class Kernel(Module):
    """A symmetric, positive semidefinite function of two rows.

    A subclass declares its parameters as annotated fields and defines ``__call__``. New values of those
    parameters then compile nothing, and can be differentiated.

    >>> class Laplace(jl.kernels.Kernel):
    ...     gamma: float
    ...     def __call__(self, x, z):
    ...         return jnp.exp(-self.gamma * jnp.sum(jnp.abs(x - z)))
    >>> print(jl.svm.fit([[0], [1], [2]], [0, 1, 0], C=10, kernel=Laplace(1.0)).predict([[0.9]]))
    [1]
    """

    @abstractmethod
    def __call__(self, x: Array, z: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, z).")

    def _as_defined(self) -> "Kernel":
        """Return this kernel, without its inherited fast forms if a subclass has redefined ``__call__``."""
        return _Redefined(self) if redefines(self, "__call__") else self

    def _for_data(self, training: Array) -> "Kernel":
        """Return this kernel in the form that is quickest for rows like these."""
        return self

    def _prepared(self, X: Array) -> Any:
        """Convert ``X`` to the form that the methods below take: a pytree of arrays, rows first."""
        return X

    def _tile(self, X: Any, index: Array) -> Any:
        """Select some of the prepared rows, for `_matrix` and `_times`."""
        return take(X, index)

    def _diagonal(self, X: Any) -> Array:
        """Return the kernel between each row and itself."""
        return jax.vmap(lambda x: self._matrix(x[None], x[None])[0, 0])(X)

    def _matrix(self, X: Any, Z: Any) -> Array:
        """Return the kernel between each row of ``X`` and each row of ``Z``."""
        matrix = jax.vmap(lambda x: jax.vmap(lambda z: call_releasing_constants(self, x, z))(Z))(X)
        if matrix.ndim != 2:
            raise TypeError(f"A kernel must return a scalar for two rows, but returned shape {matrix.shape[2:]}.")
        return matrix.astype(X.dtype)

    def _times(self, X: Any, Z: Any, v: Array) -> Array:
        return jnp.sum(self._matrix(X, Z) * v, axis=1)  # unlike a second product, this never stores the matrix


class Linear(Kernel):
    """``x·z``.

    >>> print(jl.kernels.Linear()(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    11.0
    """

    def __call__(self, x: Array, z: Array) -> Array:
        return dot(x, z)

    def _of_products(self, products: Array) -> Array:
        return products


class Polynomial(Kernel):
    """``(gamma·x·z + coef0)^degree``.

    >>> print(jl.kernels.Polynomial(2, gamma=1, coef0=1)(jnp.ones(2), jnp.ones(2)))
    9.0
    """

    degree: int = 3
    gamma: Any = 1.0
    coef0: Any = 0.0

    def __post_init__(self) -> None:
        checks.assign(
            self,
            degree=checks.count("degree", self.degree, 1),
            gamma=checks.positive("gamma", self.gamma),
            coef0=checks.scalar("coef0", self.coef0, np.isfinite, "finite"),
        )

    def __call__(self, x: Array, z: Array) -> Array:
        return self._of_products(dot(x, z))

    def _of_products(self, products: Array) -> Array:
        return (self.gamma * products + self.coef0) ** self.degree


class RBF(Kernel):
    """``exp(−gamma·‖x − z‖²)``.

    >>> print(jl.kernels.RBF(0.5)(jnp.ones(2), jnp.ones(2)))
    1.0
    """

    gamma: Any = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, gamma=checks.positive("gamma", self.gamma))

    def __call__(self, x: Array, z: Array) -> Array:
        return jnp.exp(-self.gamma * jnp.sum((x - z) ** 2))

    def _for_data(self, training: Array) -> Kernel:
        return _ExpandedRBF(self.gamma, centre(training))

    def _cancels(self, left: Array, right: Array) -> Array:
        """Return whether ``‖x‖² + ‖z‖² − 2x·z`` loses too many digits, given the squared row norms on each side.

        The terms cancel between two rows that are both far from the origin, as in unscaled data.
        """
        error = jnp.minimum(jnp.mean((self.gamma * left) ** 2), jnp.mean((self.gamma * right) ** 2))
        return batch_any(error > _MAX_CANCELLATION[left.dtype.itemsize] ** 2)


class _Rows(NamedTuple):
    augmented: Array  # [u, ‖u‖², 1], where u is the row less the centre
    features: Array  # the rows as given: centring would round the rows that are nearer to zero than to the centre
    indices: Array | None = None  # the positions of these rows in ``features``, which is seldom read. None means all

    @property
    def squares(self) -> Array:
        return self.augmented[:, -2]

    def distance_factor(self) -> Array:
        """Return ``[2u, −1, −‖u‖²]``, whose product with an augmented row is minus their squared distance."""
        from_end = jnp.arange(-self.augmented.shape[1], 0)  # a select vectorises, and a concatenation does not
        return jnp.where(from_end < -2, 2 * self.augmented, jnp.where(from_end == -2, -1, -self.squares[:, None]))

    def by_feature(self) -> Array:
        return (self.features if self.indices is None else take(self.features, self.indices)).T


class _ExpandedRBF(RBF):
    """RBF with a tile's squared distances from one matrix product, or from differences where that would cancel."""

    centre: Any = 0.0

    def _prepared(self, X: Array) -> _Rows:
        U = X - self.centre
        squares = jnp.sum(U * U, axis=1, keepdims=True)
        return _Rows(jnp.hstack([U, squares, jnp.ones_like(squares)]), X)

    def _tile(self, X: _Rows, index: Array) -> _Rows:
        if devices(X) > 1:  # to prepare them again costs less than to send them twice
            return self._prepared(take(X.features, index))
        return _Rows(take(X.augmented, index), X.features, index)

    def _diagonal(self, X: _Rows) -> Array:
        return 1 + 0 * X.squares  # NaN for a row that is not finite

    def _matrix(self, X: _Rows, Z: _Rows) -> Array:
        return self._reduced(lambda matrix: matrix, X, Z)

    def _times(self, X: _Rows, Z: _Rows, v: Array) -> Array:
        return self._reduced(lambda matrix: jnp.sum(matrix * v, axis=1), X, Z)

    def _reduced(self, reduce: Callable[[Array], Array], X: _Rows, Z: _Rows) -> Array:
        """Return ``reduce(K)``. It is applied within each branch, so that XLA fuses it with the exponential."""

        def by_product() -> Array:
            is_tall = len(X.augmented) > len(Z.augmented)
            left, right = (X.augmented, Z.distance_factor()) if is_tall else (X.distance_factor(), Z.augmented)
            return reduce(jnp.exp(self.gamma * dot(left, right.T)))

        def by_differences() -> Array:
            return reduce(jnp.exp(-self.gamma * _squared_distances(X.by_feature(), Z.by_feature())))

        return lax.cond(self._cancels(X.squares, Z.squares), by_differences, by_product)


def _squared_distances(left: Array, right: Array) -> Array:
    """Return the squared distance between each column of ``left`` and each column of ``right``."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, features: tuple[Array, Array]) -> tuple[Array, None]:
        return total + sum((x[:, None] - z) ** 2 for x, z in zip(*features, strict=True)), None

    def in_passes(features: Array) -> Array:
        padded = jnp.pad(features, [(0, -len(features) % _FEATURES_PER_PASS), (0, 0)])
        return padded.reshape(-1, _FEATURES_PER_PASS, features.shape[1])

    zeros = jnp.zeros((left.shape[1], right.shape[1]), left.dtype)
    total, _ = lax.scan(add, zeros, (in_passes(left), in_passes(right)))
    return total


class Precomputed(Kernel):
    """A marker that ``X`` is the kernel matrix itself: n × n to fit, and new rows × n to predict.

    >>> model = jl.svm.fit(jnp.eye(2), [0, 1], kernel=jl.kernels.Precomputed())
    >>> print(model.predict([[0.1, 0.9]]))
    [1]
    """

    def __call__(self, x: Array, z: Array) -> Array:
        raise NotImplementedError("Precomputed is not a function of two rows. Its values are the entries of X.")


class _Function(Kernel):
    function: Callable[[Array, Array], Array] = static()

    def __call__(self, x: Array, z: Array) -> Array:
        return self.function(x, z)


class _Redefined(Kernel):
    kernel: Kernel

    def __call__(self, x: Array, z: Array) -> Array:
        return self.kernel(x, z)
