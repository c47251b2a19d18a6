"""The dual problem, and what it means to have solved it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Problem
from .._core.result import Status
from .._core.stopping import Standing, Tolerance, Verdict, converged_if
from .._data.arrays import divide, inner, largest
from .._jax.module import Module, PyTree
from ..terms import BoxHyperplane
from ._data import Data
from ._gram import Gram, gram

_DEFAULT_TOL = 1e-3
_TIGHT_TOL = 1e-8  # at 1e-3 the set of free support vectors can be wrong, and the derivative with it


class Dual(Module):
    """Minimise ``½βᵀKβ + linear·α``, where ``β = signs·α``, with ``0 <= α <= upper`` and ``Σβ = 0``."""

    gram: Gram
    signs: Array
    linear: Array
    upper: Array
    copies: int  # variables a row
    tight: bool  # whether to solve as tightly as for a derivative

    @staticmethod
    def of(data: Data) -> "Dual":
        copies = len(data.signs) // len(data.y)
        return Dual(gram(data.kernel, data.X), data.signs, data.linear, data.upper, copies, data.tight)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """On ``β``."""
        return jnp.where(self.signs < 0, -self.upper, 0), jnp.where(self.signs > 0, self.upper, 0)

    def by_row(self, v: Array) -> Array:
        """The sum over each row's variables; of a mask, whether any is set."""
        return v.reshape(self.copies, -1).sum(axis=0).astype(v.dtype)

    def shown(self, alpha: Array) -> Array:
        """The one alpha a row that users see."""
        if self.copies == 1:
            return alpha
        dual_coef = self.by_row(self.signs * alpha)
        return jnp.where(dual_coef < 0, -dual_coef, dual_coef)

    def unfolded(self, dual_coef: Array) -> Array:
        """The variables that give these coefficients."""
        return jnp.maximum(self.signs * jnp.tile(dual_coef, self.copies), 0)

    def diagonal(self) -> Array:
        return jnp.tile(self.gram.diagonal(), self.copies)

    def block(self, index: Array) -> Array:
        return self.gram.block(index % (len(self.signs) // self.copies))

    def times(self, v: Array, wanted: Array) -> Array:
        return jnp.tile(self.gram.times(self.by_row(v), self.by_row(wanted)), self.copies)

    def between(self, v: Array, wanted: Array, used: Array) -> Array:
        return jnp.tile(self.gram.between(*map(self.by_row, (v, wanted, used))), self.copies)

    def value(self, alpha: Array, gradient: Array) -> Array:
        return jnp.sum(alpha * (gradient + self.linear)) / 2

    def free(self, alpha: Array) -> tuple[Array, Array]:
        """The variables strictly inside their bounds, and alpha. If all are there by rounding alone, none is."""
        dust = jnp.minimum(4 * jnp.finfo(alpha.dtype).eps * jnp.sum(alpha), self.upper / 4)
        some = jnp.any((alpha > dust) & (alpha < self.upper - dust)) | jnp.isnan(alpha)
        alpha = jnp.where(some, alpha, jnp.where(alpha >= self.upper - dust, self.upper, 0 * alpha))
        return (alpha > 0) & (alpha < self.upper), alpha

    def witnesses(self, alpha: Array, gradient: Array, free: Array) -> Array:
        """The variables whose mean pull is the intercept: the free ones, or else the two that limit it."""
        ends = jnp.argmax(sides(self.signs * alpha, -self.signs * gradient, *self.bounds), axis=1)
        return jnp.where(jnp.any(free), free, jnp.zeros_like(free).at[ends].set(True))

    def intercept(self, gradient: Array, witnesses: Array) -> Array:
        return -jnp.mean(self.signs * gradient, where=witnesses)

    def gap(self, alpha: Array, gradient: Array, intercept: Array) -> Array:
        """The primal point is ``(w, b)``. For a hard margin it is stretched until every row is outside the margin."""
        slack, hard = gradient + self.signs * intercept, jnp.any(self.upper == jnp.inf)
        soft_gap = inner(alpha, slack) + inner(jnp.where(hard, 0, self.upper), jnp.maximum(-slack, 0))
        margin, energy = 1 + jnp.min(jnp.where(self.upper > 0, slack, jnp.inf)), inner(alpha, gradient + 1)
        hard_gap = jnp.where(margin > 0, (energy + divide(energy, margin**2)) / 2 - jnp.sum(alpha), jnp.inf)
        return jnp.maximum(jnp.where(hard, hard_gap, soft_gap), 0)


def sides(beta: Array, pull: Array, lower: Any, upper: Any) -> Array:
    """The pull on each variable that can rise, and minus the pull on each that can fall; ``-inf`` for the others."""
    return jnp.stack([jnp.where(beta < upper, pull, -jnp.inf), jnp.where(beta > lower, -pull, -jnp.inf)])


def violation(alpha: Array, gradient: Array, signs: Array, upper: Array) -> Array:
    """The largest KKT violation by a pair, LIBSVM's measure."""
    bounds = jnp.where(signs < 0, -upper, 0), jnp.where(signs > 0, upper, 0)
    worst = jnp.max(sides(signs * alpha, -signs * gradient, *bounds), axis=1)
    return jnp.maximum(jnp.sum(worst), 0 * largest(gradient))


class Alphas(BoxHyperplane):
    """The dual's feasible set."""

    def _optimality(self, x: Array, gradient: Array, step: Array) -> Array:
        return violation(x, gradient, self.normal, self.upper)


class KKT(Tolerance):
    """Stop at a violation of ``tol``, or when a hard margin proves impossible."""

    enough: Array  # the violation to settle for if rounding keeps ``tol`` out of reach
    diagonal: Array  # of the kernel matrix
    unit: Array  # the size of the linear term
    hard: Array  # whether C is infinite
    floored: bool  # whether the rounding error of the gradient replaces an ``enough`` that is smaller

    @classmethod
    def of(cls, dual: Dual, tol: Array | None, implicit: bool) -> Any:
        kept, dtype = dual.upper > 0, dual.signs.dtype
        enough = jnp.asarray(_DEFAULT_TOL if tol is None else tol, dtype)
        unit = largest(dual.linear * kept)
        if dual.copies > 1:  # an outlier in y sits at its bound, and must not loosen the test for the others
            sizes = lax.stop_gradient(jnp.abs(dual.linear))
            unit = jnp.fmin(unit, 8 * jnp.nanmedian(jnp.where(kept & (sizes > 0), sizes, jnp.nan)))
        aim = jnp.where(
            (is_differentiated(dual) & implicit) | dual.tight, jnp.minimum(enough, _TIGHT_TOL * unit), enough
        )
        return cls(aim, enough, jnp.abs(dual.diagonal()) * kept, unit, jnp.any(dual.upper == jnp.inf), tol is None)

    def noise(self, squares: Array) -> Array:
        """The rounding error to expect in ``Kv``, given ``Σvᵢ²Kᵢᵢ``."""
        return 4 * jnp.finfo(squares.dtype).eps * jnp.sqrt(jnp.max(self.diagonal)) * jnp.sqrt(squares)

    def floor(self, alpha: Array) -> Array:
        """The rounding error to expect in the gradient."""
        return self.noise(inner(alpha * alpha, self.diagonal)) + 4 * jnp.finfo(alpha.dtype).eps * self.unit

    def allowed(self, alpha: Array, stalled: Any = False) -> Array:
        floor = jnp.minimum(self.floor(alpha) * jnp.where(stalled, 4, 1), 0.05 * self.unit)
        floor = floor if self.floored else jnp.minimum(floor, self.enough)
        return jnp.maximum(jnp.where(stalled, self.enough, self.tol), floor)

    def decides_at_once(self, problem: Problem) -> bool:
        return False

    def due(self, problem: Problem, at: Standing) -> Array:
        solved = (at.optimality <= self.allowed(self._alpha(at))) & ~(self.exhaustive & problem.unrolled)
        return solved | self._touching(problem, at, 4)

    def verdict(self, problem: Problem, at: Standing, stalled: Array) -> Verdict:
        solved = at.optimality <= self.allowed(self._alpha(at), stalled)
        touching = self._touching(problem, at, jnp.where(stalled, 256, 4))
        return Verdict(jnp.where(touching, jnp.int32(Status.UNBOUNDED), converged_if(solved)))

    def _alpha(self, at: Standing) -> Array:
        return at.point.x

    def _energy(self, at: Standing) -> Array:
        """``xᵀQx``."""
        return inner(at.point.x, at.point.gradient + 1)

    def _touching(self, problem: Problem, at: Standing, roundings: Any) -> Array:
        """Whether the squared distance between the hulls, ``4xᵀQx/(Σx)²``, is within so many rounding errors of 0."""
        total, energy = jnp.sum(at.point.x), self._energy(at)
        return self.hard & (total > 0) & (4 * energy <= roundings * problem.eps * jnp.max(self.diagonal) * total**2)


@jax.custom_jvp
def _probe(inputs: PyTree) -> Array:
    return jnp.zeros(())


_probe.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())), symbolic_zeros=True)


def is_differentiated(inputs: PyTree) -> Array:
    """Whether a derivative with respect to the inputs is being taken, which only a derivative rule can know."""
    return lax.stop_gradient(_probe(inputs)) > 0
