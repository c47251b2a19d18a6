"""The nonsmooth part of a problem."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._data.arrays import largest
from .._jax.module import Module


class Term(Module):
    """A penalty or a constraint set, known through its value and its prox.

    A subclass declares its parameters as annotated fields and defines those two methods. It is then a
    frozen dataclass and a pytree, and works with every solver that takes all terms, derivatives included.

    >>> class Ridge(jl.terms.Term):
    ...     weight: float
    ...     def value(self, x):
    ...         return self.weight * jnp.sum(x**2) / 2
    ...     def prox(self, x, step):
    ...         return x / (1 + step * self.weight)
    >>> result = jl.minimize(lambda x: (x - 3) ** 2 / 2, 0.0, term=Ridge(2.0))
    >>> round(float(result.x), 3)
    1.0
    """

    def value(self, x: Array) -> Array:
        """The penalty at ``x``; for a set, 0 inside and ``inf`` outside."""
        raise NotImplementedError(f"{type(self).__name__} must define value(self, x).")

    def prox(self, x: Array, step: ArrayLike) -> Array:
        """The ``z`` that minimises ``value(z) + ‖z − x‖² / (2·step)``."""
        raise NotImplementedError(f"{type(self).__name__} must define prox(self, x, step).")

    # The methods below follow from those two. Built-in terms override them with sharper forms.

    def _check(self, x: Array) -> None:
        """Refuse an ``x`` that this term cannot act on."""

    def _bounds(self, x: Array) -> tuple[Array, Array] | None:
        """The lower and upper bounds, shaped like ``x``, if this term is a box."""
        return None

    def _prepared(self, x: Array) -> "Term":
        """This term, with any work that all proxes on arrays like ``x`` share already done."""
        return self

    def _entropic(self, logs: Array) -> tuple[Array, Array] | None:
        """The projection of ``exp(logs)`` in relative entropy, and its logarithm, if this set has one."""
        return None

    def _enter(self, x: Array) -> Array:
        """``x``, or its projection if it is outside the domain."""
        return jnp.where(jnp.isfinite(self.value(x)), x, self.prox(x, jnp.finfo(x.dtype).eps))

    def _penalty(self, x: Array) -> Array:
        """The value at an output of the prox, which only rounding can put outside the domain."""
        value = self.value(x)
        return jnp.where(value == jnp.inf, 0, value)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        """``(x − prox(x − step·gradient)) / step``, which stays right when the step is lost in rounding."""
        moved = x - step * gradient
        return gradient + (moved - self.prox(moved, step)) / step

    def _optimality(self, x: Array, gradient: Array, step: Array) -> Array:
        return largest(self._gradient_mapping(x, gradient, step))

    def _check_axis(self, x: Array, axis: int | None) -> None:
        if axis is not None and not -x.ndim <= axis < x.ndim:
            raise ValueError(f"{type(self).__name__}'s axis is {axis}, but the variables have shape {x.shape}.")

    def _check_shapes(self, x: Array, *names: str) -> None:
        for name in names or [field.name for field in dataclasses.fields(self)]:
            shape = np.shape(getattr(self, name))
            if len(shape) > x.ndim or any(a not in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False)):
                raise ValueError(
                    f"{type(self).__name__}'s {name} has shape {shape}, which does not broadcast to the "
                    f"shape {x.shape} of the variables it acts on."
                )


def as_array(x: Any) -> Array:
    """A list or an integer array as an array of floats."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def like(x: Array, parameter: Any) -> Array:
    """A term's parameter in the precision of ``x``."""
    return jnp.asarray(parameter, jnp.finfo(x.dtype).dtype)
