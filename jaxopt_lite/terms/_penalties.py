"""Penalties."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._core.term import Term
from .._data import checks
from .._data.arrays import as_array, by_row, clip, divide, like, norm, normalised
from .._jax.module import updated
from . import _spectral
from ._sets import _Bounds


class _Penalty(Term):
    """A term that is finite everywhere, and whose parameters are weights."""

    def _check(self, x: Array) -> None:
        self._check_shapes(x)

    def _into_domain(self, x: Array) -> Array:
        return x

    def _penalty(self, x: Array) -> Array:
        return self.value(x)


class _Entrywise(_Penalty):
    """A sum over the entries, in which zeros cost nothing."""

    _is_entrywise = True

    def _by_feature(self) -> Term:
        return self._with_columns()

    def _plus(self, other: Term) -> Term | None:
        if isinstance(other, _Bounds):
            return _Bounded(self, other)
        if not isinstance(other, _Entrywise):
            return None
        (l2, lasso), (other_l2, other_lasso) = self._without_ridge(), other._without_ridge()
        l1s, l2s = [t._l1_weight() for t in (lasso, other_lasso) if t], [w for w in (l2, other_l2) if w is not None]
        return ElasticNet(sum(l1s), sum(l2s)) if l1s and l2s else L1(sum(l1s)) if l1s else SquaredL2(sum(l2s))


class _Bounded(Term):
    """An entrywise penalty within bounds. In one variable, the prox of such a sum is the penalty's, clipped."""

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

    def _by_feature(self) -> Term:
        return self._with_columns()

    def _without_ridge(self) -> tuple[Any, Term]:
        ridge, rest = self.penalty._without_ridge()
        return ridge, self.bounds if rest is None else _Bounded(rest, self.bounds)

    def _l1_weight(self) -> Any:
        return self.penalty._l1_weight()

    def _domain(self, x: Array) -> tuple[Array, Array]:
        return self.bounds._bounds(x)

    def _rescaled(self, scale: Array, shape: tuple[int, ...]) -> Term:
        return _Bounded(self.penalty._rescaled(scale, shape), self.bounds._rescaled(scale, shape))

    def _dual_norm(self, gradient: Array) -> Array:
        """Ignore the entries whose descent direction a bound blocks."""
        lower, upper = self._domain(gradient)
        may_move = (lower < upper) & jnp.where(gradient > 0, lower < 0, upper > 0)
        return self.penalty._dual_norm(may_move * gradient)

    def _multiplied(self, factor: Array) -> Term:
        return _Bounded(self.penalty._multiplied(factor), self.bounds)

    @property
    def _description(self) -> str:
        return f"{self.penalty._description} + {self.bounds._description}"


class _Norm(_Penalty):
    weight: Any = 1.0

    def _norm_weight(self) -> Any:
        return self.weight

    def _multiplied(self, factor: Array) -> Term:
        return updated(self, weight=factor * self.weight)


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
        # With no weight the prox is the identity, at zero too.
        return jnp.where((jnp.abs(x) <= threshold) & (threshold > 0), 0, x - sign * threshold)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        if jnp.iscomplexobj(x):
            return super()._gradient_mapping(x, gradient, step)
        return clip(x / step, gradient - self.weight, gradient + self.weight)

    def _l1_weight(self) -> Any:
        return self.weight

    def _rescaled(self, scale: Array, shape: tuple[int, ...]) -> Term:
        return updated(self, weight=self.weight / by_row(scale, jnp.ones(shape, scale.dtype)))

    def _dual_norm(self, gradient: Array) -> Array:
        return jnp.max(divide(jnp.abs(gradient), self.weight))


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

    def _without_ridge(self) -> tuple[Any, None]:
        return self.weight, None


class ElasticNet(_Entrywise):
    """The sum of `L1` and `SquaredL2`, ``Σ l1·|x| + ½ Σ l2·|x|²``.

    >>> print(jl.terms.ElasticNet(l1=1, l2=3).prox(jnp.array([5.0, -0.5]), step=1))
    [1. 0.]
    """

    l1: Any = 1.0
    l2: Any = 1.0

    def __post_init__(self) -> None:
        l1, l2 = checks.non_negative("ElasticNet's l1", self.l1), checks.non_negative("ElasticNet's l2", self.l2)
        checks.assign(self, l1=l1, l2=l2)

    def value(self, x: Array) -> Array:
        return L1(self.l1).value(x) + SquaredL2(self.l2).value(x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return SquaredL2(self.l2).prox(L1(self.l1).prox(x, step), step)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return SquaredL2(self.l2)._gradient_mapping(x, L1(self.l1)._gradient_mapping(x, gradient, step), step)

    def _without_ridge(self) -> tuple[Any, Term]:
        return self.l2, updated(L1(), weight=self.l1)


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
        self._check_axis(x, self.axis)
        self._check_shapes(jnp.sum(x, self.axis))

    def value(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(like(x, self.weight) * norm(x, self.axis))

    def prox(self, x: Array, step: ArrayLike) -> Array:
        x = as_array(x)
        vanishes, own_gradient = self._on_groups(x, step)
        return jnp.where(vanishes, 0, x - like(x, step) * own_gradient)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        vanishes, own_gradient = self._on_groups(x - step * gradient, step)
        return jnp.where(vanishes, x / step, gradient + own_gradient)

    def _rescaled(self, scale: Array, shape: tuple[int, ...]) -> Term | None:
        groups_are_rows = len(shape) == 2 and self.axis in (1, -1)
        return updated(self, weight=self.weight / scale) if groups_are_rows else None

    def _dual_norm(self, gradient: Array) -> Array:
        return jnp.max(divide(norm(gradient, self.axis), self.weight))

    def _on_groups(self, x: Array, step: ArrayLike) -> tuple[Array, Array]:
        """Which groups the prox sets to zero, and the penalty's gradient on the others."""
        self._check(x)
        length = norm(x, self.axis, keepdims=True)
        weight = jnp.broadcast_to(like(x, self.weight), jnp.squeeze(length, self.axis).shape).reshape(length.shape)
        threshold = like(x, step) * weight
        return (length <= threshold) & (threshold > 0), weight * normalised(x, self.axis)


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
        return _spectral.split(x, like(x, step * self.weight)).above

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return gradient + _spectral.split(x - step * gradient, like(x, step * self.weight)).rest / step

    def _dual_norm(self, gradient: Array) -> Array:
        return divide(jnp.max(jnp.linalg.svd(gradient, compute_uv=False)), self.weight)
