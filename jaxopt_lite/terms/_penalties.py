"""Penalties."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._core.term import Term
from .._data import checks
from .._data.arrays import as_array, clip, divide, like, norm, normalised
from . import _spectral
from ._sets import _Bounds
from ._shapes import check_axis, check_broadcast


class _Penalty(Term):
    """A term that is finite everywhere, and whose parameters are weights."""

    def _check(self, x: Array) -> None:
        check_broadcast(self, x)

    def _into_domain(self, x: Array) -> Array:
        return x

    def _penalty(self, x: Array) -> Array:
        return self.value(x)


class _Entrywise(_Penalty):
    """``Σ l1·|x| + ½ Σ l2·|x|²``, in which one of the two parts may be absent."""

    _is_entrywise = True

    def _plus(self, other: Term) -> Term | None:
        if isinstance(other, _Bounds):
            return _Bounded(self, other)
        if not isinstance(other, _Entrywise):
            return None
        l1_weights, l2_weights = [], []
        for penalty in self, other:
            match penalty:
                case L1():
                    l1_weights.append(penalty.weight)
                case SquaredL2():
                    l2_weights.append(penalty.weight)
                case ElasticNet():
                    l1_weights.append(penalty.l1)
                    l2_weights.append(penalty.l2)
        if l1_weights and l2_weights:
            return ElasticNet(sum(l1_weights), sum(l2_weights))
        return L1(sum(l1_weights)) if l1_weights else SquaredL2(sum(l2_weights))


class _Bounded(Term):
    """An entrywise penalty within bounds. The sum is separable, so its prox is the penalty's prox, clipped."""

    penalty: Any
    bounds: Any

    _is_entrywise = True

    def value(self, x: Array) -> Array:
        return self.penalty.value(x) + self.bounds.value(x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return self.bounds.project(self.penalty.prox(x, step))

    def _plus(self, other: Term) -> Term | None:
        if isinstance(other, _Bounded):
            return _Bounded(self.penalty + other.penalty, self.bounds + other.bounds)
        if isinstance(other, _Bounds):
            return _Bounded(self.penalty, self.bounds + other)
        return _Bounded(self.penalty + other, self.bounds) if isinstance(other, _Entrywise) else None

    def _check(self, x: Array) -> None:
        self.penalty._check(x)
        self.bounds._check(x)

    def _into_domain(self, x: Array) -> Array:
        return self.bounds.project(x)

    def _penalty(self, x: Array) -> Array:
        return self.penalty.value(x)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return self.bounds._gradient_mapping(x, self.penalty._gradient_mapping(x, gradient, step), step)

    @property
    def _description(self) -> str:
        return f"{self.penalty._description} + {self.bounds._description}"


class _Norm(_Penalty):
    """A weighted norm."""

    weight: Any = 1.0


class L1(_Entrywise, _Norm):
    """The lasso penalty, ``Σ weight·|x|``.

    >>> print(jl.terms.L1(2).prox(jnp.array([3.0, -1.0]), step=1))
    [1. 0.]
    """

    weight: Any = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, weight=checks.non_negative("L1's weight", self.weight))

    def value(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(like(x, self.weight) * jnp.abs(x))

    def prox(self, x: Array, step: ArrayLike) -> Array:
        x = as_array(x)
        threshold = like(x, step * self.weight)
        sign = divide(x, jnp.abs(x)) if jnp.iscomplexobj(x) else jnp.where(x < 0, -1, 1)
        # With a weight of 0 the prox is the identity, and its derivative must be 1 at x = 0 too.
        return jnp.where((jnp.abs(x) <= threshold) & (threshold > 0), 0, x - sign * threshold)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        if jnp.iscomplexobj(x):
            return super()._gradient_mapping(x, gradient, step)
        return clip(x / step, gradient - self.weight, gradient + self.weight)


class SquaredL2(_Entrywise):
    """The ridge penalty, ``½ Σ weight·|x|²``.

    >>> print(jl.terms.SquaredL2(3).prox(jnp.array([4.0, -2.0]), step=1))
    [ 1.  -0.5]
    """

    weight: Any = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, weight=checks.non_negative("SquaredL2's weight", self.weight))

    def value(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(like(x, self.weight) * jnp.real(x * jnp.conj(x))) / 2

    def prox(self, x: Array, step: ArrayLike) -> Array:
        x = as_array(x)
        return x / like(x, 1 + step * self.weight)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return (gradient + self.weight * x) / (1 + step * self.weight)


class ElasticNet(_Entrywise):
    """The sum of `L1` and `SquaredL2`, ``Σ l1·|x| + ½ Σ l2·|x|²``.

    >>> print(jl.terms.ElasticNet(l1=1, l2=3).prox(jnp.array([5.0, -0.5]), step=1))
    [1. 0.]
    """

    l1: Any = 1.0
    l2: Any = 1.0

    def __post_init__(self) -> None:
        l1 = checks.non_negative("ElasticNet's l1", self.l1)
        l2 = checks.non_negative("ElasticNet's l2", self.l2)
        checks.assign(self, l1=l1, l2=l2)

    def value(self, x: Array) -> Array:
        return L1(self.l1).value(x) + SquaredL2(self.l2).value(x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return SquaredL2(self.l2).prox(L1(self.l1).prox(x, step), step)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return SquaredL2(self.l2)._gradient_mapping(x, L1(self.l1)._gradient_mapping(x, gradient, step), step)


class GroupLasso(_Norm):
    """``Σ weight·‖group‖₂``, where each group runs along ``axis``. ``weight`` broadcasts against ``x.sum(axis)``.

    >>> print(jl.terms.GroupLasso(2.5).prox(jnp.array([[3.0, 4.0], [1.0, 1.0]]), step=1))
    [[1.5 2. ]
     [0.  0. ]]
    """

    weight: Any = 1.0
    axis: int | None = -1

    def __post_init__(self) -> None:
        checks.assign(self, weight=checks.non_negative("GroupLasso's weight", self.weight))

    def _check(self, x: Array) -> None:
        check_axis(self, x, self.axis)
        check_broadcast(self, jnp.sum(x, self.axis))

    def value(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(like(x, self.weight) * norm(x, self.axis))

    def prox(self, x: Array, step: ArrayLike) -> Array:
        x = as_array(x)
        vanishes, penalty_gradient = self._group_threshold(x, step)
        return jnp.where(vanishes, 0, x - like(x, step) * penalty_gradient)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        vanishes, penalty_gradient = self._group_threshold(x - step * gradient, step)
        return jnp.where(vanishes, x / step, gradient + penalty_gradient)

    def _group_threshold(self, x: Array, step: ArrayLike) -> tuple[Array, Array]:
        """Return a mask of the groups that the prox sets to zero, and the penalty's gradient on the others."""
        self._check(x)
        length = norm(x, self.axis, keepdims=True)
        groups_shape = jnp.squeeze(length, self.axis).shape
        weight = jnp.broadcast_to(like(x, self.weight), groups_shape).reshape(length.shape)
        threshold = like(x, step) * weight
        vanishes = (length <= threshold) & (threshold > 0)
        return vanishes, weight * normalised(x, self.axis)


class NuclearNorm(_Norm):
    """``weight`` times the sum of the singular values of a real matrix, which favours low rank.

    >>> print(jl.terms.NuclearNorm(2).prox(jnp.full((2, 2), 3.0), step=1).round(3))
    [[2. 2.]
     [2. 2.]]
    """

    weight: Any = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, weight=checks.size("NuclearNorm's weight", self.weight))

    def _check(self, x: Array) -> None:
        if x.ndim != 2 or jnp.iscomplexobj(x):
            raise ValueError(
                f"NuclearNorm acts on one real matrix, but got {x.dtype}{list(x.shape)}. "
                "In a pytree, give each matrix its own term."
            )

    def value(self, x: Array) -> Array:
        x = as_array(x)
        self._check(x)
        return like(x, self.weight) * _spectral.nuclear_norm(x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        x = as_array(x)
        self._check(x)
        return _spectral.split(x, like(x, step * self.weight)).thresholded

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return gradient + _spectral.split(x - step * gradient, like(x, step * self.weight)).clipped / step
