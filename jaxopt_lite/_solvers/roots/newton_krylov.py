"""The inexact Newton method (Dembo, Eisenstat and Steihaug, 1982)."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import divide, norm, or_one, sign_pattern
from ..._jax.autodiff import with_derivative_of
from ..._jax.control import when
from ..._jax.module import frozen
from ..._linalg.equilibration import equilibrating_scales
from ..._linalg.krylov import bicgstab, least_squares, step_budget
from ..._linalg.operators import Operator
from ..._problems.equations import Equations, RootPoint
from ..bounds import zero_where_blocked
from .safeguarded_newton import Direction, SafeguardedNewton

_MAX_FORCING = 0.01  # the relative residual of a linear solve
_FORCING_FACTOR = 0.9  # times the square of the last decrease: the second choice of Eisenstat and Walker (1996)
_GOAL_FRACTION = 0.1  # no linear solve aims below this fraction of the residual that is asked for
# The budget of BiCGStab. On a grid it needs about as many steps as the grid is wide.
_STEPS_PER_VARIABLE = 2
_MAX_STEPS = 10_000
_CHEAP_SOLVE = 24  # Jacobian products. Equilibration takes 12, so it is skipped after a solve of no more than this


class NewtonKrylov(SafeguardedNewton):
    """Newton's method for `root` and `fixed_point`, with no matrix. It takes bounds.

    Each step solves its linear system only as well as the progress warrants, by BiCGStab on products with the
    Jacobian. It has the safeguards of `Newton`, and holds about twenty vectors.

    >>> result = jl.root(lambda x: x**3 + x - jnp.roll(x, 1) - 8, jnp.ones(5000), solver=jl.NewtonKrylov())
    >>> print(result.x[:3].round(3))
    [2. 2. 2.]
    """

    # Escapes are kept short: where descent stagnates the Jacobian is singular, and Krylov solves are slowest.
    _escape_steps = 10
    _max_escapes = 1

    def _init_memory(self, problem: Equations, point: RootPoint) -> Array:
        """The memory says whether to equilibrate the next Jacobian."""
        return jnp.bool_(True)

    def _direction(
        self, problem: Equations, point: RootPoint, damping: Array, memory: Array
    ) -> tuple[Direction, Any, Any]:
        found = with_derivative_of(_differentiable_step, _step, problem, point, damping, memory)
        weights = divide(1, norm(found.weights * point.residual)) * found.weights
        direction = Direction.of(found.step, weights, weights * point.residual, weights * found.change)
        may_scale = found.is_scaled | (found.products > _CHEAP_SOLVE)
        return direction, may_scale, found.products


class _Step(NamedTuple):
    step: Array
    change: Array  # the Jacobian times the step
    weights: Array  # the factors on the rows
    is_scaled: Array  # whether any of those differs from 1
    products: Array  # with the Jacobian


class _System(NamedTuple):
    """The equilibrated Jacobian ``diag(left)·J·diag(right)``, and the relative residual to solve it to."""

    jacobian: Operator
    left: Array
    right: Array
    forcing: Array

    @staticmethod
    def of(problem: Equations, point: RootPoint, may_scale: Array) -> "_System":
        jacobian = problem.operator(point.x).finite()
        ones = jnp.ones_like(point.x)
        rows, columns = (ones, ones) if problem.is_map else equilibrating_scales(*jacobian, point.x, may_scale)
        decrease = point.max_residual / point.last_max_residual
        enough = _GOAL_FRACTION * divide(problem.target_residual, point.max_residual)
        forcing = jnp.clip(jnp.maximum(_FORCING_FACTOR * decrease**2, enough), problem.eps**0.5, _MAX_FORCING)
        return _System(jacobian, 1 / rows, 1 / columns, jnp.where(decrease > 0, forcing, _MAX_FORCING))

    def solve(self, problem: Equations, b: Array) -> tuple[Array, Array]:
        """``J⁻¹b``, or zero if that fails, and the products that it took."""
        budget = min(_STEPS_PER_VARIABLE * b.size, _MAX_STEPS)
        scaled = self.jacobian.scaled(self.left, self.right)
        found = bicgstab(scaled.times, self.left * b, self.forcing, budget, problem.eps)
        return jnp.where(found.rr < 1, self.right * found.x, 0), 2 * found.steps

    @property
    def T(self) -> "_System":
        return _System(self.jacobian.T, self.right, self.left, self.forcing)


def _step(problem: Equations, point: RootPoint, damping: Array, may_scale: Array) -> _Step:
    x = point.x
    system = _System.of(problem, point, may_scale)

    def damped(_: Any) -> tuple[Array, Array]:
        # The damping is relative to the root-mean-square norm of the rows, which one product estimates.
        row_norm = norm(system.jacobian.scaled(system.left, system.right).times(sign_pattern(x))) / x.size**0.5
        left = system.left / or_one(row_norm)
        downhill = -system.jacobian.transposed_times(left * (left * point.residual))
        right = zero_where_blocked(problem, x, downhill, system.right)
        scaled = system.jacobian.scaled(left, right)
        budget = step_budget(x.size)
        step, steps = least_squares(scaled, -left * point.residual, damping, _MAX_FORCING, budget, problem.eps)
        return right * step, 2 * steps

    # A zero right-hand side ends the undamped solve at once.
    undamped = system.solve(problem, jnp.where(damping > 0, 0, -point.residual))
    step, products = when(damping > 0, damped, undamped)
    return _Step(step, system.jacobian.times(step), system.left, jnp.any(system.left != 1), products + 1)


def _differentiable_step(problem: Equations, point: RootPoint, damping: Array, may_scale: Array) -> _Step:
    """`_step`, with the derivative of the exact Newton step to the accuracy of the solve. A damped step has none."""
    fixed_problem, fixed_point = frozen((problem, point))
    found = _step(fixed_problem, fixed_point, damping, may_scale)
    system = _System.of(fixed_problem, fixed_point, may_scale)

    def solve(system: _System, _: Any, b: Array) -> Array:
        solution, _ = system.solve(fixed_problem, b)
        return solution

    # Differentiate f + J·step = 0 implicitly. The right-hand side is zero, but has the tangent of that equation.
    equation = point.residual + problem.operator(point.x).times(found.step)
    change = lax.custom_linear_solve(
        problem.operator(point.x).times,
        equation - lax.stop_gradient(equation),
        solve=functools.partial(solve, system),
        transpose_solve=functools.partial(solve, system.T),
    )
    return found._replace(step=found.step - jnp.where(damping > 0, 0, change))
