"""Kernels for the SVM. Any JAX function ``k(x, z)`` of two rows serves as one too."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._data import checks
from ._data.centring import centre
from ._jax.backend import contiguous, dot
from ._jax.control import anywhere
from ._jax.module import Module, redefines, static
from ._jax.sharding import devices

__all__ = ["RBF", "Kernel", "Linear", "Polynomial", "Precomputed"]

_FEW_FEATURES = 16
_MAX_CANCELLATION = {4: 8, 8: 500}  # the typical error, in roundings, that the fast form of RBF may have, by item size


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
        """This kernel, without the fast forms that it inherits if it redefines what they were derived from."""
        return _Redefined(self) if redefines(self, "__call__") else self

    def _for_data(self, training: Array) -> "Kernel":
        """This kernel, in the form that is quickest for rows like these."""
        return self

    def _prepared(self, X: Array) -> Any:
        """The rows of ``X`` as the methods below take them: a pytree of arrays, rows first."""
        return X

    def _diagonal(self, X: Any) -> Array:
        """The kernel between each row and itself."""
        return jax.vmap(lambda x: self._matrix(x[None], x[None])[0, 0])(X)

    def _matrix(self, X: Any, Z: Any) -> Array:
        """The kernel between each row of ``X`` and each row of ``Z``."""
        matrix = jax.vmap(lambda x: jax.vmap(lambda z: self(x, z))(Z))(X)
        if matrix.ndim != 2:
            raise TypeError(f"A kernel must return a scalar for two rows, but returned shape {matrix.shape[2:]}.")
        return matrix.astype(X.dtype)

    def _times(self, X: Any, Z: Any, v: Array) -> Array:
        return dot(self._matrix(X, Z), v)


class Linear(Kernel):
    """``x·z``.

    >>> print(jl.kernels.Linear()(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    11.0
    """

    def __call__(self, x: Array, z: Array) -> Array:
        return dot(x, z)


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
        return (self.gamma * dot(x, z) + self.coef0) ** self.degree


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
        is_narrow = training.shape[1] <= _FEW_FEATURES
        return _NarrowRBF(self.gamma) if is_narrow else _WideRBF(self.gamma, centre(training))


class _NarrowRBF(RBF):
    """With few features, differences cost no more than a matrix product."""

    def _diagonal(self, X: Array) -> Array:
        return 1 + 0 * jnp.sum(X * X, axis=1)  # NaN where the row is

    def _times(self, X: Array, Z: Array, v: Array) -> Array:
        return dot(v.T, self._matrix(Z, X)).T  # X is the longer, and differences run quickest along it

    def _matrix(self, X: Array, Z: Array) -> Array:
        # Contiguous features vectorise, but flattening would gather sharded rows.
        features = Z.T if devices(Z) > 1 else contiguous(Z.T)
        return jnp.exp(-self.gamma * sum((x[:, None] - z) ** 2 for x, z in zip(X.T, features, strict=True)))


class _Rows(NamedTuple):
    features: Array  # as given: centring would round the rows that are nearer to zero than to the centre
    squares: Array  # gamma·‖x − centre‖²


class _WideRBF(RBF):
    """``‖x − z‖² = ‖x‖² + ‖z‖² − 2x·z``, with ``x`` and ``z`` measured from the centre of the data."""

    centre: Any = 0.0

    def _prepared(self, X: Array) -> _Rows:
        return _Rows(X, self.gamma * jnp.sum((X - self.centre) ** 2, axis=1))

    def _diagonal(self, X: _Rows) -> Array:
        return 1 + 0 * X.squares  # NaN where the row is

    def _matrix(self, X: Any, Z: Any) -> Array:
        (X, left), (Z, right) = X, Z
        U, V = X - self.centre, Z - self.centre  # outside the branch, so that a loop over Z centres X once

        def by_product() -> Array:
            return jnp.exp(2 * self.gamma * dot(U, V.T) - left[:, None] - right)

        def by_differences() -> Array:
            return lax.map(jax.checkpoint(lambda z: jax.vmap(self, (0, None))(X, z)), Z).T

        # The sum cancels between two rows that are both far from the centre, as in unscaled data.
        cancels = jnp.minimum(jnp.mean(left**2), jnp.mean(right**2)) > _MAX_CANCELLATION[X.dtype.itemsize] ** 2
        return lax.cond(anywhere(cancels), by_differences, by_product)


class Precomputed(Kernel):
    """``X`` is the kernel matrix itself: n × n to fit, and new rows × n to predict.

    >>> model = jl.svm.fit(jnp.eye(2), [0, 1], kernel=jl.kernels.Precomputed())
    >>> print(model.predict([[0.1, 0.9]]))
    [1]
    """

    def __call__(self, x: Array, z: Array) -> Array:
        raise NotImplementedError("Precomputed is no function of two rows. Its values are the entries of X.")


class _Function(Kernel):
    function: Callable[[Array, Array], Array] = static()

    def __call__(self, x: Array, z: Array) -> Array:
        return self.function(x, z)


class _Redefined(Kernel):
    kernel: Kernel

    def __call__(self, x: Array, z: Array) -> Array:
        return self.kernel(x, z)
